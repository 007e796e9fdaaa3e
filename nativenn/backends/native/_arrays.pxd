# For entries that take arrays through NumPy's C API, which is quicker than a fused memoryview both
# to call and to compile. It checks nothing: the traits see to types, shapes and contiguity.

cimport numpy as np

from ._sums cimport Layout
from .runtime._thread_pool cimport Body


cdef inline Py_ssize_t size_of(np.ndarray t) noexcept:
    return np.PyArray_SIZE(t)


cdef inline double bulk_of(np.ndarray t) noexcept:
    """The work of one pass over a tensor, where an element of eight bytes counts twice."""
    return 2 * size_of(t) if np.PyArray_ITEMSIZE(t) == sizeof(double) else size_of(t)


cdef inline char* data_of(np.ndarray t) noexcept:
    """None gives NULL, and so does an empty array."""
    return NULL if t is None or size_of(t) == 0 else t.data


cdef inline Body for_type(np.ndarray t, Body for_float, Body for_double) noexcept:
    return for_float if np.PyArray_TYPE(t) == np.NPY_FLOAT else for_double


cdef inline Layout layout_of(np.ndarray t, int axis) noexcept:
    cdef Layout layout = Layout(1, t.shape[axis], 1)
    cdef int i
    for i in range(axis):
        layout.outer *= t.shape[i]
    for i in range(axis + 1, t.ndim):
        layout.inner *= t.shape[i]
    return layout
