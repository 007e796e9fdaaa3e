"""Convolution with one filter in each lane, which needs no matrix of the input at all.

The tiles read single elements of a *box*: a padded copy of the input that one patch sees. What
pixel i reads at tap k is at rows[i] + terms[k], whatever the stride and the dilation. In exchange,
the filters are transposed on their way in and the sums on their way out, which repays itself where
there are many pixels and each has many terms.
"""

from libc.string cimport memcpy, memset

from ._engine cimport PRODUCT_GRAIN, borrow, spread
from ._geometry cimport Axis, Cuts, Patch, cuts_for, patch_at, patch_start, position, reach
from ._kernels cimport THIN_TILE_ROWS, Matrix, Panel, Spacing
from ._ranges cimport (
    Range, aligned_share, balancing_parts, ceil_div, even_step, inside, reserve, round_up
)

cdef enum:
    MIN_PIXELS = 128  # of a patch
    MAX_PIXELS = 1024
    MIN_TERMS = 64  # of a sum
    MAX_TAPS = 512
    DEPTH = 256  # terms in a block of channels, whose panel of filters stays in the L1 cache
    BOX_BYTES = 256 << 10  # this and the next share the L2 cache
    SUM_BYTES = 256 << 10

cdef struct Job:
    const Kernels* kernels
    Geometry g
    Cuts cuts
    Py_ssize_t groups, channels, filters  # the last two per group
    Py_ssize_t parts  # a task is one patch, one group and one of these parts of its filters
    Py_ssize_t channel_step
    Py_ssize_t row, plane, image, channel  # the strides of a box
    Py_ssize_t panel_sums  # the size of one panel's sums
    Py_ssize_t box, rows, terms, panel, biases, sums  # where each lies in scratch memory
    char* x
    char* w
    char* y
    const char* bias
    bint relu, flipped


cdef bint suits(const Kernels* kernels, const Geometry* g, Py_ssize_t groups) noexcept:
    cdef Py_ssize_t filters = g.out_channels // groups
    if g.batch * g.out_volume < MIN_PIXELS:
        return False
    cdef Patch patch = first_patch(g, MIN_PIXELS)
    # Strides or dilations that are large for the kernel would copy more than the taps read.
    cdef double box = span(&g.d, patch.depths) * span(&g.h, patch.rows) * span(&g.w, patch.columns)
    return (
        1 < g.taps <= MAX_TAPS
        and g.channels // groups * g.taps >= MIN_TERMS
        and 4 * filters >= 3 * round_up(filters, kernels.lanes)
        and box * patch.images.size <= patch.pixels * g.taps
    )


cdef inline double span(const Axis* axis, Range outputs) noexcept:
    """`reach`, where it may overflow."""
    return (outputs.size - 1.0) * axis.stride + (axis.kernel - 1.0) * axis.dilation + 1


cdef Cuts cuts_of(const Geometry* g, Py_ssize_t pixels) noexcept:
    """Each image's part of a patch is contiguous in the output."""
    cdef Py_ssize_t columns = min(g.w.out, pixels), rows = min(g.h.out, pixels // columns)
    return cuts_for(g, max(pixels // (g.h.out * g.w.out), 1), rows, columns)


cdef Patch first_patch(const Geometry* g, Py_ssize_t pixels) noexcept:
    """No other patch is larger along any axis."""
    cdef Cuts cuts = cuts_of(g, pixels)
    return patch_at(g, &cuts, 0)


cdef Patch lay_out_box(Job* job, Py_ssize_t pixels) noexcept:
    cdef Patch largest = first_patch(&job.g, pixels)
    job.cuts = cuts_of(&job.g, pixels)
    job.row = reach(&job.g.w, largest.columns.size)
    job.plane = reach(&job.g.h, largest.rows.size) * job.row
    job.image = reach(&job.g.d, largest.depths.size) * job.plane
    # An odd number of cache lines spreads the channels over the cache's sets.
    job.channel = round_up(largest.images.size * job.image, 16) | 16
    return largest


cdef int convolve(
    Engine engine,
    const Geometry* g,
    Py_ssize_t groups,
    floating* y,
    floating* x,
    floating* w,
    floating* bias,
    bint relu,
    bint flipped,
) except -1:
    cdef Job job
    cdef Py_ssize_t size = sizeof(floating), total = 0
    job.kernels, job.g, job.groups = engine.kernels(size), g[0], groups
    job.channels, job.filters = g.channels // groups, g.out_channels // groups
    job.x, job.w, job.y, job.bias = <char*>x, <char*>w, <char*>y, <char*>bias
    job.relu, job.flipped = relu, flipped
    cdef double work = <double>g.batch * g.out_volume * g.channels * g.taps * job.filters
    cdef int threads = engine.threads_for(work, PRODUCT_GRAIN)

    job.channel_step = even_step(job.channels, max(DEPTH // g.taps, 1), 1)
    cdef Py_ssize_t pixels = MAX_PIXELS
    cdef Patch largest = lay_out_box(&job, pixels)
    while job.channel_step * job.channel * size > BOX_BYTES and pixels > MIN_PIXELS:
        pixels //= 2
        largest = lay_out_box(&job, pixels)

    cdef Py_ssize_t width = job.kernels.tile_columns, panels = ceil_div(job.filters, width)
    cdef Py_ssize_t whole = job.cuts.patches * groups, depth = job.channel_step * g.taps
    job.panel_sums = (largest.pixels + THIN_TILE_ROWS) * width * size
    job.parts = ceil_div(panels, max(SUM_BYTES // job.panel_sums, 1))
    job.parts *= balancing_parts(whole * job.parts, threads, panels // job.parts)
    job.box = reserve(&total, job.channel_step * job.channel * size)
    job.rows = reserve(&total, (largest.pixels + THIN_TILE_ROWS) * sizeof(ptrdiff_t))
    job.terms = reserve(&total, depth * sizeof(ptrdiff_t))
    job.panel = reserve(&total, depth * width * size)
    job.biases = reserve(&total, width * size)
    job.sums = reserve(&total, ceil_div(panels, job.parts) * job.panel_sums)
    spread(run_tasks, &job, whole * job.parts, threads, borrow(threads, total), work)
    return 0


cdef void run_tasks(const void* context, Range tasks, char* scratch) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef Py_ssize_t i, whole
    cdef Patch patch
    cdef Range filters
    list_taps(job, <ptrdiff_t*>(scratch + job.terms))
    for i in range(tasks.start, tasks.start + tasks.size):
        whole = i // job.parts
        patch = patch_at(&job.g, &job.cuts, whole // job.groups)
        filters = aligned_share(job.filters, job.parts, i % job.parts, job.kernels.tile_columns)
        sum_patch(job, &patch, whole % job.groups, filters, scratch)


cdef void list_taps(const Job* job, ptrdiff_t* offsets) noexcept nogil:
    cdef const Geometry* g = &job.g
    cdef Py_ssize_t tap = 0, kz, ky, kx, i
    for kz in range(g.d.kernel):
        for ky in range(g.h.kernel):
            for kx in range(g.w.kernel):
                offsets[g.taps - 1 - tap if job.flipped else tap] = (
                    kz * g.d.dilation * job.plane + ky * g.h.dilation * job.row + kx * g.w.dilation
                )
                tap += 1
    for i in range(g.taps, job.channel_step * g.taps):
        offsets[i] = offsets[i - g.taps] + job.channel


cdef void list_pixels(const Job* job, const Patch* patch, ptrdiff_t* offsets) noexcept nogil:
    cdef const Geometry* g = &job.g
    cdef Py_ssize_t columns = patch.columns.size, step = g.w.stride, image, z, y, x, start
    for image in range(patch.images.size):
        for z in range(patch.depths.size):
            for y in range(patch.rows.size):
                start = image * job.image + z * g.d.stride * job.plane + y * g.h.stride * job.row
                for x in range(columns):
                    offsets[x] = start + x * step
                offsets += columns
    memset(offsets, 0, THIN_TILE_ROWS * sizeof(ptrdiff_t))


cdef void fill_box(const Job* job, const Patch* patch, Range channels, char* box) noexcept nogil:
    """Copy what the patch sees of some channels. The padding is left as it is."""
    cdef const Geometry* g = &job.g
    cdef Py_ssize_t size = job.kernels.itemsize, image, c, z, source, target
    cdef Py_ssize_t front = position(&g.d, patch.depths.start, 0)
    cdef Py_ssize_t top = position(&g.h, patch.rows.start, 0)
    cdef Py_ssize_t left = position(&g.w, patch.columns.start, 0)
    cdef Range deep = inside(front, 1, reach(&g.d, patch.depths.size), g.d.size)
    cdef Range down = inside(top, 1, reach(&g.h, patch.rows.size), g.h.size)
    cdef Range across = inside(left, 1, reach(&g.w, patch.columns.size), g.w.size)
    cdef Spacing s = Spacing(NULL, NULL, job.row, g.w.size, 1, down.size, across.size)
    for image in range(patch.images.size if down.size and across.size else 0):
        for c in range(channels.size):
            for z in range(deep.start, deep.start + deep.size):
                source = ((patch.images.start + image) * g.channels + channels.start + c) * g.volume
                source += ((front + z) * g.h.size + top + down.start) * g.w.size + left
                target = c * job.channel + image * job.image + z * job.plane + down.start * job.row
                s.spaced = job.x + (source + across.start) * size
                s.dense = box + (target + across.start) * size
                job.kernels.gather(&s)


cdef void sum_patch(
    const Job* job, const Patch* patch, Py_ssize_t group, Range filters, char* scratch
) noexcept nogil:
    cdef const Kernels* kernels = job.kernels
    cdef Py_ssize_t size = kernels.itemsize, width = kernels.tile_columns, done = 0, i
    cdef Range block, lanes
    cdef Panel p
    p.a, p.b, p.count = scratch + job.box, scratch + job.panel, patch.pixels
    p.rows, p.terms = <ptrdiff_t*>(scratch + job.rows), <ptrdiff_t*>(scratch + job.terms)
    list_pixels(job, patch, <ptrdiff_t*>p.rows)
    memset(<char*>p.a, 0, job.channel_step * job.channel * size)
    while done < job.channels:
        block = Range(done, min(job.channel_step, job.channels - done))
        fill_box(job, patch, Range(group * job.channels + done, block.size), <char*>p.a)
        p.depth, p.add = block.size * job.g.taps, done > 0
        done += block.size
        for i in range(ceil_div(filters.size, width)):
            lanes = Range(filters.start + i * width, min(width, filters.size - i * width))
            p.vectors = ceil_div(lanes.size, kernels.lanes)
            p.c = scratch + job.sums + i * job.panel_sums
            pack_filters(job, &p, group, lanes, block)
            lanes.start += group * job.filters
            p.bias, p.relu = NULL, job.relu and done == job.channels
            if job.bias and done == job.channels:
                p.bias = <char*>memset(scratch + job.biases, 0, width * size)
                memcpy(<char*>p.bias, job.bias + lanes.start * size, lanes.size * size)
            kernels.panel(&p)
            if done == job.channels:
                write_sums(job, patch, &p, lanes)


cdef void pack_filters(
    const Job* job, const Panel* p, Py_ssize_t group, Range filters, Range channels
) noexcept nogil:
    cdef Py_ssize_t size = job.kernels.itemsize, taps = job.g.taps, c
    cdef Matrix target = Matrix(<char*>p.b, p.vectors * job.kernels.lanes, NULL), source
    cdef char* w = job.w + group * job.filters * job.channels * taps * size
    if filters.size < target.stride:
        memset(target.data, 0, p.depth * target.stride * size)
    if not job.flipped:
        w += (filters.start * job.channels + channels.start) * taps * size
        source = Matrix(w, job.channels * taps, NULL)
        job.kernels.transpose(&target, &source, filters.size, p.depth, 0)
        return
    for c in range(channels.start, channels.start + channels.size):
        source = Matrix(w + (c * job.filters + filters.start) * taps * size, taps, NULL)
        job.kernels.transpose(&target, &source, filters.size, taps, 0)
        target.data += taps * target.stride * size


cdef void write_sums(
    const Job* job, const Patch* patch, const Panel* p, Range filters
) noexcept nogil:
    cdef const Geometry* g = &job.g
    cdef Py_ssize_t size = job.kernels.itemsize, pixels = patch.pixels // patch.images.size, image
    cdef Matrix source = Matrix(p.c, p.vectors * job.kernels.lanes, NULL)
    cdef Matrix target = Matrix(NULL, g.out_volume, NULL)
    cdef Py_ssize_t start = filters.start * g.out_volume + patch_start(g, patch)
    for image in range(patch.images.start, patch.images.start + patch.images.size):
        target.data = job.y + (image * g.out_channels * g.out_volume + start) * size
        job.kernels.transpose(&target, &source, pixels, filters.size, 0)
        source.data += pixels * source.stride * size
