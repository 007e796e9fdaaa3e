"""An *input tile* is a padded copy of the input that one patch of a convolution's output sees.

In an input tile, what pixel i reads at tap k lies at pixels[i] + terms[k], whatever the stride, the
dilation and the number of axes. So two tables of offsets stand for the im2col matrix.
"""

from libc.string cimport memset

from .._geometry cimport Axis, cuts_for, patch_at, patch_start, position, reach
from ..runtime._ranges cimport ceil_div, inside, round_up
from ..simd._kernels cimport Spacing


cdef bint is_compact(const Geometry* g, Py_ssize_t pixels) noexcept:
    """Whether an input tile is no larger than the im2col matrix. Wide strides make it larger."""
    cdef Cuts cuts = cuts_of(g, pixels, 1)
    cdef Patch patch = patch_at(g, &cuts, 0)
    cdef double size = span(&g.d, patch.depths) * span(&g.h, patch.rows) * span(&g.w, patch.columns)
    return size <= <double>patch.pixels * g.taps


cdef inline double span(const Axis* axis, Range outputs) noexcept:
    """Compute `reach` in floating point, for lengths that may overflow an integer."""
    return (outputs.size - 1.0) * axis.stride + (axis.kernel - 1.0) * axis.dilation + 1


cdef Cuts cuts_of(const Geometry* g, Py_ssize_t pixels, Py_ssize_t images) noexcept:
    """Each image's part of a patch is contiguous in the output."""
    cdef Py_ssize_t columns = min(g.w.out, pixels), rows = min(g.h.out, pixels // columns)
    cdef Py_ssize_t slices = min(max(pixels // (g.h.out * g.w.out), 1), images * g.d.out)
    return cuts_for(g, slices, rows, columns)


cdef InputTiles input_tiles_for(
    const Geometry* g, Py_ssize_t pixels, bint one_image, Py_ssize_t unit
) noexcept:
    """Lay out tiles for patches of at most `pixels` pixels, with `unit` elements at each."""
    cdef Py_ssize_t images = 1 if one_image else max(pixels // g.out_volume, 1)
    cdef InputTiles b
    b.g, b.cuts, b.column = g[0], cuts_of(g, pixels, images), unit
    cdef Patch largest = patch_at(g, &b.cuts, 0)
    b.pixels = largest.pixels // largest.images.size * images
    b.row = reach(&g.w, largest.columns.size) * b.column
    b.plane = reach(&g.h, largest.rows.size) * b.row
    b.image = reach(&g.d, largest.depths.size) * b.plane
    # An odd number of cache lines spreads neighbouring tiles over the cache's sets.
    b.size = round_up(images * b.image, 16) | 16
    return b


cdef Interior interior_of(const InputTiles* b, const Patch* patch) noexcept nogil:
    cdef const Geometry* g = &b.g
    cdef Py_ssize_t z = position(&g.d, patch.depths.start, 0)
    cdef Py_ssize_t y = position(&g.h, patch.rows.start, 0)
    cdef Py_ssize_t x = position(&g.w, patch.columns.start, 0)
    cdef Range deep = inside(z, 1, reach(&g.d, patch.depths.size), g.d.size)
    cdef Range down = inside(y, 1, reach(&g.h, patch.rows.size), g.h.size)
    cdef Range across = inside(x, 1, reach(&g.w, patch.columns.size), g.w.size)
    if not (deep.size and down.size and across.size):
        return Interior(Range(0, 0), Range(0, 0), Range(0, 0), 0, 0)
    return Interior(
        deep, down, across,
        ((z + deep.start) * g.h.size + y + down.start) * g.w.size + x + across.start,
        deep.start * b.plane + down.start * b.row + across.start * b.column,
    )


cdef void list_terms(
    const InputTiles* b, Py_ssize_t channels, ptrdiff_t* offsets, bint flipped
) noexcept nogil:
    """List the offset of each tap in each of some consecutive tiles."""
    cdef const Geometry* g = &b.g
    cdef Py_ssize_t tap = 0, kz, ky, kx, start
    for kz in range(g.d.kernel):
        for ky in range(g.h.kernel):
            start = kz * g.d.dilation * b.plane + ky * g.h.dilation * b.row
            for kx in range(g.w.kernel):
                offsets[g.taps - 1 - tap if flipped else tap] = start + kx * g.w.dilation * b.column
                tap += 1
    for tap in range(g.taps, channels * g.taps):
        offsets[tap] = offsets[tap - g.taps] + b.size


cdef void list_pixels(const InputTiles* b, const Patch* patch, ptrdiff_t* offsets) noexcept nogil:
    """List the offset at which each window starts."""
    cdef const Geometry* g = &b.g
    cdef Py_ssize_t columns = patch.columns.size, step = g.w.stride * b.column, i, z, y, x, start
    for i in range(patch.images.size):
        for z in range(patch.depths.size):
            for y in range(patch.rows.size):
                start = i * b.image + z * g.d.stride * b.plane + y * g.h.stride * b.row
                for x in range(columns):
                    offsets[x] = start + x * step
                offsets += columns


cdef void clear_tiles(
    const InputTiles* b, const Operands* at, Py_ssize_t channels, char* tiles
) noexcept nogil:
    """Set the padding, in as many images as a patch of this batch has."""
    cdef Py_ssize_t size = at.kernels.itemsize, c
    for c in range(channels):
        memset(tiles + c * b.size * size, 0, ceil_div(b.g.batch, b.cuts.images) * b.image * size)


cdef void fill_tiles(
    const InputTiles* b, const Operands* at, const Patch* patch, Range channels, char* tiles
) noexcept nogil:
    """Copy what the patch sees of x, with one tile for each channel. Padding is left as it is."""
    cdef Interior seen = interior_of(b, patch)
    cdef Spacing s = Spacing(NULL, NULL, b.row, b.g.w.size, 1, seen.down.size, seen.across.size)
    cdef Py_ssize_t size = at.kernels.itemsize, image, c, z, source, target
    for image in range(patch.images.size):
        for c in range(channels.size):
            source = ((patch.images.start + image) * b.g.channels + channels.start + c) * b.g.volume
            target = c * b.size + image * b.image
            for z in range(seen.deep.size):
                s.spaced = at.x + (source + seen.source + z * b.g.h.size * b.g.w.size) * size
                s.dense = tiles + (target + seen.target + z * b.plane) * size
                at.kernels.gather(&s)


cdef void move_outputs(
    const Geometry* g, const Operands* at, const Patch* patch, Range filters, Matrix pixels,
    bint inward,
) noexcept nogil:
    """Transpose some channels of y into a row for each pixel (`inward`), or those rows into y."""
    cdef Py_ssize_t size = at.kernels.itemsize, count = patch.pixels // patch.images.size, image
    cdef Py_ssize_t start = filters.start * g.out_volume + patch_start(g, patch)
    cdef Matrix y = Matrix(NULL, g.out_volume, NULL)
    for image in range(patch.images.start, patch.images.start + patch.images.size):
        y.data = at.y + (image * g.out_channels * g.out_volume + start) * size
        if inward:
            at.kernels.transpose(&pixels, &y, filters.size, count, 0)
        else:
            at.kernels.transpose(&y, &pixels, count, filters.size, 0)
        pixels.data += count * pixels.stride * size
