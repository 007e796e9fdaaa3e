"""Winograd's filter gradient: the transpose of _winograd.pyx.

The spectra of x and of dy are multiplied and summed over a block of tiles, for a few channels at a
time. Those sums are taken back while they are in the cache, and added up as filters.

Threads divide the tiles if each can afford a copy of the gradient. Otherwise they divide the
gradient, and many of them share the spectra, which a first loop makes.

Every tile adds to every result, so where there are outliers the whole pass is left to the direct
sum (_filter_outliers.pxd).
"""

from .._geometry cimport Geometry
from ..runtime._engine cimport PRODUCT_GRAIN
from ..runtime._ranges cimport Range, ceil_div, elements_of, reserve, round_up, share
from ..runtime._scratch cimport Scratch
from ..runtime._thread_pool cimport parallel_for
from ..simd._kernels cimport BLOCK_LANES, Matrix, Panel, Transform
from . cimport _nhwc_filter
from ._filter_outliers cimport EVEN, UNEVEN, Verdict, survey_values
from ._filter_sums cimport (
    Share, Shares, balance, deliver, gradient_bytes, most_channels, run_shares, scratch_for_shares,
    share_at,
)
from ._panels cimport SUMMED_BLOCKS, adding, blank_panel, panel_width
from ._tiling cimport ITEM, OWN_TILES, aim, aim_at_taps, corner_of

cdef enum:
    TILES = 48  # of a block
    MAX_TILES = 64  # so many tiles still make a single block
    SHARED_BYTES = 2 << 20  # of shared spectra, at most, for each thread
    CELL_SIDE = 32  # the channels and the filters that repay fetching shared spectra

cdef struct Block:  # of tiles
    Py_ssize_t index
    Range tiles
    char* inputs  # the spectra of a task's channels
    char* outputs  # and those of a panel's filters

cdef struct Job:
    Shares shares
    Operands at
    Tiling tiling
    bint shares_spectra
    Py_ssize_t tiles  # the most in a block
    Py_ssize_t plane, sum_plane  # from one frequency to the next
    Py_ssize_t panel_totals  # the bytes of one panel's, or 0 if a task has a single block of tiles
    Py_ssize_t inputs, outputs, sums, totals  # where each lies in scratch memory
    char* spectra  # the shared ones. Each block has those of x, and then those of dy
    Py_ssize_t input_bytes, block_bytes
    ptrdiff_t rows[BLOCK_LANES]
    ptrdiff_t terms[MAX_TILES]


cdef int backward_filter(Engine engine, const Operands* at, const Tiling* tiling) except -1:
    cdef const Geometry* g = &tiling.g
    cdef Py_ssize_t spectrum = tiling.frequencies * ITEM, total = 0, shared = 0, i
    cdef Job job
    cdef Shares* s = &job.shares
    job.at, job.tiling = at[0], tiling[0]
    s.kernels, s.dw, s.taps, s.groups = at.kernels, at.w, g.taps, 1
    s.channels, s.filters = g.channels, g.out_channels
    s.width = min(panel_width(at.kernels), round_up(s.filters, BLOCK_LANES))
    cdef double work = <double>tiling.count * tiling.frequencies * s.channels * s.filters
    cdef int threads = engine.threads_for(work, PRODUCT_GRAIN)
    cdef Verdict verdict = survey_values(at, tiling, threads)
    if verdict != EVEN:
        return _nhwc_filter.backward_filter(engine, at, g, verdict == UNEVEN)

    choose_batches(&job, threads, engine.cache)
    choose_parts(&job, threads, engine.cache)
    cdef Py_ssize_t channels = round_up(most_channels(s), BLOCK_LANES)
    cdef Py_ssize_t panels = ceil_div(s.filters, s.width)
    job.plane, job.sum_plane = job.tiles * BLOCK_LANES | 16, BLOCK_LANES * s.width | 16
    job.panel_totals = channels * g.taps * s.width * ITEM if s.units > s.batches else 0
    if job.shares_spectra:
        job.input_bytes = spectra_bytes(&job, s.channels)
        job.block_bytes = job.input_bytes + spectra_bytes(&job, s.filters)
        shared = s.units * job.block_bytes
    else:
        job.inputs = reserve(&total, spectra_bytes(&job, channels))
        job.outputs = reserve(&total, spectra_bytes(&job, s.width))
    job.sums = reserve(&total, job.sum_plane * spectrum)
    job.totals = reserve(&total, max(
        ceil_div(panels, s.filter_parts) * job.panel_totals, BLOCK_LANES * g.taps * s.width * ITEM
    ))
    for i in range(BLOCK_LANES):
        job.rows[i] = i
    for i in range(job.tiles):
        job.terms[i] = i * BLOCK_LANES
    cdef Scratch scratch = scratch_for_shares(s, threads, total, shared)
    if job.shares_spectra:
        job.spectra = scratch.part(threads)
        parallel_for(transform_shared, &job, s.units * job.tiles, threads)
    return run_shares(run_tasks, s, threads, scratch, work)


cdef void choose_batches(Job* job, int threads, Py_ssize_t cache) noexcept:
    """Cut the tiles into batches and blocks, and decide whether the threads share the spectra."""
    cdef Shares* s = &job.shares
    cdef const Tiling* t = &job.tiling
    cdef Py_ssize_t pixel = (s.channels + s.filters) * ITEM, room = cache, cells
    if threads > 2:  # The copies may take as much memory as x and dy.
        room = max(cache, t.g.batch * t.g.out_volume * pixel // threads)
    s.batches = threads if gradient_bytes(s) <= room else 1
    job.shares_spectra = (
        threads > 2
        and (s.batches == 1 or t.count < OWN_TILES * threads)
        and t.count * t.frequencies * pixel // threads <= SHARED_BYTES
    )
    if job.shares_spectra:
        cells = ceil_div(s.channels, CELL_SIDE) * ceil_div(s.filters, max(s.width, CELL_SIDE))
        s.batches = min(ceil_div(threads, cells), ceil_div(t.count, OWN_TILES))
    s.units = 1
    if t.count > MAX_TILES:
        s.units = min(round_up(ceil_div(t.count, TILES), s.batches), t.count)
    s.batches, job.tiles = min(s.batches, s.units), ceil_div(t.count, s.units)


cdef void choose_parts(Job* job, int threads, Py_ssize_t cache) noexcept:
    cdef Shares* s = &job.shares
    cdef Py_ssize_t most = max(2 * cache // (job.tiles * job.tiling.frequencies * ITEM), 16)
    cdef Py_ssize_t parts = 1, totals
    s.channel_parts, s.filter_parts = ceil_div(s.channels, most // 16 * 16), 1
    if job.shares_spectra:  # Square parts fetch the least. Each starts at a block of lanes.
        while 2 * parts * parts * s.batches * s.filters < threads * s.channels:
            parts *= 2
        parts = round_up(s.channel_parts, parts)
        s.channel_parts = max(min(parts, s.channels // BLOCK_LANES), 1)
    if s.units > 1:  # a task's totals stay in the cache from one block to the next
        totals = most_channels(s) * s.taps * s.width * ITEM
        s.filter_parts = ceil_div(ceil_div(s.filters, s.width), max(cache // totals, 1))
    balance(s, threads)


cdef inline Py_ssize_t spectra_bytes(const Job* job, Py_ssize_t channels) noexcept nogil:
    """The size of one block's spectra for so many channels."""
    return ceil_div(channels, BLOCK_LANES) * job.tiling.frequencies * job.plane * ITEM


cdef void transform_shared(const void* context, Range rows, char* _) noexcept nogil:
    """A task is one row of a block's spectra."""
    cdef const Job* job = <Job*>context
    cdef Py_ssize_t i, row
    cdef char* spectra
    cdef Range tiles
    for i in range(rows.start, rows.start + rows.size):
        tiles, row = share(job.tiling.count, job.shares.units, i // job.tiles), i % job.tiles
        spectra = job.spectra + i // job.tiles * job.block_bytes + row * BLOCK_LANES * ITEM
        tiles = Range(tiles.start + row, row < tiles.size)
        transform_tiles(job, tiles, Range(0, job.shares.channels), True, spectra)
        transform_tiles(job, tiles, Range(0, job.shares.filters), False, spectra + job.input_bytes)


cdef void run_tasks(const void* context, Range tasks, char* scratch) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef const Shares* s = &job.shares
    cdef Py_ssize_t task, index, i
    cdef Range lanes
    cdef Share own
    cdef Block block
    for task in range(tasks.start, tasks.start + tasks.size):
        own = share_at(s, task)
        for index in range(own.units.size):
            block.index = own.units.start + index
            block.tiles = share(job.tiling.count, s.units, block.index)
            block.inputs = spectra_of(job, &block, own.channels, True, scratch)
            for i in range(ceil_div(own.filters.size, s.width)):
                lanes = elements_of(Range(i, 1), s.width, own.filters.size)
                lanes.start += own.filters.start
                block.outputs = spectra_of(job, &block, lanes, False, scratch)
                sum_panel(job, &own, &block, lanes, i * job.panel_totals, scratch)


cdef char* spectra_of(
    const Job* job, const Block* block, Range channels, bint of_input, char* scratch
) noexcept nogil:
    """Find or make a block's spectra for some channels of x or of dy."""
    cdef char* spectra
    if job.shares_spectra:
        spectra = job.spectra + block.index * job.block_bytes + (0 if of_input else job.input_bytes)
        return spectra + spectra_bytes(job, channels.start)
    spectra = scratch + (job.inputs if of_input else job.outputs)
    transform_tiles(job, block.tiles, channels, of_input, spectra)
    return spectra


cdef void transform_tiles(
    const Job* job, Range tiles, Range channels, bint of_input, char* spectra
) noexcept nogil:
    """Each 16 channels get a matrix for each frequency, with a row for each tile."""
    cdef Py_ssize_t i
    cdef Transform t
    t.tile, t.length = (job.at.x if of_input else job.at.y) + channels.start * ITEM, channels.size
    t.plane, t.tile_block = job.plane, BLOCK_LANES
    t.spectrum_block = job.tiling.frequencies * job.plane
    for i in range(tiles.size):
        aim(&t, &job.tiling, corner_of(&job.tiling, tiles.start + i), of_input)
        t.spectrum = spectra + i * BLOCK_LANES * ITEM
        (job.tiling.algorithm.input if of_input else job.tiling.algorithm.output_grad)(&t)


cdef void sum_panel(
    const Job* job, const Share* own, const Block* block, Range lanes, Py_ssize_t at, char* scratch
) noexcept nogil:
    """Add one of the task's blocks. The panel's totals lie `at` bytes in."""
    cdef const Shares* s = &job.shares
    cdef Py_ssize_t index = block.index - own.units.start, j, f, c
    cdef Range channels
    cdef Matrix totals = Matrix(scratch + job.totals + at, s.width, NULL)
    cdef Panel p = blank_panel()
    cdef Transform t
    p.rows, p.terms, p.depth = &job.rows[0], &job.terms[0], block.tiles.size
    p.columns = round_up(lanes.size, s.kernels.lanes)
    p.b_block, p.c.stride = job.tiling.frequencies * job.plane, s.width
    t.plane, t.tile_block, t.spectrum_block = job.sum_plane, BLOCK_LANES, BLOCK_LANES
    t.length, t.ahead = p.columns, 0
    aim_at_taps(&t, &job.tiling, s.width, False)
    for j in range(ceil_div(own.channels.size, BLOCK_LANES)):
        channels = elements_of(Range(j, 1), BLOCK_LANES, own.channels.size)
        channels.start += own.channels.start
        p.count = channels.size
        for f in range(job.tiling.frequencies):
            p.a = block.inputs + (j * p.b_block + f * job.plane) * ITEM
            p.b = block.outputs + f * job.plane * ITEM
            p.c.data = scratch + job.sums + f * job.sum_plane * ITEM
            s.kernels.panel(&p)
        for c in range(channels.size):
            t.spectrum = scratch + job.sums + c * s.width * ITEM
            t.tile = totals.data + c * s.taps * s.width * ITEM
            t.finish = adding(t.tile if index % SUMMED_BLOCKS else NULL)
            job.tiling.algorithm.filter_grad(&t)
        if index + 1 == own.units.size or (index + 1) % SUMMED_BLOCKS == 0:
            deliver(s, own, lanes, channels, &totals, index >= SUMMED_BLOCKS)
        if job.panel_totals:
            totals.data += BLOCK_LANES * s.taps * s.width * ITEM
