"""Dropout, whose mask is a hash of the seed and of each element's index."""

cimport numpy as np
from cython cimport floating
from libc.math cimport ceil
from libc.stdint cimport uint64_t

from .._arrays cimport data_of, for_type, size_of
from ..runtime._engine cimport COSTLY_GRAIN, Engine
from ..runtime._ranges cimport Range, ceil_div, elements_of
from ..runtime._thread_pool cimport Body, parallel_for

cdef enum:
    MASK_BLOCK = 256

cdef struct Dropout:
    void* out
    void* x
    Py_ssize_t size
    uint64_t key, threshold
    double factor

np.import_array()


def dropout(Engine engine not None, np.ndarray out, np.ndarray x, double rate, uint64_t seed):
    cdef Dropout job = Dropout(
        data_of(out), data_of(x), size_of(out), mix(seed), <uint64_t>ceil(rate * 2.0**53),
        1 / (1 - rate) if rate < 1 else 0,
    )
    cdef int threads = engine.threads_for(job.size, COSTLY_GRAIN)
    body = for_type(out, <Body>drop_blocks[float], <Body>drop_blocks[double])
    parallel_for(body, &job, ceil_div(job.size, MASK_BLOCK), threads)


cdef void drop_blocks(const void* context, Range blocks, floating* _) noexcept nogil:
    cdef const Dropout* job = <Dropout*>context
    cdef Py_ssize_t i
    cdef Range block
    for i in range(blocks.start, blocks.start + blocks.size):
        block = elements_of(Range(i, 1), MASK_BLOCK, job.size)
        drop(
            <floating*>job.out + block.start, <floating*>job.x + block.start, block, job.key,
            job.threshold, <floating>job.factor,
        )


cdef void drop(
    floating* out, const floating* x, Range block, uint64_t key, uint64_t threshold, floating factor
) noexcept nogil:
    # The hash multiplies 64-bit integers, which most vector units cannot, so it has its own loop.
    cdef int kept[MASK_BLOCK]
    cdef uint64_t state = key + <uint64_t>block.start * 0x9E3779B97F4A7C15ULL
    cdef Py_ssize_t i
    for i in range(block.size):
        state += 0x9E3779B97F4A7C15ULL
        kept[i] = mix(state) >> 11 >= threshold
    for i in range(block.size):
        out[i] = x[i] * (kept[i] * factor)


cdef inline uint64_t mix(uint64_t z) noexcept nogil:
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ULL
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBULL
    return z ^ (z >> 31)
