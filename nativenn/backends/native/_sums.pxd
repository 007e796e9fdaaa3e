# Long sums, in float64 and in blocks, and the layout of tensors that have one special axis.

from cython cimport floating
from libc.string cimport memset

from .runtime._ranges cimport Range
from .simd._kernels cimport Kernels, Matrix

cdef enum:
    SUM_BLOCK = 4096
    MAX_CHANNELS = 256  # that `sum_channels` takes at once
    MAX_COLUMNS = 1024  # that `sum_columns` takes at once
    ROW_BLOCK = 512

cdef struct Layout:  # a tensor as (outer, channels, inner)
    Py_ssize_t outer, channels, inner


cdef inline Py_ssize_t channel_step(Layout layout, int threads) noexcept nogil:
    """How many channels make a task: one, unless they are neighbours in memory."""
    if layout.inner != 1:
        return 1
    return min((layout.channels // threads) // 16 * 16 + 16, MAX_CHANNELS)


cdef inline double sum_line(
    const Kernels* kernels, const floating* x, double x0, const floating* y, double y0, Py_ssize_t n
) noexcept nogil:
    """The sum of (x - x0) * (y - y0), or of x alone if y is NULL."""
    cdef double total = 0
    cdef Py_ssize_t i = 0, size
    while i < n:
        size = min(n - i, SUM_BLOCK)
        total += kernels.dot(x + i, x0, y + i, y0, size) if y else kernels.sum(x + i, size)
        i += size
    return total


cdef inline void sum_columns(
    const Kernels* kernels, double* totals, const Matrix* x, Py_ssize_t rows, Py_ssize_t columns
) noexcept nogil:
    cdef double block[MAX_COLUMNS]
    cdef Py_ssize_t first = ROW_BLOCK, c
    memset(totals, 0, columns * sizeof(double))
    kernels.column_sums(totals, x, 0, min(rows, first), columns)
    while first < rows:
        memset(block, 0, columns * sizeof(double))
        kernels.column_sums(block, x, first, min(rows, first + ROW_BLOCK), columns)
        for c in range(columns):
            totals[c] += block[c]
        first += ROW_BLOCK


cdef inline void sum_channels(
    const Kernels* kernels,
    double* totals,
    const floating* x,
    const double* x0,
    const floating* y,
    const double* y0,
    Layout layout,
    Range channels,
) noexcept nogil:
    """`sum_line` over all the elements of each channel. x0 and y0 have an entry for each."""
    cdef double block[MAX_CHANNELS]
    cdef Py_ssize_t o, c, at
    cdef Matrix rows
    if layout.inner == 1 and layout.outer and not y:
        rows = Matrix(<char*>(x + channels.start), layout.channels, NULL)
        sum_columns(kernels, totals, &rows, layout.outer, channels.size)
        return
    for c in range(channels.size):
        totals[c] = block[c] = 0
    for o in range(layout.outer if layout.inner and channels.size else 0):
        at = (o * layout.channels + channels.start) * layout.inner
        if layout.inner > 1:
            for c in range(channels.size):
                if y:
                    block[c] += sum_line(kernels, x + at, x0[c], y + at, y0[c], layout.inner)
                else:
                    block[c] += sum_line(kernels, x + at, 0, y, 0, layout.inner)
                at += layout.inner
        else:
            for c in range(channels.size):
                block[c] += (x[at + c] - x0[c]) * (y[at + c] - y0[c])
        if o % 256 == 255 or o == layout.outer - 1:
            for c in range(channels.size):
                totals[c] += block[c]
                block[c] = 0
