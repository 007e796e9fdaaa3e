"""Winograd's filter gradient: the transpose of _winograd.pyx.

The spectra of x and of dy are multiplied and summed over a block of tiles, for a few channels at a
time. Those sums are taken back while they are in the cache, and added up as filters.

Every tile adds to every result, so where there are outliers the whole pass is left to the direct
sum (_filter_outliers.pxd).
"""

from .._geometry cimport Geometry
from ..runtime._engine cimport PRODUCT_GRAIN
from ..runtime._ranges cimport Range, ceil_div, elements_of, reserve, round_up, share
from ..simd._kernels cimport BLOCK_LANES, Matrix, Panel, Transform
from ._filter_outliers cimport spoils_filter_gradient
from ._filter_sums cimport Share, Shares, balance, deliver, most_channels, run_shares, share_at
from ._panels cimport SUMMED_BLOCKS, adding, blank_panel, panel_width
from ._tiling cimport ITEM, aim, aim_at_taps, corner_of

cdef enum:
    TILES = 48  # of a block
    MAX_TILES = 64  # so many tiles still make a single block

cdef struct Job:
    Shares shares
    Operands at
    Tiling tiling
    Py_ssize_t plane, sum_plane  # from one frequency to the next
    Py_ssize_t panel_totals  # the bytes of one panel's, or 0 if a task has a single block of tiles
    Py_ssize_t inputs, outputs, sums, totals  # where each lies in scratch memory
    ptrdiff_t rows[BLOCK_LANES]
    ptrdiff_t terms[MAX_TILES]


cdef bint try_backward_filter(Engine engine, const Operands* at, const Tiling* tiling) except -1:
    """Return false, with nothing written, if these values need the direct sum."""
    cdef const Geometry* g = &tiling.g
    cdef Py_ssize_t spectrum = tiling.frequencies * ITEM, total = 0, i
    cdef Job job
    cdef Shares* s = &job.shares
    job.at, job.tiling = at[0], tiling[0]
    s.kernels, s.dw, s.taps, s.groups = at.kernels, at.w, g.taps, 1
    s.channels, s.filters = g.channels, g.out_channels
    s.width = min(panel_width(at.kernels), round_up(s.filters, BLOCK_LANES))
    cdef double work = <double>tiling.count * tiling.frequencies * s.channels * s.filters
    cdef int threads = engine.threads_for(work, PRODUCT_GRAIN)
    if spoils_filter_gradient(at, tiling, threads):
        return False

    s.units = 1
    if tiling.count > MAX_TILES:
        s.units = min(round_up(ceil_div(tiling.count, TILES), threads), tiling.count)
    cdef Py_ssize_t tiles = ceil_div(tiling.count, s.units), panels = ceil_div(s.filters, s.width)
    cdef Py_ssize_t channels = max(2 * engine.cache // (tiles * spectrum), 16) // 16 * 16
    s.channel_parts, s.filter_parts = ceil_div(s.channels, channels), 1
    if s.units > 1:  # a task's totals stay in the cache from one block to the next
        job.panel_totals = most_channels(s) * g.taps * s.width * ITEM
        s.filter_parts = ceil_div(panels, max(engine.cache // job.panel_totals, 1))
    balance(s, threads, engine.cache)

    channels = round_up(most_channels(s), BLOCK_LANES)
    job.plane, job.sum_plane = tiles * BLOCK_LANES | 16, BLOCK_LANES * s.width | 16
    job.panel_totals = channels * g.taps * s.width * ITEM if s.units > s.batches else 0
    job.inputs = reserve(&total, channels // BLOCK_LANES * job.plane * spectrum)
    job.outputs = reserve(&total, s.width // BLOCK_LANES * job.plane * spectrum)
    job.sums = reserve(&total, job.sum_plane * spectrum)
    job.totals = reserve(&total, max(
        ceil_div(panels, s.filter_parts) * job.panel_totals, BLOCK_LANES * g.taps * s.width * ITEM
    ))
    for i in range(BLOCK_LANES):
        job.rows[i] = i
    for i in range(tiles):
        job.terms[i] = i * BLOCK_LANES
    run_shares(run_tasks, s, threads, total, work)
    return True


cdef void run_tasks(const void* context, Range tasks, char* scratch) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef const Shares* s = &job.shares
    cdef Py_ssize_t task, index, i
    cdef Range tiles, lanes
    cdef Share own
    for task in range(tasks.start, tasks.start + tasks.size):
        own = share_at(s, task)
        for index in range(own.units.size):
            tiles = share(job.tiling.count, s.units, own.units.start + index)
            transform_tiles(job, tiles, own.channels, True, scratch + job.inputs)
            for i in range(ceil_div(own.filters.size, s.width)):
                lanes = elements_of(Range(i, 1), s.width, own.filters.size)
                lanes.start += own.filters.start
                transform_tiles(job, tiles, lanes, False, scratch + job.outputs)
                sum_panel(job, &own, index, tiles.size, lanes, i * job.panel_totals, scratch)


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
    const Job* job, const Share* own, Py_ssize_t index, Py_ssize_t tiles, Range lanes,
    Py_ssize_t at, char* scratch,
) noexcept nogil:
    """Add the task's block of tiles with this index. The panel's totals lie `at` bytes in."""
    cdef const Shares* s = &job.shares
    cdef Py_ssize_t j, f, c
    cdef Range block
    cdef Matrix totals = Matrix(scratch + job.totals + at, s.width, NULL)
    cdef Panel p = blank_panel()
    cdef Transform t
    p.rows, p.terms, p.depth = &job.rows[0], &job.terms[0], tiles
    p.columns = round_up(lanes.size, s.kernels.lanes)
    p.b_block, p.c.stride = job.tiling.frequencies * job.plane, s.width
    t.plane, t.tile_block, t.spectrum_block = job.sum_plane, BLOCK_LANES, BLOCK_LANES
    t.length, t.ahead = p.columns, 0
    aim_at_taps(&t, &job.tiling, s.width, False)
    for j in range(ceil_div(own.channels.size, BLOCK_LANES)):
        block = elements_of(Range(j, 1), BLOCK_LANES, own.channels.size)
        block.start += own.channels.start
        p.count = block.size
        for f in range(job.tiling.frequencies):
            p.a = scratch + job.inputs + (j * p.b_block + f * job.plane) * ITEM
            p.b = scratch + job.outputs + f * job.plane * ITEM
            p.c.data = scratch + job.sums + f * job.sum_plane * ITEM
            s.kernels.panel(&p)
        for c in range(block.size):
            t.spectrum = scratch + job.sums + c * s.width * ITEM
            t.tile = totals.data + c * s.taps * s.width * ITEM
            t.finish = adding(t.tile if index % SUMMED_BLOCKS else NULL)
            job.tiling.algorithm.filter_grad(&t)
        if index + 1 == own.units.size or (index + 1) % SUMMED_BLOCKS == 0:
            deliver(s, own, lanes, block, &totals, index >= SUMMED_BLOCKS)
        if job.panel_totals:
            totals.data += BLOCK_LANES * s.taps * s.width * ITEM
