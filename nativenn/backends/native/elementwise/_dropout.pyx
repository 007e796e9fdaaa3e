"""Dropout, whose mask is a hash of the seed and of each element's index."""

cimport numpy as np
from libc.stdint cimport uint64_t

from .._arrays cimport data_of, size_of
from ..runtime._engine cimport COSTLY_GRAIN, Engine
from ..runtime._ranges cimport LINE_ELEMENTS, Range, ceil_div, elements_of
from ..runtime._thread_pool cimport parallel_for
from ..simd._kernels cimport Dropout, Kernels, dropout_of

cdef struct Job:
    const Kernels* kernels
    char* out
    char* x
    Py_ssize_t size
    Dropout dropout

np.import_array()


def dropout(Engine engine not None, np.ndarray out, np.ndarray x, double rate, uint64_t seed):
    cdef Job job = Job(
        engine.kernels(np.PyArray_ITEMSIZE(x)), data_of(out), data_of(x), size_of(x),
        dropout_of(rate, seed),
    )
    cdef int threads = engine.threads_for(job.size, COSTLY_GRAIN)
    parallel_for(drop, &job, ceil_div(job.size, LINE_ELEMENTS), threads)


cdef void drop(const void* context, Range lines, char* _) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef Range part = elements_of(lines, LINE_ELEMENTS, job.size)
    cdef Py_ssize_t at = part.start * job.kernels.itemsize
    job.kernels.dropout(job.out + at, job.x + at, part.size, &job.dropout, part.start)
