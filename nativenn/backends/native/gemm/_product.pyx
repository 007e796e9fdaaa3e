"""One thread's matrix product: the cache blocking and packing around the register tiles.

GEMM and all three passes of convolution end here. A block of b is packed into panels as wide as
a tile, and stays in the L2 cache while the rows of a, read in place, sweep over it six at a time.
A transposed a is read in place too if the cache allows, and otherwise transposed in strips.
Addresses are in bytes, so one body serves both float types.
"""

from libc.string cimport memcpy

from ..runtime._ranges cimport CACHE_LINE, ceil_div, even_step, round_up
from ..simd._kernels cimport DOT_ROWS, TILE_ROWS, TileRow, prefetch, row_offset

cdef enum:
    BLOCK_BYTES = 192 << 10  # of b in a usual block
    DEPTH_BYTES = 1536  # of a row of a in such a block; a narrow b may have up to MAX_DEPTH terms
    SHALLOW = 128  # terms of a block where a is transposed
    IN_PLACE_BYTES = 16 << 10  # of a b that stays in the L1 cache as it is, and needs no packing
    NEAR_ROWS = 2304  # bytes between rows, up to which the CPU prefetches down a column
    STREAM_DEPTH = 8  # rows of an unpacked b that the CPU can prefetch side by side
    MAX_LINES_AHEAD = 16  # a tile that fetched more at once would wait for it
    DOT_DEPTH = 4096
    DOT_BYTES = 128 << 10


cdef void multiply(const Product* p, Workspace* space) noexcept nogil:
    if p.m == 0 or p.n == 0:
        return
    if not p.trans_b or p.trans_a:
        by_tiles(p, space, NULL, False)
    elif min(p.m, p.n) <= (32 if p.k >= 512 else 12 if p.k >= 32 else 1 if p.k else 0):
        by_dots(p)
    elif p.m * (p.k + 2 * p.n) < p.n * p.k and p.m <= 256:
        by_transposing_result(p, space)
    else:
        by_tiles(p, space, NULL, False)


cdef Py_ssize_t packed_size(const Kernels* kernels, Py_ssize_t n, Py_ssize_t k) noexcept nogil:
    """The most bytes that all blocks of a b take. Only the last is less than 64 terms deep."""
    cdef Py_ssize_t panel = k * kernels.tile_columns * kernels.itemsize + (k // 64 + 1) * CACHE_LINE
    return round_up(ceil_div(n, kernels.tile_columns) * panel, CACHE_LINE)


cdef void multiply_packed(
    const Product* p, Workspace* space, char* panels, bint filled
) noexcept nogil:
    """Run one of many products by the same b. The first fills `panels`. No a is transposed."""
    by_tiles(p, space, panels, filled)


cdef inline Matrix shifted(
    const Matrix* m, Py_ssize_t row, Py_ssize_t column, Py_ssize_t itemsize
) noexcept nogil:
    """The matrix that starts at that element of m."""
    if m.offsets:
        return Matrix(m.data + column * itemsize, 0, m.offsets + row)
    return Matrix(m.data + (row * m.stride + column) * itemsize, m.stride, NULL)


cdef Product part_of(const Product* p, Range rows, Range columns) noexcept nogil:
    """The product that gives one block of c."""
    cdef Product part = p[0]
    cdef Py_ssize_t i = rows.start, j = columns.start, size = p.kernels.itemsize
    part.m, part.n = rows.size, columns.size
    part.a = shifted(&p.a, 0, i, size) if p.trans_a else shifted(&p.a, i, 0, size)
    part.b = shifted(&p.b, j, 0, size) if p.trans_b else shifted(&p.b, 0, j, size)
    part.c = shifted(&p.c, i, j, size)
    if p.epilogue.row_bias:
        part.epilogue.row_bias += i * size
    if p.epilogue.column_bias:
        part.epilogue.column_bias += j * size
    return part


cdef Product transposed(const Product* p) noexcept nogil:
    """The product that gives c.T, as b.T @ a.T. The caller says where to put it."""
    cdef Product t = p[0]
    t.a, t.b, t.m, t.n = p.b, p.a, p.n, p.m
    t.trans_a, t.trans_b = not p.trans_b, not p.trans_a
    t.epilogue.row_bias, t.epilogue.column_bias = p.epilogue.column_bias, p.epilogue.row_bias
    return t


cdef inline void begin_block(
    TileRow* s, const Product* p, Py_ssize_t column, Py_ssize_t done
) noexcept nogil:
    """Set the epilogue for the terms after the first `done`. Only the last block finishes it."""
    s.epilogue = Epilogue(p.epilogue.alpha, 1 if done else p.epilogue.beta, NULL, NULL, False)
    if done + s.depth == p.k:
        s.epilogue.relu, s.epilogue.row_bias = p.epilogue.relu, p.epilogue.row_bias
        if p.epilogue.column_bias:
            s.epilogue.column_bias = p.epilogue.column_bias + column * p.kernels.itemsize


cdef inline void next_rows(TileRow* s, Py_ssize_t itemsize) noexcept nogil:
    s.a = shifted(&s.a, s.rows, 0, itemsize)
    s.c = shifted(&s.c, s.rows, 0, itemsize)
    if s.epilogue.row_bias:
        s.epilogue.row_bias += s.rows * itemsize


cdef void by_tiles(const Product* p, Workspace* space, char* kept, bint filled) noexcept nogil:
    cdef Py_ssize_t size = p.kernels.itemsize, width = p.kernels.tile_columns
    cdef Py_ssize_t room, depth, columns, j = 0, done, edge, i
    cdef bint small = not p.b.offsets and p.k * p.b.stride * size <= IN_PLACE_BYTES
    cdef bint packed = kept != NULL or p.trans_b or (p.m > IN_PLACE_ROWS and not small)
    cdef bint long_rows
    cdef Matrix source, target
    cdef TileRow s
    if packed or p.b.offsets:
        # A transposed a is read anew for each block of columns, so it gets wide, shallow blocks.
        # Such blocks more often hold whole rows of b, which stream best.
        room = PANEL_BYTES if p.trans_a else BLOCK_BYTES
        depth = min(max(room // round_up(p.n, width), DEPTH_BYTES) // size, MAX_DEPTH)
        depth = even_step(p.k, SHALLOW if p.trans_a else depth, 16)
        columns = even_step(p.n, room // (max(depth, 16) * size * width) * width, width)
    else:
        # Shallow blocks of a very long sum would drift.
        long_rows = p.b.stride * size > 512 and not small
        depth = STREAM_DEPTH if long_rows and p.k <= 4096 else MAX_DEPTH
        columns = 8192 // size

    while j < p.n:
        done = 0
        while True:
            s.columns, s.depth = min(columns, p.n - j), min(depth, p.k - done)
            begin_block(&s, p, j, done)
            s.b = shifted(&p.b, j, done, size) if p.trans_b else shifted(&p.b, done, j, size)
            s.c, s.panel_stride = shifted(&p.c, 0, j, size), width
            # A column or two past the last whole vector would waste most of a tile's lanes.
            edge = s.columns % p.kernels.lanes
            if p.trans_b or s.depth < 128 or 4 * edge > p.kernels.lanes:
                edge = 0
            if edge:
                s.columns -= edge
                source, target = shifted(&s.b, 0, s.columns, size), edge_of(space)
                p.kernels.transpose(&target, &source, s.depth, edge, 0)
            if kept:
                kept += pack(&s, p, kept, filled)
            elif packed:
                pack(&s, p, space.panels, False)
            if s.b.offsets == NULL:
                for i in range(s.depth):
                    space.offsets[i] = i * s.b.stride
                s.b.offsets = space.offsets
            s.ahead = ahead_of(p, Range(j, columns), Range(done, s.depth))
            sweep_block(&s, p, done, edge, space)
            done += s.depth
            if done == p.k:
                break
        j += columns


cdef inline Span ahead_of(const Product* p, Range columns, Range terms) noexcept nogil:
    """What to fetch during a block: the next rows of a contiguous b, or else `p.ahead`, once."""
    cdef Py_ssize_t row_bytes = p.n * p.kernels.itemsize, end = terms.start + terms.size
    if p.trans_a and not p.trans_b and end < p.k and columns.size >= p.b.stride == p.n:
        return Span(p.b.data + end * row_bytes, min(terms.size, p.k - end) * row_bytes)
    return p.ahead if columns.start == 0 and end == p.k else Span(NULL, 0)


cdef inline Matrix edge_of(Workspace* space) noexcept nogil:
    return Matrix(&space.edge[0], MAX_DEPTH, NULL)


cdef Py_ssize_t pack(TileRow* s, const Product* p, char* panels, bint filled) noexcept nogil:
    """Point s at the panels of its block of b, fill those if need be, and return their bytes."""
    cdef Py_ssize_t size = p.kernels.itemsize, width = p.kernels.tile_columns
    cdef Py_ssize_t row_bytes = width * size, depth = s.depth, j, k, left, half, line
    # One line more keeps the panels from all starting in the same cache set.
    cdef Py_ssize_t panel_bytes = depth * row_bytes + CACHE_LINE, block_bytes = s.columns * size
    cdef Matrix block = s.b, source, panel
    cdef const char* row
    cdef char* to
    s.b, s.panel_stride = Matrix(panels, width, NULL), panel_bytes // size
    for j in range(ceil_div(s.columns, width) if p.trans_b and not filled else 0):
        source = shifted(&block, j * width, 0, size)
        panel = Matrix(panels + j * panel_bytes, width, NULL)
        p.kernels.transpose(&panel, &source, min(width, s.columns - j * width), depth, 0)
    for k in range(0 if p.trans_b or filled else depth):
        row, to = block.data + row_offset(&block, k) * size, panels + k * row_bytes
        left = block_bytes
        while left >= row_bytes:
            for line in range(ceil_div(row_bytes, CACHE_LINE)):
                prefetch(row + 4 * block.stride * size + line * CACHE_LINE)
            if row_bytes == 64:
                memcpy(to, row, 64)
            else:
                for half in range(row_bytes // 32):
                    memcpy(to + 32 * half, row + 32 * half, 32)
            row, to, left = row + row_bytes, to + panel_bytes, left - row_bytes
        if left:
            memcpy(to, row, left)
    return ceil_div(s.columns, width) * panel_bytes


cdef void sweep_block(
    TileRow* s, const Product* p, Py_ssize_t done, Py_ssize_t edge, Workspace* space
) noexcept nogil:
    """Run every row of a over one block of b, and over the `edge` columns after it."""
    cdef Py_ssize_t size = p.kernels.itemsize, i = 0, left
    cdef Py_ssize_t fetched = share_among_tiles(s, p)
    cdef bint copied = p.trans_a and (edge or not stays_cached(&p.a, s.depth, size))
    cdef Matrix source
    s.a, s.term_stride = shifted(&p.a, 0, done, size), 1
    if p.trans_a and not copied:
        s.a, s.term_stride = Matrix(shifted(&p.a, done, 0, size).data, 1, NULL), p.a.stride
    while i < p.m:
        left = p.m
        if copied:
            left, source = min(p.m - i, BLOCK_ROWS), shifted(&p.a, done, i, size)
            s.a = Matrix(&space.block[0], round_up(s.depth, 16) | 16, NULL)
            p.kernels.transpose(&s.a, &source, s.depth, left, 0)
        i += left
        while left:
            # Tiles of fewer than four rows run below full speed, so the last two share their rows.
            s.rows = (left + 1) // 2 if TILE_ROWS < left < TILE_ROWS + 4 else min(left, TILE_ROWS)
            p.kernels.tile_row(s)
            s.ahead.start += fetched
            if edge:
                finish_edge(s[0], p.kernels, edge, space)
            next_rows(s, size)
            left -= s.rows


cdef inline Py_ssize_t share_among_tiles(TileRow* s, const Product* p) noexcept nogil:
    """Leave the first tile's share in `s.ahead`, and return the bytes that all of a row fetch."""
    if not s.ahead.size:
        return 0
    cdef Py_ssize_t across = max(ceil_div(s.columns, p.kernels.tile_columns), 1)
    cdef Py_ssize_t lines = ceil_div(s.ahead.size, ceil_div(p.m, TILE_ROWS) * across * CACHE_LINE)
    s.ahead.size = min(lines, MAX_LINES_AHEAD) * CACHE_LINE
    return across * s.ahead.size


cdef inline bint stays_cached(const Matrix* m, Py_ssize_t rows, Py_ssize_t size) noexcept nogil:
    """Whether a column of m stays in the cache. Each factor of 2 in the stride halves its room."""
    cdef Py_ssize_t stride = m.stride * size
    return not m.offsets and stride <= NEAR_ROWS and rows * (stride & -stride) <= IN_PLACE_BYTES


cdef void finish_edge(
    TileRow s, const Kernels* kernels, Py_ssize_t edge, Workspace* space
) noexcept nogil:
    s.b, s.c = edge_of(space), shifted(&s.c, 0, s.columns, kernels.itemsize)
    if s.epilogue.column_bias:
        s.epilogue.column_bias += s.columns * kernels.itemsize
    s.columns, s.ahead.size = edge, 0
    sweep_dots(&s, kernels, s.rows)


cdef inline void sweep_dots(TileRow* s, const Kernels* kernels, Py_ssize_t left) noexcept nogil:
    while left:
        s.rows = 2 if left == 4 else min(left, DOT_ROWS)
        kernels.dots(s)
        s.ahead.size = 0
        next_rows(s, kernels.itemsize)
        left -= s.rows


cdef void by_dots(const Product* p) noexcept nogil:
    """a @ b.T with few rows or columns: both factors are read in place, along their rows."""
    cdef Py_ssize_t size = p.kernels.itemsize, depth = even_step(p.k, DOT_DEPTH, 16)
    cdef Py_ssize_t columns = p.n if p.m <= DOT_ROWS else round_up(DOT_BYTES // (depth * size), 12)
    cdef Py_ssize_t j = 0, done
    cdef TileRow s
    while j < p.n:
        s.columns, done = min(columns, p.n - j), 0
        while done < p.k:
            s.depth = min(depth, p.k - done)
            begin_block(&s, p, j, done)
            s.a, s.b = shifted(&p.a, 0, done, size), shifted(&p.b, j, done, size)
            s.c = shifted(&p.c, 0, j, size)
            s.ahead.size = 0 if done else p.ahead.size // p.n
            s.ahead.start = p.ahead.start + j * s.ahead.size
            sweep_dots(&s, p.kernels, p.m)
            done += s.depth
        j += columns


cdef void by_transposing_result(const Product* p, Workspace* space) noexcept nogil:
    """a @ b.T with a large b, as (b @ a.T).T: b is read in place, and only a is packed.

    The epilogue runs before c is added, so it must not have both a beta and ReLU.
    """
    cdef Py_ssize_t size = p.kernels.itemsize, stride = round_up(p.m, 16), j = 0
    cdef Py_ssize_t columns = even_step(p.n, RESULT_BYTES // (stride * size), 1)
    cdef Product part, swapped
    while j < p.n:
        part = part_of(p, Range(0, p.m), Range(j, min(columns, p.n - j)))
        swapped = transposed(&part)
        swapped.c, swapped.epilogue.beta = Matrix(&space.result[0], stride, NULL), 0
        by_tiles(&swapped, space, NULL, False)
        p.kernels.transpose(&part.c, &swapped.c, part.n, part.m, p.epilogue.beta)
        j += columns
