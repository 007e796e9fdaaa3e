"""Batch normalisation. The mean is subtracted before anything else, so a large one does no harm."""

cimport numpy as np
from cython cimport floating
from libc.math cimport sqrt

from .._arrays cimport data_of, for_type, layout_of, size_of
from .._sums cimport MAX_CHANNELS, Layout, channel_step, sum_channels
from ..runtime._engine cimport CHEAP_GRAIN, Engine
from ..runtime._ranges cimport Range, ceil_div, elements_of
from ..runtime._scratch cimport Scratch, scratch_for
from ..runtime._thread_pool cimport Body, parallel_for
from ..simd._kernels cimport Kernels

cdef struct Job:  # with those tensors that its pass has
    const Kernels* kernels
    Layout layout
    void* out
    void* x
    void* dy
    void* mean
    void* var
    void* weight
    void* bias
    void* dweight
    void* dbias
    double eps
    bint training
    Py_ssize_t step  # channels that make a task

np.import_array()


def moments(Engine engine not None, np.ndarray mean, np.ndarray var, np.ndarray x):
    cdef Job job
    job.kernels, job.layout = engine.kernels(np.PyArray_ITEMSIZE(x)), layout_of(x, 1)
    job.x, job.mean, job.var = data_of(x), data_of(mean), data_of(var)
    body = for_type(x, <Body>find_moments[float], <Body>find_moments[double])
    over_channels(body, &job, engine.threads_for(size_of(x), CHEAP_GRAIN))


cdef int over_channels(Body body, Job* job, int threads) except -1:
    job.step = channel_step(job.layout, threads)
    return parallel_for(body, job, ceil_div(job.layout.channels, job.step), threads)


cdef void find_moments(const void* context, Range tasks, floating* _) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef Py_ssize_t task
    cdef Range part
    for task in range(tasks.start, tasks.start + tasks.size):
        part = elements_of(Range(task, 1), job.step, job.layout.channels)
        channel_moments(
            job.kernels, <floating*>job.mean + part.start, <floating*>job.var + part.start,
            <floating*>job.x, job.layout, part,
        )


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
    np.ndarray out,
    np.ndarray x,
    np.ndarray mean,
    np.ndarray var,
    np.ndarray weight,
    np.ndarray bias,
    double eps,
):
    if size_of(out) == 0:
        return
    cdef Job job
    job.layout = layout_of(x, 1)
    cdef Py_ssize_t n = job.layout.channels
    cdef Scratch scratch = scratch_for(1, n * np.PyArray_ITEMSIZE(x))
    cdef char* scales = scratch.part(0)
    if np.PyArray_ITEMSIZE(x) == sizeof(float):
        find_scales(<float*>scales, <float*>weight.data, <float*>var.data, eps, n)
    else:
        find_scales(<double*>scales, <double*>weight.data, <double*>var.data, eps, n)
    job.out, job.x, job.mean = data_of(out), data_of(x), data_of(mean)
    job.weight, job.bias = scales, data_of(bias)
    cdef Py_ssize_t rows = job.layout.outer * (n if job.layout.inner > 1 else 1)
    cdef int threads = engine.threads_for(size_of(x), CHEAP_GRAIN)
    body = for_type(x, <Body>normalise_rows[float], <Body>normalise_rows[double])
    parallel_for(body, &job, rows, threads)


cdef void find_scales(
    floating* scales, floating* weight, floating* var, double eps, Py_ssize_t n
) noexcept:
    cdef Py_ssize_t c
    for c in range(n):
        scales[c] = <floating>(weight[c] / sqrt(var[c] + eps))


cdef void normalise_rows(const void* context, Range rows, floating* _) noexcept nogil:
    """The weights have been divided by the deviations."""
    cdef const Job* job = <Job*>context
    cdef floating* out = <floating*>job.out
    cdef floating* x = <floating*>job.x
    cdef floating* mean = <floating*>job.mean
    cdef floating* scales = <floating*>job.weight
    cdef floating* bias = <floating*>job.bias
    cdef Py_ssize_t n = job.layout.channels, inner = job.layout.inner, row, i
    cdef floating centre, scale, shift
    for row in range(rows.start, rows.start + rows.size):
        if inner == 1:
            for i in range(n):
                out[row * n + i] = (x[row * n + i] - mean[i]) * scales[i] + bias[i]
        else:
            centre, scale, shift = mean[row % n], scales[row % n], bias[row % n]
            for i in range(row * inner, (row + 1) * inner):
                out[i] = (x[i] - centre) * scale + shift


def backward(
    Engine engine not None,
    np.ndarray dx,
    np.ndarray dweight,
    np.ndarray dbias,
    np.ndarray dy,
    np.ndarray x,
    np.ndarray mean,
    np.ndarray var,
    np.ndarray weight,
    double eps,
    bint training,
):
    cdef Job job
    job.kernels, job.layout = engine.kernels(np.PyArray_ITEMSIZE(x)), layout_of(x, 1)
    job.out, job.dweight, job.dbias = data_of(dx), data_of(dweight), data_of(dbias)
    job.dy, job.x, job.weight = data_of(dy), data_of(x), data_of(weight)
    job.mean, job.var, job.eps, job.training = data_of(mean), data_of(var), eps, training
    body = for_type(x, <Body>find_gradients[float], <Body>find_gradients[double])
    over_channels(body, &job, engine.threads_for(size_of(x), CHEAP_GRAIN))


cdef void find_gradients(const void* context, Range tasks, floating* _) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef Py_ssize_t task
    for task in range(tasks.start, tasks.start + tasks.size):
        channel_gradients(
            job, <floating*>job.out, <floating*>job.dy, <floating*>job.x,
            elements_of(Range(task, 1), job.step, job.layout.channels),
        )


cdef void channel_gradients(
    const Job* job, floating* dx, floating* dy, floating* x, Range channels
) noexcept nogil:
    cdef floating* dweight = <floating*>job.dweight + channels.start
    cdef floating* dbias = <floating*>job.dbias + channels.start
    cdef floating* mean = <floating*>job.mean + channels.start
    cdef floating* var = <floating*>job.var + channels.start
    cdef floating* weight = <floating*>job.weight + channels.start
    cdef Layout layout = job.layout
    cdef bint training = job.training
    cdef double[MAX_CHANNELS] zeros, centres, sums, products
    cdef floating scales[MAX_CHANNELS]
    cdef floating offsets[MAX_CHANNELS]
    cdef floating slopes[MAX_CHANNELS]
    cdef double count = layout.outer * layout.inner, inverse
    cdef Py_ssize_t o, c, i, at
    for c in range(channels.size):
        zeros[c], centres[c] = 0, mean[c]
    sum_channels(job.kernels, sums, dy, NULL, <floating*>NULL, NULL, layout, channels)
    sum_channels(job.kernels, products, dy, zeros, x, centres, layout, channels)
    for c in range(channels.size):
        inverse = 1 / sqrt(var[c] + job.eps)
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
