# Walking through the elements of two strided tensors of one shape.

cdef enum:
    MAX_AXES = 64

cdef struct StridedAxis:  # with strides in bytes
    Py_ssize_t length, dst, src

cdef struct Axes:  # the innermost first
    int count
    StridedAxis axis[MAX_AXES]

cdef struct Cursor:  # an element's offsets in bytes, and its index along each axis
    Py_ssize_t dst, src
    Py_ssize_t index[MAX_AXES]


cdef inline void add_axis(Axes* axes, StridedAxis outer) noexcept nogil:
    """Add an axis around the others, or lengthen the last one if it only continues that."""
    cdef StridedAxis* last
    if outer.length == 1:
        return
    if axes.count:
        last = &axes.axis[axes.count - 1]
        if outer.dst == last.length * last.dst and outer.src == last.length * last.src:
            last.length *= outer.length
            return
    axes.axis[axes.count] = outer
    axes.count += 1


cdef inline void seek(Cursor* at, const Axes* axes, Py_ssize_t element) noexcept nogil:
    cdef int i
    at.dst = at.src = 0
    for i in range(axes.count):
        if element < axes.axis[i].length:  # which saves a slow division
            at.index[i], element = element, 0
        else:
            at.index[i], element = element % axes.axis[i].length, element // axes.axis[i].length
        at.dst += at.index[i] * axes.axis[i].dst
        at.src += at.index[i] * axes.axis[i].src


cdef inline void advance(Cursor* at, const Axes* axes, int first) noexcept nogil:
    """Take a step along the axis `first`, and carry into those around it."""
    cdef int i
    for i in range(first, axes.count):
        if at.index[i] + 1 < axes.axis[i].length:
            at.index[i] += 1
            at.dst += axes.axis[i].dst
            at.src += axes.axis[i].src
            return
        at.dst -= at.index[i] * axes.axis[i].dst
        at.src -= at.index[i] * axes.axis[i].src
        at.index[i] = 0
