"""Gathering rows of (outer, channels, inner) by their channel, and summing them back."""

cimport numpy as np
from cython cimport floating
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from .._arrays cimport for_type, layout_of, size_of
from .._sums cimport MAX_COLUMNS, Layout, sum_columns
from ..runtime._engine cimport CHEAP_GRAIN, Engine
from ..runtime._ranges cimport Range
from ..runtime._scratch cimport scratch_for
from ..runtime._thread_pool cimport Body, parallel_for
from ..simd._kernels cimport Kernels, Matrix

cdef enum:
    SHORT_SUM = 16  # single elements that a plain loop sums faster than the micro-kernel

cdef struct Job:
    const Kernels* kernels
    void* taken
    void* whole
    Layout layout  # of the whole
    const int64_t* indices
    Py_ssize_t count
    # The rows taken from channel c lie at offsets[starts[c]] and on, up to offsets[starts[c + 1]].
    ptrdiff_t* starts
    ptrdiff_t* offsets

np.import_array()


def take(
    Engine engine not None,
    np.ndarray taken,
    np.ndarray whole,
    np.ndarray indices,
    int axis,
    bint backward,
):
    cdef Job job = Job(
        engine.kernels(np.PyArray_TYPE(whole)), taken.data, whole.data,
        layout_of(whole, axis), <int64_t*>indices.data, size_of(indices), NULL, NULL,
    )
    cdef Py_ssize_t written = size_of(whole if backward else taken)
    body = for_type(whole, <Body>gather[float], <Body>gather[double])
    if written == 0:
        return
    cdef Py_ssize_t tasks = written // job.layout.inner
    if backward:
        scratch = scratch_for(1, (job.layout.channels + 2 + 2 * job.count) * sizeof(ptrdiff_t))
        body = for_type(whole, <Body>sum_back[float], <Body>sum_back[double])
        if sort(&job, <ptrdiff_t*>scratch.part(0)) <= SHORT_SUM and job.layout.inner == 1:
            body = for_type(whole, <Body>add_back[float], <Body>add_back[double])
            tasks = job.layout.outer
    parallel_for(body, &job, tasks, engine.threads_for(max(written, size_of(taken)), CHEAP_GRAIN))


cdef inline Py_ssize_t channel(const Job* job, Py_ssize_t i) noexcept nogil:
    """The indices were checked, but another thread can change them, and must not crash us."""
    return min(<size_t>job.indices[i], <size_t>job.layout.channels - 1)


cdef void gather(const void* context, Range rows, floating* _) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef Py_ssize_t inner = job.layout.inner, plane = job.layout.channels * inner
    cdef Py_ssize_t first = rows.start % job.count, left = rows.size, count, i
    cdef const floating* x = <floating*>job.whole + rows.start // job.count * plane
    cdef floating* out = <floating*>job.taken + rows.start * inner
    while left:
        count = min(left, job.count - first)
        if inner == 1:
            for i in range(count):
                out[i] = x[channel(job, first + i)]
        else:
            for i in range(count):
                memcpy(out + i * inner, x + channel(job, first + i) * inner, inner * sizeof(x[0]))
        out, x, first, left = out + count * inner, x + plane, 0, left - count


cdef Py_ssize_t sort(Job* job, ptrdiff_t* memory) noexcept:
    """A counting sort, after which one task can sum all of a channel's rows, in their order.

    Return the most rows that a channel has.
    """
    cdef Py_ssize_t channels = job.layout.channels, most = 0, i
    cdef ptrdiff_t* ends = memory + 1  # each grows from its channel's start to the next one's
    cdef ptrdiff_t* keys = memory + channels + 2
    job.starts, job.offsets = memory, keys + job.count
    memset(memory, 0, (channels + 2) * sizeof(ptrdiff_t))
    for i in range(job.count):
        keys[i] = channel(job, i)
        ends[keys[i] + 1] += 1
    for i in range(channels):
        most = max(most, ends[i + 1])
        ends[i + 1] += ends[i]
    for i in range(job.count):
        job.offsets[ends[keys[i]]] = i * job.layout.inner
        ends[keys[i]] += 1
    return most


cdef void add_back(const void* context, Range lines, floating* _) noexcept nogil:
    """Along the last axis, a loop for each short sum would mostly mispredict its end."""
    cdef const Job* job = <Job*>context
    cdef Py_ssize_t channels = job.layout.channels, line, i
    cdef floating* dx = <floating*>job.whole + lines.start * channels
    cdef const floating* dy = <floating*>job.taken + lines.start * job.count
    for line in range(lines.size):
        memset(dx + line * channels, 0, channels * sizeof(floating))
        for i in range(job.count):
            dx[line * channels + channel(job, i)] += dy[line * job.count + i]


cdef void sum_back(const void* context, Range rows, floating* _) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef Py_ssize_t inner = job.layout.inner, plane = job.count * inner
    cdef Py_ssize_t c = rows.start % job.layout.channels, row
    cdef const floating* dy = <floating*>job.taken + rows.start // job.layout.channels * plane
    for row in range(rows.start, rows.start + rows.size):
        sum_rows(
            job.kernels, <floating*>job.whole + row * inner, dy, job.offsets + job.starts[c],
            job.starts[c + 1] - job.starts[c], inner,
        )
        c += 1
        if c == job.layout.channels:
            c, dy = 0, dy + plane


cdef inline void sum_rows(
    const Kernels* kernels,
    floating* out,
    const floating* dy,
    const ptrdiff_t* offsets,
    Py_ssize_t rows,
    Py_ssize_t columns,
) noexcept nogil:
    cdef double sums[MAX_COLUMNS]
    cdef Py_ssize_t left = 0, width, i
    cdef Matrix strip
    if columns == 1 and rows <= SHORT_SUM:
        sums[0] = 0
        for i in range(rows):
            sums[0] += dy[offsets[i]]
        out[0] = <floating>sums[0]
    elif rows == 0:
        memset(out, 0, columns * sizeof(floating))
    elif rows == 1:
        memcpy(out, dy + offsets[0], columns * sizeof(floating))
    else:
        while left < columns:
            strip, width = Matrix(<char*>(dy + left), 0, offsets), min(columns - left, MAX_COLUMNS)
            sum_columns(kernels, sums, &strip, rows, width)
            for i in range(width):
                out[left + i] = <floating>sums[i]
            left += width
