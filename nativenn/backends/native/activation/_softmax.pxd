from cython cimport floating

from .._sums cimport Layout
from ..runtime._ranges cimport ceil_div
from ..simd._kernels cimport Kernels

cdef enum:
    MAX_LINES = 256
    BLOCK_SIZE = 2048  # elements of contiguous lines that make a block

cdef struct Lines:  # element j of line i is at start + i * gap + j * step; gap or step is 1
    Py_ssize_t start, count, gap, length, step
    Py_ssize_t first  # the number of its first line, among all those of the tensor


cdef inline Py_ssize_t rows_per_block(Layout layout) noexcept nogil:
    return min(ceil_div(BLOCK_SIZE, layout.channels), MAX_LINES)


cdef inline Py_ssize_t count_blocks(Layout layout) noexcept nogil:
    if layout.channels == 0:
        return 0
    if layout.inner == 1:
        return ceil_div(layout.outer, rows_per_block(layout))
    return layout.outer * ceil_div(layout.inner, MAX_LINES)


cdef inline Lines lines_at(Layout layout, Py_ssize_t block) noexcept nogil:
    """A block of the lines that run along the layout's channels."""
    cdef Py_ssize_t n = layout.channels, inner = layout.inner, each, outer, first
    if inner == 1:
        each = rows_per_block(layout)
        first = block * each
        return Lines(first * n, min(each, layout.outer - first), n, n, 1, first)
    each = ceil_div(inner, MAX_LINES)
    outer, first = block // each, block % each * MAX_LINES
    return Lines(
        outer * n * inner + first, min(inner - first, MAX_LINES), 1, n, inner, outer * inner + first
    )


cdef void exponentiate(
    const Kernels* kernels, floating* out, floating* x, Lines lines, floating* tops, double* sums
) noexcept nogil
cdef void rescale(floating* out, Lines lines, const double* sums, double divisor) noexcept nogil
