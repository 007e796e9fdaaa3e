# A window over three spatial axes. Images are volumes of depth one.

cdef struct Axis:
    Py_ssize_t size, out  # the lengths of the input and of the output
    Py_ssize_t kernel, stride, before, after, dilation

cdef struct Geometry:
    Py_ssize_t batch, channels, out_channels
    Axis d, h, w
    Py_ssize_t volume, out_volume, taps  # the sizes of one channel, and of the kernel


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
