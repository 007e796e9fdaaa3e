"""A *channel block* is a vector's worth of channels, transposed so that each has one lane.

A block's input goes into one input tile (see _input_tiles.pyx), with a vector at each position. A
*region* is a patch's place in any image, and one set of tables serves all of a region's blocks.
"""

from libc.string cimport memset

from .._geometry cimport patch_at
from ..runtime._engine cimport PRODUCT_GRAIN
from ..runtime._ranges cimport ceil_div, reserve
from ..runtime._scratch cimport scratch_for
from ..runtime._thread_pool cimport parallel_for
from ..simd._kernels cimport Matrix
from ._input_tiles cimport MAX_TAPS, input_tiles_for, interior_of, list_pixels, move_outputs
from ._panels cimport blank_panel

cdef enum:
    TILE_BYTES = 128 << 10  # roughly. Long runs of each channel stream best


cdef bint is_depthwise(const Operands* at, const Geometry* g) noexcept:
    cdef bint fills_lanes = 2 * g.channels >= max(at.kernels.lanes, 4)
    return at.groups == g.channels == g.out_channels and fills_lanes and g.taps <= MAX_TAPS


cdef double phases_of(const Geometry* g) noexcept nogil:
    return <double>g.d.stride * g.h.stride * g.w.stride


cdef Py_ssize_t region_pixels(const Operands* at, const Geometry* g) noexcept:
    cdef double pixel_bytes = phases_of(g) * at.kernels.lanes * at.kernels.itemsize
    return max(<Py_ssize_t>(TILE_BYTES / pixel_bytes), 1)


cdef ChannelBlocks channel_blocks_for(
    const Operands* at, const Geometry* g, Py_ssize_t pixels, Py_ssize_t outputs
) noexcept:
    """Lay out blocks for regions of at most `pixels` pixels, with `outputs` results for each."""
    cdef Py_ssize_t lanes = at.kernels.lanes, size = at.kernels.itemsize, total = 0
    cdef ChannelBlocks b
    b.at, b.tiles = at[0], input_tiles_for(g, pixels, True, lanes)
    b.count, b.regions = ceil_div(g.channels, lanes), b.tiles.cuts.patches // g.batch
    pixels = b.tiles.pixels
    b.tile = reserve(&total, b.tiles.size * size)
    b.places = reserve(&total, b.tiles.plane // lanes * sizeof(ptrdiff_t))
    b.pixels = reserve(&total, pixels * sizeof(ptrdiff_t))
    b.outputs = reserve(&total, pixels * outputs * lanes * size)
    b.weights = reserve(&total, g.taps * lanes * size)
    b.scratch_bytes = total
    return b


cdef int run(
    Engine engine, Body body, const ChannelBlocks* job, Py_ssize_t tasks, const Geometry* g
) except -1:
    """Run `body`, which may cast `job` to a larger struct whose first member it is."""
    cdef double work = <double>g.batch * g.channels * (<double>g.out_volume * g.taps + 8 * g.volume)
    cdef int threads = min(engine.threads_for(work, PRODUCT_GRAIN), tasks)
    parallel_for(body, job, tasks, threads, scratch_for(threads, job.scratch_bytes))
    return 0


cdef Region enter(
    const ChannelBlocks* blocks, Py_ssize_t index, const ptrdiff_t* taps, char* scratch
) noexcept nogil:
    """Clear the tile and list the pixels. `taps` says where each lies from a pixel."""
    cdef const InputTiles* b = &blocks.tiles
    cdef Patch patch = patch_at(&b.g, &b.cuts, index)
    cdef Interior seen = interior_of(b, &patch)
    cdef ptrdiff_t* places = <ptrdiff_t*>(scratch + blocks.places)
    cdef ptrdiff_t* pixels = <ptrdiff_t*>(scratch + blocks.pixels)
    cdef Py_ssize_t y, x
    memset(scratch + blocks.tile, 0, b.size * blocks.at.kernels.itemsize)
    for y in range(seen.down.size):
        for x in range(seen.across.size):
            places[y * seen.across.size + x] = y * b.row + x * b.column
    list_pixels(b, &patch, pixels)
    cdef Panel panel = blank_panel()
    panel.a, panel.b = scratch + blocks.tile, scratch + blocks.weights
    panel.rows, panel.terms, panel.count, panel.depth = pixels, taps, patch.pixels, b.g.taps
    panel.columns = panel.b_step = panel.b_block = panel.c.stride = blocks.at.kernels.lanes
    panel.c.data, panel.finish = scratch + blocks.outputs, blocks.at.finish
    return Region(blocks, scratch, patch, seen, panel)


cdef Range channels_at(const ChannelBlocks* blocks, Py_ssize_t index) noexcept nogil:
    cdef Py_ssize_t lanes = blocks.at.kernels.lanes
    return Range(index * lanes, min(lanes, blocks.tiles.g.channels - index * lanes))


cdef void load_tile(const Region* r, Py_ssize_t image, Range channels) noexcept nogil:
    cdef const InputTiles* b = &r.blocks.tiles
    cdef const Operands* at = &r.blocks.at
    cdef const Interior* seen = &r.interior
    cdef Py_ssize_t size = at.kernels.itemsize, width = b.g.w.size, z, y
    cdef Py_ssize_t first = (image * b.g.channels + channels.start) * b.g.volume + seen.source
    cdef Py_ssize_t rows = seen.down.size if seen.across.size == width else 1  # at a time
    cdef Matrix x = Matrix(NULL, b.g.volume, NULL)
    cdef Matrix tile = Matrix(NULL, 0, <ptrdiff_t*>(r.scratch + r.blocks.places))
    for z in range(seen.deep.size):
        for y in range(seen.down.size // rows):
            x.data = at.x + (first + (z * b.g.h.size + y) * width) * size
            tile.data = <char*>r.panel.a + (seen.target + z * b.plane + y * b.row) * size
            at.kernels.transpose(&tile, &x, channels.size, rows * seen.across.size, 0)


cdef void load_weights(const Region* r, Range channels, const ptrdiff_t* order) noexcept nogil:
    """`order` says where each tap's vector goes, if they do not just follow each other."""
    cdef const Operands* at = &r.blocks.at
    cdef Py_ssize_t taps = r.blocks.tiles.g.taps, size = at.kernels.itemsize
    cdef Matrix w = Matrix(at.w + channels.start * taps * size, taps, NULL)
    cdef Matrix vectors = Matrix(r.scratch + r.blocks.weights, at.kernels.lanes, order)
    if channels.size < at.kernels.lanes:  # idle lanes could hold subnormal numbers, which are slow
        memset(vectors.data, 0, taps * at.kernels.lanes * size)
    at.kernels.transpose(&vectors, &w, channels.size, taps, 0)


cdef void move_pixels(
    const Region* r, Py_ssize_t image, Range channels, bint inward
) noexcept nogil:
    """Fill the panel's c from y (`inward`), or y from it."""
    cdef Patch patch = r.patch
    cdef Matrix pixels = r.panel.c
    if inward and channels.size < pixels.stride:
        memset(pixels.data, 0, patch.pixels * pixels.stride * r.blocks.at.kernels.itemsize)
    patch.images.start = image
    move_outputs(&r.blocks.tiles.g, &r.blocks.at, &patch, channels, pixels, inward)
