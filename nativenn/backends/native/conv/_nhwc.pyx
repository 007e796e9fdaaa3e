"""Direct convolution with channels last, and its input gradient, which is one too (_sweeps.pyx).

The *lanes* are the channels of the result, and a panel's sums go straight to it. A task is one
patch, one group, and some of its lanes. In a depthwise layer, each lane has its own input.
"""

from libc.string cimport memset

from .._geometry cimport Axis, Patch, patch_at
from ..runtime._engine cimport PRODUCT_GRAIN
from ..runtime._ranges cimport (
    Range, aligned_share, balancing_parts, ceil_div, even_step, reserve, round_up
)
from ..runtime._scratch cimport Scratch, scratch_for
from ..runtime._thread_pool cimport parallel_for
from ..simd._kernels cimport BLOCK_LANES, FLAT_COLUMNS, FLAT_ROWS, Ahead, Panel
from ._filters cimport Filters, TapOrder, filters_of, place_filters, place_transposed, runs_of
from ._panels cimport SUMMED_TERMS, blank_panel, finish_part, panel_width, spread_over
from ._sweeps cimport Sweep, cut, lay_out, list_cells, phase_of, sweep_of, tap_in_tile, tile_of

cdef enum:
    DEPTH = 256  # terms in a block of channels
    PIXELS = 256  # of a patch
    DEPTHWISE_LANES = 128
    # What a task's reading costs: its filters as much as so many more pixels, and its inputs as
    # much as so many more lanes.
    FILTER_READING = 16
    INPUT_READING = 8
    FLAT_COST = 4  # of a multiply-add whose weight is used only once or twice

cdef struct Job:
    Operands at
    Sweep sweep
    Filters w
    bint backward, depthwise
    bint flat  # whether there are so few pixels that reading the packed filters is all the work
    const char* source
    char* target
    Py_ssize_t groups, channels, lanes  # the last two of one group
    Py_ssize_t channel_step, width, parts
    Py_ssize_t phases
    # The taps are sorted by phase. These tables serve all threads.
    TapOrder order
    ptrdiff_t* ends  # of each phase's terms
    ptrdiff_t* terms
    Py_ssize_t tile, sources, targets, panel, room  # where each lies in scratch memory


cdef int convolve(Engine engine, const Operands* at, const Geometry* g, bint backward) except -1:
    cdef Geometry column
    if is_pointwise(g.h) and is_pointwise(g.w):
        column = as_column(g[0])
        g = &column
    cdef Job job
    job.at, job.backward, job.sweep = at[0], backward, sweep_of(at.kernels, g, backward)
    job.source, job.target = at.y if backward else at.x, at.x if backward else at.y
    job.depthwise = at.groups == g.channels == g.out_channels > 1
    job.groups = 1 if job.depthwise else at.groups
    job.channels = job.sweep.channels // at.groups
    job.lanes = (g.channels if backward else g.out_channels) // job.groups
    job.w = filters_of(at, g.channels // at.groups, g.taps)
    if job.depthwise and backward:
        job.w.channels = job.lanes  # as if they were one filter
    job.phases = job.sweep.h.phases * job.sweep.w.phases
    job.flat = at.packed and not job.depthwise and g.batch * g.out_volume <= FLAT_ROWS

    cdef double work = <double>g.batch * g.out_volume * g.out_channels
    work *= job.w.channels * g.taps + 16 if not job.depthwise else 2 * g.taps + 32
    if job.flat:
        work *= FLAT_COST
    cdef int threads = engine.threads_for(work, PRODUCT_GRAIN)
    choose_blocks(&job, threads, engine.cache)

    cdef Py_ssize_t size = at.kernels.itemsize, depth = job.channel_step * g.taps, total = 0
    job.tile = reserve(&total, job.sweep.size * size)
    job.sources = reserve(&total, job.sweep.pixels * sizeof(ptrdiff_t))
    job.targets = reserve(&total, job.sweep.pixels * sizeof(ptrdiff_t))
    job.panel = reserve(&total, depth * job.width * size)
    job.room = reserve(&total, g.taps * sizeof(ptrdiff_t))
    cdef Py_ssize_t tables = reserve(&total, (depth + 2 * g.taps + job.phases + 2) * 8)
    cdef Scratch scratch = scratch_for(threads, total)
    sort_taps(&job, <ptrdiff_t*>(scratch.part(0) + tables))
    cdef Py_ssize_t tasks = job.sweep.cuts.patches * job.groups * job.parts
    return parallel_for(run_tasks, &job, tasks, threads, scratch, work)


cdef inline bint is_pointwise(Axis a) noexcept:
    return a.kernel == a.stride == 1 and a.size == a.out and not a.before


cdef Geometry as_column(Geometry g) noexcept:
    """Pixels that read no neighbours can be cut anywhere, so they make one image of one column."""
    g.volume = g.out_volume = g.batch * g.volume
    g.batch, g.h, g.w = 1, Axis(g.volume, g.volume, 1, 1, 0, 0, 1), Axis(1, 1, 1, 1, 0, 0, 1)
    return g


cdef void choose_blocks(Job* job, int threads, Py_ssize_t cache) noexcept:
    cdef Py_ssize_t size = job.at.kernels.itemsize, taps = job.w.taps, pixels, unit
    cdef Py_ssize_t narrowest = panel_width(job.at.kernels)
    if job.depthwise:
        job.channel_step = 1
        job.width = unit = round_up(even_step(job.lanes, DEPTHWISE_LANES, BLOCK_LANES), BLOCK_LANES)
        pixels = cache // 8 // (job.width * size * job.phases)
        pixels = max(pixels // min(job.sweep.h.step * job.sweep.w.step, taps), 16)
    else:
        unit = SUMMED_TERMS if job.at.packed and taps == 1 else DEPTH * min(job.phases, 4) // taps
        unit = max(min(unit, SUMMED_TERMS), 1)
        unit = round_up(unit, 16) if unit > 8 else unit
        job.channel_step = min(even_step(job.channels, unit, 16 if unit > 8 else 1), unit)
        job.width = round_up(job.lanes, BLOCK_LANES) if job.lanes <= 1.5 * narrowest else narrowest
        if job.flat:
            job.width = FLAT_COLUMNS
        # An odd number of cache lines spreads the pixels over the cache's sets.
        unit = job.channel_step if job.channel_step % 64 else job.channel_step + 16
        # Filters that are copied for each patch need larger ones.
        pixels = PIXELS if job.at.packed else 3 * PIXELS // min(job.phases, 3)
        pixels = max(min(pixels, cache // 4 // (unit * size * min(job.sweep.w.step, 4))), 16)
    cdef int pixel_parts = threads if divides_pixels(job, threads, cache) else 1
    if threads > 2 and not job.depthwise:
        pixel_parts = quickest_cut(job, pixels, threads, cache)
    cut_tasks(job, pixels, pixel_parts, threads, cache)
    lay_out(&job.sweep, unit, not job.depthwise or job.lanes % job.at.kernels.lanes == 0)


cdef bint divides_pixels(const Job* job, int threads, Py_ssize_t cache) noexcept:
    """Threads divide the pixels, unless there are more filters to read than inputs.

    With a packed matrix of moderate size, it pays sooner to leave each row on the core that has it.
    """
    cdef Py_ssize_t cells = job.sweep.grid.batch * job.sweep.grid.out_volume
    cdef Py_ssize_t weight_bytes = job.lanes * job.channels * job.at.kernels.itemsize
    if job.at.packed and job.w.taps == 1 and weight_bytes <= 8 * cache and cells >= 20 * threads:
        return True
    return job.depthwise or cells > max(threads * 48, job.lanes * job.w.taps // 2)


cdef void cut_tasks(
    Job* job, Py_ssize_t pixels, int pixel_parts, int threads, Py_ssize_t cache
) noexcept:
    """Cut the patches, and then the lanes, until the threads have equal work."""
    cut(&job.sweep, pixels, pixel_parts)
    cdef Py_ssize_t cells = job.sweep.grid.batch * job.sweep.grid.out_volume
    cdef Py_ssize_t sums = min(job.sweep.pixels, cells) * job.phases * job.width
    job.parts = 1
    if job.channels > job.channel_step:
        job.parts = ceil_div(
            ceil_div(job.lanes, job.width), max(cache // 4 // (sums * job.at.kernels.itemsize), 1)
        )
    cdef Py_ssize_t tasks = job.sweep.cuts.patches * job.groups * job.parts
    # Tiles of two vectors run at full speed, but narrow parts read the inputs more often.
    cdef Py_ssize_t least = 2 * (BLOCK_LANES if threads <= 2 else max(job.at.kernels.lanes, 8))
    job.parts *= balancing_parts(tasks, threads, job.lanes // least // job.parts)


cdef int quickest_cut(Job* job, Py_ssize_t pixels, int threads, Py_ssize_t cache) noexcept:
    """Return how many of many threads should divide the pixels. The others divide the lanes."""
    cdef const Sweep* s = &job.sweep
    cdef double least = 0, cost
    cdef int best = 1, parts
    for parts in range(1, threads + 1):
        if threads % parts:
            continue
        cut_tasks(job, pixels, parts, threads, cache)
        cost = ceil_div(s.grid.batch, s.cuts.images) * s.h.most * s.w.most + FILTER_READING
        cost *= part_of_lanes(job, 0).size + INPUT_READING
        cost *= ceil_div(s.cuts.patches * job.groups * job.parts, threads)
        if parts == 1 or cost < least:
            best, least = parts, cost
    return best


cdef void sort_taps(Job* job, ptrdiff_t* room) noexcept:
    """Within a phase, the terms go channel by channel. So a smaller block has the first of them."""
    cdef Py_ssize_t taps = job.w.taps, phase, tap, c, count, at
    cdef ptrdiff_t* first = room
    cdef ptrdiff_t* step = room + taps
    job.terms = step + taps
    job.ends = job.terms + job.channel_step * taps + 1
    job.order = TapOrder(first, step, NULL, job.channel_step * taps)
    memset(job.ends - 1, 0, (job.phases + 2) * sizeof(ptrdiff_t))
    for tap in range(taps):
        step[tap] = phase = phase_of(&job.sweep, tap) if job.backward else 0
        first[tap] = job.ends[phase]
        job.ends[phase] += 1
    for phase in range(job.phases + 1):
        job.ends[phase] = job.ends[phase - 1] + job.ends[phase] * job.channel_step
    for tap in range(taps):
        phase, at = step[tap], tap_in_tile(&job.sweep, tap)
        count = job.ends[phase] - job.ends[phase - 1]
        step[tap] = count = count // job.channel_step if job.backward else taps
        first[tap] += job.ends[phase - 1]
        for c in range(job.channel_step):
            job.terms[first[tap] + c * count] = at + c


cdef void run_tasks(const void* context, Range tasks, char* scratch) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef Py_ssize_t wholes = job.sweep.cuts.patches * job.groups, whole, i
    cdef Patch patch
    cdef Range lanes
    if job.depthwise and job.lanes % job.at.kernels.lanes:  # spare lanes may be subnormal, and slow
        memset(scratch + job.tile, 0, job.sweep.size * job.at.kernels.itemsize)
    for i in range(tasks.start, tasks.start + tasks.size):
        whole = i % wholes
        patch = patch_at(&job.sweep.grid, &job.sweep.cuts, whole // job.groups)
        lanes = part_of_lanes(job, i // wholes)
        sum_patch(job, &patch, whole % job.groups, lanes, scratch)


cdef inline Range part_of_lanes(const Job* job, Py_ssize_t part) noexcept nogil:
    """Parts are whole panels where that leaves them about equal."""
    cdef Py_ssize_t panels = ceil_div(job.lanes, job.width)
    cdef bint whole = panels >= 4 * job.parts or job.lanes % (job.parts * job.width) == 0
    if job.flat:
        whole = False
    return aligned_share(job.lanes, job.parts, part, job.width if whole else BLOCK_LANES)


cdef inline Range next_lanes(const Job* job, Range lanes, Py_ssize_t start) noexcept nogil:
    return Range(start, min(job.width, lanes.start + lanes.size - start))


cdef void sum_patch(
    const Job* job, const Patch* patch, Py_ssize_t group, Range lanes, char* scratch
) noexcept nogil:
    cdef Range block = Range(0, 0), own, inputs
    cdef Panel p = blank_panel()
    cdef TapOrder order = job.order
    cdef bint is_sorted = job.ends[0] < order.rows  # or else all taps have the first phase
    order.room, p.b_step = <ptrdiff_t*>(scratch + job.room), BLOCK_LANES
    p.rows, p.c.offsets = <ptrdiff_t*>(scratch + job.sources), <ptrdiff_t*>(scratch + job.targets)
    p.consecutive = job.w.taps == 1  # Its one tap lies at the start of a tile.
    if job.phases == 1:
        select_phase(job, &p, patch, 0)
    while True:
        block.size = min(job.channel_step, job.channels - block.start)
        inputs = Range(group * job.channels + block.start, block.size)
        if block.size and not job.depthwise:
            p.a = tile_of(&job.sweep, patch, job.source, inputs, scratch + job.tile)
        own = next_lanes(job, lanes, lanes.start)
        while own.size:
            if job.depthwise:
                p.a = tile_of(&job.sweep, patch, job.source, own, scratch + job.tile)
            if job.backward:
                place_transposed(
                    &p, &job.w, own, inputs, &order if is_sorted else NULL, scratch + job.panel
                )
            else:
                inputs = Range(group * job.lanes + own.start, own.size)
                place_filters(&p, &job.w, inputs, block, scratch + job.panel)
            p.ahead = next_filters(job, group, lanes, own, block)
            sum_panel(job, p, patch, group * job.lanes + own.start, block)
            own = next_lanes(job, lanes, own.start + own.size)
        block.start += block.size
        if block.start == job.channels:
            return


cdef Ahead next_filters(
    const Job* job, Py_ssize_t group, Range lanes, Range own, Range block
) noexcept nogil:
    own = next_lanes(job, lanes, own.start + own.size)
    if not own.size:
        own, block.start = next_lanes(job, lanes, lanes.start), block.start + block.size
    if block.start == job.channels or job.depthwise or not job.at.packed:
        return Ahead(NULL, 1, 0, 0)
    own.start += group * job.lanes
    return runs_of(&job.w, own, block)


cdef inline void select_phase(
    const Job* job, Panel* p, const Patch* patch, Py_ssize_t phase
) noexcept nogil:
    p.count = list_cells(
        &job.sweep, patch, phase, <ptrdiff_t*>p.rows, <ptrdiff_t*>p.c.offsets,
        job.groups * job.lanes,
    )


cdef void sum_panel(
    const Job* job, Panel p, const Patch* patch, Py_ssize_t lane, Range block
) noexcept nogil:
    """Add one block of channels to some lanes of the result, in each phase."""
    cdef Py_ssize_t size = job.at.kernels.itemsize, at = lane * size, phase, first, start, end
    cdef bint last = block.start + block.size == job.channels
    cdef const char* b = p.b
    cdef Ahead runs = p.ahead
    p.c.data = job.target + at
    for phase in range(job.phases):
        start = first = job.ends[phase - 1]
        end = first + (job.ends[phase] - first) // job.channel_step * block.size
        if first == end and block.start:
            continue
        if job.phases > 1:
            select_phase(job, &p, patch, phase)
        while True:
            p.terms, p.b = job.terms + start, b + start * BLOCK_LANES * size
            p.depth = min(end - start, SUMMED_TERMS)
            p.finish = finish_part(
                &job.at.finish, p.c.data, at, at, start == first and not block.start,
                last and start + p.depth == end,
            )
            p.ahead = spread_over(&p, runs.start, runs.runs, runs.stride, runs.step)
            (job.at.kernels.lanewise if job.depthwise else job.at.kernels.panel)(&p)
            start += p.depth
            if start == end:
                break
