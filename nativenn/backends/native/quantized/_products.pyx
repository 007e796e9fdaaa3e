"""Products and convolutions with packed weights of fewer bits.

A task is some rows of the result, for some columns of one group. It lays out its rows of inputs,
which stay in the L2 cache, and passes them over 64 filters at a time. Meanwhile its first tiles
fetch the next 64. A task of one row passes over many more at a time.
"""

cimport numpy as np
from libc.stdint cimport uint32_t
from libc.string cimport memcpy, memset

from .._arrays cimport data_of, size_of
from .._geometry cimport Axis, axis_of
from ..runtime._engine cimport COSTLY_GRAIN, PRODUCT_GRAIN, Engine
from ..runtime._ranges cimport Range, aligned_share, ceil_div, reserve, round_up
from ..runtime._scratch cimport scratch_for
from ..runtime._thread_pool cimport parallel_for
from ..simd._quantized cimport (
    AS_FLOAT, AS_INT8, AS_INT32, AS_UINT8, BLOCK_TERMS, BYTE_TILE_COLUMNS, BYTE_TILE_ROWS, EXACT,
    PANEL_FILTERS, SPLIT_ROWS, Block, ByteTile, Ending, Overflow,
)
from ._elements cimport element_of, kind_of, zero_point
from ._rows cimport Source, fill_rows, quantize_pixel, reads_one_pixel

cdef enum:
    FLOAT_RUN = 256  # terms in one running sum of floats
    MOST_ROWS = 192  # of a task
    FEW_WEIGHTS = 32768  # bytes, which cost so little to read again that tasks are small
    ROW_COST = 12  # of laying out one input, over that of reading one weight
    READ_COST = 8  # of reading one weight, in multiply-adds
    MARGIN = 31  # a centre may lie this far from the zero point, and rows of zeros are not split
    ROW_COLUMNS = 2048  # of a tile of one row, which has the most sums
    COLUMN_UNIT = 32  # tasks start at multiples of this
    TILE_PANELS = BYTE_TILE_COLUMNS // PANEL_FILTERS

cdef struct Job:
    Source source
    ByteTile tile  # as at the first row and column
    Ending ending  # each thread fills in its copy
    char* out
    const float* residual  # each of these four may be NULL
    const float* scales  # of the filters
    const float* bias
    const uint32_t* offsets
    Py_ssize_t batch, rows, groups, filters  # the filters of one group
    Py_ssize_t row_parts, row_unit, column_parts
    Py_ssize_t blocks_at, spare_at, sums_at  # in the scratch, which starts with the rows
    Py_ssize_t overflows_at, bounds_at  # a list for all tiles, and where each tile's part starts

np.import_array()


def quantized(
    Engine engine not None, np.ndarray out, np.ndarray x, np.ndarray w, np.ndarray scales,
    np.ndarray bias, np.ndarray residual, format, bint by_row, tuple clip, window,
):
    cdef Job job
    if not describe(&job, engine, out, x, w, 1, bias, residual, clip, window):
        return
    cdef Source* s = &job.source
    cdef Py_ssize_t steps = w.shape[w.ndim - 3], taps = s.h.kernel * s.w.kernel
    s.kind, s.by_row = kind_of(format), by_row
    job.tile.steps = taps * steps
    if scales is None:
        s.pixels = x.data
        s.run = s.pixel_bytes = s.channels * sizeof(float)
        job.tile.block_steps = FLOAT_RUN
    else:
        s.floats = <float*>x.data if s.channels else NULL
        s.run = s.pixel_bytes = round_up(s.channels, BLOCK_TERMS)
        s.pixel_blocks = min(s.run, 1) if by_row else s.run // BLOCK_TERMS
        s.staged = s.kernels.input_bytes[<int>s.kind] == 2
        job.tile.blocks_per_row = taps * s.pixel_blocks
        job.tile.block_steps = steps // max(s.pixel_blocks, 1)
        if scales.shape[1] == 1:
            job.scales = <float*>scales.data
        else:
            job.tile.scales = <float*>scales.data
    run(&job, engine)


def integer(
    Engine engine not None, np.ndarray out, np.ndarray x, np.ndarray quantizer, np.ndarray w,
    np.ndarray offsets, np.ndarray scales, np.ndarray bias, np.ndarray residual, bint is_signed,
    tuple clip, int out_zero, window,
):
    cdef Job job
    if not describe(&job, engine, out, x, w, w.shape[0], bias, residual, clip, window):
        return
    cdef Source* s = &job.source
    cdef Ending* ending = &job.ending
    cdef bint has_floats = element_of(x) == AS_FLOAT
    cdef int lowest = -128 if element_of(x) == AS_INT8 or has_floats and is_signed else 0
    s.kind, s.staged, s.keeps_nan = EXACT, True, ending.element == AS_FLOAT
    s.scale = (<float*>quantizer.data)[0]
    s.zero = zero_point((<float*>quantizer.data)[1], lowest) - lowest - 128
    s.pixel_bytes, s.run = s.channels, s.channels // job.groups
    if has_floats and s.channels:
        s.floats, s.pixel_blocks = <float*>x.data, 1
    else:
        s.pixels, s.flip = x.data, lowest + 128
    s.fill = s.zero ^ s.flip
    if s.kernels.split_tile:
        s.splits, s.tile_rows = True, SPLIT_ROWS
        s.centre = min(max(s.zero, -128 + MARGIN), 127 - MARGIN)
    job.tile.steps = job.tile.block_steps = w.shape[2]
    job.tile.blocks_per_row = 1
    job.scales, job.offsets = <float*>data_of(scales), <uint32_t*>offsets.data
    if ending.element in (AS_UINT8, AS_INT8):
        lowest = (-128 if ending.element == AS_INT8 else 0) - out_zero
        ending.out_zero = out_zero
        ending.low = min(max(ending.low, lowest), lowest + 255)
        ending.high = min(max(ending.high, lowest), lowest + 255)
    run(&job, engine)


cdef bint describe(
    Job* job, Engine engine, np.ndarray out, np.ndarray x, np.ndarray w, Py_ssize_t groups,
    np.ndarray bias, np.ndarray residual, tuple clip, window,
) except -1:
    """Fill in what all formats share, and say whether there is any work."""
    if size_of(out) == 0:
        return False
    memset(job, 0, sizeof(Job))
    cdef Source* s = &job.source
    cdef Ending* ending = &job.ending
    s.kernels, s.channels, s.scale = engine.quantized, x.shape[x.ndim - 1], 1
    s.tile_rows = BYTE_TILE_ROWS
    ending.stride = out.shape[out.ndim - 1]
    job.rows, job.groups = size_of(out) // ending.stride, groups
    job.filters = ending.stride // groups
    if window is None or s.channels == 0:
        job.batch, s.h, s.w = 1, Axis(1, 1, 1, 1, 0, 0, 1), Axis(job.rows, job.rows, 1, 1, 0, 0, 1)
    else:
        inputs, outputs = (0, 0, x.shape[1], x.shape[2]), (0, 0, out.shape[1], out.shape[2])
        job.batch = x.shape[0]
        s.h, s.w = axis_of(inputs, outputs, window, 0), axis_of(inputs, outputs, window, 1)
    job.tile.w = w.data
    job.tile.panel_bytes = size_of(w) // (groups * ceil_div(job.filters, PANEL_FILTERS))
    job.out, ending.element = out.data, element_of(out)
    job.bias, job.residual = <float*>data_of(bias), <float*>data_of(residual)
    ending.low, ending.high = clip
    return True


cdef int run(Job* job, Engine engine) except -1:
    cdef Source* s = &job.source
    cdef Py_ssize_t row_bytes = s.h.kernel * s.w.kernel * s.run, size = 0
    cdef double work = <double>(job.rows + READ_COST) * job.ending.stride * row_bytes
    if s.pixel_blocks or s.kind == EXACT:
        work /= 2
    else:
        work /= sizeof(float)
    cdef int threads = engine.threads_for(work, PRODUCT_GRAIN)
    if s.floats and not (reads_one_pixel(s) and job.groups == 1):
        _quantized_pixels = quantize_all(job, engine)  # which owns their memory until we return
    job.tile.x_stride = round_up(row_bytes, 64)
    if s.staged and not s.splits:
        job.tile.x_stride *= s.kernels.input_bytes[<int>s.kind]
    cut(job, threads, engine.cache)
    cdef Py_ssize_t rows = aligned_share(job.rows, job.row_parts, 0, job.row_unit).size
    reserve(&size, rows * job.tile.x_stride * (2 if s.splits else 1))
    job.blocks_at = reserve(&size, rows * job.tile.blocks_per_row * sizeof(Block))
    job.spare_at = reserve(&size, BYTE_TILE_ROWS * round_up(row_bytes, 64))
    job.sums_at = reserve(&size, ROW_COLUMNS * sizeof(float))
    job.bounds_at = reserve(&size, (ceil_div(rows, s.tile_rows) + 1) * sizeof(Overflow*))
    if s.splits:
        job.overflows_at = reserve(&size, rows * ceil_div(row_bytes, 8) * sizeof(Overflow))
    cdef Py_ssize_t tasks = job.row_parts * job.groups * job.column_parts
    return parallel_for(multiply, job, tasks, threads, scratch_for(threads, size), work)


cdef void cut(Job* job, int threads, Py_ssize_t cache) noexcept:
    """Tasks side by side each lay out the same rows, and those above each other read the same
    weights. So each factor of the thread count cuts whichever repeats less."""
    cdef Py_ssize_t tile_rows = job.source.tile_rows, tiles = ceil_div(job.rows, tile_rows)
    cdef Py_ssize_t strips = ceil_div(job.filters, COLUMN_UNIT)
    cdef Py_ssize_t most = min(cache // 4 // max(job.tile.x_stride, 1), MOST_ROWS)
    if job.tile.panel_bytes * ceil_div(job.filters, PANEL_FILTERS) <= FEW_WEIGHTS:
        most = min(most, 4 * BYTE_TILE_ROWS)
    cdef Py_ssize_t needed = ceil_div(tiles, max(most // tile_rows, 4))
    cdef Py_ssize_t down = 1, across = 1, factor = 2
    while threads > 1:
        while threads % factor:
            factor += 1
        threads //= factor
        if across * factor > strips or needed >= down * factor:
            down *= factor
        elif tiles >= down * factor and job.rows * ROW_COST * across > job.filters * down:
            down *= factor
        else:
            across *= factor
    if down > tiles:  # A large factor fitted neither way, and the columns take what they can.
        across = min(across * down // tiles, strips)
    job.row_parts, job.column_parts = min(round_up(needed, down), tiles), across
    # Among few tasks, equal shares matter more than whole tiles.
    job.row_unit = 1 if job.row_parts <= 2 * down else tile_rows


cdef np.ndarray quantize_all(Job* job, Engine engine):
    """Make the source one of bytes, and return the array that holds them."""
    cdef Source* s = &job.source
    cdef Py_ssize_t pixels = job.batch * s.h.size * s.w.size
    cdef Py_ssize_t block_bytes = round_up(pixels * s.pixel_blocks * sizeof(Block), 64)
    cdef np.npy_intp size = block_bytes + pixels * s.pixel_bytes + 64
    cdef np.ndarray memory = np.PyArray_EMPTY(1, &size, np.NPY_UINT8, 0)
    cdef char* start = memory.data + -<size_t>memory.data % 64
    s.blocks, s.pixels = <Block*>start, start + block_bytes
    parallel_for(quantize_some, s, pixels, engine.threads_for(pixels * s.channels, COSTLY_GRAIN))
    s.floats = NULL
    return memory


cdef void quantize_some(const void* context, Range pixels, char* _) noexcept nogil:
    cdef const Source* s = <Source*>context
    cdef Py_ssize_t i
    for i in range(pixels.start, pixels.start + pixels.size):
        quantize_pixel(s, i, s.pixels + i * s.pixel_bytes, s.blocks + i * s.pixel_blocks)


cdef void multiply(const void* context, Range tasks, char* scratch) noexcept nogil:
    cdef Job own = (<Job*>context)[0]
    cdef Job* job = &own
    cdef Py_ssize_t task, group, part, width
    cdef Range rows, columns, strip
    cdef Overflow** bounds = <Overflow**>(scratch + job.bounds_at)
    bounds[0] = <Overflow*>(scratch + job.overflows_at)
    for task in range(tasks.start, tasks.start + tasks.size):
        part = task // job.column_parts
        group = part % job.groups
        rows = aligned_share(job.rows, job.row_parts, part // job.groups, job.row_unit)
        columns = aligned_share(job.filters, job.column_parts, task % job.column_parts, COLUMN_UNIT)
        while not fill_rows(
            &job.source, rows, group, scratch, job.tile.x_stride, <Block*>(scratch + job.blocks_at),
            job.tile.blocks_per_row, scratch + job.spare_at, bounds,
        ):
            stop_splitting(job)
        width = ROW_COLUMNS if rows.size == 1 else BYTE_TILE_COLUMNS
        while columns.size > 0:
            strip = Range(columns.start, min(columns.size, width))
            if rows.size == 1:
                multiply_row(job, rows.start, group, strip, scratch)
            else:
                multiply_strip(job, rows, group, strip, scratch)
            columns = Range(columns.start + width, columns.size - width)


cdef inline void stop_splitting(Job* job) noexcept nogil:
    """Widen the inputs instead, which gives the same sums."""
    job.source.splits, job.source.centre, job.source.tile_rows = False, 0, BYTE_TILE_ROWS
    job.tile.x_stride *= 2


cdef void multiply_row(
    Job* job, Py_ssize_t row, Py_ssize_t group, Range strip, char* scratch
) noexcept nogil:
    cdef ByteTile tile = first_tile(job, group, strip, scratch)
    cdef Py_ssize_t column = group * job.filters + strip.start, left = strip.size
    sum_tile(&job.source, &tile)
    while left > 0:
        tile.columns = min(left, BYTE_TILE_COLUMNS)
        describe_columns(job, column, tile.columns)
        finish(job, &tile, row, column)
        tile.sums = <float*>tile.sums + BYTE_TILE_COLUMNS
        column, left = column + BYTE_TILE_COLUMNS, left - BYTE_TILE_COLUMNS


cdef void multiply_strip(
    Job* job, Range rows, Py_ssize_t group, Range strip, char* scratch
) noexcept nogil:
    cdef ByteTile tile = first_tile(job, group, strip, scratch)
    cdef Py_ssize_t column = group * job.filters + strip.start, tile_rows = job.source.tile_rows
    cdef Py_ssize_t later = ceil_div(job.filters - strip.start, PANEL_FILTERS) - TILE_PANELS, i
    cdef Overflow** bounds = <Overflow**>(scratch + job.bounds_at)
    describe_columns(job, column, strip.size)
    for i in range(ceil_div(rows.size, tile_rows)):
        tile.rows = min(rows.size - i * tile_rows, tile_rows)
        tile.overflows, tile.overflows_end = bounds[i], bounds[i + 1]
        tile.ahead = tile.w
        if i < min(TILE_PANELS, later):
            tile.ahead += (TILE_PANELS + i) * tile.panel_bytes
        sum_tile(&job.source, &tile)
        finish(job, &tile, rows.start + i * tile_rows, column)
        tile.x += tile.rows * tile.x_stride
        tile.blocks += tile.rows * tile.blocks_per_row


cdef inline ByteTile first_tile(
    const Job* job, Py_ssize_t group, Range strip, char* scratch
) noexcept nogil:
    """Return the tile of a task's first row, for some columns of one group."""
    cdef ByteTile tile = job.tile
    cdef Overflow** bounds = <Overflow**>(scratch + job.bounds_at)
    cdef Py_ssize_t panel = group * ceil_div(job.filters, PANEL_FILTERS)
    tile.rows, tile.columns, tile.sums = 1, strip.size, scratch + job.sums_at
    tile.x, tile.blocks = scratch, <Block*>(scratch + job.blocks_at)
    tile.overflows, tile.overflows_end = bounds[0], bounds[1]
    tile.w += (panel + strip.start // PANEL_FILTERS) * tile.panel_bytes
    if tile.scales:
        tile.scales += strip.start * tile.blocks_per_row
    return tile


cdef inline void sum_tile(const Source* s, const ByteTile* tile) noexcept nogil:
    if s.splits:
        s.kernels.split_tile(tile)
    else:
        s.kernels.tile[<int>s.kind](tile)


cdef inline void finish(
    Job* job, const ByteTile* tile, Py_ssize_t row, Py_ssize_t column
) noexcept nogil:
    cdef Ending* ending = &job.ending
    cdef Py_ssize_t at = row * ending.stride + column
    ending.out = job.out + at * (4 if ending.element in (AS_FLOAT, AS_INT32) else 1)
    ending.residual = job.residual + at if job.residual else NULL
    job.source.kernels.finish(tile, ending, job.source.kind == EXACT)


cdef void describe_columns(Job* job, Py_ssize_t first, Py_ssize_t count) noexcept nogil:
    cdef Ending* ending = &job.ending
    cdef const Source* s = &job.source
    cdef const float* scales
    cdef const uint32_t* zeros
    cdef const uint32_t* totals
    cdef Py_ssize_t i, stride = ending.stride
    cdef uint32_t offset = s.kernels.exact_offset, zero = s.zero - s.centre
    cdef float scale = s.scale
    if job.scales:
        scales = job.scales + first
        for i in range(count):
            ending.scales[i] = scale * scales[i]
    else:
        for i in range(count):
            ending.scales[i] = 1
    if job.bias:
        memcpy(ending.bias, job.bias + first, count * sizeof(float))
    if job.offsets:
        zeros, totals = job.offsets + first, job.offsets + stride + first
        for i in range(count):
            ending.factors[i] = offset - zeros[i]
            ending.constants[i] = totals[stride + i] - zero * totals[i]
