"""Storage on cache-line boundaries, and a quick look at a call's tensors."""

import numpy as np

from cpython.buffer cimport (
    PyBUF_FORMAT, PyBUF_STRIDES, PyBuffer_IsContiguous, PyBuffer_Release, PyObject_GetBuffer
)

from ._ranges cimport CACHE_LINE

cdef enum:
    ALIGNED_SIZE = 4096  # elements from which aligning repays its cost

cdef struct Extent:
    size_t start, end
    char kind  # "f" or "d" for a contiguous, aligned array of floats, and otherwise 0
    bint writable

cdef object ndarray = np.ndarray, allocate = np.empty, BYTE = np.dtype("uint8")


def empty(tuple shape, dtype):
    """NumPy aligns to 16 bytes, so half of all wide loads and stores would straddle two lines."""
    cdef Py_ssize_t size = 1
    for length in shape:
        size *= <Py_ssize_t>length
    if size < ALIGNED_SIZE:
        return allocate(shape, dtype)
    memory = allocate(size * dtype.itemsize + CACHE_LINE, BYTE)
    return ndarray(shape, dtype, memory, -extent_of(memory).start % CACHE_LINE)


def are_plain(out, /, *inputs):
    cdef Extent written, read
    cdef char kind = 0
    if out is not None:
        written = extent_of(out)
        if not (written.kind and written.writable):
            return False
        kind = written.kind
    for t in inputs:
        read = extent_of(t)
        if read.kind == 0 or (kind and read.kind != kind):
            return False
        if out is not None and read.start < written.end and written.start < read.end:
            return False
        kind = read.kind
    return True


cdef Extent extent_of(array) except *:
    cdef Extent extent = Extent(0, 0, 0, False)
    cdef Py_buffer view
    if type(array) is not ndarray:
        return extent
    try:
        PyObject_GetBuffer(array, &view, PyBUF_STRIDES | PyBUF_FORMAT)
    except ValueError:  # a type that has no buffer, such as a date
        return extent
    extent = Extent(<size_t>view.buf, <size_t>view.buf + view.len, 0, not view.readonly)
    # NumPy puts a prefix before the letter if the array is unaligned or byte-swapped.
    if view.format[0] in b"fd" and view.format[1] == 0 and PyBuffer_IsContiguous(&view, b"C"):
        extent.kind = view.format[0]
    PyBuffer_Release(&view)
    return extent
