"""Storage on cache-line boundaries, and a quick look at a call's tensors."""

cimport numpy as np
from cpython.ref cimport Py_INCREF

from ._ranges cimport CACHE_LINE

cdef extern from "numpy/arrayobject.h":
    enum:
        NPY_MAXDIMS

    np.ndarray PyArray_NewFromDescr(
        type, np.dtype, int, np.npy_intp* shape, np.npy_intp* strides, void* data, int flags, void*
    )

cdef enum:
    ALIGNED_SIZE = 4096  # elements from which aligning repays its cost

np.import_array()


def empty(tuple shape, np.dtype dtype not None):
    """NumPy aligns to 16 bytes, so half of all wide loads and stores would straddle two lines."""
    cdef np.npy_intp lengths[NPY_MAXDIMS]
    cdef np.npy_intp size = 1
    cdef int axes = len(shape), i
    if axes > NPY_MAXDIMS:
        raise ValueError(f"a tensor has at most {NPY_MAXDIMS} axes, not {axes}")
    for i in range(axes):
        lengths[i] = shape[i]
        size *= lengths[i]
    if size < ALIGNED_SIZE:
        return array_at(NULL, axes, lengths, dtype)
    size += CACHE_LINE
    cdef np.ndarray memory = array_at(NULL, 1, &size, dtype)
    cdef char* start = memory.data + -<size_t>memory.data % CACHE_LINE
    cdef np.ndarray aligned = array_at(start, axes, lengths, dtype)
    np.set_array_base(aligned, memory)
    return aligned


cdef np.ndarray array_at(char* data, int axes, np.npy_intp* lengths, np.dtype dtype):
    """A contiguous array, with memory of its own if `data` is NULL."""
    cdef int flags = np.NPY_ARRAY_CARRAY if data else 0
    Py_INCREF(dtype)  # NumPy takes this reference over
    return PyArray_NewFromDescr(np.ndarray, dtype, axes, lengths, NULL, data, flags, NULL)


def is_contiguous(np.ndarray t not None):
    return np.PyArray_CHKFLAGS(t, np.NPY_ARRAY_CARRAY_RO)


def is_writable(np.ndarray t not None):
    return np.PyArray_ISWRITEABLE(t)


def are_plain(out, /, *inputs):
    cdef int kind = kind_of(inputs[0])
    if not kind or not (out is None or kind_of(out) == kind and np.PyArray_ISWRITEABLE(out)):
        return False
    for t in inputs:
        if kind_of(t) != kind or (out is not None and overlap(out, t)):
            return False
    return True


cdef inline int kind_of(t) noexcept:
    """The type number of a contiguous, aligned array of floats in this CPU's byte order, or 0."""
    if not (np.PyArray_CheckExact(t) and np.PyArray_ISCARRAY_RO(<np.ndarray>t)):
        return 0
    cdef int kind = np.PyArray_TYPE(<np.ndarray>t)
    return kind if kind == np.NPY_FLOAT or kind == np.NPY_DOUBLE else 0


cdef inline bint overlap(np.ndarray a, np.ndarray b) noexcept:
    return a.data < b.data + np.PyArray_NBYTES(b) and b.data < a.data + np.PyArray_NBYTES(a)
