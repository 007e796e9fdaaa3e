"""Adding a bias, and summing its gradient."""

from cython cimport floating

from .._sums cimport MAX_CHANNELS, Layout, channel_step, layout_of, sum_channels
from ..runtime._engine cimport CHEAP_GRAIN, Engine
from ..runtime._ranges cimport Range, address, ceil_div, elements_of, share
from ..runtime._scratch cimport Scratch, scratch_for
from ..runtime._thread_pool cimport Body, parallel_for
from ..simd._kernels cimport Kernels

cdef struct Job:
    const Kernels* kernels
    void* tensor
    void* vector
    Layout layout
    Py_ssize_t step  # channels that make a task
    Py_ssize_t parts  # or else, ranges of samples that do
    char* sums  # of each of those
    Py_ssize_t stride


def bias_add(
    Engine engine not None,
    floating[::1] dst,
    const floating[::1] bias,
    tuple shape,
    Py_ssize_t axis,
):
    if dst.shape[0] == 0:
        return
    cdef Job job
    job.tensor, job.vector, job.layout = address(dst), address(bias), layout_of(shape, axis)
    cdef Py_ssize_t rows = job.layout.outer * (job.layout.channels if job.layout.inner > 1 else 1)
    cdef int threads = engine.threads_for(dst.shape[0], CHEAP_GRAIN)
    parallel_for(<Body>add_to_rows[floating], &job, rows, threads)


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


def bias_grad(
    Engine engine not None, floating[::1] out, const floating[::1] d, tuple shape, Py_ssize_t axis
):
    cdef Job job
    job.kernels, job.layout = engine.kernels(sizeof(floating)), layout_of(shape, axis)
    job.tensor, job.vector = address(d), address(out)
    cdef int threads = engine.threads_for(d.shape[0], CHEAP_GRAIN)
    cdef Py_ssize_t n = job.layout.channels
    if threads > 1 and job.layout.outer >= 8 * threads and n <= MAX_CHANNELS:
        sum_by_samples(&job, threads, address(out))
        return
    cdef bint at_once = threads == 1 and n <= MAX_CHANNELS
    job.step = MAX_CHANNELS if at_once else channel_step(job.layout, threads)
    parallel_for(<Body>sum_by_channels[floating], &job, ceil_div(n, job.step), threads)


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
    cdef Py_ssize_t n = job.layout.channels, inner = job.layout.inner, part
    cdef Range samples
    for part in range(parts.start, parts.start + parts.size):
        samples = share(job.layout.outer, job.parts, part)
        sum_channels(
            job.kernels, <double*>(job.sums + part * job.stride),
            <floating*>job.tensor + samples.start * n * inner, NULL, <floating*>NULL, NULL,
            Layout(samples.size, n, inner), Range(0, n),
        )
