# The rows that tiles read. A row holds one window's inputs, tap after tap, as the tile wants them.
#
# Where windows overlap, all pixels are quantised once beforehand, and rows are gathered from the
# bytes. Otherwise each pixel is quantised straight into its row.

from libc.math cimport NAN
from libc.string cimport memcpy, memset

from .._geometry cimport Axis, position
from ..runtime._ranges cimport Range, inside
from ..simd._quantized cimport EXACT, Block, QuantizedKernels, WeightKind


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


cdef inline void quantize_pixel(
    const Source* s, Py_ssize_t pixel, char* to, Block* blocks
) noexcept nogil:
    cdef const float* x = s.floats + pixel * s.channels
    if s.kind != EXACT:
        s.kernels.quantize(to, blocks, x, s.channels, s.by_row, s.kernels.start_factors[<int>s.kind])
    elif s.kernels.quantize_as(to, x, s.channels, s.scale, s.zero) and s.keeps_nan:
        blocks.scale = NAN
    else:
        blocks.scale = s.scale


cdef inline void fill_rows(
    const Source* s, Range rows, Py_ssize_t group, char* to, Py_ssize_t stride, Block* blocks,
    Py_ssize_t blocks_per_row, char* spare,
) noexcept nogil:
    """`spare` has room for one row before it is staged."""
    cdef Py_ssize_t column = rows.start % s.w.out, line = rows.start // s.w.out
    cdef Py_ssize_t image = line // s.h.out, taps = s.h.kernel * s.w.kernel, corner, _
    cdef bint is_pointwise = reads_one_pixel(s)
    cdef char* raw
    line %= s.h.out
    for _ in range(rows.size):
        raw = spare if s.staged else to
        if s.kind == EXACT:
            blocks.scale = s.scale
        if is_pointwise:
            corner = (image * s.h.size + line * s.h.stride) * s.w.size + column * s.w.stride
        if s.floats:
            quantize_pixel(s, corner, raw, blocks)
        elif is_pointwise and s.staged and not s.blocks:
            raw = s.pixels + corner * s.pixel_bytes + group * s.run
        elif s.run:
            gather(s, image, line, column, group, raw, blocks)
        if s.kind == EXACT:
            blocks.sum = s.kernels.stage(to, raw, taps * s.run, s.flip)
        elif s.staged:
            s.kernels.stage(to, raw, taps * s.run, 0)
        to, blocks, column = to + stride, blocks + blocks_per_row, column + 1
        if column == s.w.out:
            column, line = 0, line + 1
            if line == s.h.out:
                line, image = 0, image + 1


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
    cdef Py_ssize_t taps = s.h.kernel * s.w.kernel, i, j, k, tap, pixel
    # Neighbouring taps are copied as one, where their pixels' bytes touch.
    cdef Py_ssize_t joined = across.size if s.w.dilation == 1 and s.run == s.pixel_bytes else 1
    if down.size * across.size < taps:
        memset(to, s.fill, taps * s.run)
        if s.kind != EXACT:
            memset(blocks, 0, taps * s.pixel_blocks * sizeof(Block))
    for i in range(down.start, down.start + down.size):
        j = across.start
        while j < across.start + across.size:
            tap = i * s.w.kernel + j
            pixel = (image * s.h.size + top + i * s.h.dilation) * s.w.size + left + j * s.w.dilation
            memcpy(to + tap * s.run, s.pixels + pixel * s.pixel_bytes + group * s.run, joined * s.run)
            j += joined
            for k in range(joined * s.pixel_blocks):
                if s.kind != EXACT:
                    blocks[tap * s.pixel_blocks + k] = s.blocks[pixel * s.pixel_blocks + k]
                elif s.blocks[pixel + k].scale != s.scale:
                    blocks.scale = NAN
