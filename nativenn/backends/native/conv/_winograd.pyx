"""Winograd convolution with channels last, which is also its input gradient.

A task takes one block of tiles through all three stages for some of the filters: the inputs'
spectra, one product for each frequency, and the way back. The filters' spectra are four times their
size, and cost less to compute than to fetch from memory. So they are made a block at a time, in the
cache, unless all of them fit there. With few tiles even that takes too long, and they are made in
registers, where the CPU has enough of those.

Small blocks would transform the filters too often. So with few tiles for each of many threads, a
first loop makes the spectra of all inputs, and the threads share those and divide the filters.

An output that the transforms would spoil (_outliers.pxd) is summed directly (_direct_tiles.pxd).
"""

from libc.string cimport memset

from ..runtime._engine cimport PRODUCT_GRAIN
from ..runtime._ranges cimport (
    Range, aligned_share, balancing_parts, ceil_div, elements_of, even_step, reserve, round_up,
    share,
)
from ..runtime._scratch cimport Scratch, scratch_for
from ..runtime._thread_pool cimport parallel_for
from ..simd._kernels cimport BLOCK_LANES, FEW_DEPTH, FEW_TILES, Ahead, Panel, Spectra, Transform
from ._direct_tiles cimport direct_room, sum_directly
from ._filters cimport Filters, filters_of, place_filters, place_transposed, runs_of
from ._outliers cimport Weighting, weak_windows, weighting_of
from ._panels cimport blank_panel, finish_part, panel_width, spread_over
from ._tiling cimport (
    BACKWARD_INPUT, FILTER_COST, FORWARD, ITEM, OWN_TILES, Corner, Outputs, aim, aim_at_taps,
    corner_of, count_bits, has_few,
)

cdef enum:
    MAX_TILES = 48  # of a block, which share the cost of transforming the filters
    KEPT_TILES = 18  # of a block, where the filters are transformed only once
    LEAST_TILES = 8  # of a block that is cut only to give more threads work
    MAX_DEPTH = 256  # channels in a block
    ALL_OUTPUTS = 0xFFFF

cdef struct Tiles:
    Py_ssize_t count
    Outputs each[MAX_TILES]

cdef struct Cached:  # what a thread still has from its last task
    Py_ssize_t block, part  # whose spectra it has, or -1
    char* inputs  # that block's spectra
    Tiles transformed, direct  # which outputs of that block each method computes

cdef struct Job:
    Operands at
    Tiling tiling
    Filters w
    bint flipped
    bint keeps  # whether a thread keeps the spectra of its part of the filters
    bint few  # whether `few_tiles` makes them
    bint shares  # whether a first loop makes the spectra of all inputs
    Py_ssize_t blocks, parts  # of tiles and of filters. A task is one of each
    Py_ssize_t tiles, block_bytes  # the most tiles of a block, and the size of their spectra
    Py_ssize_t depth, width  # the channels and the filters of a panel
    Py_ssize_t input_plane, filter_plane, sum_plane  # from one frequency to the next
    Weighting weighting
    Py_ssize_t cached, inputs, panel, filters, sums, direct  # where each lies in scratch memory
    char* shared_inputs
    unsigned* shared_choices  # which outputs of each tile are summed directly
    ptrdiff_t rows[MAX_TILES]
    ptrdiff_t terms[MAX_DEPTH]


cdef int convolve(Engine engine, const Operands* at, const Tiling* tiling, bint flipped) except -1:
    """With `flipped`, the filters are those of the convolution that this is the reverse of."""
    cdef Py_ssize_t channels = tiling.g.channels, filters = tiling.g.out_channels, total = 0, i
    cdef Job job
    job.at, job.tiling, job.flipped = at[0], tiling[0], flipped
    job.w = filters_of(at, filters if flipped else channels, tiling.g.taps)
    cdef double work = <double>tiling.count * tiling.frequencies * (channels + 16) * (filters + 16)
    cdef int threads = engine.threads_for(work, PRODUCT_GRAIN)
    cdef Py_ssize_t tiles = choose_blocks(&job, threads, engine.cache), shared = 0

    # An odd number of cache lines spreads the frequencies over the cache's sets.
    job.input_plane = round_up(tiles * job.depth, 16) | 16
    job.filter_plane, job.sum_plane = job.depth * job.width | 16, tiles * job.width | 16
    cdef Py_ssize_t spectrum = tiling.frequencies * ITEM, depths = ceil_div(channels, job.depth)
    cdef Py_ssize_t panels = ceil_div(ceil_div(filters, job.width), job.parts)
    cdef Py_ssize_t kept = depths * panels if job.keeps else 1
    job.tiles, job.block_bytes = tiles, depths * job.input_plane * spectrum
    job.cached = reserve(&total, sizeof(Cached))
    job.inputs = reserve(&total, 0 if job.shares else job.block_bytes)
    job.panel = reserve(&total, job.depth * job.w.taps * BLOCK_LANES * ITEM)
    job.filters = reserve(&total, kept * job.filter_plane * spectrum)
    job.sums = reserve(&total, job.sum_plane * spectrum)
    job.direct = reserve(&total, direct_room(tiling, job.width))
    cdef Py_ssize_t gains = reserve(&total, channels * ITEM)
    for i in range(tiles):
        job.rows[i] = i * job.depth
    for i in range(job.depth):
        job.terms[i] = i
    if job.shares:
        shared = job.blocks * job.block_bytes + tiling.count * sizeof(unsigned)
    cdef Scratch scratch = scratch_for(threads + ceil_div(shared, total), total)
    cdef Cached* cached
    for i in range(threads):
        cached = <Cached*>(scratch.part(i) + job.cached)
        cached.block = cached.part = -1
    job.weighting = weighting_of(
        &job.w, &tiling.g, flipped, <float*>(scratch.part(0) + gains), threads
    )
    if job.shares:
        job.shared_inputs = scratch.part(threads)
        job.shared_choices = <unsigned*>(job.shared_inputs + job.blocks * job.block_bytes)
        parallel_for(transform_shared, &job, job.blocks * tiles, threads)
    return parallel_for(run_tasks, &job, job.blocks * job.parts, threads, scratch, work)


cdef Py_ssize_t choose_blocks(Job* job, int threads, Py_ssize_t cache) noexcept:
    """Return the most tiles that a block can have."""
    cdef const Tiling* t = &job.tiling
    cdef Py_ssize_t channels = t.g.channels, filters = t.g.out_channels
    cdef Py_ssize_t spectrum = t.frequencies * ITEM, depth = MAX_DEPTH
    job.few = has_few(t, BACKWARD_INPUT if job.flipped else FORWARD)
    job.keeps = channels * filters * spectrum <= 0.75 * cache and t.count > 32 * threads
    job.shares = threads > 2 and t.count < OWN_TILES * threads
    job.width = min(panel_width(job.at.kernels), round_up(filters, BLOCK_LANES))
    if job.shares and t.count * filters < OWN_TILES * threads * job.width:
        job.width = min(job.width, max(2 * job.at.kernels.lanes, BLOCK_LANES))
    if not job.keeps:  # a block of the filters' spectra takes under a third of the cache
        depth = min(max(cache * 3 // 10 // (spectrum * job.width) // 16 * 16, 32), MAX_DEPTH)
    job.depth = round_up(even_step(channels, depth, BLOCK_LANES), job.at.kernels.lanes)
    job.blocks = ceil_div(t.count, KEPT_TILES if job.keeps else MAX_TILES)
    if job.few:
        job.width, job.depth, job.blocks = BLOCK_LANES, FEW_DEPTH, 1
    elif job.shares:
        job.blocks = quickest_blocks(t.count, ceil_div(filters, job.width), threads)
    elif job.keeps or 3 * t.count > filters:  # then the inputs cost more than the filters
        job.blocks = min(round_up(job.blocks, threads), t.count)
    job.parts = ceil_div(filters, job.width)
    if job.keeps:
        job.parts = balancing_parts(job.blocks, threads, job.parts)
    return round_up(ceil_div(t.count, job.blocks), FEW_TILES if job.few else 1)


cdef Py_ssize_t quickest_blocks(Py_ssize_t tiles, Py_ssize_t panels, int threads) noexcept:
    """The count of blocks with which the busiest thread has the least to do."""
    cdef Py_ssize_t fewest = ceil_div(tiles, MAX_TILES), best = fewest, least = 0, blocks, cost
    for blocks in range(fewest, max(min(tiles // LEAST_TILES, threads), fewest) + 1):
        cost = FILTER_COST + round_up(ceil_div(tiles, blocks), 2)
        cost *= ceil_div(blocks * panels, threads)
        if blocks == fewest or cost < least:
            best, least = blocks, cost
    return best


cdef void run_tasks(const void* context, Range tasks, char* scratch) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef Cached* cached = <Cached*>(scratch + job.cached)
    cdef Py_ssize_t task, block, part, i
    cdef Range filters
    for task in range(tasks.start, tasks.start + tasks.size):
        block, part = task // job.parts, task % job.parts
        filters = aligned_share(job.tiling.g.out_channels, job.parts, part, job.width)
        if cached.block != block:
            take_block(job, block, cached, scratch)
            cached.block = block
        sum_tiles_directly(job, &cached.direct, filters, scratch)
        if not cached.transformed.count:
            continue
        for i in range(ceil_div(filters.size, job.width)):
            if job.few:
                sum_few(job, cached, filters, i, scratch)
            else:
                sum_panel(job, cached, filters, i, cached.part == part, scratch)
            transform_outputs(job, &cached.transformed, panel_at(job, filters, i), scratch)
        cached.part = part if job.keeps else -1


cdef inline void append(Tiles* tiles, Corner corner, unsigned chosen) noexcept nogil:
    tiles.each[tiles.count] = Outputs(corner, chosen)
    tiles.count += 1


cdef void sum_tiles_directly(
    const Job* job, const Tiles* tiles, Range filters, char* scratch
) noexcept nogil:
    sum_directly(
        &job.at, &job.tiling, &job.w, job.flipped, &tiles.each[0], tiles.count, filters,
        job.width, scratch + job.direct,
    )


cdef inline Range panel_at(const Job* job, Range filters, Py_ssize_t index) noexcept nogil:
    cdef Range own = elements_of(Range(index, 1), job.width, filters.size)
    return Range(filters.start + own.start, own.size)


cdef void take_block(
    const Job* job, Py_ssize_t block, Cached* cached, char* scratch
) noexcept nogil:
    """Find or make the spectra of a block of tiles, and list each method's outputs.

    Each block of channels has a matrix for each frequency, with a row for each tile. A thread's own
    spectra leave out the tiles that are summed directly as a whole.
    """
    cdef Range tiles = share(job.tiling.count, job.blocks, block)
    cdef Py_ssize_t i
    cdef Corner corner
    cdef unsigned direct
    cached.inputs = scratch + job.inputs
    if job.shares:
        cached.inputs = job.shared_inputs + block * job.block_bytes
    elif job.few and tiles.size % FEW_TILES:  # spare tiles may be subnormal, and slow
        memset(cached.inputs, 0, job.block_bytes)
    cached.transformed.count = cached.direct.count = 0
    for i in range(tiles.start, tiles.start + tiles.size):
        corner = corner_of(&job.tiling, i)
        if job.shares:
            direct = job.shared_choices[i]
        else:
            direct = transform_tile(job, corner, cached.inputs, cached.transformed.count)
        if direct:
            append(&cached.direct, corner, direct)
        if job.shares or direct != ALL_OUTPUTS:
            append(&cached.transformed, corner, ~direct)


cdef void transform_shared(const void* context, Range rows, char* _) noexcept nogil:
    """A task is one row of a block's spectra. `few_tiles` reads the spare ones too."""
    cdef const Job* job = <Job*>context
    cdef Py_ssize_t i, row
    cdef char* spectra
    cdef Range tiles
    for i in range(rows.start, rows.start + rows.size):
        tiles, row = share(job.tiling.count, job.blocks, i // job.tiles), i % job.tiles
        spectra = job.shared_inputs + i // job.tiles * job.block_bytes
        if row < tiles.size:
            job.shared_choices[tiles.start + row] = transform_tile(
                job, corner_of(&job.tiling, tiles.start + row), spectra, row
            )
        elif job.few:
            transform_tile(job, corner_of(&job.tiling, 0), spectra, row)


cdef inline unsigned transform_tile(
    const Job* job, Corner corner, char* spectra, Py_ssize_t row
) noexcept nogil:
    """Fill a row of a block's spectra, and return the outputs that must be summed directly."""
    cdef const Tiling* tiling = &job.tiling
    cdef Py_ssize_t channels = tiling.g.channels, j
    cdef double peak = 0
    cdef Transform t
    t.plane, t.tile_block, t.spectrum_block = job.input_plane, BLOCK_LANES, BLOCK_LANES
    aim(&t, tiling, corner, True)
    for j in range(ceil_div(channels, job.depth)):
        t.tile = job.at.x + j * job.depth * ITEM
        t.length = min(job.depth, channels - j * job.depth)
        t.spectrum = spectra + (j * tiling.frequencies * t.plane + row * job.depth) * ITEM
        peak += tiling.algorithm.input(&t)
    cdef unsigned weak = weak_windows(&job.at, tiling, &job.weighting, corner, peak)
    return ALL_OUTPUTS if weak and is_quicker_directly(tiling, weak) else weak


cdef inline bint is_quicker_directly(const Tiling* tiling, unsigned weak) noexcept nogil:
    """Whether a tile's other outputs have fewer terms than it has frequencies."""
    return (tiling.down * tiling.across - count_bits(weak)) * tiling.g.taps <= tiling.frequencies


cdef void transform_filters(
    const Job* job, Range filters, Range channels, char* spectra, char* room
) noexcept nogil:
    cdef Py_ssize_t i
    cdef Range lanes
    cdef Panel p
    cdef Transform t
    t.tile_block, t.spectrum_block = job.w.taps * BLOCK_LANES, BLOCK_LANES
    t.plane, t.length = job.filter_plane, channels.size * BLOCK_LANES
    aim_at_taps(&t, &job.tiling, BLOCK_LANES, job.flipped)
    for i in range(ceil_div(filters.size, BLOCK_LANES)):
        lanes = elements_of(Range(i, 1), BLOCK_LANES, filters.size)
        lanes.start += filters.start
        if job.flipped:
            place_transposed(&p, &job.w, lanes, channels, NULL, room)
        else:
            place_filters(&p, &job.w, lanes, channels, room)
        t.tile, t.spectrum = <char*>p.b, spectra + i * job.depth * BLOCK_LANES * ITEM
        job.tiling.algorithm.filter(&t)


cdef void sum_panel(
    const Job* job, const Cached* cached, Range filters, Py_ssize_t index, bint ready, char* scratch
) noexcept nogil:
    """Sum the products at every frequency. With `ready`, the filters' spectra are still there."""
    cdef Py_ssize_t frequencies = job.tiling.frequencies, channels = job.tiling.g.channels
    cdef Py_ssize_t depths = ceil_div(channels, job.depth), plane = job.filter_plane * ITEM, j, f
    cdef Range own = panel_at(job, filters, index), block
    cdef char* spectra = scratch + job.filters
    cdef Ahead runs
    cdef Panel p = blank_panel()
    p.rows, p.terms, p.count = &job.rows[0], &job.terms[0], cached.transformed.count
    p.columns = round_up(own.size, job.at.kernels.lanes)
    p.b_block, p.c.stride = job.depth * BLOCK_LANES, job.width
    p.consecutive = True
    for j in range(depths):
        block = elements_of(Range(j, 1), job.depth, channels)
        if job.keeps:
            spectra = scratch + job.filters + (index * depths + j) * frequencies * plane
        if not ready:
            transform_filters(job, own, block, spectra, scratch + job.panel)
        p.depth = block.size
        runs = next_filters(job, filters, index + (j + 1) // depths, (j + 1) % depths)
        for f in range(frequencies):
            p.a = cached.inputs + (j * frequencies + f) * job.input_plane * ITEM
            p.b = spectra + f * plane
            p.c.data = scratch + job.sums + f * job.sum_plane * ITEM
            p.finish.addend = p.c.data if j else NULL
            if job.keeps:
                p.ahead = spread_over(&p, p.b + plane, 1, 0, plane)
            elif runs.runs:
                p.ahead = turn_of(&p, runs, f, frequencies)
            job.at.kernels.panel(&p)


cdef void sum_few(
    const Job* job, const Cached* cached, Range filters, Py_ssize_t index, char* scratch
) noexcept nogil:
    cdef Py_ssize_t depths = ceil_div(job.tiling.g.channels, FEW_DEPTH), j, _
    cdef Py_ssize_t groups = ceil_div(cached.transformed.count, FEW_TILES)
    cdef Py_ssize_t terms = (job.tiling.down + 2) * FEW_DEPTH
    cdef Py_ssize_t step = FEW_DEPTH * job.w.taps * BLOCK_LANES * ITEM // (groups * terms)
    cdef Range block
    cdef Panel p
    cdef Spectra s
    s.input_plane, s.sum_plane = job.input_plane, job.sum_plane
    for j in range(depths):
        block = elements_of(Range(j, 1), FEW_DEPTH, job.tiling.g.channels)
        place_filters(&p, &job.w, panel_at(job, filters, index), block, scratch + job.panel)
        s.filters, s.channels, s.add = p.b, block.size, j > 0
        s.inputs = cached.inputs + j * job.tiling.frequencies * s.input_plane * ITEM
        s.sums = scratch + job.sums
        # The next packed filters follow these.
        s.ahead = Ahead(p.b + block.size * job.w.taps * BLOCK_LANES * ITEM, 1, 0, step)
        for _ in range(groups):
            job.tiling.algorithm.few_tiles(&s)
            s.inputs += FEW_TILES * FEW_DEPTH * ITEM
            s.sums += FEW_TILES * BLOCK_LANES * ITEM
            s.ahead.start += terms * step


cdef inline Ahead next_filters(
    const Job* job, Range filters, Py_ssize_t index, Py_ssize_t depth
) noexcept nogil:
    cdef Range own = panel_at(job, filters, index)
    cdef Range block = elements_of(Range(depth, 1), job.depth, job.tiling.g.channels)
    return runs_of(&job.w, block, own) if job.flipped else runs_of(&job.w, own, block)


cdef inline Ahead turn_of(const Panel* p, Ahead all, unsigned turn, unsigned turns) noexcept nogil:
    """What one of several products fetches: some of the runs, or a piece of one."""
    cdef unsigned runs = (<unsigned>all.runs + turns - 1) // turns
    cdef unsigned pieces = max(turns // <unsigned>all.runs, 1)
    cdef unsigned length = <unsigned>all.step // pieces
    all.start += turn // pieces * runs * all.stride + turn % pieces * length
    return spread_over(p, all.start, runs, all.stride, length)


cdef void transform_outputs(
    const Job* job, const Tiles* tiles, Range filters, char* scratch
) noexcept nogil:
    """NaN, infinity or overflow, in the inputs or the filters, shows in a tile's sums.

    The lanes from there on are summed directly. They are unwritten, so their residual is intact.
    """
    cdef Py_ssize_t at = filters.start * ITEM, written, i
    cdef Range rest = filters
    cdef Tiles spoiled
    cdef Transform t
    t.plane, t.tile_block, t.spectrum_block = job.sum_plane, BLOCK_LANES, BLOCK_LANES
    t.tile, t.length = job.at.y + at, filters.size
    t.finish = finish_part(&job.at.finish, NULL, at, at, True, True)
    spoiled.count = 0
    for i in range(tiles.count):
        aim(&t, &job.tiling, tiles.each[i].corner, False)
        t.spectrum, t.skipped = scratch + job.sums + i * job.width * ITEM, ~tiles.each[i].chosen
        written = job.tiling.algorithm.output(&t)
        if written == filters.size:
            continue
        if filters.start + written != rest.start:  # The tiles that are listed stopped elsewhere.
            sum_tiles_directly(job, &spoiled, rest, scratch)
            spoiled.count, rest = 0, Range(filters.start + written, filters.size - written)
        append(&spoiled, tiles.each[i].corner, tiles.each[i].chosen)
    sum_tiles_directly(job, &spoiled, rest, scratch)
