# Panels with one filter in each lane, which the direct method's passes share.

from libc.string cimport memset

from ..runtime._ranges cimport Range, ceil_div, elements_of, round_up
from ..simd._kernels cimport Kernels, Matrix, Panel


cdef inline double panel_speed(const Kernels* kernels, Py_ssize_t filters) noexcept:
    """The share of the peak. Loads limit a register tile of one vector."""
    return (0.92 if filters > kernels.lanes else 0.7) * filters / round_up(filters, kernels.lanes)


cdef inline Range select_panel(
    Panel* p, const Kernels* kernels, Range filters, Py_ssize_t index
) noexcept nogil:
    """Fit p to one panel of `filters`, clear the lanes that are left over, and return its own."""
    cdef Range own = elements_of(Range(index, 1), kernels.tile_columns, filters.size)
    own.start += filters.start
    p.vectors = ceil_div(own.size, kernels.lanes)
    if own.size % kernels.lanes:
        memset(<char*>p.b, 0, p.depth * p.vectors * kernels.lanes * kernels.itemsize)
    return own


cdef inline Matrix rows_at(const char* data, const Panel* p, const Kernels* kernels) noexcept nogil:
    """p's b or c, as a matrix."""
    return Matrix(<char*>data, p.vectors * kernels.lanes, NULL)
