"""Max and average pooling, straight from the unpadded input.

Along each axis, the outputs fall into *spans* whose windows have the same taps inside the input:
one long span, and a few short ones at the borders. Three spans make a *box*, in which one table
of offsets serves every window, and the micro-kernels put one window in each lane.
"""

from cython cimport floating
from cython.parallel cimport prange
from libc.stdint cimport int64_t
from libc.string cimport memset

from .._geometry cimport Axis, Geometry, geometry_of, position, reach
from .._sums cimport sum_line
from ..runtime._engine cimport CHEAP_GRAIN, Engine, Scratch, borrow
from ..runtime._ranges cimport Range, address, inside, reserve, share
from ..simd._kernels cimport MAX_WINDOW_TAPS, Kernels, Spacing, Window

cdef enum:
    CHUNK_SIZE = 8192  # input elements that stay in cache while every box passes over them

cpdef enum:  # the kinds of pass
    MAX, MAX_INDICES, MAX_BACKWARD, MEAN, MEAN_BACKWARD

cdef struct Span:
    Range outputs, taps
    Py_ssize_t counted  # the taps that an average divides by

cdef struct Job:
    const Kernels* kernels
    Geometry g
    int kind
    bint count_padding
    bint in_pairs  # windows are two wide, and neither overlap nor leave a gap in a row
    bint covered  # each input also lies in a whole window, so backward writes them all
    bint stacked  # the windows of a plane go on evenly into the next
    Py_ssize_t[3] spans  # where each axis's spans lie in scratch memory
    Py_ssize_t values

cdef struct Box:
    Span d, h, w
    Py_ssize_t source, target  # of its first window, within a channel of x and of y
    Py_ssize_t taps
    double divisor
    ptrdiff_t offsets[MAX_WINDOW_TAPS]


def pool(
    Engine engine not None,
    floating[::1] out,
    const floating[::1] x,
    const floating[::1] dy,
    int64_t[::1] indices,
    int kind,
    tuple x_shape,
    tuple y_shape,
    window,
    bint count_padding=False,
):
    """One pass, with None for the tensors that it does not use."""
    if out.shape[0] == 0:
        return
    cdef Job job
    job.kernels, job.g = engine.kernels(sizeof(floating)), geometry_of(x_shape, y_shape, window)
    job.kind, job.count_padding = kind, count_padding
    job.in_pairs = job.g.w.kernel == 2 == job.g.w.stride and job.g.w.dilation == 1
    job.in_pairs = job.in_pairs and keeps_apart(&job.g.d) and keeps_apart(&job.g.h)
    job.covered = job.in_pairs and covers(&job.g.d) and covers(&job.g.h) and covers(&job.g.w)
    job.covered = job.covered and kind == MAX_BACKWARD and job.g.taps < 16
    job.stacked = job.g.d.size == job.g.d.out == 1 and covers(&job.g.h) and job.g.h.out > 1
    job.stacked = job.stacked and (kind == MAX or kind == MEAN or job.covered)
    cdef Py_ssize_t planes = job.g.batch * job.g.channels, size = 0, worker
    job.spans[0] = reserve(&size, most_spans(&job.g.d) * sizeof(Span))
    job.spans[1] = reserve(&size, most_spans(&job.g.h) * sizeof(Span))
    job.spans[2] = reserve(&size, most_spans(&job.g.w) * sizeof(Span))
    cdef Py_ssize_t values = 0 if kind == MAX or kind == MEAN else job.g.h.out * job.g.w.out
    job.values = reserve(&size, values * sizeof(floating))
    cdef double work = max(<double>job.g.out_volume * job.g.taps, job.g.volume)
    cdef int threads = min(engine.threads_for(planes * work, CHEAP_GRAIN), planes)
    cdef Scratch scratch = borrow(threads, size)
    cdef floating* inputs = address(x)
    cdef floating* outputs = address(out) if dy is None else address(dy)
    cdef floating* dx = NULL if dy is None else address(out)
    cdef int64_t* winners = NULL if indices is None else &indices[0]
    for worker in prange(threads, nogil=True, schedule="static", num_threads=threads):
        pool_planes(
            &job, inputs, outputs, dx, winners, share(planes, threads, worker), scratch.part(worker)
        )


def unpool(
    Engine engine not None,
    floating[::1] dx,
    const floating[::1] dy,
    const int64_t[::1] indices,
    Py_ssize_t planes,
):
    """The backward pass of max pooling, from its indices."""
    if planes == 0:
        return
    cdef Py_ssize_t volume = dx.shape[0] // planes, count = dy.shape[0] // planes, plane, i
    cdef int threads = engine.threads_for(dx.shape[0], CHEAP_GRAIN)
    cdef int64_t index
    for plane in prange(planes, nogil=True, schedule="static", num_threads=threads):
        memset(&dx[plane * volume], 0, volume * sizeof(floating))
        for i in range(plane * count, (plane + 1) * count):
            index = indices[i]
            if 0 <= index < volume:  # it was checked, but another thread can change it
                dx[plane * volume + index] += dy[i]


cdef inline bint keeps_apart(const Axis* axis) noexcept nogil:
    return axis.out == 1 or axis.stride > (axis.kernel - 1) * axis.dilation


cdef inline bint covers(const Axis* axis) noexcept nogil:
    """Whether each input lies in just one window, and no window in the padding."""
    cdef bint whole = axis.size == axis.out * axis.kernel == reach(axis, axis.out)
    return whole and axis.before == 0 and axis.dilation == 1


cdef inline Py_ssize_t most_spans(const Axis* axis) noexcept nogil:
    return min(axis.out, 3 * axis.kernel)


cdef Py_ssize_t find_spans(Span* spans, const Axis* axis, bint count_padding) noexcept nogil:
    cdef Py_ssize_t found = 0, o, start, counted
    cdef Range taps
    cdef Span* last = NULL
    for o in range(axis.out):
        start = position(axis, o, 0)
        taps = inside(start, axis.dilation, axis.kernel, axis.size)
        counted = min(axis.kernel, axis.size + axis.after - start) if count_padding else taps.size
        if (
            last and last.counted == counted
            and last.taps.start == taps.start and last.taps.size == taps.size
        ):
            last.outputs.size += 1
        else:
            last, found = spans + found, found + 1
            last[0] = Span(Range(o, 1), taps, counted)
    return found


cdef void pool_planes(
    const Job* job,
    floating* x,
    floating* y,
    floating* dx,
    int64_t* indices,
    Range planes,
    char* scratch,
) noexcept nogil:
    cdef const Geometry* g = &job.g
    cdef Span* deep = <Span*>(scratch + job.spans[0])
    cdef Span* down = <Span*>(scratch + job.spans[1])
    cdef Span* across = <Span*>(scratch + job.spans[2])
    cdef Py_ssize_t nd = find_spans(deep, &g.d, job.count_padding)
    cdef Py_ssize_t nh = find_spans(down, &g.h, job.count_padding)
    cdef Py_ssize_t nw = find_spans(across, &g.w, job.count_padding)
    cdef Py_ssize_t first = planes.start, end = planes.start + planes.size, last, count, i, plane
    cdef Box box
    while first < end:
        last = min(first + max(CHUNK_SIZE // g.volume, 1), end)
        if dx and not job.covered:
            memset(dx + first * g.volume, 0, (last - first) * g.volume * sizeof(floating))
        for i in range(nd * nh * nw):
            fill_box(&box, g, deep[i // (nh * nw)], down[i // nw % nh], across[i % nw])
            count = last - first
            if job.stacked and box.taps:
                box.h.outputs.size, count = box.h.outputs.size * count, 1
            for plane in range(first, first + count):
                if box.taps:
                    pool_box(job, &box, plane, x, y, dx, indices, <floating*>(scratch + job.values))
                else:
                    pool_singly(job, &box, plane, x, y, dx, indices)
        first = last


cdef void fill_box(Box* box, const Geometry* g, Span d, Span h, Span w) noexcept nogil:
    """A box gets no table, and 0 for its taps, if its windows are better taken one by one."""
    cdef Py_ssize_t kz, ky, kx
    box.d, box.h, box.w, box.taps = d, h, w, 0
    box.divisor = <double>d.counted * h.counted * w.counted
    box.target = (d.outputs.start * g.h.out + h.outputs.start) * g.w.out + w.outputs.start
    box.source = position(&g.d, d.outputs.start, d.taps.start) * g.h.size
    box.source = (box.source + position(&g.h, h.outputs.start, h.taps.start)) * g.w.size
    box.source += position(&g.w, w.outputs.start, w.taps.start)
    if d.taps.size * h.taps.size * w.taps.size > MAX_WINDOW_TAPS:
        return
    if w.outputs.size == 1 and g.w.dilation == 1 and run_of(g, box) >= 16:
        return
    for kz in range(d.taps.size):
        for ky in range(h.taps.size):
            for kx in range(w.taps.size):
                box.offsets[box.taps] = row_of(g, kz, ky) + kx * g.w.dilation
                box.taps += 1


cdef inline Py_ssize_t row_of(const Geometry* g, Py_ssize_t kz, Py_ssize_t ky) noexcept nogil:
    return (kz * g.d.dilation * g.h.size + ky * g.h.dilation) * g.w.size


cdef inline Py_ssize_t run_of(const Geometry* g, const Box* box) noexcept nogil:
    """How many taps follow each other evenly: one row's, or all rows' if they span the input."""
    if box.w.taps.size == g.w.size and g.h.dilation == 1 and g.w.dilation == 1:
        return box.w.taps.size * box.h.taps.size
    return box.w.taps.size


cdef void pool_box(
    const Job* job,
    const Box* box,
    Py_ssize_t plane,
    floating* x,
    floating* y,
    floating* dx,
    int64_t* indices,
    floating* values,
) noexcept nogil:
    cdef const Geometry* g = &job.g
    cdef Py_ssize_t rows = box.h.outputs.size, columns = box.w.outputs.size
    cdef Py_ssize_t row_step = g.h.stride * g.w.size, step = g.w.stride, width = g.w.out
    cdef Py_ssize_t origin = plane * g.volume, source, target, z, r, c, t, at
    cdef Spacing s = Spacing(<char*>values, NULL, columns, row_step, step, rows, columns)
    cdef Window window = Window(&box.offsets[0], box.taps)
    cdef floating divisor = <floating>box.divisor
    for z in range(box.d.outputs.size):
        source = origin + box.source + z * g.d.stride * g.h.size * g.w.size
        target = plane * g.out_volume + box.target + z * g.h.out * width
        if job.kind == MEAN_BACKWARD:
            for r in range(rows):
                for c in range(columns):
                    values[r * columns + c] = y[target + r * width + c] / divisor
            for t in range(box.taps):
                s.spaced = <char*>(dx + source + box.offsets[t])
                job.kernels.scatter_add(&s)
            continue
        s.spaced = <char*>(x + source)
        if job.kind == MAX or job.kind == MEAN:
            s.dense, s.dense_stride = <char*>(y + target), width
            if job.kind == MAX:
                job.kernels.window_max(&s, &window)
            else:
                job.kernels.window_mean(&s, &window, box.divisor)
            continue
        if dx and job.in_pairs and box.w.taps.size == 2:
            s.dense, s.dense_stride = <char*>(y + target), width
            job.kernels.window_route(&s, &window, dx + source)
            continue
        job.kernels.window_argmax(&s, &window)
        for r in range(rows):
            for c in range(columns):
                at = source + r * row_step + c * step + box.offsets[<int>values[r * columns + c]]
                if dx:
                    dx[at] += y[target + r * width + c]
                else:
                    y[target + r * width + c], indices[target + r * width + c] = x[at], at - origin


cdef void pool_singly(
    const Job* job,
    const Box* box,
    Py_ssize_t plane,
    floating* x,
    floating* y,
    floating* dx,
    int64_t* indices,
) noexcept nogil:
    cdef const Geometry* g = &job.g
    cdef Py_ssize_t origin = plane * g.volume, z, r, c, source, target, at
    for z in range(box.d.outputs.size):
        for r in range(box.h.outputs.size):
            for c in range(box.w.outputs.size):
                source = (z * g.d.stride * g.h.size + r * g.h.stride) * g.w.size + c * g.w.stride
                source += origin + box.source
                target = plane * g.out_volume + box.target + (z * g.h.out + r) * g.w.out + c
                if job.kind == MEAN:
                    y[target] = <floating>(window_sum(job, box, x + source) / box.divisor)
                elif job.kind == MEAN_BACKWARD:
                    window_add(g, box, dx + source, <floating>(y[target] / box.divisor))
                else:
                    at = source + window_argmax(g, box, x + source)
                    if dx:
                        dx[at] += y[target]
                    else:
                        y[target] = x[at]
                    if indices:
                        indices[target] = at - origin


cdef inline double window_sum(const Job* job, const Box* box, floating* x) noexcept nogil:
    cdef Py_ssize_t run = run_of(&job.g, box), kz, ky
    cdef double total = 0
    for kz in range(box.d.taps.size):
        for ky in range(box.h.taps.size if run == box.w.taps.size else 1):
            total += sum_line(job.kernels, x + row_of(&job.g, kz, ky), 0, <floating*>NULL, 0, run)
    return total


cdef inline void window_add(
    const Geometry* g, const Box* box, floating* dx, floating value
) noexcept nogil:
    cdef Py_ssize_t run = run_of(g, box), kz, ky, i
    for kz in range(box.d.taps.size):
        for ky in range(box.h.taps.size if run == box.w.taps.size else 1):
            for i in range(row_of(g, kz, ky), row_of(g, kz, ky) + run):
                dx[i] += value


cdef inline Py_ssize_t window_argmax(const Geometry* g, const Box* box, floating* x) noexcept nogil:
    cdef Py_ssize_t winner = 0, kz, ky, kx, at
    cdef floating best = x[0]
    for kz in range(box.d.taps.size):
        for ky in range(box.h.taps.size):
            for kx in range(box.w.taps.size):
                at = row_of(g, kz, ky) + kx * g.w.dilation
                if x[at] > best or x[at] != x[at]:
                    best, winner = x[at], at
    return winner
