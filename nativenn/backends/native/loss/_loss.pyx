"""Squared error and cross-entropy."""

from cython cimport floating
from cython.parallel cimport prange
from libc.math cimport NAN, log
from libc.stdint cimport int64_t

from .._sums cimport SUM_BLOCK, Layout, layout_of
from ..activation._softmax cimport MAX_LINES, Lines, count_blocks, exponentiate, lines_at, rescale
from ..runtime._engine cimport CHEAP_GRAIN, COSTLY_GRAIN, Engine, Scratch, scratch_for
from ..runtime._ranges cimport Range, address, ceil_div, share
from ..simd._kernels cimport Kernels


def scaled_diff(
    Engine engine not None,
    floating[::1] out,
    const floating[::1] a,
    const floating[::1] b,
    floating scale,
):
    cdef Py_ssize_t i, n = out.shape[0]
    cdef int threads = engine.threads_for(n, CHEAP_GRAIN)
    for i in prange(n, nogil=True, schedule="static", num_threads=threads):
        out[i] = scale * (a[i] - b[i])


def scaled_square_diff(
    Engine engine not None,
    floating[::1] out,
    const floating[::1] a,
    const floating[::1] b,
    floating scale,
):
    cdef Py_ssize_t i, n = out.shape[0]
    cdef int threads = engine.threads_for(n, CHEAP_GRAIN)
    for i in prange(n, nogil=True, schedule="static", num_threads=threads):
        out[i] = scale * ((a[i] - b[i]) * (a[i] - b[i]))


def mse(Engine engine not None, const floating[::1] a, const floating[::1] b):
    cdef const Kernels* kernels = engine.kernels(sizeof(floating))
    cdef Py_ssize_t n = a.shape[0], worker, block, start
    cdef int threads = engine.threads_for(n, CHEAP_GRAIN)
    cdef Scratch sums = scratch_for(threads, sizeof(double))
    cdef double* total
    cdef Range blocks
    for worker in prange(threads, nogil=True, schedule="static", num_threads=threads):
        total, blocks = <double*>sums.part(worker), share(ceil_div(n, SUM_BLOCK), threads, worker)
        total[0] = 0
        for block in range(blocks.start, blocks.start + blocks.size):
            start = block * SUM_BLOCK
            total[0] += kernels.distance(&a[start], &b[start], min(n - start, SUM_BLOCK))
    return mean_of(sums, threads, n)


def cross_entropy(
    Engine engine not None,
    const floating[::1] logits,
    floating[::1] grad,
    const int64_t[::1] labels,
    tuple shape,
):
    cdef const Kernels* kernels = engine.kernels(sizeof(floating))
    cdef Layout layout = layout_of(shape, 1)
    cdef floating* x = address(logits)
    cdef floating* dx = address(grad)
    cdef int threads = engine.threads_for(logits.shape[0], COSTLY_GRAIN)
    cdef Scratch sums = scratch_for(threads, sizeof(double))
    cdef Py_ssize_t worker, block
    cdef double* total
    cdef Range blocks
    cdef Lines lines
    for worker in prange(threads, nogil=True, schedule="static", num_threads=threads):
        total, blocks = <double*>sums.part(worker), share(count_blocks(layout), threads, worker)
        total[0] = 0
        for block in range(blocks.start, blocks.start + blocks.size):
            lines = lines_at(layout, block)
            total[0] += block_loss(kernels, dx, x, &labels[lines.first], lines, labels.shape[0])
    return mean_of(sums, threads, labels.shape[0])


cdef double block_loss(
    const Kernels* kernels,
    floating* grad,
    floating* logits,
    const int64_t* labels,
    Lines lines,
    Py_ssize_t count,
) noexcept nogil:
    cdef floating tops[MAX_LINES]
    cdef double sums[MAX_LINES]
    cdef double loss = 0
    cdef Py_ssize_t i, at
    exponentiate(kernels, grad, logits, lines, tops, sums)
    if grad:
        rescale(grad, lines, sums, count)
    for i in range(lines.count):
        # The labels were checked, but another thread can change them, and must not crash us.
        at = lines.start + i * lines.gap + max(min(labels[i], lines.length - 1), 0) * lines.step
        loss += log(sums[i]) + (<double>tops[i] - logits[at])
        if grad:
            grad[at] -= <floating>(1.0 / count)
    return loss


cdef double mean_of(Scratch sums, int threads, Py_ssize_t count) noexcept:
    """Add the workers' sums in their own order, not the order in which they finished."""
    cdef double total = 0
    cdef int worker
    for worker in range(threads):
        total += (<double*>sums.part(worker))[0]
    return total / count if count else NAN
