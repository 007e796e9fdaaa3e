"""Matrix products, shared out among threads.

Threads divide the result into a grid of cells. For a small result of long sums, groups of threads
first divide the terms, and each group sums into a copy of the result.
"""

cimport numpy as np
from cython cimport floating

from .._arrays cimport bulk_of, data_of, for_type, size_of
from ..gemm._product cimport (
    BLOCK_ROWS, IN_PLACE_ROWS, Product, Workspace, multiply, part_of, transposed
)
from ..runtime._engine cimport CHEAP_GRAIN, COSTLY_GRAIN, PRODUCT_GRAIN, Engine
from ..runtime._ranges cimport (
    LINE_ELEMENTS, Range, aligned_share, ceil_div, elements_of, gcd, round_up, share
)
from ..runtime._scratch cimport Scratch, scratch_for
from ..runtime._thread_pool cimport Body, parallel_for
from ..simd._kernels cimport Epilogue, Matrix, Span

cdef struct Grid:  # each c of a stack is cut into so many parts each way
    const Product* product
    Py_ssize_t rows, columns
    Py_ssize_t slices, slice_rows  # A task is a slice of a cell's rows, cut at multiples of these.

cdef struct Split:  # a task sums one of `parts` ranges of the terms, for one cell
    Grid grid
    Py_ssize_t parts
    char* sums  # those of all parts but the first, which sums into c
    Py_ssize_t stride

cdef enum:
    SPLIT_BYTES = 1 << 20  # of the largest c of which each thread gets a copy
    SLICES = 4  # of a tall cell, so that fast cores can take over from slow ones
    TINY = 128  # multiply-adds that take less time in plain loops than setting up their tiles does

np.import_array()


def gemm(
    Engine engine not None,
    np.ndarray out,
    np.ndarray a,
    np.ndarray b,
    bint trans_a,
    bint trans_b,
    double alpha,
    double beta,
    np.ndarray bias=None,
    bint relu=False,
):
    """The tensors are matrices, or stacks of those."""
    if size_of(out) == 0:
        return
    cdef Py_ssize_t k = a.shape[a.ndim - 1 - trans_a]
    cdef Product p
    p.kernels = engine.kernels(np.PyArray_TYPE(out))
    p.m, p.n, p.k = out.shape[out.ndim - 2], out.shape[out.ndim - 1], k
    p.trans_a, p.trans_b, p.ahead = trans_a, trans_b, Span(NULL, 0)
    p.a.data, p.b.data = data_of(a), data_of(b)
    p.epilogue = Epilogue(alpha, beta, NULL, data_of(bias), relu)
    # A column is laid out like a row, and the tiles are better at rows.
    if p.n == 1:
        p = transposed(&p)
    if p.m == 1:
        p.trans_a = False
    p.a = Matrix(p.a.data, p.m if p.trans_a else k, NULL)
    p.b = Matrix(p.b.data, k if p.trans_b else p.n, NULL)
    p.c = Matrix(out.data, p.n, NULL)
    cdef Py_ssize_t stack = size_of(out) // (p.m * p.n)
    cdef int threads
    if stack > 1 and 0 < p.m * p.n * k <= TINY:
        threads = engine.threads_for(<double>size_of(out) * k, COSTLY_GRAIN)
        body = for_type(out, <Body>multiply_tiny[float], <Body>multiply_tiny[double])
        parallel_for(body, &p, stack, threads)
        return
    # With only a few rows, reading b takes longer than the arithmetic.
    threads = engine.threads_for(<double>stack * max(p.m, 4) * p.n * k, PRODUCT_GRAIN)
    # Rows that element-wise kernels share out would otherwise move to one core and back.
    cdef double largest = max(bulk_of(out), bulk_of(a), bulk_of(b) if trans_a else 0)
    threads = max(threads, engine.threads_for(largest, CHEAP_GRAIN))
    cdef bint plain = stack == 1 and not p.trans_b and bias is None and not relu
    cdef int parts = term_parts(&p, threads) if plain else 1
    if parts > 1:
        multiply_by_terms(&p, threads - threads % parts, parts)
    else:
        multiply_stack(&p, threads, stack)


cdef void multiply_tiny(const void* context, Range stack, floating* _) noexcept nogil:
    """A stack has no bias and no activation."""
    cdef const Product* p = <Product*>context
    cdef Py_ssize_t m = p.m, n = p.n, k = p.k, index, i, j, t
    cdef Py_ssize_t a_row = 1 if p.trans_a else k, a_term = m if p.trans_a else 1
    cdef Py_ssize_t b_column = k if p.trans_b else 1, b_term = 1 if p.trans_b else n
    cdef floating alpha = <floating>p.epilogue.alpha, beta = <floating>p.epilogue.beta, total
    cdef floating* c = <floating*>p.c.data + stack.start * m * n
    cdef floating* a
    cdef floating* b
    for index in range(stack.start, stack.start + stack.size):
        for i in range(m):
            a = <floating*>p.a.data + index * m * k + i * a_row
            b = <floating*>p.b.data + index * k * n
            for j in range(n):
                total = 0
                for t in range(k):
                    total += a[t * a_term] * b[t * b_term + j * b_column]
                c[j] = alpha * total + beta * c[j] if beta else alpha * total
            c += n


cdef int term_parts(const Product* p, int threads) noexcept:
    """Into how many ranges to cut the terms, so that threads read whole rows of the factors.

    Whole rows stream best where b is read in place. For a weight's gradient they are some of the
    samples, which that thread is likely to have written, and neither factor is packed twice.
    """
    cdef bint small = p.m * p.n * p.kernels.itemsize <= SPLIT_BYTES
    cdef Py_ssize_t fewest
    cdef int parts
    if p.m == 1 or (p.m <= IN_PLACE_ROWS and small):
        fewest = max(4 * p.m, 16)
    elif p.trans_a and small:
        # With many threads, adding up the copies would take as long as shallow products.
        fewest = max(min(p.m, p.n), 32 if threads <= 2 else 128)
    else:
        return 1
    for parts in range(min(threads, p.k // fewest), 1, -1):
        if 10 * (threads % parts) < threads:  # So few may stay idle, as with a prime count.
            return parts
    return 1


cdef int multiply_by_terms(const Product* p, int threads, int parts) except -1:
    cdef Py_ssize_t size = p.m * p.n
    cdef Scratch scratch = scratch_for(threads, sizeof(Workspace) + size * p.kernels.itemsize)
    cdef Split job = Split(
        grid_of(p, threads // parts), parts, scratch.part(0) + sizeof(Workspace), scratch.stride
    )
    parallel_for(multiply_terms, &job, threads, threads, scratch)
    threads = min(threads, size * parts // (2 * CHEAP_GRAIN) + 1)
    return parallel_for(add_parts, &job, ceil_div(size, LINE_ELEMENTS), threads)


cdef void multiply_terms(const void* context, Range tasks, char* scratch) noexcept nogil:
    cdef const Split* job = <Split*>context
    cdef Py_ssize_t cells = job.grid.rows * job.grid.columns, task, i
    cdef Product part
    cdef Range terms
    for task in range(tasks.start, tasks.start + tasks.size):
        part, i = job.grid.product[0], task // cells
        terms = share(part.k, job.parts, i)
        part.k = terms.size
        part.a.data += terms.start * (part.m if part.trans_a else 1) * part.kernels.itemsize
        part.b.data += terms.start * part.n * part.kernels.itemsize
        if i:
            part.c.data, part.epilogue.beta = job.sums + i * job.stride, 0
        part = part_of(&part, rows_of(&job.grid, task), columns_of(&job.grid, task))
        multiply(&part, <Workspace*>scratch)


cdef void add_parts(const void* context, Range lines, char* _) noexcept nogil:
    cdef const Split* job = <Split*>context
    cdef const Product* p = job.grid.product
    cdef Range own = elements_of(lines, LINE_ELEMENTS, p.m * p.n)
    cdef Py_ssize_t at = own.start * p.kernels.itemsize, i
    for i in range(1, job.parts):
        p.kernels.add(p.c.data + at, p.c.data + at, job.sums + i * job.stride + at, NULL, own.size)


cdef int multiply_stack(const Product* p, int threads, Py_ssize_t stack) except -1:
    cdef Py_ssize_t parts = 1 if stack >= 8 * threads else threads // gcd(stack, threads)
    cdef Grid grid = grid_of(p, parts)
    if threads > 2 and stack < 8 * threads:
        grid.slice_rows = least_slice(p)
        grid.slices = max(min(p.m // grid.rows // grid.slice_rows, SLICES), 1)
    cdef Scratch scratch = scratch_for(threads, sizeof(Workspace))
    parallel_for(multiply_cells, &grid, stack * parts * grid.slices, threads, scratch)
    return 0


cdef Py_ssize_t least_slice(const Product* p) noexcept:
    """So many rows get the method and the tiles of a taller product, and so the same bits."""
    if p.trans_a or not p.trans_b:
        return BLOCK_ROWS
    return round_up(min(p.n * p.k // (p.k + 2 * p.n), 256) + 1, BLOCK_ROWS)


cdef Grid grid_of(const Product* p, Py_ssize_t cells) noexcept:
    cdef Py_ssize_t rows = best_row_parts(p, cells)
    return Grid(p, rows, cells // rows, 1, 1)


cdef inline Range rows_of(const Grid* grid, Py_ssize_t cell) noexcept nogil:
    return share(grid.product.m, grid.rows, cell // grid.columns % grid.rows)


cdef inline Range columns_of(const Grid* grid, Py_ssize_t cell) noexcept nogil:
    return aligned_share(grid.product.n, grid.columns, cell % grid.columns, LINE_ELEMENTS)


cdef inline Py_ssize_t slice_start(const Grid* grid, Py_ssize_t rows, Py_ssize_t i) noexcept nogil:
    if i <= 0 or i >= grid.slices:
        return 0 if i <= 0 else rows
    return share(rows // grid.slice_rows, grid.slices, i).start * grid.slice_rows


cdef Py_ssize_t best_row_parts(const Product* p, Py_ssize_t parts) noexcept:
    """Cut c into a grid whose cells are nearly square, since those read the least of a and b.

    Threads that write to the same rows slow each other, so a cell is only as tall as it must be to
    repay packing b.
    """
    cdef Py_ssize_t rows, best = 1, least = p.m + p.n // parts, read
    for rows in range(2, parts + 1):
        read = p.m // rows + p.n * rows // parts
        if parts % rows == 0 and (read < least or p.m // rows >= min(p.k, 128)):
            best, least = rows, min(read, least)
    return best


cdef void multiply_cells(const void* context, Range tasks, char* scratch) noexcept nogil:
    """The slices of a cell that are among these tasks make one product, which packs b once."""
    cdef const Grid* grid = <Grid*>context
    cdef const Product* p = grid.product
    cdef Py_ssize_t last = tasks.start + tasks.size, cell, start, end, skipped
    cdef Range rows
    cdef Product part
    for cell in range(tasks.start // grid.slices, ceil_div(last, grid.slices)):
        rows = rows_of(grid, cell)
        start = slice_start(grid, rows.size, tasks.start - cell * grid.slices)
        end = slice_start(grid, rows.size, last - cell * grid.slices)
        part = part_of(p, Range(rows.start + start, end - start), columns_of(grid, cell))
        skipped = cell // (grid.rows * grid.columns) * p.kernels.itemsize
        part.a.data += skipped * p.m * p.k
        part.b.data += skipped * p.k * p.n
        part.c.data += skipped * p.m * p.n
        multiply(&part, <Workspace*>scratch)
