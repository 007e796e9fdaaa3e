"""Adding a bias, and summing its gradient."""

cimport numpy as np
from cython cimport floating

from .._arrays cimport bulk_of, data_of, for_type, layout_of, size_of
from .._sums cimport MAX_CHANNELS, MAX_COLUMNS, Layout, channel_step, sum_channels
from ..runtime._engine cimport CHEAP_GRAIN, Engine
from ..runtime._ranges cimport Range, ceil_div, elements_of, share
from ..runtime._scratch cimport Scratch, scratch_for
from ..runtime._thread_pool cimport Body, parallel_for
from ..simd._kernels cimport Kernels

cdef struct Job:
    const Kernels* kernels
    void* tensor
    void* vector
    Layout layout
    Py_ssize_t step  # the channels of one task
    Py_ssize_t parts  # the number of tasks, where they take ranges of samples
    char* sums  # the partial sums of each such task
    Py_ssize_t stride

np.import_array()


def bias_add(Engine engine not None, np.ndarray dst, np.ndarray bias, int axis):
    if size_of(dst) == 0:
        return
    cdef Job job
    job.tensor, job.vector, job.layout = data_of(dst), data_of(bias), layout_of(dst, axis)
    cdef Py_ssize_t rows = job.layout.outer * (job.layout.channels if job.layout.inner > 1 else 1)
    cdef int threads = engine.threads_for(bulk_of(dst), CHEAP_GRAIN)
    body = for_type(dst, <Body>add_to_rows[float], <Body>add_to_rows[double])
    parallel_for(body, &job, rows, threads)


cdef void add_to_rows(const void* context, Range rows, floating* _) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef floating* dst = <floating*>job.tensor
    cdef floating* bias = <floating*>job.vector
    cdef Py_ssize_t channels = job.layout.channels, inner = job.layout.inner, row, i
    cdef floating value
    for row in range(rows.start, rows.start + rows.size):
        if inner == 1:
            for i in range(channels):
                dst[row * channels + i] += bias[i]
        else:
            value = bias[row % channels]
            for i in range(inner):
                dst[row * inner + i] += value


def bias_grad(Engine engine not None, np.ndarray out, np.ndarray d, int axis):
    cdef Job job
    job.kernels, job.layout = engine.kernels(np.PyArray_TYPE(d)), layout_of(d, axis)
    job.tensor, job.vector = data_of(d), data_of(out)
    cdef int threads = engine.threads_for(bulk_of(d), CHEAP_GRAIN)
    cdef Py_ssize_t n = job.layout.channels
    cdef bint tall = job.layout.outer >= (8 if n <= MAX_CHANNELS else 128) * threads
    if threads > 1 and tall:
        if job.kernels.itemsize == sizeof(float):
            sum_by_samples(&job, threads, <float*>job.vector)
        else:
            sum_by_samples(&job, threads, <double*>job.vector)
        return
    cdef bint at_once = threads == 1 and n <= MAX_CHANNELS
    job.step = MAX_CHANNELS if at_once else channel_step(job.layout, threads)
    body = for_type(d, <Body>sum_by_channels[float], <Body>sum_by_channels[double])
    parallel_for(body, &job, ceil_div(n, job.step), threads)


cdef void sum_by_channels(const void* context, Range tasks, floating* _) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef double totals[MAX_CHANNELS]
    cdef Py_ssize_t task, c
    cdef Range channels
    for task in range(tasks.start, tasks.start + tasks.size):
        channels = elements_of(Range(task, 1), job.step, job.layout.channels)
        sum_channels(
            job.kernels, totals, <floating*>job.tensor, NULL, <floating*>NULL, NULL, job.layout,
            channels,
        )
        for c in range(channels.size):
            (<floating*>job.vector)[channels.start + c] = <floating>totals[c]


cdef int sum_by_samples(Job* job, int threads, floating* out) except -1:
    """Each thread sums the samples that it is likely to have written, and so to have in cache."""
    cdef Scratch scratch = scratch_for(threads, job.layout.channels * sizeof(double))
    cdef Py_ssize_t part, c
    cdef double total
    job.parts, job.sums, job.stride = threads, scratch.part(0), scratch.stride
    parallel_for(<Body>sum_samples[floating], job, threads, threads)
    for c in range(job.layout.channels):
        total = 0
        for part in range(threads):
            total += (<double*>scratch.part(part))[c]
        out[c] = <floating>total
    return 0


cdef void sum_samples(const void* context, Range parts, floating* _) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef Py_ssize_t n = job.layout.channels, inner = job.layout.inner, part, block
    cdef Py_ssize_t step = MAX_COLUMNS if inner == 1 else MAX_CHANNELS  # whole rows stream best
    cdef Range samples, channels
    for part in range(parts.start, parts.start + parts.size):
        samples = share(job.layout.outer, job.parts, part)
        for block in range(ceil_div(n, step)):
            channels = elements_of(Range(block, 1), step, n)
            sum_channels(
                job.kernels, <double*>(job.sums + part * job.stride) + channels.start,
                <floating*>job.tensor + samples.start * n * inner, NULL, <floating*>NULL, NULL,
                Layout(samples.size, n, inner), channels,
            )
