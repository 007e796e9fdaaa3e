"""A *bundle* is a vector's worth of channels, transposed so that each has one lane.

A bundle's input goes into one box (see _boxes.pyx), with a vector at each position. A *region* is
a patch's place in any image, and one set of tables serves all of a region's bundles.
"""

from libc.string cimport memset

from .._geometry cimport patch_at
from ..runtime._engine cimport PRODUCT_GRAIN, borrow, spread
from ..runtime._ranges cimport ceil_div, reserve
from ..simd._kernels cimport THIN_TILE_ROWS, Matrix
from ._boxes cimport boxes_for, interior_of, list_pixels, move_outputs

cdef enum:
    BOX_BYTES = 128 << 10  # roughly. Long runs of each channel stream best


cdef bint is_depthwise(const Operands* at, const Geometry* g) noexcept:
    cdef bint fills_lanes = 2 * g.channels >= max(at.kernels.lanes, 4)
    return at.groups == g.channels == g.out_channels and fills_lanes and g.taps <= MAX_TAPS


cdef double phases_of(const Geometry* g) noexcept nogil:
    return <double>g.d.stride * g.h.stride * g.w.stride


cdef Py_ssize_t region_pixels(const Operands* at, const Geometry* g) noexcept:
    return max(<Py_ssize_t>(BOX_BYTES / (phases_of(g) * at.kernels.lanes * at.kernels.itemsize)), 1)


cdef Bundles bundles_for(
    const Operands* at, const Geometry* g, Py_ssize_t pixels, Py_ssize_t outputs
) noexcept:
    """For regions of at most so many pixels, each of which has so many `outputs`."""
    cdef Py_ssize_t lanes = at.kernels.lanes, size = at.kernels.itemsize, total = 0
    cdef Bundles b
    b.at, b.boxes = at[0], boxes_for(g, pixels, True, lanes)
    b.count, b.regions = ceil_div(g.channels, lanes), b.boxes.cuts.patches // g.batch
    pixels = b.boxes.pixels
    b.box = reserve(&total, b.boxes.size * size)
    b.places = reserve(&total, b.boxes.plane // lanes * sizeof(ptrdiff_t))
    b.pixels = reserve(&total, (pixels + THIN_TILE_ROWS) * sizeof(ptrdiff_t))
    b.taps = reserve(&total, (g.taps + THIN_TILE_ROWS) * sizeof(ptrdiff_t))
    b.outputs = reserve(&total, (pixels * outputs + THIN_TILE_ROWS) * lanes * size)
    b.weights = reserve(&total, (g.taps + THIN_TILE_ROWS) * lanes * size)
    b.scratch_bytes = total
    return b


cdef int run(
    Engine engine, Worker worker, const Bundles* job, Py_ssize_t tasks, const Geometry* g
) except -1:
    """`job` may be the first member of a larger struct, which the worker knows of."""
    cdef double work = <double>g.batch * g.channels * (<double>g.out_volume * g.taps + 8 * g.volume)
    cdef int threads = min(engine.threads_for(work, PRODUCT_GRAIN), tasks)
    spread(worker, job, tasks, threads, borrow(threads, job.scratch_bytes))
    return 0


cdef Region enter(const Bundles* bundles, Py_ssize_t index, char* scratch) noexcept nogil:
    """Clear the box and list the pixels. The caller lists the taps."""
    cdef const Boxes* b = &bundles.boxes
    cdef Patch patch = patch_at(&b.g, &b.cuts, index)
    cdef Interior seen = interior_of(b, &patch)
    cdef ptrdiff_t* places = <ptrdiff_t*>(scratch + bundles.places)
    cdef ptrdiff_t* pixels = <ptrdiff_t*>(scratch + bundles.pixels)
    cdef ptrdiff_t* taps = <ptrdiff_t*>(scratch + bundles.taps)
    cdef Py_ssize_t y, x
    memset(scratch + bundles.box, 0, b.size * bundles.at.kernels.itemsize)
    for y in range(seen.down.size):
        for x in range(seen.across.size):
            places[y * seen.across.size + x] = y * b.row + x * b.column
    list_pixels(b, &patch, pixels)
    cdef Panel panel = Panel(
        scratch + bundles.box, scratch + bundles.weights, scratch + bundles.outputs, pixels, taps,
        patch.pixels, b.g.taps, 1, NULL, False, bundles.at.relu,
    )
    return Region(bundles, scratch, patch, seen, panel)


cdef Range bundle_at(const Bundles* bundles, Py_ssize_t index) noexcept nogil:
    cdef Py_ssize_t lanes = bundles.at.kernels.lanes
    return Range(index * lanes, min(lanes, bundles.boxes.g.channels - index * lanes))


cdef void load_box(const Region* r, Py_ssize_t image, Range channels) noexcept nogil:
    cdef const Boxes* b = &r.bundles.boxes
    cdef const Operands* at = &r.bundles.at
    cdef const Interior* seen = &r.interior
    cdef Py_ssize_t size = at.kernels.itemsize, width = b.g.w.size, z, y
    cdef Py_ssize_t first = (image * b.g.channels + channels.start) * b.g.volume + seen.source
    cdef Py_ssize_t rows = seen.down.size if seen.across.size == width else 1  # at a time
    cdef Matrix x = Matrix(NULL, b.g.volume, NULL)
    cdef Matrix box = Matrix(NULL, 0, <ptrdiff_t*>(r.scratch + r.bundles.places))
    for z in range(seen.deep.size):
        for y in range(seen.down.size // rows):
            x.data = at.x + (first + (z * b.g.h.size + y) * width) * size
            box.data = <char*>r.panel.a + (seen.target + z * b.plane + y * b.row) * size
            at.kernels.transpose(&box, &x, channels.size, rows * seen.across.size, 0)


cdef void load_weights(const Region* r, Range channels, const ptrdiff_t* order) noexcept nogil:
    """`order` says where each tap's vector goes, if they do not just follow each other."""
    cdef const Operands* at = &r.bundles.at
    cdef Py_ssize_t taps = r.bundles.boxes.g.taps, size = at.kernels.itemsize
    cdef Matrix w = Matrix(at.w + channels.start * taps * size, taps, NULL)
    cdef Matrix vectors = Matrix(r.scratch + r.bundles.weights, at.kernels.lanes, order)
    if channels.size < at.kernels.lanes:  # idle lanes could hold subnormal numbers, which are slow
        memset(vectors.data, 0, taps * at.kernels.lanes * size)
    at.kernels.transpose(&vectors, &w, channels.size, taps, 0)


cdef void move_pixels(
    const Region* r, Py_ssize_t image, Range channels, bint inward
) noexcept nogil:
    """Fill the panel's c from y (`inward`), or y from it."""
    cdef Patch patch = r.patch
    cdef Matrix pixels = Matrix(r.panel.c, r.bundles.at.kernels.lanes, NULL)
    if inward and channels.size < pixels.stride:
        memset(pixels.data, 0, patch.pixels * pixels.stride * r.bundles.at.kernels.itemsize)
    patch.images.start = image
    move_outputs(&r.bundles.boxes.g, &r.bundles.at, &patch, channels, pixels, inward)
