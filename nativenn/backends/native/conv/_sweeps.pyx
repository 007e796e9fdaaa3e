"""How a convolution with channels last, or its input gradient, walks over its images.

The result falls into *cells*, and a *phase* is one place in a cell. In the forward pass, a cell
is one pixel. In the backward pass it is as large as the stride, and each phase meets only some of
the taps. A cell reads its source around `cell * step`, at an offset for each tap.

A patch of cells reads an input tile: a padded copy of some channels of what it sees. There, or in
the source itself if nothing is padded, a term lies at the sum of its cell's and its tap's offsets.
"""

from libc.string cimport memcpy, memset

from .._geometry cimport cuts_for
from ..runtime._ranges cimport ceil_div, inside, round_up
from ..simd._kernels cimport Spacing


cdef inline Py_ssize_t offset(const SweptAxis* line, Py_ssize_t tap) noexcept nogil:
    cdef Py_ssize_t forward = tap * line.axis.dilation - line.axis.before
    return (phase(line, tap) - forward) // line.axis.stride if line.backward else forward


cdef inline Py_ssize_t phase(const SweptAxis* line, Py_ssize_t tap) noexcept nogil:
    cdef Py_ssize_t stride = line.axis.stride if line.backward else 1
    return ((tap * line.axis.dilation - line.axis.before) % stride + stride) % stride


cdef SweptAxis line_of(Axis a, bint backward) noexcept:
    cdef SweptAxis line
    line.axis, line.backward = a, backward
    line.sources, line.targets = (a.out, a.size) if backward else (a.size, a.out)
    line.step, line.phases = 1 if backward else a.stride, min(a.stride, a.size) if backward else 1
    line.cells = ceil_div(line.targets, line.phases)
    line.nearest = min(offset(&line, 0), offset(&line, a.kernel - 1))
    line.farthest = max(offset(&line, 0), offset(&line, a.kernel - 1))
    return line


cdef Sweep sweep_of(const Kernels* kernels, const Geometry* g, bint backward) noexcept:
    """Start a sweep, which the caller completes with `cut` and `lay_out`."""
    cdef Sweep s
    s.kernels, s.h, s.w = kernels, line_of(g.h, backward), line_of(g.w, backward)
    s.channels, s.grid = g.out_channels if backward else g.channels, g[0]
    s.grid.h.out, s.grid.w.out, s.grid.out_volume = s.h.cells, s.w.cells, s.h.cells * s.w.cells
    return s


cdef void cut(Sweep* s, Py_ssize_t pixels, int parts) noexcept:
    """Make patches of at most `pixels` cells. If they are few, make a multiple of `parts`."""
    cdef Py_ssize_t columns = min(s.w.cells, max(pixels // min(s.h.cells, 4), 1))
    cdef Py_ssize_t rows = min(s.h.cells, max(pixels // columns, 1))
    cdef Py_ssize_t images = max(pixels // s.grid.out_volume, 1)
    s.cuts, s.pixels = cuts_for(&s.grid, images, rows, columns), images * rows * columns
    s.h.most, s.w.most = ceil_div(s.h.cells, s.cuts.rows), ceil_div(s.w.cells, s.cuts.columns)
    if s.cuts.patches % parts and s.cuts.patches < 8 * parts:
        if round_up(s.cuts.images, parts) <= s.grid.batch:
            s.cuts.images = round_up(s.cuts.images, parts)
        elif images == 1 or s.grid.batch == s.cuts.images:
            s.cuts.rows = min(round_up(s.cuts.rows, parts), s.h.cells)
            s.h.most = ceil_div(s.h.cells, s.cuts.rows)
        s.cuts.patches = s.cuts.images * s.cuts.rows * s.cuts.columns


cdef inline bint stays_inside(const SweptAxis* line) noexcept:
    return line.nearest >= 0 and (line.cells - 1) * line.step + line.farthest < line.sources


cdef inline void measure(SweptAxis* line) noexcept:
    cdef double span = (line.most - 1.0) * line.step + line.farthest - line.nearest + 1
    line.apart = span > line.most * line.axis.kernel
    line.extent = line.most * line.axis.kernel if line.apart else <Py_ssize_t>span


cdef void lay_out(Sweep* s, Py_ssize_t channels, bint in_place) noexcept:
    """Give tiles room for so many channels, unless `in_place` allows doing without them."""
    s.in_place = in_place and stays_inside(&s.h) and stays_inside(&s.w)
    if s.in_place:
        s.h.apart = s.w.apart = False
        s.column, s.h.extent, s.w.extent = s.channels, s.h.sources, s.w.sources
    else:
        measure(&s.h)
        measure(&s.w)
        s.column = channels
    s.row = s.w.extent * s.column
    s.image = s.h.extent * s.row
    s.size = 0 if s.in_place else max(s.pixels // s.grid.out_volume, 1) * s.image


cdef Py_ssize_t phase_of(const Sweep* s, Py_ssize_t tap) noexcept nogil:
    """A tap that only ever meets the padding gets the number after the last."""
    cdef Py_ssize_t y = phase(&s.h, tap // s.w.axis.kernel), x = phase(&s.w, tap % s.w.axis.kernel)
    return y * s.w.phases + x if y < s.h.phases and x < s.w.phases else s.h.phases * s.w.phases


cdef inline Py_ssize_t along(const SweptAxis* line, Py_ssize_t tap) noexcept nogil:
    return tap * line.most if line.apart else offset(line, tap) - line.nearest


cdef Py_ssize_t tap_in_tile(const Sweep* s, Py_ssize_t tap) noexcept nogil:
    cdef Py_ssize_t kernel = s.w.axis.kernel
    return along(&s.h, tap // kernel) * s.row + along(&s.w, tap % kernel) * s.column


cdef Py_ssize_t list_cells(
    const Sweep* s, const Patch* patch, Py_ssize_t phase, ptrdiff_t* sources, ptrdiff_t* targets,
    Py_ssize_t channels,
) noexcept nogil:
    """List the cells that have a phase: in the tile, and in a target of so many channels."""
    cdef Py_ssize_t top = patch.rows.start * s.h.phases + phase // s.w.phases
    cdef Py_ssize_t left = patch.columns.start * s.w.phases + phase % s.w.phases
    cdef Py_ssize_t rows = inside(top, s.h.phases, patch.rows.size, s.h.targets).size
    cdef Py_ssize_t columns = inside(left, s.w.phases, patch.columns.size, s.w.targets).size
    cdef Py_ssize_t down = s.row * (1 if s.h.apart else s.h.step)
    cdef Py_ssize_t across = s.column * (1 if s.w.apart else s.w.step), step = s.w.phases * channels
    cdef Py_ssize_t count = 0, image, y, x, source, target
    for image in range(patch.images.size):
        for y in range(rows):
            source = image * s.image + y * down
            target = (patch.images.start + image) * s.h.targets + top + y * s.h.phases
            target = (target * s.w.targets + left) * channels
            for x in range(columns):
                sources[count + x], targets[count + x] = source + x * across, target + x * step
            count += columns
    return count


cdef const char* tile_of(
    const Sweep* s, const Patch* patch, const char* source, Range channels, char* room
) noexcept nogil:
    cdef Py_ssize_t size = s.kernels.itemsize, width = s.w.sources * s.channels, image, i, y
    cdef Py_ssize_t top = patch.rows.start * s.h.step, left = patch.columns.start * s.w.step
    cdef char* to
    source += (patch.images.start * s.h.sources * width + channels.start) * size
    if s.in_place:
        return source + ((top + s.h.nearest) * s.row + (left + s.w.nearest) * s.column) * size
    for image in range(patch.images.size):
        for i in range(s.h.extent):
            to, y = room + (image * s.image + i * s.row) * size, top + s.h.nearest + i
            if s.h.apart:
                y = top + i % s.h.most * s.h.step + offset(&s.h, i // s.h.most)
            if 0 <= y < s.h.sources:
                copy_row(s, to, source + (image * s.h.sources + y) * width * size, left, channels)
            else:
                memset(to, 0, s.row * size)
    return room


cdef void copy_row(
    const Sweep* s, char* to, const char* row, Py_ssize_t left, Range channels
) noexcept nogil:
    cdef const SweptAxis* w = &s.w
    cdef Py_ssize_t size = s.kernels.itemsize, pixel = s.column * size, run, start, end
    cdef Py_ssize_t length = w.most if w.apart else w.extent, step = w.step if w.apart else 1
    cdef Spacing copy = Spacing(NULL, NULL, s.column, step * s.channels, 1, 0, channels.size)
    cdef Range seen
    for run in range(w.axis.kernel if w.apart else 1):
        start = left + (offset(w, run) if w.apart else w.nearest)
        seen = inside(start, step, length, w.sources)
        end = seen.start + seen.size
        memset(to, 0, seen.start * pixel)
        if seen.size:
            copy.dense, copy.rows = to + seen.start * pixel, seen.size
            copy.spaced = <char*>row + (start + seen.start * step) * s.channels * size
            if copy.columns == copy.dense_stride == copy.spaced_stride:
                memcpy(copy.dense, copy.spaced, seen.size * pixel)
            else:
                s.kernels.gather(&copy)
        memset(to + end * pixel, 0, (length - end) * pixel)
        to += length * pixel
