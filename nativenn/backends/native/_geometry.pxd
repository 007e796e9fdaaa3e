# A window over three spatial axes. Images are volumes of depth one.

from .runtime._ranges cimport Range, ceil_div, share
from .simd._kernels cimport Finish, Kernels

cdef struct Axis:
    Py_ssize_t size, out  # the lengths of the input and of the output
    Py_ssize_t kernel, stride, before, after, dilation

cdef struct Geometry:
    Py_ssize_t batch, channels, out_channels
    Axis d, h, w
    Py_ssize_t volume, out_volume, taps  # the sizes of one channel, and of the kernel

cdef struct Operands:  # of a convolution. In a backward pass, y and one other are gradients
    const Kernels* kernels
    char* x
    char* w
    char* y
    Py_ssize_t groups
    bint packed  # whether w is
    Finish finish  # of the result

cdef struct Cuts:  # into how many parts each axis of the output is cut
    Py_ssize_t images, depths, rows, columns
    Py_ssize_t patches

cdef struct Patch:  # a block of output positions
    Range images, depths, rows, columns
    Py_ssize_t slices, pixels


cdef inline Axis axis_of(tuple x_shape, tuple y_shape, window, Py_ssize_t i) except *:
    if i < 0:
        return Axis(1, 1, 1, 1, 0, 0, 1)
    before, after = window.padding[i]
    cdef Axis axis = Axis(
        x_shape[2 + i], y_shape[2 + i],
        window.kernel[i], window.stride[i], before, after, window.dilation[i],
    )
    # A step that is never taken should neither overflow an offset nor pick a slower path.
    if axis.out == 1:
        axis.stride = 1
    if axis.kernel == 1:
        axis.dilation = 1
    return axis


cdef inline Geometry geometry_of(tuple x_shape, tuple y_shape, window) except *:
    """From the shapes of the forward pass's input and output, and a `traits.Window`."""
    cdef Py_ssize_t axes = len(x_shape) - 2
    cdef Axis d = axis_of(x_shape, y_shape, window, axes - 3)
    cdef Axis h = axis_of(x_shape, y_shape, window, axes - 2)
    cdef Axis w = axis_of(x_shape, y_shape, window, axes - 1)
    # A pooling kernel may lie mostly in the padding, and so be too large to count.
    cdef double taps = min(<double>d.kernel * h.kernel * w.kernel, 1e18)
    return Geometry(
        x_shape[0], x_shape[1], y_shape[1], d, h, w,
        d.size * h.size * w.size, d.out * h.out * w.out, <Py_ssize_t>taps,
    )


cdef inline Py_ssize_t position(const Axis* axis, Py_ssize_t out, Py_ssize_t tap) noexcept nogil:
    """The input that one tap of one window reads. It may lie in the padding."""
    return out * axis.stride + tap * axis.dilation - axis.before


cdef inline Py_ssize_t reach(const Axis* axis, Py_ssize_t outputs) noexcept nogil:
    """The length of the padded input that so many neighbouring windows span."""
    return (outputs - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1


cdef inline Axis reversed_axis(Axis a) noexcept:
    cdef Py_ssize_t overlap = (a.kernel - 1) * a.dilation
    return Axis(a.out, a.size, a.kernel, 1, overlap - a.before, overlap - a.after, a.dilation)


cdef inline Geometry reversed_geometry(const Geometry* g) noexcept:
    """With strides of 1, the input gradient is this convolution of dy, with the filters flipped."""
    return Geometry(
        g.batch, g.out_channels, g.channels,
        reversed_axis(g.d), reversed_axis(g.h), reversed_axis(g.w), g.out_volume, g.volume, g.taps,
    )


cdef inline Cuts cuts_for(
    const Geometry* g, Py_ssize_t slices, Py_ssize_t rows, Py_ssize_t columns
) noexcept nogil:
    """Cut the output into patches of at most this size. A slice is one depth of one image."""
    cdef Cuts cuts = Cuts(
        ceil_div(g.batch, max(slices // g.d.out, 1)), ceil_div(g.d.out, slices),
        ceil_div(g.h.out, rows), ceil_div(g.w.out, columns), 0,
    )
    cuts.patches = cuts.images * cuts.depths * cuts.rows * cuts.columns
    return cuts


cdef inline Patch patch_at(const Geometry* g, const Cuts* cuts, Py_ssize_t index) noexcept nogil:
    cdef Patch patch
    patch.columns = share(g.w.out, cuts.columns, index % cuts.columns)
    index //= cuts.columns
    patch.rows = share(g.h.out, cuts.rows, index % cuts.rows)
    index //= cuts.rows
    patch.depths = share(g.d.out, cuts.depths, index % cuts.depths)
    patch.images = share(g.batch, cuts.images, index // cuts.depths)
    patch.slices = patch.images.size * patch.depths.size
    patch.pixels = patch.slices * patch.rows.size * patch.columns.size
    return patch


cdef inline Py_ssize_t patch_start(const Geometry* g, const Patch* patch) noexcept nogil:
    """Where a patch starts within a channel of the output."""
    return (patch.depths.start * g.h.out + patch.rows.start) * g.w.out + patch.columns.start
