from ..runtime._ranges cimport Range
from ..simd._kernels cimport Epilogue, Kernels, Matrix, Span

cdef enum:
    MAX_DEPTH = 512  # terms that a tile sums in one go
    PANEL_BYTES = 256 << 10  # a packed block of b, which stays in the L2 cache
    BLOCK_ROWS = 48  # rows of a that are transposed in one go
    IN_PLACE_ROWS = 12  # up to this many rows of a, packing b costs more than it saves
    RESULT_BYTES = 128 << 10  # a block of a result that is computed transposed

cdef struct Workspace:
    char panels[PANEL_BYTES + (PANEL_BYTES >> 2)]  # with a cache line between panels
    char block[BLOCK_ROWS * (MAX_DEPTH + 16) * 8]
    char result[RESULT_BYTES]
    char edge[MAX_DEPTH * 16]  # a quarter of a vector's worth of columns, transposed
    ptrdiff_t offsets[MAX_DEPTH]

cdef struct Product:  # c, of m by n, from a, of m by k, and b, of k by n, once those are transposed
    const Kernels* kernels
    Matrix a, b, c
    Py_ssize_t m, n, k
    bint trans_a, trans_b
    Epilogue epilogue
    Span ahead  # what the caller will read next, which is fetched into the cache meanwhile

cdef Product part_of(const Product* p, Range rows, Range columns) noexcept nogil
cdef Product transposed(const Product* p) noexcept nogil
cdef void multiply(const Product* p, Workspace* space) noexcept nogil
cdef Py_ssize_t packed_size(const Kernels* kernels, Py_ssize_t n, Py_ssize_t k) noexcept nogil
cdef void multiply_packed(
    const Product* p, Workspace* space, char* panels, bint filled
) noexcept nogil
