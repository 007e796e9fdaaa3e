"""Batch normalisation. The mean is subtracted before anything else, so a large one does no harm."""

from cython cimport floating
from cython.parallel cimport prange
from libc.math cimport sqrt

from .._sums cimport MAX_CHANNELS, Layout, channel_step, layout_of, sum_channels
from ..runtime._engine cimport CHEAP_GRAIN, Engine, Scratch, scratch_for
from ..runtime._ranges cimport Range, address, ceil_div
from ..simd._kernels cimport Kernels


def moments(
    Engine engine not None,
    floating[::1] mean,
    floating[::1] var,
    const floating[::1] x,
    tuple shape,
):
    cdef const Kernels* kernels = engine.kernels(sizeof(floating))
    cdef Layout layout = layout_of(shape, 1)
    cdef int threads = engine.threads_for(x.shape[0], CHEAP_GRAIN)
    cdef Py_ssize_t step = channel_step(layout, threads), n = layout.channels, task, c
    cdef floating* values = address(x)
    for task in prange(ceil_div(n, step), nogil=True, schedule="static", num_threads=threads):
        c = task * step
        channel_moments(kernels, &mean[c], &var[c], values, layout, Range(c, min(step, n - c)))


cdef void channel_moments(
    const Kernels* kernels, floating* mean, floating* var, floating* x, Layout layout, Range part
) noexcept nogil:
    cdef double centres[MAX_CHANNELS]
    cdef double squares[MAX_CHANNELS]
    cdef double count = layout.outer * layout.inner
    cdef Py_ssize_t c
    sum_channels(kernels, centres, x, NULL, <floating*>NULL, NULL, layout, part)
    for c in range(part.size):
        centres[c] /= count
    sum_channels(kernels, squares, x, centres, x, centres, layout, part)
    for c in range(part.size):
        mean[c], var[c] = <floating>centres[c], <floating>(squares[c] / count)


def normalise(
    Engine engine not None,
    floating[::1] out,
    const floating[::1] x,
    const floating[::1] mean,
    const floating[::1] var,
    const floating[::1] weight,
    const floating[::1] bias,
    double eps,
    tuple shape,
):
    if out.shape[0] == 0:
        return
    cdef Layout layout = layout_of(shape, 1)
    cdef Py_ssize_t n = layout.channels, inner = layout.inner, row, c, i
    cdef int threads = engine.threads_for(x.shape[0], CHEAP_GRAIN)
    cdef Scratch scratch = scratch_for(1, n * sizeof(floating))
    cdef floating* scales = <floating*>scratch.part(0)
    cdef floating centre, scale, shift
    for c in range(n):
        scales[c] = <floating>(weight[c] / sqrt(var[c] + eps))
    if inner == 1:
        for row in prange(layout.outer, nogil=True, schedule="static", num_threads=threads):
            for c in range(n):
                out[row * n + c] = (x[row * n + c] - mean[c]) * scales[c] + bias[c]
        return
    for row in prange(layout.outer * n, nogil=True, schedule="static", num_threads=threads):
        centre, scale, shift = mean[row % n], scales[row % n], bias[row % n]
        for i in range(row * inner, (row + 1) * inner):
            out[i] = (x[i] - centre) * scale + shift


def backward(
    Engine engine not None,
    floating[::1] dx,
    floating[::1] dweight,
    floating[::1] dbias,
    const floating[::1] dy,
    const floating[::1] x,
    const floating[::1] mean,
    const floating[::1] var,
    const floating[::1] weight,
    double eps,
    bint training,
    tuple shape,
):
    cdef const Kernels* kernels = engine.kernels(sizeof(floating))
    cdef Layout layout = layout_of(shape, 1)
    cdef int threads = engine.threads_for(x.shape[0], CHEAP_GRAIN)
    cdef Py_ssize_t step = channel_step(layout, threads), n = layout.channels, task, c
    cdef floating* to = address(dx)
    cdef floating* above = address(dy)
    cdef floating* values = address(x)
    for task in prange(ceil_div(n, step), nogil=True, schedule="static", num_threads=threads):
        c = task * step
        channel_gradients(
            kernels, to, &dweight[c], &dbias[c], above, values, &mean[c], &var[c], &weight[c],
            eps, training, layout, Range(c, min(step, n - c)),
        )


cdef void channel_gradients(
    const Kernels* kernels,
    floating* dx,
    floating* dweight,
    floating* dbias,
    floating* dy,
    floating* x,
    const floating* mean,
    const floating* var,
    const floating* weight,
    double eps,
    bint training,
    Layout layout,
    Range channels,
) noexcept nogil:
    cdef double[MAX_CHANNELS] zeros, centres, sums, products
    cdef floating scales[MAX_CHANNELS]
    cdef floating offsets[MAX_CHANNELS]
    cdef floating slopes[MAX_CHANNELS]
    cdef double count = layout.outer * layout.inner, inverse
    cdef Py_ssize_t o, c, i, at
    for c in range(channels.size):
        zeros[c], centres[c] = 0, mean[c]
    sum_channels(kernels, sums, dy, NULL, <floating*>NULL, NULL, layout, channels)
    sum_channels(kernels, products, dy, zeros, x, centres, layout, channels)
    for c in range(channels.size):
        inverse = 1 / sqrt(var[c] + eps)
        dbias[c], dweight[c] = <floating>sums[c], <floating>(products[c] * inverse if count else 0)
        scales[c], offsets[c] = <floating>(weight[c] * inverse), <floating>(sums[c] / count)
        slopes[c] = <floating>(products[c] * inverse * inverse / count)

    # A task has either one channel, or channels whose elements are neighbours.
    for o in range(layout.outer if layout.inner else 0):
        at = (o * layout.channels + channels.start) * layout.inner
        if layout.inner == 1:
            for c in range(channels.size):
                dx[at + c] = scales[c] * gradient(
                    dy[at + c], x[at + c] - mean[c], offsets[c], slopes[c], training
                )
        else:
            for i in range(at, at + layout.inner):
                dx[i] = scales[0] * gradient(dy[i], x[i] - mean[0], offsets[0], slopes[0], training)


cdef inline floating gradient(
    floating dy, floating centred, floating offset, floating slope, bint training
) noexcept nogil:
    return dy - (offset + centred * slope) if training else dy
