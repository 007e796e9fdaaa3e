# The rows that tiles read. A row holds one window's inputs, tap after tap, as the tile wants them.
#
# Where windows overlap, all pixels are quantised once beforehand, and rows are gathered from the
# bytes. Otherwise each pixel is quantised straight into its row.

from libc.math cimport NAN
from libc.string cimport memset

from .._geometry cimport Axis, position
from ..runtime._ranges cimport Range, inside, round_up
from ..simd._quantized cimport (
    BYTE_TILE_ROWS, EXACT, Block, Overflow, QuantizedKernels, Splitting, WeightKind,
)

cdef enum:
    TERMS_PER_OVERFLOW = 20  # at which splitting is as quick as widening

cdef struct Source:
    const QuantizedKernels* kernels
    WeightKind kind
    Axis h, w
    Py_ssize_t channels  # of a pixel
    const float* floats  # the pixels, while they still need quantising
    bint by_row, keeps_nan
    float scale  # for EXACT, with the zero point as int8
    int zero
    char* pixels  # or the pixels as they are gathered, with their blocks if they have any
    Block* blocks
    Py_ssize_t pixel_bytes, pixel_blocks
    Py_ssize_t run  # the bytes of one group of a pixel
    int flip  # the bits to invert to get int8
    int fill  # the byte of the padding
    bint staged  # whether a gathered row goes through `stage`
    bint splits  # or through `split_stage`
    int centre  # which that takes off each int8. Otherwise 0
    Py_ssize_t tile_rows


cdef inline void quantize_pixel(
    const Source* s, Py_ssize_t pixel, char* to, Block* blocks
) noexcept nogil:
    cdef const float* x = s.floats + pixel * s.channels
    if s.kind != EXACT:
        s.kernels.quantize(to, blocks, x, s.channels, s.by_row, s.kind)
    elif s.kernels.quantize_as(to, x, s.channels, s.scale, s.zero) and s.keeps_nan:
        blocks.scale = NAN
    else:
        blocks.scale = 1


cdef inline bint fill_rows(
    const Source* s, Range rows, Py_ssize_t group, char* to, Py_ssize_t stride, Block* blocks,
    Py_ssize_t blocks_per_row, char* spare, Overflow** overflows,
) noexcept nogil:
    """Rows are gathered in `spare`, a tile's at a time: to read each at once would stall.

    `overflows` comes with the place for the first tile's, and gets where each tile's end.
    Return false, and leave off, if so many inputs are split that widening them all is quicker.
    """
    cdef Py_ssize_t column = rows.start % s.w.out, line = rows.start // s.w.out
    cdef Py_ssize_t image = line // s.h.out, length = s.h.kernel * s.w.kernel * s.run
    cdef Py_ssize_t padded = round_up(length, 64), left = rows.size, count, corner = 0, i
    cdef bint is_pointwise = reads_one_pixel(s)
    cdef bint in_place = is_pointwise and s.staged and not s.floats and not s.blocks
    cdef char* raw[BYTE_TILE_ROWS]
    cdef Block* own
    cdef Splitting splitting = Splitting(s.centre, 0, overflows[0])
    cdef const Overflow* first_overflow = overflows[0]
    cdef Py_ssize_t staged_length = length if in_place else padded
    line %= s.h.out
    if s.staged and not in_place and length < padded:
        for i in range(BYTE_TILE_ROWS):
            memset(spare + i * padded + length, s.centre ^ s.flip, padded - length)
    while left:
        count = min(left, s.tile_rows)
        for i in range(count):
            raw[i] = spare + i * padded if s.staged else to + i * stride
            own = blocks + i * blocks_per_row
            if s.kind == EXACT:
                own.scale = 1
            if is_pointwise:
                corner = (image * s.h.size + line * s.h.stride) * s.w.size + column * s.w.stride
            if s.floats:
                quantize_pixel(s, corner, raw[i], own)
            elif in_place:
                raw[i] = s.pixels + corner * s.pixel_bytes + group * s.run
            elif length:
                gather(s, image, line, column, group, raw[i], own)
            column += 1
            if column == s.w.out:
                column, line = 0, line + 1
                if line == s.h.out:
                    line, image = 0, image + 1
        for i in range(count if s.staged else 0):
            if s.splits:
                splitting.row = i
                total = s.kernels.split_stage(
                    to + i * stride, raw[i], staged_length, s.flip, &splitting
                )
            else:
                total = s.kernels.stage(to + i * stride, raw[i], staged_length, s.flip)
            if s.kind == EXACT:
                blocks[i].sum = total
        overflows += 1
        overflows[0] = splitting.overflows
        to, blocks, left = to + count * stride, blocks + count * blocks_per_row, left - count
        if splitting.overflows - first_overflow > rows.size * length // TERMS_PER_OVERFLOW:
            return False
    return True


cdef inline bint reads_one_pixel(const Source* s) noexcept nogil:
    if s.h.kernel != 1 or s.w.kernel != 1:
        return False
    return not (s.h.before or s.h.after or s.w.before or s.w.after)


cdef inline void gather(
    const Source* s, Py_ssize_t image, Py_ssize_t line, Py_ssize_t column, Py_ssize_t group,
    char* to, Block* blocks,
) noexcept nogil:
    cdef Py_ssize_t top = position(&s.h, line, 0), left = position(&s.w, column, 0)
    cdef Range down = inside(top, s.h.dilation, s.h.kernel, s.h.size)
    cdef Range across = inside(left, s.w.dilation, s.w.kernel, s.w.size)
    cdef Py_ssize_t taps = s.h.kernel * s.w.kernel, i, j, k
    if down.size * across.size < taps:
        memset(to, s.fill, taps * s.run)
        if s.kind != EXACT:
            memset(blocks, 0, taps * s.pixel_blocks * sizeof(Block))
    if not down.size * across.size:
        return
    # The first tap that meets the input, its pixel, and the pixels from one line to the next.
    cdef Py_ssize_t tap = down.start * s.w.kernel + across.start
    cdef Py_ssize_t pixel = (image * s.h.size + top + down.start * s.h.dilation) * s.w.size
    pixel += left + across.start * s.w.dilation
    cdef Py_ssize_t below = s.h.dilation * s.w.size if down.size > 1 else 0
    cdef const char* first = s.pixels + pixel * s.pixel_bytes + group * s.run
    cdef bint touching = s.w.dilation == 1 and s.run == s.pixel_bytes
    if touching and across.size == s.w.kernel:
        s.kernels.join(to + tap * s.run, first, down.size, across.size * s.run, below * s.run)
    else:
        for i in range(down.size):
            s.kernels.join(
                to + (tap + i * s.w.kernel) * s.run, first + i * below * s.pixel_bytes,
                across.size, s.run, s.w.dilation * s.pixel_bytes,
            )
    cdef Py_ssize_t each = s.pixel_blocks
    cdef const Block* theirs
    for i in range(down.size if each else 0):
        for j in range(across.size):
            theirs = s.blocks + (pixel + i * below + j * s.w.dilation) * each
            if s.kind != EXACT:
                for k in range(each):
                    blocks[(tap + i * s.w.kernel + j) * each + k] = theirs[k]
            elif theirs.scale != 1:
                blocks.scale = NAN
