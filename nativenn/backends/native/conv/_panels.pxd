# What the callers of the `panel` and `lanewise` kernels share.

from libc.math cimport INFINITY

from ..runtime._ranges cimport CACHE_LINE, ceil_div, round_up
from ..simd._kernels cimport TILE_ROWS, Ahead, Finish, Kernels, Panel

cdef enum:
    SUMMED_TERMS = 512  # the most terms in one running sum, so that it does not drift
    SUMMED_BLOCKS = 256  # the most such sums in a running sum of the next level


cdef inline double panel_speed(const Kernels* kernels, Py_ssize_t filters) noexcept:
    """Estimate the share of the peak. Loads limit a register tile of one vector."""
    return (0.92 if filters > kernels.lanes else 0.7) * filters / round_up(filters, kernels.lanes)


cdef inline Py_ssize_t panel_width(const Kernels* kernels) noexcept nogil:
    """The fewest columns that make whole tiles and whole blocks."""
    return max(kernels.tile_columns, 16)


cdef inline Finish adding(const char* addend) noexcept nogil:
    return Finish(addend, NULL, -INFINITY, INFINITY)


cdef inline Panel blank_panel() noexcept nogil:
    cdef Panel p
    p.c.offsets, p.finish, p.ahead = NULL, adding(NULL), Ahead(NULL, 0, 0, 0)
    p.consecutive = False
    return p


cdef inline Finish finish_part(
    const Finish* whole, const char* c, Py_ssize_t at, Py_ssize_t column, bint first, bint last
) noexcept nogil:
    """Return how to finish one block of the terms of the sums at c.

    c lies `at` bytes into the result, and `column` bytes into its row.
    """
    cdef Finish part = whole[0] if last else adding(NULL)
    part.addend = c if not first else whole.addend + at if whole.addend else NULL
    if part.bias:
        part.bias += column
    return part


cdef inline Ahead spread_over(
    const Panel* p, const char* start, Py_ssize_t runs, Py_ssize_t stride, Py_ssize_t length
) noexcept nogil:
    """Fetch runs of `length` bytes evenly while p's first column of tiles is computed."""
    cdef Py_ssize_t terms = max(ceil_div(p.count, TILE_ROWS) // runs * p.depth, 1)
    return Ahead(start, runs, stride, min(ceil_div(length, terms), CACHE_LINE))
