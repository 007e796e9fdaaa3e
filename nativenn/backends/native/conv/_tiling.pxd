# What Winograd's passes share: the tiles of a batch, and what each algorithm costs.

from .._geometry cimport Geometry
from ..runtime._ranges cimport ceil_div, round_up
from ..simd._kernels cimport FEW_TILES, Kernels, Transform, Winograd

# Times, in multiply-adds of vectors, to transform one vector for one frequency.
cdef enum:
    IMAGE_COST = 14
    FILTER_COST = 8
    FEW_FILTER_COST = 3  # in registers
    GRADIENT_COST = 10

cdef enum Pass:
    FORWARD, BACKWARD_INPUT, BACKWARD_FILTER

cdef struct Tiling:
    const Winograd* algorithm  # or null, for the direct sum
    Geometry g
    Py_ssize_t side, frequencies  # of an input tile
    Py_ssize_t rows, columns, count  # of tiles: in an image, and in all


cdef inline Tiling tiling_with(const Winograd* algorithm, const Geometry* g) noexcept:
    cdef Py_ssize_t side = algorithm.outputs + algorithm.kernel - 1
    cdef Py_ssize_t rows = ceil_div(g.h.out, algorithm.outputs)
    cdef Py_ssize_t columns = ceil_div(g.w.out, algorithm.outputs)
    return Tiling(algorithm, g[0], side, side * side, rows, columns, g.batch * rows * columns)


cdef inline bint has_few(const Tiling* t, Pass which) noexcept:
    """Whether the filters are better transformed in registers, again for each few tiles."""
    return which == FORWARD and t.algorithm.few_tiles != NULL and t.count <= 2 * FEW_TILES


cdef inline Tiling best_tiling(const Kernels* kernels, const Geometry* g, Pass which) noexcept:
    cdef double inputs = ceil_div(g.channels, kernels.lanes)
    cdef double outputs = ceil_div(g.out_channels, kernels.lanes), pairs = g.channels * outputs
    cdef double least = <double>g.batch * g.out_volume * g.taps * pairs, cost
    cdef const Winograd* algorithm = kernels.winograd
    cdef Tiling best, t
    best.algorithm = NULL
    while algorithm.outputs:
        t = tiling_with(algorithm, g)
        cost = GRADIENT_COST if which == BACKWARD_FILTER else FILTER_COST
        if has_few(&t, which):
            cost = FEW_FILTER_COST
        # The products are shallower than the direct ones, and their rows come in even numbers.
        cost = pairs * (cost + 1.15 * round_up(max(t.count, 4), 2))
        cost = t.frequencies * (cost + t.count * (inputs + outputs) * IMAGE_COST)
        if algorithm.kernel == g.h.kernel and cost < least:
            best, least = t, cost
        algorithm += 1
    return best


cdef inline void aim(
    Transform* t, const Tiling* tiling, Py_ssize_t index, bint at_input
) noexcept nogil:
    """Set the offsets of one tile in the input, or in the output."""
    cdef const Geometry* g = &tiling.g
    cdef Py_ssize_t across = index % tiling.columns
    index //= tiling.columns
    cdef Py_ssize_t image = index // tiling.rows, step = tiling.algorithm.outputs, i
    cdef Py_ssize_t top = (index - image * tiling.rows) * step - at_input * g.h.before
    cdef Py_ssize_t left = across * step - at_input * g.w.before
    cdef Py_ssize_t height = g.h.size if at_input else g.h.out
    cdef Py_ssize_t width = g.w.size if at_input else g.w.out
    cdef Py_ssize_t channels = g.channels if at_input else g.out_channels
    t.ahead = step * channels
    for i in range(tiling.side if at_input else step):
        t.rows[i] = (image * height + top + i) * width * channels if 0 <= top + i < height else -1
        t.columns[i] = (left + i) * channels if 0 <= left + i < width else -1
