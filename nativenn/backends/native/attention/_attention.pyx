"""Attention, a block of scores at a time, so that they stay in cache and memory stays linear.

In the forward pass, each query keeps a running maximum and sum. The backward pass recomputes a
block's weights from those two. Heads are matrices with a stride, and so are read in place.

With one query, as in decoding, reading the keys is all the cost. The heads that share keys then
make one block of queries, and if such blocks are few, threads take parts of the keys.

A hidden key has a weight of 0, which keeps it out of a product unless it holds NaN or an infinity.
So a task whose results are not finite runs again, *carefully*: in loops that skip hidden keys.
"""

cimport numpy as np
from cython cimport floating
from libc.math cimport INFINITY, exp, isfinite
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memset

from .._arrays cimport for_type
from ..gemm._product cimport Product, Workspace, multiply
from ..runtime._engine cimport PRODUCT_GRAIN, Engine
from ..runtime._ranges cimport (
    LINE_ELEMENTS, Range, aligned_share, balancing_parts, ceil_div, elements_of, even_step,
    round_up,
)
from ..runtime._scratch cimport scratch_for
from ..runtime._thread_pool cimport Body, parallel_for
from ..simd._kernels cimport (
    TILE_ROWS, Dropout, Epilogue, Kernels, Matrix, Span, dropout_of, flush_subnormals,
    restore_subnormals,
)

cdef enum:
    MAX_QUERIES = 96
    MAX_KEYS = 256
    SHORT = 512  # with fewer keys, a causal block has half the queries, which wastes less
    FEWEST_QUERIES = 33  # a smaller block's products may round differently
    PACKING_COST = 14  # of a block's keys and values, in queries
    LEAST_PART = 32  # keys that repay a task of their own
    SOFTMAX_COST = 32  # the cost of one score, in multiply-adds
    BLOCK_BYTES = MAX_QUERIES * (MAX_KEYS + LINE_ELEMENTS) * 8

cdef enum:
    Q, K, V, Y, STATS, DQ, DK, DV, DY, MASK

cdef struct Operand:  # with strides in elements, which are 0 where it is broadcast
    char* data
    Py_ssize_t sample, head, row, column, width
    Py_ssize_t part  # between the results for each part of the keys

cdef struct Job:
    const Kernels* kernels
    Operand of[MASK + 1]
    Py_ssize_t samples, heads, key_heads, group, queries, keys
    const int64_t* lengths  # how many keys each sample has, if not all. `keys` is the most
    Py_ssize_t query_step, key_step, query_blocks, key_blocks, stride  # of a block of scores
    Py_ssize_t parts  # the backward pass cuts each head of k into so many, unless this is 0
    Py_ssize_t key_parts  # the forward pass cuts each sample's keys into so many
    bint causal, drops
    bint decodes  # whether it is the forward pass of one query
    bint hides  # whether there is a mask, or attention is causal
    double scale
    Dropout dropout

cdef struct Space:
    Workspace products
    char scores[BLOCK_BYTES]
    char grads[BLOCK_BYTES]
    double line[MAX_KEYS]  # one row of a mask or of dropout's factors
    double tops[MAX_QUERIES]
    double sums[MAX_QUERIES]
    bint spoiled  # whether a product of this task has met NaN or an infinity

cdef struct Block:
    Py_ssize_t sample, head, key_head, part
    Range queries, keys
    Py_ssize_t length, first_key  # of the sample's keys, and of those that the task takes
    bint is_first  # whether no earlier block has added to these keys' gradients
    bint careful

np.import_array()


def attend(
    Engine engine not None, heads, uint64_t seed, np.ndarray mask, np.ndarray key_lengths,
    tuple tensors,
):
    """`tensors` are Q up to STATS for the forward pass, and up to DY for the backward one."""
    cdef Job job
    cdef np.ndarray q = tensors[Q]
    cdef Py_ssize_t width, value_width, tasks, i
    cdef double rate
    cdef bint interleaved
    (
        job.samples, job.heads, job.key_heads, job.queries, job.keys, width, value_width,
        job.causal, job.scale, rate, interleaved,
    ) = heads
    for i in range(len(tensors)):
        job.of[i] = operand(tensors[i], interleaved and i != STATS)
    job.kernels = engine.kernels(np.PyArray_TYPE(q))
    job.of[MASK] = Operand(NULL, 0, 0, 0, 0, 0, 0) if mask is None else operand(mask, False)
    job.group = job.heads // max(job.key_heads, 1)
    job.drops, job.dropout = rate > 0, dropout_of(rate, seed)
    job.lengths = NULL
    if key_lengths is not None:
        job.lengths, job.keys = <int64_t*>key_lengths.data, 0
        for i in range(job.samples):
            job.keys = max(job.keys, job.lengths[i])
    # For a few queries, reading the keys takes longer than the arithmetic.
    cdef double work = <double>job.samples * job.heads * max(job.queries, 4) * job.keys
    work *= width + value_width + SOFTMAX_COST
    cdef int threads = engine.threads_for(work, PRODUCT_GRAIN)
    job.decodes = job.queries == 1 and len(tensors) == DQ
    if job.decodes:
        join_groups(&job)
    job.hides = job.causal or mask is not None
    cdef Py_ssize_t most = MAX_QUERIES // 2 if job.causal and job.keys < SHORT else MAX_QUERIES
    job.query_step = even_step(job.queries, most, TILE_ROWS)
    job.key_step = even_step(job.keys, MAX_KEYS, 4 * LINE_ELEMENTS)
    job.query_blocks = ceil_div(job.queries, job.query_step)
    job.key_blocks = max(ceil_div(job.keys, job.key_step), 1)
    job.stride = round_up(job.key_step, LINE_ELEMENTS) | LINE_ELEMENTS

    job.key_parts = 1
    if len(tensors) == DQ:
        body = for_type(q, <Body>forward[float], <Body>forward[double])
        if not (job.decodes or job.causal or job.of[MASK].row):
            balance_queries(&job, threads)
        tasks = job.samples * job.heads * job.query_blocks
        if job.decodes and tasks:
            # Parts change the rounding, so their count must not follow from the batch.
            job.key_parts = balancing_parts(
                job.heads * job.query_blocks,
                engine.threads_for(work / job.samples, PRODUCT_GRAIN), job.keys // LEAST_PART,
            )
    else:
        body = for_type(q, <Body>backward[float], <Body>backward[double])
        tasks = job.samples * job.key_heads
        # Parts of a head need seven products in place of five, so that none writes another's rows.
        job.parts = threads if 5 * ceil_div(tasks, threads) * threads > 7 * tasks else 0
        tasks *= max(2 * job.parts, 1)
    if job.key_parts > 1:
        attend_in_parts(&job, body, tasks, threads)
    else:
        parallel_for(body, &job, tasks, threads, scratch_for(threads, sizeof(Space)), work)


cdef void balance_queries(Job* job, int threads) noexcept:
    """Make more blocks of queries, if the busiest thread then has less to do."""
    cdef Py_ssize_t heads = job.samples * job.heads, step = job.query_step, blocks, load
    cdef Py_ssize_t least = ceil_div(heads * job.query_blocks, threads) * (step + PACKING_COST)
    while step > FEWEST_QUERIES:
        step = (step - 1) // TILE_ROWS * TILE_ROWS
        blocks = ceil_div(job.queries, step)
        load = ceil_div(heads * blocks, threads) * (step + PACKING_COST)
        if 10 * load < 9 * least and job.queries - (blocks - 1) * step >= FEWEST_QUERIES:
            least, job.query_step, job.query_blocks = load, step, blocks


cdef void join_groups(Job* job) noexcept:
    """Take the lone queries of the heads that share keys for the queries of one head."""
    cdef int which
    for which in (Q, Y, STATS, MASK):
        job.of[which].row = job.of[which].head
        job.of[which].head *= job.group
    job.heads, job.queries, job.group = job.key_heads, job.group, 1
    job.causal = False  # The last query sees every key.


cdef int attend_in_parts(Job* job, Body body, Py_ssize_t tasks, int threads) except -1:
    """Each part of the keys gives results of its own, which are then joined."""
    cdef Py_ssize_t rows = job.samples * job.heads * job.queries, size = job.kernels.itemsize
    cdef Py_ssize_t part = round_up(rows * (job.of[Y].width + 2), LINE_ELEMENTS)
    cdef np.npy_intp total = job.key_parts * part * size
    cdef np.ndarray results = np.PyArray_EMPTY(1, &total, np.NPY_UINT8, 0)
    cdef char* y = job.of[Y].data
    cdef char* stats = job.of[STATS].data
    job.of[Y].data = results.data
    job.of[STATS].data = job.of[Y].data + rows * job.of[Y].width * size
    job.of[Y].part = job.of[STATS].part = part
    parallel_for(body, job, tasks * job.key_parts, threads, scratch_for(threads, sizeof(Space)))
    if size == sizeof(float):
        join_parts(job, rows, <float*>y, <float*>stats)
    else:
        join_parts(job, rows, <double*>y, <double*>stats)
    return 0


cdef void join_parts(const Job* job, Py_ssize_t rows, floating* y, floating* stats) noexcept nogil:
    """A query's result is the mean of its parts', weighted by their sums."""
    cdef Py_ssize_t width = job.of[Y].width, step = job.of[Y].part, row, part, i
    cdef const floating* part_y
    cdef const floating* part_stats
    cdef double top, total, weight
    for row in range(rows):
        top, total = -INFINITY, 0
        for part in range(job.key_parts):
            part_stats = <floating*>job.of[STATS].data + part * step + 2 * row
            if part_stats[1] > 0:
                top = max(top, part_stats[0])
        memset(y, 0, width * sizeof(floating))
        for part in range(job.key_parts):
            part_stats = <floating*>job.of[STATS].data + part * step + 2 * row
            part_y = <floating*>job.of[Y].data + part * step + row * width
            weight = part_stats[1] * exp(part_stats[0] - top) if part_stats[1] else 0
            total += weight
            for i in range(width):
                y[i] += <floating>weight * part_y[i]
        finish_row(y, width, stats, top, total)
        y, stats = y + width, stats + 2


cdef inline void finish_row(
    floating* y, Py_ssize_t width, floating* stats, double top, double total
) noexcept nogil:
    """Store a query's statistics, and divide its result by the sum of its weights."""
    # Where the sum is 0 or NaN, the maximum is stored as that value too.
    stats[0], stats[1] = <floating>(top if total > 0 else total), <floating>total
    if total:
        scale_row(y, width, 1 / stats[1])


cdef Operand operand(np.ndarray t, bint interleaved) noexcept:
    cdef Py_ssize_t strides[4]
    cdef Py_ssize_t size = 1
    cdef int i
    for i in reversed(range(4)):
        strides[i] = size if t.shape[i] > 1 else 0
        size *= t.shape[i]
    return Operand(
        t.data, strides[0], strides[1 + interleaved], strides[2 - interleaved], strides[3],
        t.shape[3], 0,
    )


cdef inline Matrix rows_of(const Job* job, int which, const Block* b) noexcept nogil:
    """A tensor's rows for the block's keys, or else for its queries."""
    cdef const Operand* t = &job.of[which]
    cdef Py_ssize_t at
    if which in (K, V, DK, DV):
        at = b.key_head * t.head + b.keys.start * t.row
    else:
        at = b.part * t.part + b.head * t.head + b.queries.start * t.row
    return Matrix(t.data + (b.sample * t.sample + at) * job.kernels.itemsize, t.row, NULL)


cdef inline Span values_ahead(const Job* job, const Block* b) noexcept nogil:
    """The block's values, if they are in one piece. Their product would read them by columns."""
    if job.of[V].row != job.of[V].width:
        return Span(NULL, 0)
    return Span(rows_of(job, V, b).data, b.keys.size * job.of[V].width * job.kernels.itemsize)


cdef inline Span ahead(const Job* job, const Block* b, int which) noexcept nogil:
    """The block's share of a tensor's next sample, in one piece even if heads are interleaved.

    With few keys, a row is used so briefly that waiting for it would take a sixth of the time.
    """
    if job.decodes:
        return values_ahead(job, b) if which == Q else Span(NULL, 0)
    if job.key_blocks > 1 or job.lengths or b.sample + 1 == job.samples:
        return Span(NULL, 0)
    cdef const Operand* t = &job.of[which]
    cdef Py_ssize_t size = job.kernels.itemsize
    cdef Range rows = Range(b.head * job.queries + b.queries.start, b.queries.size)
    if which in (K, V):
        rows = Range(b.key_head * job.keys, job.keys)
    cdef Py_ssize_t at = (b.sample + 1) * t.sample + rows.start * t.width
    return Span(t.data + at * size, rows.size * t.width * size)


cdef inline Py_ssize_t seen(const Job* job, const Block* b, Py_ssize_t row) noexcept nogil:
    """How many of the block's keys are not later than one of its queries."""
    if not job.causal:
        return b.keys.size
    cdef Py_ssize_t end = b.queries.start + row + 1 + b.length - job.queries
    return min(max(end - b.keys.start, 0), b.keys.size)


cdef inline bint trim(const Job* job, Block* b, floating* _) noexcept nogil:
    """Leave out the last keys that no query sees, as those of padding. Say whether any are left."""
    cdef Py_ssize_t most = seen(job, b, b.queries.size - 1), row, n
    cdef const floating* mask
    b.keys.size = 0 if job.of[MASK].column else most
    for row in reversed(range(b.queries.size if job.of[MASK].row else 1)):
        if b.keys.size == most:
            break
        n, mask = most, <floating*>mask_at(job, b, row)
        while n > b.keys.size and mask[n - 1] == -INFINITY:
            n -= 1
        b.keys.size = n
    return b.keys.size > 0


cdef void find_scores(
    const Job* job, const Block* b, int left, int right, double scale, char* out, Space* space
) noexcept nogil:
    """out = scale * left @ right.T"""
    cdef Product p = Product(
        job.kernels, rows_of(job, left, b), rows_of(job, right, b), Matrix(out, job.stride, NULL),
        b.queries.size, b.keys.size, job.of[left].width, False, True,
        Epilogue(scale, 0, NULL, NULL, False), ahead(job, b, left),
    )
    multiply(&p, &space.products)


cdef void add_product(
    const Job* job, const Block* b, int out, floating* scores, int right, double scale, Space* space
) noexcept nogil:
    """out += scale * scores @ right, where the scores are transposed if out has the keys' rows."""
    cdef bint by_keys = out in (DK, DV)
    cdef int fetched = V if out == DV else K if out == DK else Y
    cdef bint first = b.is_first if by_keys else b.keys.start == b.first_key
    cdef Product p = Product(
        job.kernels, Matrix(<char*>scores, job.stride, NULL), rows_of(job, right, b),
        rows_of(job, out, b), b.keys.size if by_keys else b.queries.size, job.of[out].width,
        b.queries.size if by_keys else b.keys.size, by_keys, False,
        Epilogue(scale, not first, NULL, NULL, False), ahead(job, b, fetched),
    )
    if b.careful:
        if first:
            clear(job, b, out, 0, p.m)
        add_seen_terms(job, b, &p, scores)
        return
    multiply(&p, &space.products)
    if job.hides and p.n:
        space.spoiled |= not has_finite_edges(&p, <floating*>p.c.data)


cdef inline bint has_finite_edges(const Product* p, const floating* c) noexcept nogil:
    """NaN or an infinity shows in the first column if it is in a, and the first row if in b."""
    cdef bint finite = isfinite(p.kernels.sum(c, p.n))
    cdef Py_ssize_t i
    for i in range(p.m):
        finite &= c[i * p.c.stride] - c[i * p.c.stride] == 0
    return finite


cdef void add_seen_terms(
    const Job* job, const Block* b, const Product* p, const floating* scores
) noexcept nogil:
    """Add the terms of `add_product` that pair a query with a key that it sees."""
    cdef const floating* mask = NULL
    cdef const floating* term
    cdef floating* total
    cdef floating factor
    cdef Py_ssize_t query, key, i
    for query in range(b.queries.size):
        if job.of[MASK].data:
            mask = <floating*>mask_at(job, b, query)
        for key in range(seen(job, b, query)):
            if mask and mask[key * job.of[MASK].column] == -INFINITY:
                continue
            factor = <floating>p.epilogue.alpha * scores[query * job.stride + key]
            total = <floating*>p.c.data + (key if p.trans_a else query) * p.c.stride
            term = <floating*>p.b.data + (query if p.trans_a else key) * p.b.stride
            for i in range(p.n):
                total[i] += factor * term[i]


cdef inline char* mask_at(const Job* job, const Block* b, Py_ssize_t row) noexcept nogil:
    """The mask's element for one of the block's queries and its first key."""
    cdef Py_ssize_t at = row * job.of[MASK].row + b.keys.start * job.of[MASK].column
    return rows_of(job, MASK, b).data + at * job.kernels.itemsize


cdef void clear(
    const Job* job, const Block* b, int which, Py_ssize_t first, Py_ssize_t end
) noexcept nogil:
    cdef Matrix m = rows_of(job, which, b)
    cdef Py_ssize_t size = job.kernels.itemsize, i
    for i in range(first, end):
        memset(m.data + i * m.stride * size, 0, job.of[which].width * size)


cdef inline Py_ssize_t mask_row(
    const Job* job, const Block* b, Py_ssize_t row, floating* scores, Space* space
) noexcept nogil:
    """Add the mask to a query's scores, clear those of later keys, and return how many it sees."""
    cdef Py_ssize_t n = seen(job, b, row), i
    cdef const floating* mask
    if job.of[MASK].data:
        mask = <floating*>mask_at(job, b, row)
        if not job.of[MASK].column:
            job.kernels.fill(space.line, mask, n)
            mask = <floating*>space.line
        job.kernels.add(scores, scores, mask, NULL, n)
        if b.careful:
            for i in range(n):
                if mask[i] == -INFINITY:
                    scores[i] = -INFINITY
    if n < b.keys.size:
        memset(scores + n, 0, (b.keys.size - n) * sizeof(floating))
    return n


cdef inline uint64_t position(const Job* job, const Block* b, Py_ssize_t row) noexcept nogil:
    """The flat index, among all scores, of a query's first score in the block."""
    cdef uint64_t query = (b.sample * job.heads + b.head) * job.queries + b.queries.start + row
    return query * job.keys + b.keys.start


cdef inline void scale_row(floating* row, Py_ssize_t n, floating factor) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        row[i] *= factor


cdef void forward(const void* context, Range tasks, floating* scratch) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef Space* space = <Space*>scratch
    cdef unsigned mode = flush_subnormals()
    cdef Py_ssize_t task, i
    cdef floating* stats
    cdef Range keys
    cdef Matrix y
    cdef Block b
    for task in range(tasks.start, tasks.start + tasks.size):
        b.part, i = task % job.key_parts, task // job.key_parts
        b.queries = elements_of(Range(i % job.query_blocks, 1), job.query_step, job.queries)
        i //= job.query_blocks
        b.sample, b.head, b.key_head = i // job.heads, i % job.heads, i % job.heads // job.group
        b.length = job.lengths[b.sample] if job.lengths else job.keys
        keys = aligned_share(b.length, job.key_parts, b.part, LINE_ELEMENTS)
        b.careful = space.spoiled = False
        sum_values(job, &b, keys, scratch)
        if space.spoiled:
            b.careful = True
            sum_values(job, &b, keys, scratch)
        y, stats = rows_of(job, Y, &b), <floating*>rows_of(job, STATS, &b).data
        for i in range(b.queries.size):
            finish_row(
                <floating*>y.data + i * y.stride, job.of[Y].width, stats + 2 * i, space.tops[i],
                space.sums[i],
            )
    restore_subnormals(mode)


cdef void sum_values(const Job* job, Block* b, Range keys, floating* scratch) noexcept nogil:
    """Take a block of queries through these keys. Their results are left to be divided."""
    cdef Space* space = <Space*>scratch
    cdef Py_ssize_t i
    for i in range(b.queries.size):
        space.tops[i], space.sums[i] = -INFINITY, 0
    b.first_key = keys.start
    for i in range(max(ceil_div(keys.size, job.key_step), 1)):
        b.keys = elements_of(Range(i, 1), job.key_step, keys.size)
        b.keys.start += keys.start
        if trim(job, b, scratch):
            find_scores(job, b, Q, K, job.scale, space.scores, space)
            weigh(job, b, <floating*>space.scores, space)
            add_product(job, b, Y, <floating*>space.scores, V, 1, space)
        elif i == 0:
            clear(job, b, Y, 0, b.queries.size)
    if job.hides and not job.of[Y].width:  # There are only statistics, so no product has told.
        space.spoiled = True


cdef void weigh(const Job* job, const Block* b, floating* scores, Space* space) noexcept nogil:
    """Turn scores into weights below the new maxima, and rescale the earlier results."""
    cdef Matrix y = rows_of(job, Y, b)
    cdef Py_ssize_t i, n
    cdef double top, factor
    cdef floating* row
    # In separate loops, the CPU can work on several rows at once.
    for i in range(b.queries.size):
        row = scores + i * job.stride
        top = job.kernels.largest(row, mask_row(job, b, i, row, space))
        if top > space.tops[i]:
            if space.sums[i]:
                factor = exp(space.tops[i] - top)
                space.sums[i] *= factor
                scale_row(<floating*>y.data + i * y.stride, job.of[Y].width, <floating>factor)
            space.tops[i] = top
    for i in range(b.queries.size):
        row, n, top = scores + i * job.stride, seen(job, b, i), space.tops[i]
        space.sums[i] += job.kernels.exp_below(row, row, 0 if top == -INFINITY else top, n)
        if job.drops:
            job.kernels.dropout(row, row, NULL, n, &job.dropout, position(job, b, i))


cdef void backward(const void* context, Range tasks, floating* scratch) noexcept nogil:
    cdef Space* space = <Space*>scratch
    cdef unsigned mode = flush_subnormals()
    cdef Py_ssize_t task
    for task in range(tasks.start, tasks.start + tasks.size):
        space.spoiled = False
        sum_gradients(<Job*>context, task, False, scratch)
        if space.spoiled:
            sum_gradients(<Job*>context, task, True, scratch)
    restore_subnormals(mode)


cdef void sum_gradients(
    const Job* job, Py_ssize_t task, bint careful, floating* scratch
) noexcept nogil:
    """A task takes one head of k with all its queries, unless heads are cut into parts.

    A part takes every n-th block of keys, for dk and dv, or of queries, for dq.
    """
    cdef Py_ssize_t cuts = max(2 * job.parts, 1), parts = max(job.parts, 1), part, i, j
    cdef bint for_keys, for_queries
    cdef Range keys
    cdef Block b
    b.careful, b.part, b.length, b.first_key = careful, 0, job.keys, 0
    b.sample, b.key_head = task // cuts // job.key_heads, task // cuts % job.key_heads
    part, for_keys = task % cuts // 2, task % cuts % 2 == 0
    for_queries = not (for_keys and job.parts)
    for j in range(job.key_blocks):
        if not for_queries and j % parts != part:
            continue
        b.keys = keys = elements_of(Range(j, 1), job.key_step, job.keys)
        b.is_first = True
        for i in range(job.group * job.query_blocks):
            if not for_keys and i % parts != part:
                continue
            b.head, b.keys = b.key_head * job.group + i // job.query_blocks, keys
            b.queries = elements_of(Range(i % job.query_blocks, 1), job.query_step, job.queries)
            if trim(job, &b, scratch):
                if for_keys and b.is_first:
                    clear(job, &b, DK, b.keys.size, keys.size)
                    clear(job, &b, DV, b.keys.size, keys.size)
                go_back(job, &b, for_keys, for_queries, scratch)
                b.is_first = False
            elif for_queries and j == 0:
                clear(job, &b, DQ, 0, b.queries.size)
        if for_keys and b.is_first:
            clear(job, &b, DK, 0, keys.size)
            clear(job, &b, DV, 0, keys.size)


cdef void go_back(
    const Job* job, const Block* b, bint for_keys, bint for_queries, floating* scratch
) noexcept nogil:
    cdef Space* space = <Space*>scratch
    cdef Matrix y = rows_of(job, Y, b), dy = rows_of(job, DY, b)
    cdef const floating* stats = <floating*>rows_of(job, STATS, b).data
    cdef floating* scores = <floating*>space.scores
    cdef floating* grads = <floating*>space.grads
    cdef Py_ssize_t i, n
    find_scores(job, b, Q, K, job.scale, space.scores, space)
    find_scores(job, b, DY, V, 1, space.grads, space)
    for i in range(b.queries.size):
        space.sums[i] = job.kernels.dot(
            <floating*>y.data + i * y.stride, 0, <floating*>dy.data + i * y.stride, 0,
            job.of[Y].width,
        )
    for i in range(b.queries.size):
        n = mask_row(job, b, i, scores, space)
        if n < b.keys.size:
            memset(grads + n, 0, (b.keys.size - n) * sizeof(floating))
        if job.drops:
            job.kernels.dropout(space.line, NULL, NULL, n, &job.dropout, position(job, b, i))
        job.kernels.score_grads(
            scores, grads, <double*>space.line if job.drops else NULL, n, stats[0],
            1 / stats[1] if stats[1] else 0, space.sums[i],
        )
        scores, grads, stats = scores + job.stride, grads + job.stride, stats + 2
    if for_keys:
        add_product(job, b, DV, <floating*>space.scores, DY, 1, space)
        add_product(job, b, DK, <floating*>space.grads, Q, job.scale, space)
    if for_queries:
        add_product(job, b, DQ, <floating*>space.grads, K, job.scale, space)
