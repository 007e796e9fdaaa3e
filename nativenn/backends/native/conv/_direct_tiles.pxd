# The direct sum for single outputs of a Winograd pass.
#
# A few tiles at a time are copied with their padding, one block of channels after another, and
# serve as the a of a panel. The blocks are the same for any count of threads.
#
# An input with few channels that are not zero comes here as a whole, so the others are left out.

from libc.math cimport isfinite
from libc.stdint cimport uint32_t
from libc.string cimport memcpy, memmove, memset

from .._geometry cimport Operands
from ..runtime._ranges cimport Range, ceil_div, elements_of
from ..simd._kernels cimport BLOCK_LANES, Kernels, Panel, Transform
from ._filters cimport Filters, place_filters, place_transposed
from ._panels cimport blank_panel, finish_part
from ._tiling cimport ITEM, Outputs, Tiling, aim

cdef enum:
    DIRECT_TILES = 12  # in one panel
    DIRECT_OUTPUTS = 16 * DIRECT_TILES
    DIRECT_TERMS = 400  # the most channels times taps of a block

cdef struct Live:  # the channels of a block that are not zero throughout, and their terms
    Py_ssize_t count
    Py_ssize_t channels[DIRECT_TERMS]
    ptrdiff_t terms[DIRECT_TERMS]


cdef inline Py_ssize_t block_channels(const Tiling* tiling) noexcept nogil:
    return DIRECT_TERMS // tiling.g.taps // 16 * 16


cdef inline Py_ssize_t direct_room(const Tiling* tiling, Py_ssize_t width) noexcept nogil:
    """The bytes that `sum_directly` needs for its filters, and then for its inputs."""
    cdef Py_ssize_t inputs = DIRECT_TILES * tiling.frequencies * block_channels(tiling)
    return (DIRECT_TERMS * width + inputs) * ITEM


cdef inline void sum_directly(
    const Operands* at, const Tiling* tiling, const Filters* w, bint flipped,
    const Outputs* tiles, Py_ssize_t count, Range filters, Py_ssize_t width, char* room,
) noexcept nogil:
    """Write the chosen outputs of `count` tiles for these filters, in panels of `width` filters."""
    cdef Py_ssize_t channels = tiling.g.channels, step = block_channels(tiling), offset, i, j, k
    cdef ptrdiff_t sources[DIRECT_OUTPUTS]
    cdef ptrdiff_t targets[DIRECT_OUTPUTS]
    cdef ptrdiff_t terms[DIRECT_TERMS]
    cdef char* inputs = room + DIRECT_TERMS * width * ITEM
    cdef Range some, block, lanes
    cdef Panel p = blank_panel()
    cdef Live live
    if not count:
        return
    list_terms(tiling, flipped, terms)
    p.a, p.rows, p.c.offsets = inputs, &sources[0], &targets[0]
    for i in range(ceil_div(count, DIRECT_TILES)):
        some = elements_of(Range(i, 1), DIRECT_TILES, count)
        p.count = list_outputs(tiling, tiles + some.start, some.size, sources, targets)
        for j in range(ceil_div(channels, step) if p.count else 0):
            block = elements_of(Range(j, 1), step, channels)
            copy_tiles(at, tiling, tiles + some.start, some.size, block, inputs)
            find_live(&live, tiling, <uint32_t*>inputs, some.size, block.size, terms)
            for k in range(ceil_div(filters.size, width)):
                lanes = elements_of(Range(k, 1), width, filters.size)
                lanes.start += filters.start
                if flipped:
                    place_transposed(&p, w, lanes, block, NULL, room)
                else:
                    place_filters(&p, w, lanes, block, room)
                p.terms, p.depth = &terms[0], block.size * w.taps
                if 2 * live.count <= block.size and has_finite_filters(&p, at.kernels):
                    keep_live(&p, &live, w.taps, room)
                offset = lanes.start * ITEM
                p.c.data = at.y + offset
                p.finish = finish_part(
                    &at.finish, p.c.data, offset, offset, j == 0, (j + 1) * step >= channels
                )
                at.kernels.panel(&p)


cdef inline void find_live(
    Live* live, const Tiling* tiling, const uint32_t* inputs, Py_ssize_t tiles, Py_ssize_t channels,
    const ptrdiff_t* terms,
) noexcept nogil:
    """Search the bits of the copied tiles, in which only a zero's sign can be set."""
    cdef Py_ssize_t step = block_channels(tiling), taps = tiling.g.taps, pixel, c
    cdef uint32_t bits[DIRECT_TERMS]
    memset(bits, 0, channels * ITEM)
    for pixel in range(tiles * tiling.frequencies):
        for c in range(channels):
            bits[c] |= inputs[pixel * step + c]
    live.count = 0
    for c in range(channels):
        if <uint32_t>(bits[c] << 1):
            memcpy(live.terms + live.count * taps, terms + c * taps, taps * sizeof(ptrdiff_t))
            live.channels[live.count] = c
            live.count += 1


cdef inline bint has_finite_filters(const Panel* p, const Kernels* kernels) noexcept nogil:
    """Zero times an infinity is NaN, so only finite weights can be left out."""
    cdef double total = 0
    cdef Py_ssize_t i
    for i in range(ceil_div(p.columns, BLOCK_LANES)):
        total += kernels.sum(p.b + i * p.b_block * ITEM, p.depth * BLOCK_LANES)
    return isfinite(total)


cdef inline void keep_live(Panel* p, const Live* live, Py_ssize_t taps, char* room) noexcept nogil:
    """Move the live channels' weights together, in `room`, where they may already lie."""
    cdef Py_ssize_t channel = taps * BLOCK_LANES * ITEM, i, j
    for i in range(ceil_div(p.columns, BLOCK_LANES)):
        for j in range(live.count):
            memmove(
                room + (i * live.count + j) * channel,
                p.b + i * p.b_block * ITEM + live.channels[j] * channel, channel,
            )
    p.terms, p.depth = &live.terms[0], live.count * taps
    p.b, p.b_block = room, p.depth * BLOCK_LANES


cdef inline Py_ssize_t columns_of(const Tiling* tiling, Py_ssize_t side) noexcept nogil:
    """The width of a tile's outputs, inputs or taps. As in `aim`, a line counts as a column."""
    return 1 if tiling.line else side


cdef inline Py_ssize_t span_of(const Tiling* tiling) noexcept nogil:
    return tiling.algorithm.outputs + tiling.algorithm.kernel - 1


cdef inline void list_terms(const Tiling* tiling, bint flipped, ptrdiff_t* terms) noexcept nogil:
    """Where each channel and tap lies in a copied tile, from the first pixel of a window."""
    cdef Py_ssize_t taps = tiling.g.taps, step = block_channels(tiling), tap, pixel, c
    cdef Py_ssize_t across = columns_of(tiling, tiling.algorithm.kernel)
    for tap in range(taps):
        pixel = tap // across * columns_of(tiling, span_of(tiling)) + tap % across
        for c in range(step):
            terms[c * taps + (taps - 1 - tap if flipped else tap)] = pixel * step + c


cdef inline Py_ssize_t list_outputs(
    const Tiling* tiling, const Outputs* tiles, Py_ssize_t count, ptrdiff_t* sources,
    ptrdiff_t* targets,
) noexcept nogil:
    """Note where each output's window is copied to and where its result goes. Return how many."""
    cdef Py_ssize_t side = tiling.algorithm.outputs, found = 0, tile, pixel, i, j
    cdef Transform t
    for tile in range(count):
        aim(&t, tiling, tiles[tile].corner, False)
        for i in range(side):
            for j in range(columns_of(tiling, side)):
                if t.rows[i] >= 0 and t.columns[j] >= 0 and tiles[tile].chosen >> (4 * i + j) & 1:
                    pixel = tile * tiling.frequencies + i * columns_of(tiling, span_of(tiling)) + j
                    sources[found] = pixel * block_channels(tiling)
                    targets[found] = t.rows[i] + t.columns[j]
                    found += 1
    return found


cdef inline void copy_tiles(
    const Operands* at, const Tiling* tiling, const Outputs* tiles, Py_ssize_t count, Range block,
    char* copy,
) noexcept nogil:
    cdef Py_ssize_t span = span_of(tiling), step = block_channels(tiling), tile, i, j
    cdef const char* x = at.x + block.start * ITEM
    cdef Transform t
    for tile in range(count):
        aim(&t, tiling, tiles[tile].corner, True)
        for i in range(span):
            for j in range(columns_of(tiling, span)):
                if t.rows[i] >= 0 and t.columns[j] >= 0:
                    memcpy(copy, x + (t.rows[i] + t.columns[j]) * ITEM, block.size * ITEM)
                else:
                    memset(copy, 0, block.size * ITEM)
                copy += step * ITEM
