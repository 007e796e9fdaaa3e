# For entries that take arrays through NumPy's C API, which is quicker than a memoryview to call
# and to compile. It checks nothing, so they rely on the traits.

cimport numpy as np

from ._sums cimport Layout


cdef inline Layout layout_around(np.ndarray t, int axis) noexcept:
    cdef Layout layout = Layout(1, t.shape[axis], 1)
    cdef int i
    for i in range(axis):
        layout.outer *= t.shape[i]
    for i in range(axis + 1, t.ndim):
        layout.inner *= t.shape[i]
    return layout
