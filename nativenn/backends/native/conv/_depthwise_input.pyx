"""The input gradient of depthwise convolution, with any stride.

The padded input falls into *cells* as large as the stride, and a *phase* is one place in a cell.
Only some of the taps ever meet each phase, so each is a convolution of dy with those taps alone.
"""

from .._geometry cimport Axis
from ..runtime._ranges cimport Range, ceil_div, reserve
from ..simd._kernels cimport Matrix, Panel
from ._channel_blocks cimport (
    ChannelBlocks, Region, channel_blocks_for, channels_at, enter, is_depthwise, load_tile,
    load_weights, phases_of, region_pixels, run,
)
from ._input_tiles cimport MAX_TAPS, InputTiles, Interior, input_tiles_for, interior_of, is_compact

cdef enum:
    MAX_PHASES = 64

cdef struct Job:
    ChannelBlocks blocks  # these slide over dy, with one pixel for each cell
    Py_ssize_t sources  # in scratch memory
    InputTiles cells  # of dx
    Py_ssize_t ends[MAX_PHASES]  # of each phase's taps, which are sorted by phase
    ptrdiff_t terms[MAX_TAPS]
    ptrdiff_t order[MAX_TAPS]


cdef bint try_backward_input(Engine engine, const Operands* at, const Geometry* g) except -1:
    """Run the pass if this method suits the convolution, and return whether it did."""
    if not (is_depthwise(at, g) and phases_of(g) <= MAX_PHASES):
        return False
    cdef Geometry back = over_cells(g)
    cdef Py_ssize_t pixels = region_pixels(at, g)
    if not is_compact(&back, pixels):
        return False
    cdef Geometry cells = as_cells(g, &back)
    cdef Operands swapped = at[0]
    cdef Job job
    swapped.x, swapped.y = at.y, at.x
    job.blocks = channel_blocks_for(&swapped, &back, pixels, cells.taps)
    job.cells = input_tiles_for(&cells, pixels, True, 1)
    job.sources = reserve(&job.blocks.scratch_bytes, job.cells.plane * sizeof(ptrdiff_t))
    sort_taps(&job, g)
    run(engine, slide, &job.blocks, g.batch * job.blocks.count, g)
    return True


cdef inline Axis axis_over_cells(const Axis* a) noexcept:
    cdef Py_ssize_t overlap = (a.kernel - 1) * a.dilation // a.stride
    cdef Py_ssize_t cells = ceil_div(a.size + a.before % a.stride, a.stride)
    return Axis(a.out, cells, overlap + 1, 1, overlap - a.before // a.stride, 0, 1)


cdef Geometry over_cells(const Geometry* g) noexcept:
    """The window on dy that the taps of all phases together span."""
    cdef Axis d = axis_over_cells(&g.d), h = axis_over_cells(&g.h), w = axis_over_cells(&g.w)
    return Geometry(
        g.batch, g.channels, g.channels, d, h, w, g.out_volume, d.out * h.out * w.out, g.taps
    )


cdef inline Axis axis_as_cells(const Axis* a, Py_ssize_t cells) noexcept:
    return Axis(a.size, cells, a.stride, a.stride, a.before % a.stride, 0, 1)


cdef Geometry as_cells(const Geometry* g, const Geometry* back) noexcept:
    """The cells as windows on dx, with one tap for each phase."""
    return Geometry(
        g.batch, g.channels, g.channels,
        axis_as_cells(&g.d, back.d.out), axis_as_cells(&g.h, back.h.out),
        axis_as_cells(&g.w, back.w.out), g.volume, back.out_volume, <Py_ssize_t>phases_of(g),
    )


cdef void sort_taps(Job* job, const Geometry* g) noexcept:
    cdef const InputTiles* b = &job.blocks.tiles
    cdef Py_ssize_t done = 0, phase, met, tap, z, y, x
    for phase in range(job.cells.g.taps):
        for tap in range(g.taps):
            z = tap // (g.h.kernel * g.w.kernel) * g.d.dilation
            y = tap // g.w.kernel % g.h.kernel * g.h.dilation
            x = tap % g.w.kernel * g.w.dilation
            met = (z % g.d.stride * g.h.stride + y % g.h.stride) * g.w.stride + x % g.w.stride
            if met == phase:
                job.order[tap] = done * b.column
                job.terms[done] = (
                    (b.g.d.kernel - 1 - z // g.d.stride) * b.plane
                    + (b.g.h.kernel - 1 - y // g.h.stride) * b.row
                    + (b.g.w.kernel - 1 - x // g.w.stride) * b.column
                )
                done += 1
        job.ends[phase] = done


cdef void slide(const void* context, Range tasks, char* scratch) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef Py_ssize_t vector = job.blocks.at.kernels.lanes * job.blocks.at.kernels.itemsize
    cdef Py_ssize_t index, task, image, phase, done
    cdef Region r
    cdef Interior filled
    cdef Range channels
    cdef Panel p
    for index in range(job.blocks.regions):
        r = enter(&job.blocks, index, &job.terms[0], scratch)
        filled, p = interior_of(&job.cells, &r.patch), r.panel
        list_sources(job, &r, &filled)
        for task in range(tasks.start, tasks.start + tasks.size):
            image, done = task // job.blocks.count, 0
            channels = channels_at(&job.blocks, task % job.blocks.count)
            load_weights(&r, channels, &job.order[0])
            load_tile(&r, image, channels)
            for phase in range(job.cells.g.taps):
                p.b, p.c.data = r.panel.b + done * vector, r.panel.c.data + phase * p.count * vector
                p.terms, p.depth = r.panel.terms + done, job.ends[phase] - done
                done += p.depth
                job.blocks.at.kernels.lanewise(&p)
            store_phases(job, &r, &filled, image, channels)


cdef void list_sources(const Job* job, const Region* r, const Interior* filled) noexcept nogil:
    """Where each element of a plane of dx lies among the sums, which go phase after phase."""
    cdef const Geometry* g = &job.cells.g
    cdef ptrdiff_t* sources = <ptrdiff_t*>(r.scratch + job.sources)
    cdef Py_ssize_t lanes = job.blocks.at.kernels.lanes, width = filled.across.size, y, x, start
    cdef ptrdiff_t* row
    for x in range(width):
        start = filled.across.start + x
        sources[x] = (start % g.w.stride * r.patch.pixels + start // g.w.stride) * lanes
    for y in range(filled.down.size - 1, -1, -1):
        row, start = sources + y * width, filled.down.start + y
        start = (
            start % g.h.stride * g.w.stride * r.patch.pixels
            + start // g.h.stride * r.patch.columns.size
        )
        for x in range(width):
            row[x] = sources[x] + start * lanes


cdef void store_phases(
    const Job* job, const Region* r, const Interior* filled, Py_ssize_t image, Range channels
) noexcept nogil:
    cdef const Geometry* g = &job.cells.g
    cdef const Operands* at = &job.blocks.at
    cdef Py_ssize_t size = at.kernels.itemsize, width = filled.across.size, z, y, depth, start
    cdef Py_ssize_t first = (image * g.channels + channels.start) * g.volume + filled.source
    cdef Py_ssize_t rows = filled.down.size if width == g.w.size else 1  # at a time
    cdef Matrix dx = Matrix(NULL, g.volume, NULL), sums = Matrix(NULL, 0, NULL)
    for z in range(filled.deep.size):
        depth = filled.deep.start + z
        start = depth % g.d.stride * g.h.stride * g.w.stride * r.patch.pixels
        start += depth // g.d.stride * r.patch.rows.size * r.patch.columns.size
        sums.data = r.panel.c.data + start * at.kernels.lanes * size
        for y in range(filled.down.size // rows):
            sums.offsets = <ptrdiff_t*>(r.scratch + job.sources) + y * width
            dx.data = at.y + (first + (z * g.h.size + y) * g.w.size) * size
            at.kernels.transpose(&dx, &sums, rows * width, channels.size, 0)
