"""Filters as the b of a panel: in blocks of 16 lanes, with a row for each channel and tap.

That is also how packed filters lie, so those are read in place. Others are copied a panel at a
time, just before they are used. Spare lanes are cleared: subnormal leftovers would be slow.
"""

from libc.string cimport memset

from ..runtime._ranges cimport ceil_div, elements_of
from ..simd._kernels cimport BLOCK_LANES, Matrix, Spacing


cdef void place_filters(
    Panel* p, const Filters* w, Range filters, Range channels, char* room
) noexcept nogil:
    """Make the filters the b of a panel, with one filter in each lane."""
    cdef Py_ssize_t size = w.kernels.itemsize, whole = w.channels * w.taps, i, k
    cdef Py_ssize_t first = channels.start * w.taps, depth = channels.size * w.taps
    cdef Matrix source = Matrix(NULL, whole, NULL), block = Matrix(room, BLOCK_LANES, NULL)
    cdef Spacing lane = Spacing(NULL, NULL, BLOCK_LANES, BLOCK_LANES, 1, depth, 1)
    cdef Range lanes
    p.columns = filters.size
    if w.packed and filters.start % BLOCK_LANES == 0:
        p.b = w.data + (filters.start * whole + first * BLOCK_LANES) * size
        p.b_block = whole * BLOCK_LANES
        return
    p.b, p.b_block = room, depth * BLOCK_LANES
    clear_spare_lanes(p, w.kernels)
    for i in range(ceil_div(filters.size, BLOCK_LANES)):
        lanes = elements_of(Range(i, 1), BLOCK_LANES, filters.size)
        lanes.start += filters.start
        if not w.packed:
            source.data = w.data + (lanes.start * whole + first) * size
            w.kernels.transpose(&block, &source, lanes.size, depth, 0)
        k = lanes.start
        while w.packed and k < lanes.start + lanes.size:  # a group may start within a block
            lane.columns = min(lanes.start + lanes.size - k, BLOCK_LANES - k % BLOCK_LANES)
            lane.dense = block.data + (k - lanes.start) * size
            lane.spaced = w.data + (k % BLOCK_LANES + first * BLOCK_LANES) * size
            lane.spaced += (k - k % BLOCK_LANES) * whole * size
            w.kernels.gather(&lane)
            k += lane.columns
        block.data += p.b_block * size


cdef void place_transposed(
    Panel* p, const Filters* w, Range channels, Range filters, const TapOrder* order, char* room
) noexcept nogil:
    """Make plain filters the b of a panel, with a lane per channel and a row per filter and tap."""
    cdef Py_ssize_t size = w.kernels.itemsize, taps = w.taps, k, t, i, lanes
    cdef Matrix source = Matrix(NULL, taps, NULL), block = Matrix(NULL, BLOCK_LANES, NULL)
    cdef Spacing rows = Spacing(room, NULL, BLOCK_LANES, w.channels, 1, filters.size, 0)
    p.b, p.columns = room, channels.size
    p.b_block = (order.rows if order else filters.size * taps) * BLOCK_LANES
    clear_spare_lanes(p, w.kernels)
    if taps == 1:
        rows.spaced = w.data + (filters.start * w.channels + channels.start) * size
        for i in range(ceil_div(channels.size, BLOCK_LANES)):
            rows.columns = min(channels.size - i * BLOCK_LANES, BLOCK_LANES)
            w.kernels.gather(&rows)
            rows.dense += p.b_block * size
            rows.spaced += BLOCK_LANES * size
        return
    if order:
        block.offsets = order.room
    for k in range(filters.size):
        for t in range(taps if order else 0):
            order.room[t] = (order.first[t] + k * order.step[t]) * BLOCK_LANES
        source.data = w.data + ((filters.start + k) * w.channels + channels.start) * taps * size
        block.data = room + (0 if order else k * taps * BLOCK_LANES * size)
        for i in range(ceil_div(channels.size, BLOCK_LANES)):
            lanes = min(channels.size - i * BLOCK_LANES, BLOCK_LANES)
            w.kernels.transpose(&block, &source, lanes, taps, 0)
            source.data += lanes * taps * size
            block.data += p.b_block * size


cdef inline void clear_spare_lanes(const Panel* p, const Kernels* kernels) noexcept nogil:
    cdef Py_ssize_t block = p.b_block * kernels.itemsize
    if p.columns % BLOCK_LANES:
        memset(<char*>p.b + p.columns // BLOCK_LANES * block, 0, block)


cdef Ahead runs_of(const Filters* w, Range filters, Range channels) noexcept nogil:
    """Where some filters' channels lie in memory. Its `step` is the length of a run."""
    cdef Py_ssize_t together = BLOCK_LANES if w.packed else 1
    cdef Py_ssize_t channel = w.taps * together * w.kernels.itemsize
    return Ahead(
        w.data + (filters.start // together * w.channels + channels.start) * channel,
        ceil_div(filters.size, together), w.channels * channel, channels.size * channel,
    )
