"""Dropout, whose mask is a hash of the seed and of each element's index."""

cimport numpy as np
from libc.stdint cimport uint8_t

from .._arrays cimport bulk_of, data_of, size_of
from ..runtime._engine cimport CHEAP_GRAIN, COSTLY_GRAIN, Engine
from ..runtime._ranges cimport LINE_ELEMENTS, Range, ceil_div, elements_of
from ..runtime._thread_pool cimport parallel_for
from ..simd._kernels cimport Dropout, Kernels, dropout_of

cdef struct Job:
    const Kernels* kernels
    char* out
    char* x
    uint8_t* mask
    Py_ssize_t size
    Dropout dropout
    bint draws

np.import_array()


def dropout(
    Engine engine not None, np.ndarray out, np.ndarray x, np.ndarray mask, double rate, seed
):
    """With a seed, draw the mask, and store it if `mask` is given. Without one, read `mask`."""
    cdef Job job = Job(
        engine.kernels(np.PyArray_TYPE(x)), data_of(out), data_of(x), <uint8_t*>data_of(mask),
        size_of(x), dropout_of(rate, seed or 0), seed is not None,
    )
    cdef int threads = (
        engine.threads_for(job.size, COSTLY_GRAIN) if job.draws
        else engine.threads_for(bulk_of(x), CHEAP_GRAIN)
    )
    parallel_for(drop, &job, ceil_div(job.size, LINE_ELEMENTS), threads)


cdef void drop(const void* context, Range lines, char* _) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef Range part = elements_of(lines, LINE_ELEMENTS, job.size)
    cdef Py_ssize_t at = part.start * job.kernels.itemsize
    cdef uint8_t* bits = job.mask + part.start // 8 if job.mask else NULL
    if job.draws:
        job.kernels.dropout(job.out + at, job.x + at, bits, part.size, &job.dropout, part.start)
    else:
        job.kernels.drop_by(job.out + at, job.x + at, bits, part.size, job.dropout.factor)
