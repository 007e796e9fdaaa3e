"""The direct filter gradient with channels last: _nhwc.pyx, with pixels and terms swapped."""

from libc.string cimport memmove, memset

from .._geometry cimport Patch, patch_at
from ..runtime._engine cimport PRODUCT_GRAIN
from ..runtime._ranges cimport Range, ceil_div, elements_of, even_step, reserve, round_up
from ..simd._kernels cimport BLOCK_LANES, Kernels, Matrix, Panel, Spacing
from ._filter_sums cimport (
    Share, Shares, balance, deliver, gradient_bytes, most_channels, run_shares, scratch_for_shares,
    share_at,
)
from ._panels cimport SUMMED_BLOCKS, adding, blank_panel, panel_width
from ._sweeps cimport Sweep, cut, lay_out, list_cells, sweep_of, tap_in_tile, tile_of

cdef enum:
    PIXELS = 256  # of a patch
    STRIDED_PIXELS = 96  # A stride leaves a patch's inputs only some of the L1 cache's sets.
    ROWS = 576  # of a panel's sums: channels times taps
    CHANNELS = 256
    DEPTHWISE_LANES = 128

cdef struct Job:
    Shares shares
    Operands at
    Sweep sweep
    bint depthwise, skips_zeros
    Py_ssize_t panel_sums  # the bytes of one panel's sums
    Py_ssize_t tile, sources, kept, targets, rows, panel, sums  # where each lies in scratch memory


cdef int backward_filter(
    Engine engine, const Operands* at, const Geometry* g, bint skips_zeros
) except -1:
    """`skips_zeros` leaves out pixels where dy is 0. It is for float32, and an x that is finite."""
    cdef Py_ssize_t size = at.kernels.itemsize, total = 0
    cdef Job job
    cdef Shares* s = &job.shares
    job.at, job.sweep = at[0], sweep_of(at.kernels, g, False)
    job.skips_zeros = skips_zeros
    job.depthwise = at.groups == g.channels == g.out_channels > 1
    s.kernels, s.dw, s.taps, s.groups = at.kernels, at.w, g.taps, 1 if job.depthwise else at.groups
    s.channels, s.filters = g.channels // at.groups, g.out_channels // s.groups
    s.width = DEPTHWISE_LANES if job.depthwise else panel_width(at.kernels)
    s.width = round_up(even_step(s.filters, s.width, BLOCK_LANES), BLOCK_LANES)
    cdef double work = <double>g.batch * g.out_volume * g.out_channels
    work *= s.channels * g.taps if not job.depthwise else 2 * g.taps + 32
    cdef int threads = engine.threads_for(work, PRODUCT_GRAIN)

    cdef Py_ssize_t steps = min(g.h.stride * g.w.stride, g.taps), panels
    cdef int batches = batches_for(s, g, threads, engine.cache)
    cdef Py_ssize_t pixels = max(PIXELS // (steps if job.depthwise else 1), 16)
    if steps > 1 and s.channels >= BLOCK_LANES:
        pixels = STRIDED_PIXELS
    cut(&job.sweep, pixels, threads if threads <= 2 else batches)
    s.units, panels = job.sweep.cuts.patches, ceil_div(s.filters, s.width)
    s.channel_parts = ceil_div(s.channels, max(min(ROWS // g.taps, CHANNELS), 1))
    job.panel_sums = most_channels(s) * g.taps * s.width * size
    s.filter_parts = ceil_div(panels, max(engine.cache // 3 // job.panel_sums, 1))
    s.batches = min(batches, max(s.units, 1))
    balance(s, threads)

    cdef Py_ssize_t channels = most_channels(s)
    pixels = job.sweep.pixels
    # An odd number of cache lines spreads the pixels over the cache's sets.
    cdef Py_ssize_t unit = channels if channels % 32 else channels + 16
    if job.depthwise:
        unit = s.width
    lay_out(&job.sweep, unit, False)
    job.panel_sums = channels * g.taps * s.width * size
    job.tile = reserve(&total, job.sweep.size * size)
    job.sources = reserve(&total, pixels * sizeof(ptrdiff_t))
    job.kept = reserve(&total, pixels * sizeof(ptrdiff_t))
    job.targets = reserve(&total, pixels * sizeof(ptrdiff_t))
    job.rows = reserve(&total, channels * g.taps * sizeof(ptrdiff_t))
    job.panel = reserve(&total, (pixels + 1) * s.width * size)
    job.sums = reserve(&total, ceil_div(panels, s.filter_parts) * job.panel_sums)
    return run_shares(run_tasks, s, threads, scratch_for_shares(s, threads, total, 0), work)


cdef int batches_for(const Shares* s, const Geometry* g, int threads, Py_ssize_t cache) noexcept:
    """Each batch sums into a copy of the gradient. Many take no more memory than x and dy do."""
    if gradient_bytes(s) > cache:
        return 1
    cdef double elements = <double>g.batch * g.out_volume * (g.channels + g.out_channels)
    cdef double most = max(elements * s.kernels.itemsize / gradient_bytes(s), 2.0)
    cdef int batches = <int>min(most, <double>threads)
    while threads % batches:
        batches -= 1
    return batches


cdef void run_tasks(const void* context, Range tasks, char* scratch) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef ptrdiff_t* rows = <ptrdiff_t*>(scratch + job.rows)
    cdef Py_ssize_t taps = job.shares.taps, i
    cdef Share own
    for i in range(most_channels(&job.shares) * taps):
        rows[i] = tap_in_tile(&job.sweep, i) if i < taps else rows[i - taps] + 1
    if job.shares.filters % job.at.kernels.lanes:  # spare lanes may be subnormal, and slow
        memset(scratch + job.tile, 0, job.sources - job.tile)
        memset(scratch + job.panel, 0, job.sums - job.panel)
    for i in range(tasks.start, tasks.start + tasks.size):
        own = share_at(&job.shares, i)
        sum_share(job, &own, scratch)


cdef void sum_share(const Job* job, const Share* own, char* scratch) noexcept nogil:
    cdef const Shares* s = &job.shares
    cdef ptrdiff_t* sources = <ptrdiff_t*>(scratch + job.sources)
    cdef ptrdiff_t* targets = <ptrdiff_t*>(scratch + job.targets)
    cdef Range inputs = Range(own.group * s.channels + own.channels.start, own.channels.size), lanes
    cdef Py_ssize_t pixels, index, i
    cdef Patch patch
    cdef Panel p = blank_panel()
    p.rows = <ptrdiff_t*>(scratch + job.rows)
    p.b, p.b_step, p.count = scratch + job.panel, BLOCK_LANES, own.channels.size * s.taps
    for index in range(own.units.size):
        patch = patch_at(&job.sweep.grid, &job.sweep.cuts, own.units.start + index)
        pixels = list_cells(&job.sweep, &patch, 0, sources, targets, s.groups * s.filters)
        for i in range(ceil_div(own.filters.size, s.width)):
            lanes = elements_of(Range(i, 1), s.width, own.filters.size)
            lanes.start += own.filters.start
            if job.depthwise or i == 0:
                inputs = lanes if job.depthwise else inputs
                p.a = tile_of(&job.sweep, &patch, job.at.x, inputs, scratch + job.tile)
            p.terms, p.depth = sources, pixels
            place_outputs(job, &p, &patch, targets, own.group * s.filters + lanes.start, lanes.size)
            if job.skips_zeros:
                drop_zero_rows(&p, <ptrdiff_t*>(scratch + job.kept))
            p.c = Matrix(scratch + job.sums + i * job.panel_sums, s.width, NULL)
            p.finish = adding(p.c.data if index % SUMMED_BLOCKS else NULL)
            (s.kernels.lanewise if job.depthwise else s.kernels.panel)(&p)
            if index + 1 == own.units.size or (index + 1) % SUMMED_BLOCKS == 0:
                deliver(s, own, lanes, own.channels, &p.c, index >= SUMMED_BLOCKS)


cdef void place_outputs(
    const Job* job, Panel* p, const Patch* patch, const ptrdiff_t* targets, Py_ssize_t first,
    Py_ssize_t lanes,
) noexcept nogil:
    """Fill the panel's b from dy, a row of the patch at a time."""
    cdef const Kernels* kernels = job.at.kernels
    cdef Py_ssize_t size = kernels.itemsize, filters = job.shares.groups * job.shares.filters
    cdef Py_ssize_t run = patch.columns.size, start = 0, i
    if run == job.sweep.w.cells:
        run = min(p.depth, 32)
    cdef Spacing copy = Spacing(NULL, NULL, BLOCK_LANES, filters, 1, run, 0)
    p.columns, p.b_block = lanes, (p.depth | 1) * BLOCK_LANES
    while start < p.depth:
        copy.rows = min(run, p.depth - start)
        for i in range(ceil_div(lanes, BLOCK_LANES)):
            copy.dense = <char*>p.b + (i * p.b_block + start * BLOCK_LANES) * size
            copy.spaced = job.at.y + (targets[start] + first + i * BLOCK_LANES) * size
            copy.columns = min(lanes - i * BLOCK_LANES, BLOCK_LANES)
            kernels.gather(&copy)
        start += copy.rows


cdef void drop_zero_rows(Panel* p, ptrdiff_t* kept) noexcept nogil:
    """Close up the rows of b that are not all zero, and list their terms in `kept`."""
    cdef float* b = <float*>p.b
    cdef Py_ssize_t count = 0, row, i
    for row in range(p.depth):
        if is_zero(b + row * BLOCK_LANES, p.columns, p.b_block):
            continue
        for i in range(ceil_div(p.columns, BLOCK_LANES)):
            memmove(
                b + i * p.b_block + count * BLOCK_LANES, b + i * p.b_block + row * BLOCK_LANES,
                BLOCK_LANES * sizeof(float),
            )
        kept[count] = p.terms[row]
        count += 1
    p.terms, p.depth = kept, count


cdef inline bint is_zero(const float* row, size_t columns, Py_ssize_t block) noexcept nogil:
    cdef size_t i
    for i in range(columns):
        if row[i // BLOCK_LANES * block + i % BLOCK_LANES]:
            return False
    return True
