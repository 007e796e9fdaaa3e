# What Winograd's passes share: the tiles of a batch, and what each algorithm costs.

from libc.stdint cimport uint64_t

from .._geometry cimport Geometry
from ..runtime._ranges cimport Range, ceil_div, round_up
from ..simd._kernels cimport FEW_TILES, Kernels, Pixels, Transform, Winograd

cdef extern from *:
    int count_bits "__builtin_popcountll"(uint64_t) noexcept nogil

cdef enum:
    ITEM = 4  # bytes: there is no algorithm for float64
    MAX_SPAN = 8  # the pixels that a tile reads along one axis
    MIN_CHANNELS = 8  # with fewer, most tiles would go the direct way (_outliers.pxd)
    OWN_TILES = 24  # for each of many threads. With fewer, they share the tiles' spectra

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
    bint line  # whether the filters are one row or one column, and so is a tile
    Py_ssize_t down, across  # the outputs of a tile
    Py_ssize_t frequencies
    Py_ssize_t rows, columns, count  # of tiles: in an image, and in all

cdef struct Corner:  # the first output of a tile
    Py_ssize_t image, top, left

cdef struct Outputs:  # some of the outputs of one tile
    Corner corner
    unsigned chosen  # a bit for each, as in a Transform


cdef inline Tiling tiling_with(const Winograd* algorithm, const Geometry* g) noexcept:
    cdef Py_ssize_t down = algorithm.outputs if g.h.kernel > 1 else 1
    cdef Py_ssize_t across = algorithm.outputs if g.w.kernel > 1 else 1
    cdef Py_ssize_t frequencies = (down + g.h.kernel - 1) * (across + g.w.kernel - 1)
    cdef Py_ssize_t rows = ceil_div(g.h.out, down), columns = ceil_div(g.w.out, across)
    return Tiling(
        algorithm, g[0], down != across, down, across, frequencies, rows, columns,
        g.batch * rows * columns,
    )


cdef inline bint has_few(const Tiling* t, Pass which) noexcept:
    """Whether the filters are better transformed in registers, again for each few tiles."""
    cdef bint possible = which == FORWARD and t.algorithm.few_tiles != NULL and not t.line
    return possible and t.count <= 2 * FEW_TILES


cdef inline Tiling best_tiling(const Kernels* kernels, const Geometry* g, Pass which) noexcept:
    cdef double inputs = ceil_div(g.channels, kernels.lanes)
    cdef double outputs = ceil_div(g.out_channels, kernels.lanes), pairs = g.channels * outputs
    cdef double least = <double>g.batch * g.out_volume * g.taps * pairs, cost
    cdef const Winograd* algorithm = kernels.winograd
    cdef Tiling best, t
    best.algorithm = NULL
    while algorithm.outputs and g.channels >= MIN_CHANNELS:
        t = tiling_with(algorithm, g)
        cost = GRADIENT_COST if which == BACKWARD_FILTER else FILTER_COST
        if has_few(&t, which):
            cost = FEW_FILTER_COST
        # The products are shallower than the direct ones, and their rows come in even numbers.
        cost = pairs * (cost + 1.15 * round_up(max(t.count, 4), 2))
        cost = t.frequencies * (cost + t.count * (inputs + outputs) * IMAGE_COST)
        if algorithm.kernel == max(g.h.kernel, g.w.kernel) and cost < least:
            best, least = t, cost
        algorithm += 1
    return best


cdef inline Corner corner_of(const Tiling* tiling, Py_ssize_t index) noexcept nogil:
    cdef Py_ssize_t row = index // tiling.columns
    return Corner(
        row // tiling.rows, row % tiling.rows * tiling.down, index % tiling.columns * tiling.across
    )


cdef inline unsigned output_bit(
    const Tiling* tiling, Py_ssize_t row, Py_ssize_t column
) noexcept nogil:
    """The bit that stands for one output of a tile. As in `aim`, a line counts as a column."""
    return 1 << 4 * (row + column) if tiling.line else 1 << (4 * row + column)


cdef inline Pixels input_pixels(
    const char* x, const Geometry* g, Py_ssize_t image, Range rows, Range columns
) noexcept nogil:
    """Those pixels of a rectangle of the padded input that are not padding."""
    cdef Py_ssize_t top = rows.start - g.h.before, left = columns.start - g.w.before
    cdef Py_ssize_t bottom = min(top + rows.size, g.h.size)
    cdef Py_ssize_t right = min(left + columns.size, g.w.size)
    top, left = max(top, 0), max(left, 0)
    if top >= bottom or left >= right:
        return Pixels(x, 0, 0, g.channels, 0)
    x += ((image * g.h.size + top) * g.w.size + left) * g.channels * ITEM
    return Pixels(x, bottom - top, right - left, g.channels, g.w.size * g.channels)


cdef inline void aim(
    Transform* t, const Tiling* tiling, Corner corner, bint at_input
) noexcept nogil:
    """Set the offsets of one tile in the input, or in the output."""
    cdef const Geometry* g = &tiling.g
    cdef Py_ssize_t top = corner.top, left = corner.left, down = tiling.down, across = tiling.across
    cdef Py_ssize_t height = g.h.out, width = g.w.out, channels = g.out_channels, i
    if at_input:
        top, left = top - g.h.before, left - g.w.before
        down, across = down + g.h.kernel - 1, across + g.w.kernel - 1
        height, width, channels = g.h.size, g.w.size, g.channels
    cdef Py_ssize_t first = corner.image * height + top
    # The transforms take a tile of one row for a column.
    cdef ptrdiff_t* rows = &t.rows[0] if tiling.down > 1 else &t.columns[0]
    cdef ptrdiff_t* columns = &t.columns[0] if tiling.down > 1 else &t.rows[0]
    t.line, t.ahead = tiling.line, tiling.algorithm.outputs * channels
    for i in range(down):
        rows[i] = (first + i) * width * channels if 0 <= top + i < height else -1
    for i in range(across):
        columns[i] = (left + i) * channels if 0 <= left + i < width else -1


cdef inline void aim_at_taps(
    Transform* t, const Tiling* tiling, Py_ssize_t step, bint flipped
) noexcept nogil:
    """Set the offsets of a filter whose taps lie `step` apart."""
    cdef Py_ssize_t kernel = tiling.algorithm.kernel, i
    t.line = tiling.line
    for i in range(kernel):
        t.rows[i] = t.columns[i] = (kernel - 1 - i if flipped else i) * step
        if t.line:
            t.columns[i] = 0
        else:
            t.rows[i] *= kernel
