from .._geometry cimport Operands
from ..runtime._ranges cimport Range
from ..simd._kernels cimport Ahead, Kernels, Panel

cdef struct Filters:
    const Kernels* kernels
    char* data
    Py_ssize_t channels, taps  # of each
    bint packed

cdef struct TapOrder:  # tap t of the i-th filter goes to row first[t] + i * step[t] of a block
    const ptrdiff_t* first
    const ptrdiff_t* step
    ptrdiff_t* room  # for one entry for each tap
    Py_ssize_t rows  # of a block

cdef inline Filters filters_of(
    const Operands* at, Py_ssize_t channels, Py_ssize_t taps
) noexcept nogil:
    return Filters(at.kernels, at.w, channels, taps, at.packed)

cdef void place_filters(
    Panel* p, const Filters* w, Range filters, Range channels, char* room
) noexcept nogil
cdef void place_transposed(
    Panel* p, const Filters* w, Range channels, Range filters, const TapOrder* order, char* room
) noexcept nogil
cdef Ahead runs_of(const Filters* w, Range filters, Range channels) noexcept nogil
