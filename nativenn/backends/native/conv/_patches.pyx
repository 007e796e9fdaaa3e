"""Shows a patch of a convolution's input as a matrix, without building that matrix.

Row (channel, kz, ky, kx) of the im2col matrix lists what that tap reads for each output. Each
channel, kz and kx gets one *shifted copy* in scratch memory: the input's rows, cut to the
output's width, with the stride and the padding resolved. The rows for all ky are then pieces of
that copy that start whole rows apart, so a table of offsets stands for the matrix. Where the
stride or the dilation makes taps read different input rows, a copy has several *runs* of rows.

A pointwise convolution needs no copies: its input is that matrix already.

A small image does not fill the tiles, so a patch may hold several *slices*: images, or depths of
a volume. They lie side by side in each row, and the outputs are *staged* in the same order.
"""

from libc.string cimport memset

from .._geometry cimport Axis, cuts_for, patch_start, position
from ..runtime._ranges cimport even_step, gcd, inside, reserve, round_up
from ..simd._kernels cimport Spacing

cdef enum:
    COPY_BYTES = 128 << 10
    STAGE_BYTES = 512 << 10
    MIN_PIXELS = 256
    MAX_PIXELS = 4096
    IN_PLACE_PIXELS = 1024

cdef struct Runs:
    Py_ssize_t count  # taps that are this far apart share a run
    Py_ssize_t shift  # such taps start this many rows apart in their run
    Py_ssize_t pitch, size  # the sizes of a row, and of the whole copy

ctypedef void (*Mover)(const Spacing*) noexcept nogil


cdef Runs runs_for(const Axis* h, Py_ssize_t rows, Py_ssize_t pitch) noexcept nogil:
    cdef Py_ssize_t common = gcd(h.stride, h.dilation)
    cdef Runs runs = Runs(min(h.stride // common, h.kernel), h.dilation // common, pitch, 0)
    if runs.shift >= rows:
        runs.count = h.kernel
    rows = runs.count * rows + (h.kernel - runs.count) * runs.shift
    # An odd number of cache lines spreads the copies over the cache's sets.
    runs.size = round_up(rows * pitch, 16) | 16
    return runs


cdef inline Py_ssize_t run_rows(
    const Runs* runs, const Axis* h, Py_ssize_t rows, Py_ssize_t run
) noexcept nogil:
    return rows + (h.kernel - 1 - run) // runs.count * runs.shift


cdef Patching patching_for(
    const Kernels* kernels, const Geometry* g, Py_ssize_t groups, Py_ssize_t depth
) noexcept nogil:
    """Cut the output into patches, and the channels into blocks of about `depth` taps in all."""
    cdef Py_ssize_t size = kernels.itemsize, filters = max(g.out_channels // groups, 1)
    cdef Py_ssize_t channels = g.channels // groups, plane = g.h.out * g.w.out
    cdef Patching t
    t.kernels, t.g = kernels, g[0]
    t.padded = g.d.before | g.d.after | g.h.before | g.h.after | g.w.before | g.w.after
    cdef Py_ssize_t slices = 1
    if channels * g.taps >= 128 and plane < MIN_PIXELS:
        slices = max(min(2 * MIN_PIXELS, STAGE_BYTES // (size * filters)) // plane, 1)
    t.in_place = g.taps == 1 and g.volume == g.out_volume and slices == 1 and not t.padded
    t.channel_step = even_step(channels, channels if t.in_place else max(depth // g.taps, 1), 1)

    cdef Py_ssize_t copies = 0, pixels = IN_PLACE_PIXELS
    if not t.in_place:
        copies = t.channel_step * g.d.kernel * g.w.kernel
        pixels = COPY_BYTES // (size * copies * min(g.h.stride, g.h.kernel))
        pixels = max(min(pixels, MAX_PIXELS), MIN_PIXELS, depth)
    cdef Py_ssize_t columns = min(g.w.out, pixels), rows = min(g.h.out, pixels // columns)
    t.cuts = cuts_for(g, slices, rows, columns)

    cdef Runs runs = runs_for(&g.h, rows, slices * columns)
    t.scratch_bytes = 0
    t.copies = reserve(&t.scratch_bytes, copies * runs.size * size)
    t.offsets = reserve(&t.scratch_bytes, t.channel_step * g.taps * sizeof(ptrdiff_t))
    t.stage = reserve(&t.scratch_bytes, filters * (slices * plane + 32) * size if slices > 1 else 0)
    return t


cdef Matrix im2col(
    const Patching* t, const Patch* patch, const char* x, Range channels, char* scratch
) noexcept nogil:
    """Return the patch's im2col matrix for some channels of x."""
    if t.in_place:
        return rows_of(t, patch, <char*>x, t.g.channels, channels)
    cdef Matrix matrix = lay_out(t, patch, channels, scratch, t.padded)
    move(t, patch, <char*>x, channels, matrix.data, t.kernels.gather)
    return matrix


cdef Matrix blank_columns(
    const Patching* t, const Patch* patch, Range channels, char* scratch
) noexcept nogil:
    """Return a matrix like `im2col`'s, of zeros. Its rows overlap, so they can only be added to."""
    return lay_out(t, patch, channels, scratch, True)


cdef void col2im(
    const Patching* t, const Patch* patch, char* dx, Range channels, char* scratch
) noexcept nogil:
    """The adjoint of `im2col`: add the copies to dx."""
    move(t, patch, dx, channels, scratch + t.copies, t.kernels.scatter_add)


cdef Matrix lay_out(
    const Patching* t, const Patch* patch, Range channels, char* scratch, bint clear
) noexcept nogil:
    cdef const Axis* h = &t.g.h
    cdef Runs runs = runs_for(h, patch.rows.size, patch.slices * patch.columns.size)
    cdef Py_ssize_t width = t.g.w.kernel, planes = channels.size * t.g.d.kernel
    cdef Py_ssize_t taps = h.kernel * width, top = 0, run, row, ky, kx, i
    cdef ptrdiff_t* offsets = <ptrdiff_t*>(scratch + t.offsets)
    for run in range(runs.count):
        ky, row = run, top
        while ky < h.kernel:
            for kx in range(width):
                offsets[ky * width + kx] = kx * runs.size + row * runs.pitch
            ky, row = ky + runs.count, row + runs.shift
        top += run_rows(&runs, h, patch.rows.size, run)
    for i in range(taps, planes * taps):
        offsets[i] = offsets[i - taps] + width * runs.size
    if clear:
        memset(scratch + t.copies, 0, planes * width * runs.size * t.kernels.itemsize)
    return Matrix(scratch + t.copies, 0, offsets)


cdef void move(
    const Patching* t, const Patch* patch, char* x, Range channels, char* copies, Mover mover
) noexcept nogil:
    """Pair each block of the copies with the block of x that it shows, padding aside."""
    cdef const Geometry* g = &t.g
    cdef Runs runs = runs_for(&g.h, patch.rows.size, patch.slices * patch.columns.size)
    cdef Py_ssize_t size = t.kernels.itemsize, top = 0, run, rows, kx, y, left, to, source
    cdef Spacing s = Spacing(NULL, NULL, runs.pitch, g.h.stride * g.w.size, g.w.stride, 0, 0)
    cdef Range down, across
    for run in range(runs.count):
        rows = run_rows(&runs, &g.h, patch.rows.size, run)
        y = position(&g.h, patch.rows.start, run)
        down = inside(y, g.h.stride, rows, g.h.size)
        for kx in range(g.w.kernel if down.size else 0):
            left = position(&g.w, patch.columns.start, kx)
            across = inside(left, g.w.stride, patch.columns.size, g.w.size)
            if across.size:
                s.rows, s.columns = down.size, across.size
                to = kx * runs.size + (top + down.start) * runs.pitch + across.start
                source = (y + down.start * g.h.stride) * g.w.size + left + across.start * g.w.stride
                move_planes(
                    t, patch, &s, x + source * size, channels, copies + to * size, runs.size, mover
                )
        top += rows


cdef inline void move_planes(
    const Patching* t,
    const Patch* patch,
    Spacing* s,
    char* x,
    Range channels,
    char* copies,
    Py_ssize_t copy_size,
    Mover mover,
) noexcept nogil:
    """Move the same block of every plane that the patch reads."""
    cdef const Geometry* g = &t.g
    cdef Py_ssize_t size = t.kernels.itemsize, plane_bytes = g.w.kernel * copy_size * size
    cdef Py_ssize_t image, depth, kz, z, c, first
    for image in range(patch.images.start, patch.images.start + patch.images.size):
        first = image * g.channels + channels.start
        for depth in range(patch.depths.start, patch.depths.start + patch.depths.size):
            for kz in range(g.d.kernel):
                z = position(&g.d, depth, kz)
                for c in range(channels.size if 0 <= z < g.d.size else 0):
                    s.dense = copies + (c * g.d.kernel + kz) * plane_bytes
                    s.spaced = x + ((first + c) * g.volume + z * g.h.size * g.w.size) * size
                    mover(s)
            copies += patch.columns.size * size


cdef Matrix outputs(
    const Patching* t, const Patch* patch, char* y, Range filters, char* scratch
) noexcept nogil:
    """Return the matrix of the patch's outputs, one filter to a row: in y, or else staged."""
    if patch.slices > 1:
        return Matrix(scratch + t.stage, round_up(patch.pixels, 16) | 16, NULL)
    return rows_of(t, patch, y, t.g.out_channels, filters)


cdef inline Matrix rows_of(
    const Patching* t, const Patch* patch, char* y, Py_ssize_t channels, Range part
) noexcept nogil:
    """The patch in some of the `channels` of a tensor that has the output's spatial size."""
    cdef const Geometry* g = &t.g
    cdef Py_ssize_t start = (patch.images.start * channels + part.start) * g.out_volume
    start += patch_start(g, patch)
    return Matrix(y + start * t.kernels.itemsize, g.out_volume, NULL)


cdef void stage(
    const Patching* t, const Patch* patch, char* y, Range filters, char* scratch, bint inward
) noexcept nogil:
    """If the patch's outputs are staged, copy them from y (`inward`) or to y."""
    if patch.slices == 1:
        return
    cdef const Geometry* g = &t.g
    cdef Matrix staged = outputs(t, patch, y, filters, scratch)
    cdef Py_ssize_t size = t.kernels.itemsize, width = g.w.out, pitch = patch.slices * width
    cdef Py_ssize_t f, i, image, depth
    cdef char* ours
    cdef char* theirs
    cdef Spacing s
    for i in range(patch.slices):
        image = patch.images.start + i // patch.depths.size
        depth = patch.depths.start + i % patch.depths.size
        for f in range(filters.size):
            ours = staged.data + (f * staged.stride + i * width) * size
            theirs = y + (image * g.out_channels + filters.start + f) * g.out_volume * size
            theirs += depth * g.h.out * width * size
            if inward:
                s = Spacing(ours, theirs, pitch, width, 1, g.h.out, width)
            else:
                s = Spacing(theirs, ours, width, pitch, 1, g.h.out, width)
            t.kernels.gather(&s)
