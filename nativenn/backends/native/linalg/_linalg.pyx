"""Matrix products, shared out among threads, and biases."""

from cython cimport floating
from cython.parallel cimport prange

from .._sums cimport MAX_CHANNELS, Layout, channel_step, layout_of, sum_channels
from ..gemm._product cimport Product, Workspace, multiply, part_of, transposed
from ..runtime._engine cimport (
    CHEAP_GRAIN, PRODUCT_GRAIN, Engine, Scratch, parallel_for, scratch_for,
)
from ..runtime._ranges cimport LINE_ELEMENTS, Range, address, aligned_share, ceil_div, gcd, share
from ..simd._kernels cimport Epilogue, Kernels, Matrix

cdef struct Grid:  # each c of a stack is cut into so many parts each way
    const Product* product
    Py_ssize_t rows, columns


def gemm(
    Engine engine not None,
    floating[::1] out,
    const floating[::1] a,
    const floating[::1] b,
    tuple shape,
    Py_ssize_t k,
    bint trans_a,
    bint trans_b,
    double alpha,
    double beta,
    const floating[::1] bias=None,
    bint relu=False,
):
    """`shape` is that of out: (m, n), or (stack, m, n)."""
    if out.shape[0] == 0:
        return
    cdef Product p
    p.kernels = engine.kernels(sizeof(floating))
    p.m, p.n, p.k = shape[len(shape) - 2], shape[len(shape) - 1], k
    p.trans_a, p.trans_b = trans_a, trans_b
    p.a.data, p.b.data = <char*>address(a), <char*>address(b)
    p.epilogue = Epilogue(alpha, beta, NULL, <char*>address(bias), relu)
    # A column is laid out like a row, and the tiles are better at rows.
    if p.n == 1:
        p = transposed(&p)
    if p.m == 1:
        p.trans_a = False
    p.a = Matrix(p.a.data, p.m if p.trans_a else k, NULL)
    p.b = Matrix(p.b.data, k if p.trans_b else p.n, NULL)
    p.c = Matrix(<char*>address(out), p.n, NULL)
    cdef Py_ssize_t stack = out.shape[0] // (p.m * p.n)
    # Under a few rows, reading b takes longer than the arithmetic.
    cdef int threads = engine.threads_for(<double>stack * max(p.m, 4) * p.n * k, PRODUCT_GRAIN)
    if stack == p.m == 1 < threads <= k // 16 and not p.trans_b and bias is None and not relu:
        multiply_row(&p, threads, out)
    else:
        multiply_stack(&p, threads, stack)


cdef int multiply_row(const Product* p, int threads, floating[::1] out) except -1:
    """A row times a matrix. Whole rows of b stream best, so each thread sums some of the terms."""
    cdef Scratch scratch = scratch_for(threads, sizeof(Workspace) + p.n * sizeof(floating))
    cdef Py_ssize_t worker, j
    cdef const floating* partial
    for worker in prange(threads, nogil=True, schedule="static", num_threads=threads):
        multiply_terms(p, share(p.k, threads, worker), scratch.part(worker))
    for worker in range(1, threads):
        partial = <floating*>(scratch.part(worker) + sizeof(Workspace))
        for j in range(p.n):
            out[j] += partial[j]
    return 0


cdef void multiply_terms(const Product* p, Range terms, char* scratch) noexcept nogil:
    """The first terms go to c, and any others to a row after the workspace."""
    cdef Product part = p[0]
    part.k = terms.size
    part.a.data += terms.start * p.kernels.itemsize
    part.b.data += terms.start * p.n * p.kernels.itemsize
    if terms.start:
        part.c.data, part.epilogue.beta = scratch + sizeof(Workspace), 0
    multiply(&part, <Workspace*>scratch)


cdef int multiply_stack(const Product* p, int threads, Py_ssize_t stack) except -1:
    cdef Py_ssize_t parts = 1 if stack >= 8 * threads else threads // gcd(stack, threads)
    cdef Grid grid = Grid(p, best_row_parts(p, parts), 0)
    grid.columns = parts // grid.rows
    cdef Scratch scratch = scratch_for(threads, sizeof(Workspace))
    parallel_for(multiply_cells, &grid, stack * parts, threads, scratch)
    return 0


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
    cdef const Grid* grid = <Grid*>context
    cdef const Product* p = grid.product
    cdef Py_ssize_t task, line, skipped
    cdef Product part
    for task in range(tasks.start, tasks.start + tasks.size):
        line = task // grid.columns
        part = part_of(
            p,
            share(p.m, grid.rows, line % grid.rows),
            aligned_share(p.n, grid.columns, task % grid.columns, LINE_ELEMENTS),
        )
        skipped = line // grid.rows * p.kernels.itemsize
        part.a.data += skipped * p.m * p.k
        part.b.data += skipped * p.k * p.n
        part.c.data += skipped * p.m * p.n
        multiply(&part, <Workspace*>scratch)


def bias_add(
    Engine engine not None,
    floating[::1] dst,
    const floating[::1] bias,
    tuple shape,
    Py_ssize_t axis,
):
    if dst.shape[0] == 0:
        return
    cdef Layout layout = layout_of(shape, axis)
    cdef Py_ssize_t channels = layout.channels, inner = layout.inner, row, i
    cdef int threads = engine.threads_for(dst.shape[0], CHEAP_GRAIN)
    cdef floating value
    if inner == 1:
        for row in prange(layout.outer, nogil=True, schedule="static", num_threads=threads):
            for i in range(channels):
                dst[row * channels + i] += bias[i]
        return
    for row in prange(layout.outer * channels, nogil=True, schedule="static", num_threads=threads):
        value = bias[row % channels]
        for i in range(inner):
            dst[row * inner + i] += value


def bias_grad(
    Engine engine not None, floating[::1] out, const floating[::1] d, tuple shape, Py_ssize_t axis
):
    cdef const Kernels* kernels = engine.kernels(sizeof(floating))
    cdef Layout layout = layout_of(shape, axis)
    cdef int threads = engine.threads_for(d.shape[0], CHEAP_GRAIN)
    cdef Py_ssize_t step = channel_step(layout, threads), n = layout.channels, task
    cdef floating* to = address(out)
    cdef const floating* terms = address(d)
    if threads == 1 and n <= MAX_CHANNELS:
        with nogil:
            store_sums(kernels, to, terms, layout, Range(0, n))
    elif layout.outer >= 8 * threads and n <= MAX_CHANNELS:
        sum_by_samples(kernels, to, terms, layout, threads)
    else:
        for task in prange(ceil_div(n, step), nogil=True, schedule="static", num_threads=threads):
            store_sums(kernels, to, terms, layout, Range(task * step, min(step, n - task * step)))


cdef int sum_by_samples(
    const Kernels* kernels, floating* out, const floating* d, Layout layout, int threads
) except -1:
    """Each thread sums the samples that it is likely to have written, and so to have in cache."""
    cdef Py_ssize_t n = layout.channels, worker, c
    cdef Scratch scratch = scratch_for(threads, n * sizeof(double))
    cdef Range samples
    cdef double total
    for worker in prange(threads, nogil=True, schedule="static", num_threads=threads):
        samples = share(layout.outer, threads, worker)
        sum_channels(
            kernels, <double*>scratch.part(worker), d + samples.start * n * layout.inner, NULL,
            <floating*>NULL, NULL, Layout(samples.size, n, layout.inner), Range(0, n),
        )
    for c in range(n):
        total = 0
        for worker in range(threads):
            total += (<double*>scratch.part(worker))[c]
        out[c] = <floating>total
    return 0


cdef void store_sums(
    const Kernels* kernels, floating* out, const floating* d, Layout layout, Range channels
) noexcept nogil:
    cdef double totals[MAX_CHANNELS]
    cdef Py_ssize_t c
    sum_channels(kernels, totals, d, NULL, <floating*>NULL, NULL, layout, channels)
    for c in range(channels.size):
        out[channels.start + c] = <floating>totals[c]
