"""Max and average pooling, straight from the unpadded input.

Along each axis, the outputs fall into *spans* whose windows have the same taps inside the input:
one long span, and a few short ones at the borders. Three spans make a *group* of windows, which one
table of offsets serves, and the micro-kernels put one window in each lane.

A task is a plane. If the window leaves the last axis alone, as it does where channels are last, a
task is one index of the first axis: a row of an image.
"""

cimport numpy as np
from cython cimport floating
from libc.stdint cimport int64_t
from libc.string cimport memset

from .._arrays cimport data_of, for_type, size_of
from .._geometry cimport Axis, Geometry, geometry_of, position, reach
from .._sums cimport MAX_COLUMNS, sum_columns, sum_line
from ..runtime._engine cimport CHEAP_GRAIN, Engine
from ..runtime._ranges cimport Range, inside, reserve
from ..runtime._scratch cimport scratch_for
from ..runtime._thread_pool cimport Body, parallel_for
from ..simd._kernels cimport MAX_WINDOW_TAPS, Kernels, Matrix, Spacing, Window

cdef enum:
    CHUNK_SIZE = 8192  # input elements that stay in cache while every group passes over them
    MOST_NUMBERED = 1 << 24  # taps whose numbers float32 can tell apart
    MANY_TAPS = 16  # from here on, a lone window is summed like any other long sum
    FEW_WINDOWS = 4  # of a group, which plain loops average faster than the micro-kernels do

cpdef enum:  # the kinds of pass
    MAX, MAX_INDICES, MAX_BACKWARD, MEAN, MEAN_BACKWARD

cdef struct WindowSpan:
    Range outputs, taps
    Py_ssize_t counted  # the taps that an average divides by

cdef struct Job:
    const Kernels* kernels
    Geometry g
    void* x
    void* y  # in a backward pass, its gradient
    void* dx
    int64_t* indices
    int kind
    bint count_padding
    bint in_pairs  # windows are two wide, and neither overlap nor leave a gap in a row
    bint covered  # each input lies in just one window, and backward writes them all
    bint stacked  # the windows of a plane go on evenly into the next
    bint by_rows
    Py_ssize_t most_taps  # of a table of offsets
    Py_ssize_t[3] spans  # where each axis's spans lie in scratch memory
    Py_ssize_t values, offsets

cdef struct Group:
    WindowSpan d, h, w
    Py_ssize_t source, target  # of its first window, within a channel of x and of y
    Py_ssize_t taps
    double divisor
    ptrdiff_t* offsets
    Range own  # the taps whose gradients this task adds

np.import_array()


def pool(
    Engine engine not None,
    np.ndarray out,
    np.ndarray x,
    np.ndarray dy,
    np.ndarray indices,
    int kind,
    window,
    bint count_padding=False,
):
    """Run one pass. The tensors that it does not use are None."""
    if size_of(out) == 0:
        return
    cdef Job job
    job.kernels = engine.kernels(np.PyArray_TYPE(out))
    if dy is None:
        job.g = geometry_of((<object>x).shape, (<object>out).shape, window)
    else:
        job.g = geometry_of((<object>out).shape, (<object>dy).shape, window)
    job.kind, job.count_padding = kind, count_padding
    job.in_pairs = job.g.w.kernel == 2 == job.g.w.stride and job.g.w.dilation == 1
    job.in_pairs = job.in_pairs and keeps_apart(&job.g.d) and keeps_apart(&job.g.h)
    job.covered = job.in_pairs and covers(&job.g.d) and covers(&job.g.h) and covers(&job.g.w)
    job.covered = job.covered and kind == MAX_BACKWARD and job.g.taps < 16
    job.stacked = job.g.d.size == job.g.d.out == 1 and covers(&job.g.h) and job.g.h.out > 1
    job.stacked = job.stacked and (kind == MAX or kind == MEAN or job.covered)
    cdef Py_ssize_t planes = job.g.batch * job.g.channels, size = 0
    job.spans[0] = reserve(&size, most_spans(&job.g.d) * sizeof(WindowSpan))
    job.spans[1] = reserve(&size, most_spans(&job.g.h) * sizeof(WindowSpan))
    job.spans[2] = reserve(&size, most_spans(&job.g.w) * sizeof(WindowSpan))
    cdef Py_ssize_t values = 0 if kind == MAX or kind == MEAN else job.g.h.out * job.g.w.out
    job.values = reserve(&size, values * job.kernels.itemsize)
    cdef Py_ssize_t taps = min(job.g.d.kernel, job.g.d.size) * min(job.g.h.kernel, job.g.h.size)
    job.by_rows = is_untouched(&job.g.w) and job.g.w.size > 1 and taps <= MOST_NUMBERED
    job.by_rows = job.by_rows and (job.g.d.size > 1 or taps > MAX_WINDOW_TAPS)
    if job.by_rows:
        job.covered = kind == MAX_BACKWARD and covers(&job.g.d) and covers(&job.g.h)
    job.most_taps = taps if job.by_rows else MAX_WINDOW_TAPS
    job.offsets = reserve(&size, job.most_taps * sizeof(ptrdiff_t))
    cdef Py_ssize_t rows = job.g.d.out if dy is None else job.g.d.size
    cdef Py_ssize_t tasks = planes * rows if job.by_rows else planes
    cdef double work = max(<double>job.g.out_volume * job.g.taps, job.g.volume)
    cdef int threads = min(engine.threads_for(planes * work, CHEAP_GRAIN), tasks)
    job.x, job.y = data_of(x), data_of(out if dy is None else dy)
    job.dx = NULL if dy is None else data_of(out)
    job.indices = <int64_t*>data_of(indices)
    body = for_type(out, <Body>pool_planes[float], <Body>pool_planes[double])
    if job.by_rows:
        body = for_type(out, <Body>pool_rows[float], <Body>pool_rows[double])
    parallel_for(body, &job, tasks, threads, scratch_for(threads, size))


def unpool(Engine engine not None, np.ndarray dx, np.ndarray dy, np.ndarray indices):
    """Run the backward pass of max pooling from its indices."""
    cdef Py_ssize_t planes = dx.shape[0] * dx.shape[1]
    if planes == 0:
        return
    cdef Job job
    job.g.volume, job.g.out_volume = size_of(dx) // planes, size_of(dy) // planes
    job.dx, job.y, job.indices = data_of(dx), data_of(dy), <int64_t*>data_of(indices)
    body = for_type(dx, <Body>unpool_planes[float], <Body>unpool_planes[double])
    parallel_for(body, &job, planes, engine.threads_for(size_of(dx), CHEAP_GRAIN))


cdef void unpool_planes(const void* context, Range planes, floating* _) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef floating* dx = <floating*>job.dx
    cdef floating* dy = <floating*>job.y
    cdef Py_ssize_t volume = job.g.volume, count = job.g.out_volume, plane, i
    cdef int64_t index
    for plane in range(planes.start, planes.start + planes.size):
        memset(dx + plane * volume, 0, volume * sizeof(floating))
        for i in range(plane * count, (plane + 1) * count):
            index = job.indices[i]
            if 0 <= index < volume:  # it was checked, but another thread can change it
                dx[plane * volume + index] += dy[i]


cdef inline bint is_untouched(const Axis* axis) noexcept nogil:
    return axis.kernel == 1 == axis.stride and axis.out == axis.size and axis.before == 0


cdef inline bint keeps_apart(const Axis* axis) noexcept nogil:
    return axis.out == 1 or axis.stride > (axis.kernel - 1) * axis.dilation


cdef inline bint covers(const Axis* axis) noexcept nogil:
    """Whether each input lies in just one window, and no window in the padding."""
    cdef bint whole = axis.size == axis.out * axis.kernel == reach(axis, axis.out)
    return whole and axis.before == 0 and axis.dilation == 1


cdef inline Py_ssize_t most_spans(const Axis* axis) noexcept nogil:
    return min(axis.out, 3 * axis.kernel)


cdef WindowSpan span_at(const Axis* axis, Py_ssize_t output, bint count_padding) noexcept nogil:
    cdef Py_ssize_t start = position(axis, output, 0)
    cdef Range taps = inside(start, axis.dilation, axis.kernel, axis.size)
    cdef Py_ssize_t padded = min(axis.kernel, axis.size + axis.after - start)
    return WindowSpan(Range(output, 1), taps, padded if count_padding else taps.size)


cdef Py_ssize_t find_spans(WindowSpan* spans, const Axis* axis, bint count_padding) noexcept nogil:
    cdef Py_ssize_t found = 0, o
    cdef WindowSpan span
    cdef WindowSpan* last = NULL
    for o in range(axis.out):
        span = span_at(axis, o, count_padding)
        if (
            last and last.counted == span.counted
            and last.taps.start == span.taps.start and last.taps.size == span.taps.size
        ):
            last.outputs.size += 1
        else:
            last, found = spans + found, found + 1
            last[0] = span
    return found


cdef void pool_planes(const void* context, Range planes, floating* memory) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef floating* x = <floating*>job.x
    cdef floating* y = <floating*>job.y
    cdef floating* dx = <floating*>job.dx
    cdef char* scratch = <char*>memory
    cdef const Geometry* g = &job.g
    cdef WindowSpan* deep = <WindowSpan*>(scratch + job.spans[0])
    cdef WindowSpan* down = <WindowSpan*>(scratch + job.spans[1])
    cdef WindowSpan* across = <WindowSpan*>(scratch + job.spans[2])
    cdef Py_ssize_t nd = find_spans(deep, &g.d, job.count_padding)
    cdef Py_ssize_t nh = find_spans(down, &g.h, job.count_padding)
    cdef Py_ssize_t nw = find_spans(across, &g.w, job.count_padding)
    cdef Py_ssize_t first = planes.start, end = planes.start + planes.size, last, count, i, plane
    cdef floating* values = <floating*>(scratch + job.values)
    cdef Group group
    group.offsets = <ptrdiff_t*>(scratch + job.offsets)
    while first < end:
        last = min(first + max(CHUNK_SIZE // g.volume, 1), end)
        if dx and not job.covered:
            memset(dx + first * g.volume, 0, (last - first) * g.volume * sizeof(floating))
        for i in range(nd * nh * nw):
            fill_group(&group, job, deep[i // (nh * nw)], down[i // nw % nh], across[i % nw])
            count = last - first
            if job.stacked and group.taps:
                group.h.outputs.size, count = group.h.outputs.size * count, 1
            for plane in range(first, first + count):
                if group.taps:
                    pool_group(job, &group, plane, x, y, dx, job.indices, values)
                else:
                    pool_singly(job, &group, plane, x, y, dx, job.indices)
        first = last


cdef void pool_rows(const void* context, Range tasks, floating* memory) noexcept nogil:
    """In a backward pass, a task is a row of dx, so no two threads add to the same element."""
    cdef const Job* job = <Job*>context
    cdef Py_ssize_t height = job.g.d.size if job.dx else job.g.d.out
    cdef Range rows
    while tasks.size:
        rows.start = tasks.start % height
        rows.size = min(tasks.size, height - rows.start)
        pool_band(job, tasks.start // height, rows, memory)
        tasks = Range(tasks.start + rows.size, tasks.size - rows.size)


cdef void pool_band(const Job* job, Py_ssize_t plane, Range rows, floating* memory) noexcept nogil:
    cdef const Geometry* g = &job.g
    cdef floating* dx = <floating*>job.dx
    cdef char* scratch = <char*>memory
    cdef WindowSpan* down = <WindowSpan*>(scratch + job.spans[1])
    cdef Py_ssize_t count = find_spans(down, &g.h, job.count_padding), z, i, top, cleared = 0
    cdef Py_ssize_t width = g.h.size * g.w.size, extent = reach(&g.d, 1), due
    cdef WindowSpan deep, across = WindowSpan(Range(0, g.w.out), Range(0, 1), 1)
    cdef Range own, outputs = rows
    cdef floating* band = NULL
    cdef Group group
    group.offsets = <ptrdiff_t*>(scratch + job.offsets)
    if dx:
        band, top = dx + plane * g.volume + rows.start * width, position(&g.d, 0, 0) - rows.start
        outputs = inside(top + extent - 1, g.d.stride, g.d.out, rows.size + extent - 1)
    for z in range(outputs.start, outputs.start + outputs.size):
        deep = span_at(&g.d, z, job.count_padding)
        own = Range(0, deep.taps.size)
        if dx:  # a row is cleared just before its first window, and so is still in cache
            top = position(&g.d, z, deep.taps.start) - rows.start
            own = inside(top, g.d.dilation, deep.taps.size, rows.size)
            due = max(min(top + extent, rows.size), cleared)
            if not job.covered:
                memset(band + cleared * width, 0, (due - cleared) * width * sizeof(floating))
            cleared = due
        for i in range(count if own.size else 0):
            fill_group(&group, job, deep, down[i], across)
            group.own = Range(own.start * down[i].taps.size, own.size * down[i].taps.size)
            pool_group(
                job, &group, plane, <floating*>job.x, <floating*>job.y, dx, job.indices,
                <floating*>(scratch + job.values),
            )
    if dx:
        memset(band + cleared * width, 0, (rows.size - cleared) * width * sizeof(floating))


cdef void fill_group(
    Group* group, const Job* job, WindowSpan d, WindowSpan h, WindowSpan w
) noexcept nogil:
    """A group gets no table, and 0 for its taps, if its windows are better taken one by one."""
    cdef const Geometry* g = &job.g
    cdef Py_ssize_t kz, ky, kx
    group.d, group.h, group.w, group.taps = d, h, w, 0
    group.divisor = <double>d.counted * h.counted * w.counted
    group.target = (d.outputs.start * g.h.out + h.outputs.start) * g.w.out + w.outputs.start
    group.source = position(&g.d, d.outputs.start, d.taps.start) * g.h.size
    group.source = (group.source + position(&g.h, h.outputs.start, h.taps.start)) * g.w.size
    group.source += position(&g.w, w.outputs.start, w.taps.start)
    if d.taps.size * h.taps.size * w.taps.size > job.most_taps:
        return
    if w.outputs.size == 1 and g.w.dilation == 1 and run_of(g, group) >= MANY_TAPS:
        return
    if (job.kind == MEAN or job.kind == MEAN_BACKWARD) and not (job.by_rows or job.stacked):
        if h.outputs.size * w.outputs.size <= FEW_WINDOWS:
            return
    for kz in range(d.taps.size):
        for ky in range(h.taps.size):
            for kx in range(w.taps.size):
                group.offsets[group.taps] = row_of(g, kz, ky) + kx * g.w.dilation
                group.taps += 1
    group.own = Range(0, group.taps)


cdef inline Py_ssize_t row_of(const Geometry* g, Py_ssize_t kz, Py_ssize_t ky) noexcept nogil:
    return (kz * g.d.dilation * g.h.size + ky * g.h.dilation) * g.w.size


cdef inline Py_ssize_t run_of(const Geometry* g, const Group* group) noexcept nogil:
    """How many taps follow each other evenly: one row's, or all rows' if they span the input."""
    if group.w.taps.size == g.w.size and g.h.dilation == 1 and g.w.dilation == 1:
        return group.w.taps.size * group.h.taps.size
    return group.w.taps.size


cdef void pool_group(
    const Job* job,
    const Group* group,
    Py_ssize_t plane,
    floating* x,
    floating* y,
    floating* dx,
    int64_t* indices,
    floating* values,
) noexcept nogil:
    cdef const Geometry* g = &job.g
    cdef Py_ssize_t rows = group.h.outputs.size, columns = group.w.outputs.size
    cdef Py_ssize_t row_step = g.h.stride * g.w.size, step = g.w.stride, width = g.w.out
    cdef Py_ssize_t origin = plane * g.volume, source, target, z, r, c, t, at
    cdef Spacing s = Spacing(<char*>values, NULL, columns, row_step, step, rows, columns)
    cdef Window window = Window(group.offsets, group.taps)
    cdef Py_ssize_t end = group.own.start + group.own.size
    cdef floating divisor = <floating>group.divisor
    for z in range(group.d.outputs.size):
        source = origin + group.source + z * g.d.stride * g.h.size * g.w.size
        target = plane * g.out_volume + group.target + z * g.h.out * width
        if job.kind == MEAN_BACKWARD:
            for r in range(rows):
                for c in range(columns):
                    values[r * columns + c] = y[target + r * width + c] / divisor
            for t in range(group.own.start, end):
                s.spaced = <char*>(dx + source + group.offsets[t])
                job.kernels.scatter_add(&s)
            continue
        s.spaced = <char*>(x + source)
        if job.kind == MAX or job.kind == MEAN:
            s.dense, s.dense_stride = <char*>(y + target), width
            if job.kind == MAX:
                job.kernels.window_max(&s, &window)
            elif job.by_rows and group.taps >= (MANY_TAPS if rows == 1 else MAX_WINDOW_TAPS):
                for r in range(rows):
                    long_mean(job, group, y + target + r * width, x + source + r * row_step)
            else:
                job.kernels.window_mean(&s, &window, group.divisor)
            continue
        if dx and job.by_rows:
            s.dense, s.dense_stride = <char*>(y + target), width
            job.kernels.window_credit(
                &s, &window, dx + source, group.own.start, end, not job.covered
            )
            continue
        if dx and job.in_pairs and group.w.taps.size == 2:
            s.dense, s.dense_stride = <char*>(y + target), width
            job.kernels.window_route(&s, &window, dx + source)
            continue
        job.kernels.window_argmax(&s, &window)
        for r in range(rows):
            for c in range(columns):
                at = source + r * row_step + c * step + group.offsets[<int>values[r * columns + c]]
                if dx:
                    dx[at] += y[target + r * width + c]
                else:
                    y[target + r * width + c], indices[target + r * width + c] = x[at], at - origin


cdef void long_mean(const Job* job, const Group* group, floating* y, floating* x) noexcept nogil:
    """One window's mean for all of the last axis, summed in float64."""
    cdef double totals[MAX_COLUMNS]
    cdef Py_ssize_t first = 0, count, c
    cdef Matrix taps
    while first < job.g.w.size:
        count = min(job.g.w.size - first, MAX_COLUMNS)
        taps = Matrix(<char*>(x + first), 0, group.offsets)
        sum_columns(job.kernels, totals, &taps, group.taps, count)
        for c in range(count):
            y[first + c] = <floating>(totals[c] / group.divisor)
        first += count


cdef void pool_singly(
    const Job* job,
    const Group* group,
    Py_ssize_t plane,
    floating* x,
    floating* y,
    floating* dx,
    int64_t* indices,
) noexcept nogil:
    cdef const Geometry* g = &job.g
    cdef Py_ssize_t origin = plane * g.volume, z, r, c, source, target, at
    for z in range(group.d.outputs.size):
        for r in range(group.h.outputs.size):
            for c in range(group.w.outputs.size):
                source = (z * g.d.stride * g.h.size + r * g.h.stride) * g.w.size + c * g.w.stride
                source += origin + group.source
                target = plane * g.out_volume + group.target + (z * g.h.out + r) * g.w.out + c
                if job.kind == MEAN:
                    y[target] = <floating>(window_sum(job, group, x + source) / group.divisor)
                elif job.kind == MEAN_BACKWARD:
                    window_add(g, group, dx + source, <floating>(y[target] / group.divisor))
                else:
                    at = source + window_argmax(job, group, x + source)
                    if dx:
                        dx[at] += y[target]
                    else:
                        y[target] = x[at]
                    if indices:
                        indices[target] = at - origin


cdef inline double window_sum(const Job* job, const Group* group, floating* x) noexcept nogil:
    cdef Py_ssize_t run = run_of(&job.g, group), kz, ky, at, i
    cdef double total = 0
    for kz in range(group.d.taps.size):
        for ky in range(group.h.taps.size if run == group.w.taps.size else 1):
            at = row_of(&job.g, kz, ky)
            if run >= MANY_TAPS:
                total += sum_line(job.kernels, x + at, 0, <floating*>NULL, 0, run)
            else:
                for i in range(at, at + run):
                    total += x[i]
    return total


cdef inline void window_add(
    const Geometry* g, const Group* group, floating* dx, floating value
) noexcept nogil:
    cdef Py_ssize_t run = run_of(g, group), kz, ky, i
    for kz in range(group.d.taps.size):
        for ky in range(group.h.taps.size if run == group.w.taps.size else 1):
            for i in range(row_of(g, kz, ky), row_of(g, kz, ky) + run):
                dx[i] += value


cdef inline Py_ssize_t window_argmax(
    const Job* job, const Group* group, floating* x
) noexcept nogil:
    """The first of equal maxima wins, and the last NaN."""
    cdef const Geometry* g = &job.g
    cdef Py_ssize_t run = run_of(g, group), winner = 0, kz, ky, kx, at, tap
    cdef double best = x[0], top
    for kz in range(group.d.taps.size):
        for ky in range(group.h.taps.size if run == group.w.taps.size else 1):
            at = row_of(g, kz, ky)
            if run >= MANY_TAPS and g.w.dilation == 1:
                top = job.kernels.extreme(x + at, run, False)
                if top > best:
                    best, winner = top, at + job.kernels.find(x + at, run, top)
                if top == top:
                    continue
            for kx in range(run):
                tap = at + kx * g.w.dilation
                if x[tap] > best or x[tap] != x[tap]:
                    best, winner = x[tap], tap
    return winner
