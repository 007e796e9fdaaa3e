"""Depthwise convolution. With one filter per channel there is no matrix to multiply.

A *bundle* of channels is transposed into a box (see _boxes.pyx) with one channel in each lane, so
that neither a stride nor a small image leaves lanes idle.
"""

from cython cimport floating
from libc.string cimport memcpy, memset

from ._boxes cimport (
    Boxes, Interior, boxes_for, interior_of, is_compact, list_pixels, list_terms, move_outputs
)
from ._engine cimport PRODUCT_GRAIN, Worker, borrow, spread
from ._geometry cimport Patch, patch_at
from ._kernels cimport THIN_TILE_ROWS, Matrix, Panel
from ._ranges cimport Range, ceil_div, reserve

cdef enum:
    MAX_TAPS = 512
    BOX_BYTES = 128 << 10  # roughly. Long runs of each channel stream best
    SUMMED_PIXELS = 512  # that go into one sum, so that a filter gradient does not drift

cdef struct Job:
    Operands at
    Boxes boxes
    Py_ssize_t bundles, regions  # a region is a patch's place in any image
    bint flipped
    Py_ssize_t box, places, pixels, taps, outputs, weights, bias, totals  # in scratch memory

cdef struct Region:
    const Job* job
    char* scratch
    Interior interior
    Patch patch  # in the first image
    Panel panel  # sums each pixel's taps


cdef bint suits(const Operands* at, const Geometry* g) noexcept:
    return (
        at.groups == g.channels == g.out_channels
        and 2 * g.channels >= max(at.kernels.lanes, 4)
        and g.taps <= MAX_TAPS
        and is_compact(g, patch_pixels(at, g))
    )


cdef Py_ssize_t patch_pixels(const Operands* at, const Geometry* g) noexcept:
    cdef double each = <double>g.d.stride * g.h.stride * g.w.stride * at.kernels.lanes
    return max(<Py_ssize_t>(BOX_BYTES / (each * at.kernels.itemsize)), 1)


cdef int forward(Engine engine, const Operands* at, const Geometry* g, bint flipped) except -1:
    return run(engine, at, g, slide, flipped)


cdef int backward_input(Engine engine, const Operands* at, const Geometry* g) except -1:
    return run(engine, at, g, spill, False)


cdef int backward_filter(Engine engine, const Operands* at, const Geometry* g) except -1:
    return run(engine, at, g, correlate, False)


cdef int run(
    Engine engine, const Operands* at, const Geometry* g, Worker worker, bint flipped
) except -1:
    """A task is one bundle: of one image, or of them all for the filter gradient."""
    cdef Py_ssize_t lanes = at.kernels.lanes, vector = lanes * at.kernels.itemsize, total = 0
    cdef Job job
    job.at, job.flipped, job.boxes = at[0], flipped, boxes_for(g, patch_pixels(at, g), 1, lanes)
    job.bundles, job.regions = ceil_div(g.channels, lanes), job.boxes.cuts.patches // g.batch
    cdef Py_ssize_t pixels = job.boxes.largest.pixels + THIN_TILE_ROWS
    cdef Py_ssize_t taps = g.taps + THIN_TILE_ROWS, tasks = job.bundles * g.batch
    job.box = reserve(&total, job.boxes.size * at.kernels.itemsize)
    job.places = reserve(&total, job.boxes.plane // lanes * sizeof(ptrdiff_t))
    job.pixels = reserve(&total, pixels * sizeof(ptrdiff_t))
    job.taps = reserve(&total, taps * sizeof(ptrdiff_t))
    job.outputs = reserve(&total, pixels * vector)
    job.weights = reserve(&total, taps * vector)
    job.bias = reserve(&total, vector)
    if worker == correlate:
        tasks = job.bundles
        job.totals = reserve(&total, tasks * g.taps * lanes * sizeof(double))
    cdef double work = <double>g.batch * g.channels * (g.out_volume * g.taps + 8.0 * g.volume)
    cdef int threads = min(engine.threads_for(work, PRODUCT_GRAIN), tasks)
    spread(worker, &job, tasks, threads, borrow(threads, total))
    return 0


cdef Region enter(const Job* job, Py_ssize_t index, char* scratch) noexcept nogil:
    """Clear the box, and fill in the tables that serve all bundles of all images."""
    cdef const Boxes* b = &job.boxes
    cdef Patch patch = patch_at(&b.g, &b.cuts, index)
    cdef Interior interior = interior_of(b, &patch)
    cdef ptrdiff_t* places = <ptrdiff_t*>(scratch + job.places)
    cdef ptrdiff_t* pixels = <ptrdiff_t*>(scratch + job.pixels)
    cdef ptrdiff_t* taps = <ptrdiff_t*>(scratch + job.taps)
    cdef Py_ssize_t y, x
    # Lanes past the last channel must not hold subnormal numbers, which are slow.
    memset(scratch, 0, job.bias + job.at.kernels.lanes * job.at.kernels.itemsize)
    for y in range(interior.rows):
        for x in range(interior.columns):
            places[y * interior.columns + x] = y * b.row + x * b.column
    list_pixels(b, &patch, pixels)
    list_terms(b, 1, taps, job.flipped)
    cdef Panel panel = Panel(
        scratch + job.box, scratch + job.weights, scratch + job.outputs, pixels, taps,
        patch.pixels, b.g.taps, 1, NULL, False, job.at.relu,
    )
    return Region(job, scratch, interior, patch, panel)


cdef inline Range bundle_at(const Job* job, Py_ssize_t bundle) noexcept nogil:
    cdef Py_ssize_t lanes = job.at.kernels.lanes
    return Range(bundle * lanes, min(lanes, job.boxes.g.channels - bundle * lanes))


cdef void move_inputs(
    const Region* r, Py_ssize_t image, Range channels, bint inward, double beta
) noexcept nogil:
    """Fill the box from x (`inward`), or set x to the box plus `beta` times x."""
    cdef const Boxes* b = &r.job.boxes
    cdef const Operands* at = &r.job.at
    cdef Py_ssize_t size = at.kernels.itemsize, width = b.g.w.size, z, y, source, target
    cdef Py_ssize_t first = (image * b.g.channels + channels.start) * b.g.volume + r.interior.source
    cdef Py_ssize_t rows = r.interior.rows if r.interior.columns == width else 1  # at a time
    cdef Matrix x = Matrix(NULL, b.g.volume, NULL)
    cdef Matrix box = Matrix(NULL, 0, <ptrdiff_t*>(r.scratch + r.job.places))
    for z in range(r.interior.depths):
        for y in range(r.interior.rows // rows):
            source = first + (z * b.g.h.size + y) * width
            target = r.interior.target + z * b.plane + y * b.row
            x.data, box.data = at.x + source * size, <char*>r.panel.a + target * size
            if inward:
                at.kernels.transpose(&box, &x, channels.size, rows * r.interior.columns, 0)
            else:
                at.kernels.transpose(&x, &box, rows * r.interior.columns, channels.size, beta)


cdef inline void move_pixels(
    const Region* r, Py_ssize_t image, Range channels, bint inward
) noexcept nogil:
    cdef Patch patch = r.patch
    cdef Matrix pixels = Matrix(r.panel.c, r.job.at.kernels.lanes, NULL)
    patch.images.start = image
    move_outputs(&r.job.boxes.g, &r.job.at, &patch, channels, pixels, inward)


cdef void load_weights(const Region* r, Range channels) noexcept nogil:
    cdef const Operands* at = &r.job.at
    cdef Py_ssize_t taps = r.panel.depth
    cdef Matrix w = Matrix(at.w + channels.start * taps * at.kernels.itemsize, taps, NULL)
    cdef Matrix vectors = Matrix(<char*>r.panel.b, at.kernels.lanes, NULL)
    at.kernels.transpose(&vectors, &w, channels.size, taps, 0)


cdef void slide(const void* context, Range tasks, char* scratch) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef Py_ssize_t size = job.at.kernels.itemsize, index, task
    cdef Region r
    cdef Range channels
    for index in range(job.regions):
        r = enter(job, index, scratch)
        for task in range(tasks.start, tasks.start + tasks.size):
            channels = bundle_at(job, task % job.bundles)
            load_weights(&r, channels)
            if job.at.bias:
                r.panel.bias = <char*>memcpy(
                    scratch + job.bias, job.at.bias + channels.start * size, channels.size * size
                )
            move_inputs(&r, task // job.bundles, channels, True, 0)
            job.at.kernels.lanewise(&r.panel)
            move_pixels(&r, task // job.bundles, channels, False)


cdef void spill(const void* context, Range tasks, char* scratch) noexcept nogil:
    """The adjoint of `slide`. The boxes of several regions overlap, and are added up."""
    cdef const Job* job = <Job*>context
    cdef Py_ssize_t size = job.at.kernels.itemsize, index, task, image
    cdef Py_ssize_t channel_bytes = job.boxes.g.volume * size
    cdef bint whole
    cdef Region r
    cdef Range channels
    for index in range(job.regions):
        r = enter(job, index, scratch)
        whole = r.interior.depths * r.interior.rows * r.interior.columns == job.boxes.g.volume
        whole = whole and job.regions == 1
        for task in range(tasks.start, tasks.start + tasks.size):
            image, channels = task // job.bundles, bundle_at(job, task % job.bundles)
            if index == 0 and not whole:
                memset(
                    job.at.x + (image * job.boxes.g.channels + channels.start) * channel_bytes,
                    0, channels.size * channel_bytes,
                )
            load_weights(&r, channels)
            move_pixels(&r, image, channels, True)
            memset(scratch + job.box, 0, job.boxes.size * size)
            job.at.kernels.lanewise_adjoint(&r.panel)
            move_inputs(&r, image, channels, False, not whole)


cdef void correlate(const void* context, Range bundles, char* scratch) noexcept nogil:
    cdef const Job* job = <Job*>context
    if job.at.kernels.itemsize == sizeof(float):
        correlate_into(<float*>job.at.w, job, bundles, scratch)
    else:
        correlate_into(<double*>job.at.w, job, bundles, scratch)


cdef void correlate_into(floating* dw, const Job* job, Range bundles, char* scratch) noexcept nogil:
    cdef Py_ssize_t lanes = job.at.kernels.lanes, taps = job.boxes.g.taps, each = taps * lanes
    cdef Py_ssize_t index, image, bundle, i, tap
    cdef double* totals = <double*>(scratch + job.totals)
    cdef Range channels
    cdef Region r
    memset(totals, 0, bundles.size * each * sizeof(double))
    for index in range(job.regions):
        r = enter(job, index, scratch)
        for image in range(job.boxes.g.batch):
            for bundle in range(bundles.size):
                channels = bundle_at(job, bundles.start + bundle)
                move_inputs(&r, image, channels, True, 0)
                move_pixels(&r, image, channels, True)
                add_products(&r, totals + bundle * each, <floating*>(scratch + job.weights))
    for bundle in range(bundles.size):
        channels = bundle_at(job, bundles.start + bundle)
        for i in range(channels.size):
            for tap in range(taps):
                dw[(channels.start + i) * taps + tap] = <floating>totals[tap * lanes + i]
        totals += each


cdef inline void add_products(const Region* r, double* totals, floating* sums) noexcept nogil:
    """This is the forward sum, with the pixels and the taps in each other's place."""
    cdef Py_ssize_t lanes = r.job.at.kernels.lanes, done = 0, i
    cdef Panel p = r.panel
    p.c, p.rows, p.count = <char*>sums, r.panel.terms, r.panel.depth
    while done < r.panel.count:
        p.b, p.terms = r.panel.c + done * lanes * sizeof(floating), r.panel.rows + done
        p.depth = min(r.panel.count - done, SUMMED_PIXELS)
        r.job.at.kernels.lanewise(&p)
        for i in range(p.count * lanes):
            totals[i] += sums[i]
        done += p.depth
