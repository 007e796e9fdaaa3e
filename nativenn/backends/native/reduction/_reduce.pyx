"""Reductions and running sums along the middle axis of (outer, channels, inner).

A task is a line, or a strip of neighbouring columns. Where there are too few of those for the
threads, the axis is cut into parts, whose results are merged in order.
"""

cimport numpy as np
from cython cimport floating
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from .._arrays cimport bulk_of, for_type, layout_of, size_of
from .._sums cimport MAX_COLUMNS, Layout, sum_columns, sum_line
from ..runtime._engine cimport CHEAP_GRAIN, Engine
from ..runtime._ranges cimport (
    LINE_ELEMENTS, Range, balancing_parts, ceil_div, elements_of, even_step, share,
)
from ..runtime._scratch cimport scratch_for
from ..runtime._thread_pool cimport Body, parallel_for
from ..simd._kernels cimport Kernels, Matrix

cpdef enum:
    SUM, MAX, MIN, ARGMAX, CUMSUM

cdef enum:
    SHORT_LINE = 12  # elements below which a plain loop is faster than a micro-kernel
    SEARCHED_AT_ONCE = 4096  # rows
    LEAST_PART = 16  # elements of the axis

cdef struct Result:
    double value
    int64_t index  # for ARGMAX

cdef struct Job:
    const Kernels* kernels
    int kind
    void* out
    void* x
    Layout layout
    Py_ssize_t width, strips, parts
    Result* partial  # each part's result, for each element of out

np.import_array()


def reduce(Engine engine not None, np.ndarray out, np.ndarray x, int axis, int kind):
    if size_of(x) == 0 or (kind == ARGMAX and x.shape[axis] == 1):
        memset(out.data, 0, np.PyArray_NBYTES(out))
        return
    cdef Layout layout = layout_of(x, axis)
    cdef int threads = engine.threads_for(bulk_of(x), CHEAP_GRAIN)
    cdef Py_ssize_t most = MAX_COLUMNS, results = layout.outer * layout.inner, i
    if kind == CUMSUM:  # a running sum cannot be cut along its axis
        most = min(most, ceil_div(layout.inner, balancing_parts(layout.outer, threads, threads)))
    cdef Py_ssize_t width = even_step(layout.inner, most, LINE_ELEMENTS)
    cdef Job job = Job(
        engine.kernels(np.PyArray_TYPE(x)), kind, out.data, x.data, layout, width,
        ceil_div(layout.inner, width), 1, NULL,
    )
    cdef Py_ssize_t tasks = layout.outer * job.strips
    if kind != CUMSUM:
        job.parts = balancing_parts(tasks, threads, layout.channels // LEAST_PART)
    if job.parts > 1:
        scratch = scratch_for(1, results * job.parts * sizeof(Result))
        job.partial = <Result*>scratch.part(0)
    body = for_type(x, <Body>run_tasks[float], <Body>run_tasks[double])
    parallel_for(body, &job, tasks * job.parts, threads)
    for i in range(results if job.parts > 1 else 0):
        write(&job, i, merged(kind, job.partial + i * job.parts, job.parts))


cdef void run_tasks(const void* context, Range tasks, floating* _) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef Py_ssize_t n = job.layout.channels, inner = job.layout.inner
    cdef Py_ssize_t strip = tasks.start % job.strips, part = tasks.start // job.strips % job.parts
    cdef Py_ssize_t outer = tasks.start // job.strips // job.parts, _task, at
    cdef Range rows, columns
    cdef const floating* x = <floating*>job.x
    if inner == 1 and job.parts == 1:  # the bookkeeping of parts would slow short lines
        for outer in range(tasks.start, tasks.start + tasks.size):
            if job.kind == CUMSUM:
                accumulate_line(<floating*>job.out + outer * n, x + outer * n, n)
            else:
                write(job, outer, reduce_line(job, x + outer * n, Range(0, n)))
        return
    for _task in range(tasks.size):
        rows, columns = share(n, job.parts, part), elements_of(Range(strip, 1), job.width, inner)
        at = (outer * n + rows.start) * inner + columns.start
        x = <floating*>job.x + at
        if job.kind == CUMSUM:
            accumulate(<floating*>job.out + at, x, n, columns.size, inner)
        elif inner == 1:
            deliver(job, outer, part, reduce_line(job, x, rows))
        else:
            columns.start += outer * inner
            reduce_strip(job, x, rows, columns, part)
        strip += 1
        if strip == job.strips:
            strip, part = 0, part + 1
        if part == job.parts:
            part, outer = 0, outer + 1


cdef inline Result reduce_line(const Job* job, const floating* x, Range span) noexcept nogil:
    cdef Result result = Result(0, span.start)
    cdef Py_ssize_t i
    cdef floating sign = -1 if job.kind == MIN else 1, top
    if span.size >= SHORT_LINE and job.kind == SUM:
        result.value = sum_line(job.kernels, x, 0, <floating*>NULL, 0, span.size)
    elif span.size >= SHORT_LINE:
        result.value = job.kernels.extreme(x, span.size, job.kind == MIN)
    elif job.kind == SUM:
        for i in range(span.size):
            result.value += x[i]
    else:
        top = sign * x[0]
        for i in range(1, span.size):
            top = x[i] if x[i] != x[i] else max(top, sign * x[i])
        result.value = sign * top
    if job.kind == ARGMAX:
        result.index += job.kernels.find(x, span.size, result.value)
    return result


cdef void reduce_strip(
    const Job* job, const floating* x, Range rows, Range results, Py_ssize_t part
) noexcept nogil:
    cdef double sums[MAX_COLUMNS]
    cdef floating extremes[MAX_COLUMNS]
    cdef int64_t indices[MAX_COLUMNS]
    cdef Matrix strip = Matrix(<char*>x, job.layout.inner, NULL)
    cdef Py_ssize_t columns = results.size, c
    cdef Result result = Result(0, 0)
    if job.kind == SUM:
        sum_columns(job.kernels, sums, &strip, rows.size, columns)
    else:
        memcpy(extremes, x, columns * sizeof(floating))
        job.kernels.column_extremes(extremes, &strip, 1, rows.size, columns, job.kind == MIN)
    if job.kind == ARGMAX:
        find_in_columns(indices, x, extremes, rows, columns, strip.stride)
    if job.parts > 1:
        for c in range(columns):
            result.value = sums[c] if job.kind == SUM else extremes[c]
            result.index = indices[c] if job.kind == ARGMAX else 0
            deliver(job, results.start + c, part, result)
    elif job.kind == SUM:
        for c in range(columns):
            (<floating*>job.out)[results.start + c] = <floating>sums[c]
    elif job.kind == ARGMAX:
        memcpy(<int64_t*>job.out + results.start, indices, columns * sizeof(int64_t))
    else:
        memcpy(<floating*>job.out + results.start, extremes, columns * sizeof(floating))


cdef void find_in_columns(
    int64_t* indices,
    const floating* x,
    const floating* tops,
    Range rows,
    Py_ssize_t columns,
    Py_ssize_t stride,
) noexcept nogil:
    """Find each column's first top or NaN, from the last row up, so that no step branches."""
    cdef floating found[MAX_COLUMNS]  # a row's number within its band, in a lane as wide as x's
    cdef floating number, value
    cdef Py_ssize_t end = rows.size, first, r, c
    while end:
        first = max(end - SEARCHED_AT_ONCE, 0)
        for c in range(columns):
            found[c] = -1
        for r in reversed(range(first, end)):
            number = r - first
            for c in range(columns):
                value = x[r * stride + c]
                found[c] = number if (value == tops[c]) | (value != value) else found[c]
        for c in range(columns):
            if found[c] >= 0 or end == rows.size:
                indices[c] = rows.start + first + <int>max(found[c], 0)
        end = first


cdef inline void deliver(
    const Job* job, Py_ssize_t i, Py_ssize_t part, Result result
) noexcept nogil:
    if job.parts == 1:
        write(job, i, result)
    else:
        job.partial[i * job.parts + part] = result


cdef inline void write(const Job* job, Py_ssize_t i, Result result) noexcept nogil:
    if job.kind == ARGMAX:
        (<int64_t*>job.out)[i] = result.index
    elif job.kernels.itemsize == sizeof(float):
        (<float*>job.out)[i] = <float>result.value
    else:
        (<double*>job.out)[i] = result.value


cdef Result merged(int kind, const Result* parts, Py_ssize_t count) noexcept nogil:
    cdef Result result = parts[0]
    cdef double sign = -1 if kind == MIN else 1
    cdef Py_ssize_t i
    for i in range(1, count):
        if kind == SUM:
            result.value += parts[i].value
        elif result.value == result.value and not sign * parts[i].value <= sign * result.value:
            result = parts[i]
    return result


cdef void accumulate(
    floating* out, const floating* x, Py_ssize_t rows, Py_ssize_t columns, Py_ssize_t stride
) noexcept nogil:
    cdef double sums[MAX_COLUMNS]
    cdef double lost[MAX_COLUMNS]
    cdef Py_ssize_t r, c
    for c in range(columns):
        sums[c] = lost[c] = 0
    for r in range(rows):
        for c in range(columns):
            out[r * stride + c] = add_to(&sums[c], &lost[c], x[r * stride + c])


cdef inline void accumulate_line(floating* out, const floating* x, Py_ssize_t n) noexcept nogil:
    cdef double total = 0, lost = 0
    cdef Py_ssize_t i
    for i in range(n):
        out[i] = add_to(&total, &lost, x[i])


cdef inline floating add_to(double* total, double* lost, floating term) noexcept nogil:
    """Return the new sum. float64 has no wider type, so Knuth's two-sum keeps what it loses."""
    cdef double before = total[0]
    total[0] += term
    if floating is float:
        return <float>total[0]
    else:
        added = total[0] - before
        lost[0] += (before - (total[0] - added)) + (term - added)
        return total[0] + (lost[0] if lost[0] == lost[0] else 0)  # an infinite sum makes `lost` NaN
