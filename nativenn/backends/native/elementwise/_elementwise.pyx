"""Element-wise arithmetic, copies and dropout. The C compiler vectorises these loops."""

from cython cimport floating
from cython.parallel cimport prange
from libc.math cimport ceil
from libc.stdint cimport uint64_t
from libc.string cimport memmove

from ..runtime._engine cimport CHEAP_GRAIN, COSTLY_GRAIN, Engine
from ..runtime._ranges cimport LINE_ELEMENTS, Range, aligned_share, share
from ..simd._kernels cimport flush_subnormals, restore_subnormals

cdef enum:
    MASK_BLOCK = 256


def axpy(Engine engine not None, floating[::1] dst, floating scale, const floating[::1] a):
    cdef Py_ssize_t i, n = dst.shape[0]
    cdef int threads = engine.threads_for(n, CHEAP_GRAIN)
    for i in prange(n, nogil=True, schedule="static", num_threads=threads):
        dst[i] += scale * a[i]


def axpys(Engine engine not None, floating[::1] dst, floating scale, const floating[::1] a):
    cdef Py_ssize_t i, n = dst.shape[0]
    cdef int threads = engine.threads_for(n, CHEAP_GRAIN)
    for i in prange(n, nogil=True, schedule="static", num_threads=threads):
        dst[i] += scale * a[i] * a[i]


def add(Engine engine not None, floating[::1] dst, const floating[::1] a):
    cdef Py_ssize_t i, n = dst.shape[0]
    cdef int threads = engine.threads_for(n, CHEAP_GRAIN)
    for i in prange(n, nogil=True, schedule="static", num_threads=threads):
        dst[i] += a[i]


def sub(Engine engine not None, floating[::1] out, const floating[::1] a, const floating[::1] b):
    cdef Py_ssize_t i, n = out.shape[0]
    cdef int threads = engine.threads_for(n, CHEAP_GRAIN)
    for i in prange(n, nogil=True, schedule="static", num_threads=threads):
        out[i] = a[i] - b[i]


def mul(Engine engine not None, floating[::1] dst, const floating[::1] a):
    cdef Py_ssize_t i, n = dst.shape[0]
    cdef int threads = engine.threads_for(n, CHEAP_GRAIN)
    for i in prange(n, nogil=True, schedule="static", num_threads=threads):
        dst[i] *= a[i]


def maximum(Engine engine not None, floating[::1] dst, const floating[::1] a):
    cdef Py_ssize_t i, n = dst.shape[0]
    cdef int threads = engine.threads_for(n, CHEAP_GRAIN)
    for i in prange(n, nogil=True, schedule="static", num_threads=threads):
        dst[i] = a[i] if (a[i] > dst[i]) | (a[i] != a[i]) else dst[i]


def scale(Engine engine not None, floating[::1] dst, floating factor):
    cdef int threads = engine.threads_for(dst.shape[0], CHEAP_GRAIN)
    cdef Py_ssize_t worker, i
    cdef unsigned mode
    cdef Range part
    for worker in prange(threads, nogil=True, schedule="static", num_threads=threads):
        part = aligned_share(dst.shape[0], threads, worker, LINE_ELEMENTS)
        mode = flush_subnormals()  # running averages decay through this function
        for i in range(part.start, part.start + part.size):
            dst[i] *= factor
        restore_subnormals(mode)


def copy(Engine engine not None, floating[:, :, :] dst, const floating[:, :, :] src):
    """Copy between blocks of one shape, whose last axis is contiguous."""
    cdef Py_ssize_t height = dst.shape[1], rows = dst.shape[0] * height, width = dst.shape[2]
    if rows == 0 or width == 0:
        return
    cdef int threads = engine.threads_for(rows * width, CHEAP_GRAIN)
    cdef Py_ssize_t parts = min(threads, width) if rows < 4 * threads else 1, task, plane, row
    cdef Range part
    for task in prange(rows * parts, nogil=True, schedule="static", num_threads=threads):
        plane, row = task // parts // height, task // parts % height
        part = share(width, parts, task % parts)
        memmove(
            &dst[plane, row, part.start], &src[plane, row, part.start], part.size * sizeof(floating)
        )


def dropout(
    Engine engine not None, floating[::1] out, const floating[::1] x, double rate, uint64_t seed
):
    cdef uint64_t key = mix(seed), threshold = <uint64_t>ceil(rate * 2.0**53)
    cdef floating factor = <floating>(1 / (1 - rate)) if rate < 1 else 0
    cdef Py_ssize_t i, n = out.shape[0]
    cdef int threads = engine.threads_for(n, COSTLY_GRAIN)
    for i in prange(0, n, MASK_BLOCK, nogil=True, schedule="static", num_threads=threads):
        drop(&out[i], &x[i], Range(i, min(n - i, MASK_BLOCK)), key, threshold, factor)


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
