"""The loop over time of an LSTM or a GRU, in both passes.

Each part of the work packs its weights once. If all of them fit a core's cache, a part is some
samples, and runs through all steps alone. Otherwise it is some hidden units, and the threads meet
after each step. Samples that have ended are left out of the products.

Many threads may get only a sample or two each. Such products wait for the L2 cache, and need wider
tiles than packed panels allow. So they share one copy of the weights, in wide *strips*.
"""

cimport numpy as np
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from .._arrays cimport data_of
from ..gemm._product cimport Product, Workspace, multiply, multiply_packed, packed_size
from ..runtime._engine cimport PRODUCT_GRAIN, Engine
from ..runtime._ranges cimport Range, aligned_share, ceil_div, elements_of, reserve, share
from ..runtime._scratch cimport Scratch, scratch_for
from ..runtime._thread_pool cimport parallel_for
from ..simd._kernels cimport (
    DOT_ROWS, Epilogue, Kernels, Matrix, Span, Step, TileRow, flush_subnormals, restore_subnormals
)

cdef enum:
    CACHED_BYTES = 384 << 10  # of weights, which stay in the smallest usual L2 cache
    MANY_SAMPLES = 48  # per thread, which hide the wait for weights that are not cached
    CELL_COST = 64  # of a gate's activation, in multiply-adds
    FEW_STEPS = 3  # so few steps do not repay packing the weights
    STRIP_STEPS = 16  # so many repay making strips
    STRIP_SUMS = 8  # vectors in a tile of a strip, which hide the latency of adding
    BAND = 96  # samples whose products are made at once

cdef struct Job:
    const Kernels* kernels
    char* x
    char* dp
    char* y
    char* h
    char* c
    char* saved
    char* weight
    char* bias
    const int64_t* lengths
    Py_ssize_t steps, samples, hidden, gates
    bint reverse, backward, by_units, packs
    Py_ssize_t parts
    Range turns  # the steps to take now, counted in the order in which they are taken
    char* memory  # each part has a `Part`, and then its products and its panels at these offsets
    Py_ssize_t stride, products, panels, gate_bytes
    Py_ssize_t strip  # the columns of each, or 0 if there are none
    char* strips
    ptrdiff_t* terms  # where each row lies in a strip

cdef struct Part:
    Workspace space
    Range samples, units
    bint packed
    bint from_end  # whether its next product takes the strips in reverse
    # The samples of a band that have the step, and where the product's rows for them lie.
    Py_ssize_t count
    ptrdiff_t active[BAND]
    ptrdiff_t rows[BAND]
    ptrdiff_t states[BAND]

np.import_array()


def run(
    Engine engine not None,
    np.ndarray x,
    np.ndarray dp,
    np.ndarray y,
    np.ndarray h,
    np.ndarray c,
    np.ndarray saved,
    np.ndarray weight,
    np.ndarray bias,
    np.ndarray lengths,
    bint reverse,
):
    """Update the states h and c. With `dp` it is the backward pass, and x, y, h and c are the
    gradients of those. Without c it is a GRU."""
    if data_of(y) == NULL:
        return
    cdef Job job = Job(
        engine.kernels(np.PyArray_TYPE(x)), x.data, data_of(dp), y.data, h.data, data_of(c),
        data_of(saved), weight.data, data_of(bias), <int64_t*>data_of(lengths),
        y.shape[0], y.shape[1], y.shape[2], 3 if c is None else 4,
        reverse, dp is not None, False, False, 0, Range(0, 0), NULL, 0, 0, 0, 0, 0, NULL, NULL,
    )
    share_out(&job, engine)
    cdef Py_ssize_t size = lay_out(&job), shared = 0, depth = terms_of(&job), turn, i
    cdef Py_ssize_t strips = ceil_div(columns_of(&job), job.strip) if job.strip else 0
    reserve(&shared, strips * depth * job.strip * job.kernels.itemsize)
    cdef Py_ssize_t terms = reserve(&shared, depth * sizeof(ptrdiff_t) if strips else 0)
    cdef Scratch scratch = scratch_for(job.parts + ceil_div(shared, size), size)
    job.memory, job.stride = scratch.part(0), scratch.stride
    if strips:
        job.strips = scratch.part(job.parts)
        job.terms = <ptrdiff_t*>(job.strips + terms)
        for i in range(depth):
            job.terms[i] = i * job.strip
        parallel_for(make_strips, &job, strips, job.parts)
    # One more turn finishes the states: it has the last product going back, and a copy forward.
    for turn in range(job.steps + 1 if job.by_units else 1):
        job.turns = Range(turn, 1 if job.by_units else job.steps + 1)
        parallel_for(take_turns, &job, job.parts, job.parts)


cdef int share_out(Job* job, Engine engine) except -1:
    cdef double weights = <double>job.gates * job.hidden * job.hidden
    cdef double step = max(job.samples, 4) * (weights + job.gates * job.hidden * CELL_COST)
    cdef Py_ssize_t by_samples = engine.threads_for(step * job.steps, PRODUCT_GRAIN)
    cdef Py_ssize_t by_units = min(
        engine.threads_for(step, PRODUCT_GRAIN), ceil_div(job.hidden, job.kernels.tile_columns)
    )
    cdef bint cached = weights * job.kernels.itemsize <= CACHED_BYTES
    job.by_units = by_units > 1 and job.samples < by_units * (1 if cached else MANY_SAMPLES)
    job.parts = by_units if job.by_units else min(by_samples, job.samples)
    cdef Py_ssize_t rows = job.samples if job.by_units else job.samples // job.parts
    job.packs = rows > DOT_ROWS and job.steps > FEW_STEPS
    if cached and not job.by_units and job.parts > 2 and job.steps >= STRIP_STEPS:
        rows = ceil_div(job.samples, job.parts)
        job.strip = STRIP_SUMS // rows * job.kernels.lanes if rows <= 2 else 0
    return 0


cdef inline Py_ssize_t terms_of(const Job* job) noexcept nogil:
    return job.gates * job.hidden if job.backward else job.hidden


cdef inline Py_ssize_t columns_of(const Job* job) noexcept nogil:
    return job.hidden if job.backward else job.gates * job.hidden


cdef void make_strips(const void* context, Range strips, char* _) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef Py_ssize_t size = job.kernels.itemsize, depth = terms_of(job), i, k
    cdef Matrix strip, source
    cdef Range columns
    for i in range(strips.start, strips.start + strips.size):
        columns = elements_of(Range(i, 1), job.strip, columns_of(job))
        strip = Matrix(job.strips + columns.start * depth * size, job.strip, NULL)
        if job.backward:
            for k in range(depth):
                memcpy(
                    strip.data + k * job.strip * size,
                    job.weight + (k * job.hidden + columns.start) * size, columns.size * size,
                )
        else:
            source = Matrix(job.weight + columns.start * job.hidden * size, job.hidden, NULL)
            job.kernels.transpose(&strip, &source, columns.size, depth, 0)


cdef void times_strips(const Job* job, Part* part, const Product* p) noexcept nogil:
    """Run a product for all gates at once, with the strips in place of its b.

    Each product starts at the end where the last one stopped, which is still in the L1 cache.
    """
    cdef Py_ssize_t size = job.kernels.itemsize, strips = ceil_div(columns_of(job), job.strip), i
    cdef Range columns
    cdef TileRow s
    s.a, s.b, s.c = p.a, Matrix(NULL, job.strip, job.terms), p.c
    s.rows, s.depth, s.epilogue, s.ahead = p.m, p.k, p.epilogue, p.ahead
    s.term_stride, s.panel_stride = 1, job.kernels.tile_columns
    for i in range(strips):
        columns = elements_of(
            Range(strips - 1 - i if part.from_end else i, 1), job.strip, columns_of(job)
        )
        s.columns, s.b.data = columns.size, job.strips + columns.start * p.k * size
        s.c.data = p.c.data + columns.start * size
        if p.epilogue.column_bias:
            s.epilogue.column_bias = p.epilogue.column_bias + columns.start * size
        job.kernels.tile_row(&s)
    part.from_end = not part.from_end


cdef Py_ssize_t lay_out(Job* job) noexcept:
    """Set the offsets within a part's memory, and return its size."""
    cdef Py_ssize_t total = 0, units = units_of(job, 0).size
    reserve(&total, sizeof(Part))
    job.products = reserve(&total, BAND * job.gates * units * job.kernels.itemsize)
    if job.backward:
        job.gate_bytes = packed_size(job.kernels, units, job.gates * job.hidden)
    else:
        job.gate_bytes = packed_size(job.kernels, units, job.hidden)
    job.panels = reserve(&total, job.packs * job.gate_bytes * (1 if job.backward else job.gates))
    return total


cdef inline Range units_of(const Job* job, Py_ssize_t part) noexcept nogil:
    if not job.by_units:
        return Range(0, job.hidden)
    return aligned_share(job.hidden, job.parts, part, job.kernels.tile_columns)


cdef void take_turns(const void* context, Range parts, char* _) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef unsigned mode = flush_subnormals()
    cdef Py_ssize_t i, turn, first, end
    cdef Part* part
    for i in range(parts.start, parts.start + parts.size):
        part = <Part*>(job.memory + i * job.stride)
        if job.turns.start == 0:
            part.samples = share(job.samples, 1 if job.by_units else job.parts, i)
            part.units, part.packed, part.from_end = units_of(job, i), False, False
        for turn in range(job.turns.start, job.turns.start + job.turns.size):
            first, end = part.samples.start, part.samples.start + part.samples.size
            while first < end:
                if job.backward:
                    step_back(job, part, turn, Range(first, min(end - first, BAND)))
                else:
                    step_forward(job, part, turn, Range(first, min(end - first, BAND)))
                first += BAND
    restore_subnormals(mode)


cdef inline Py_ssize_t time_of(const Job* job, Py_ssize_t turn) noexcept nogil:
    return job.steps - 1 - turn if job.reverse != job.backward else turn


cdef inline Py_ssize_t length_of(const Job* job, Py_ssize_t sample) noexcept nogil:
    """The lengths were checked, but another thread can change them, and must not crash us."""
    return min(<size_t>job.lengths[sample], <size_t>job.steps) if job.lengths else job.steps


cdef void select(const Job* job, Part* part, Py_ssize_t t, Range band) noexcept nogil:
    cdef Py_ssize_t sample
    part.count = 0
    for sample in range(band.start, band.start + band.size):
        if t < length_of(job, sample):
            part.active[part.count] = sample
            part.count += 1


cdef inline char* at(
    const Job* job, const Part* part, char* data, Py_ssize_t row, Py_ssize_t gates
) noexcept nogil:
    """Where the part's units start in a row of so many gates."""
    if data == NULL:
        return NULL
    return data + (row * gates * job.hidden + part.units.start) * job.kernels.itemsize


cdef inline Step step_of(
    const Job* job, const Part* part, Py_ssize_t t, Py_ssize_t sample
) noexcept nogil:
    cdef Py_ssize_t row = t * job.samples + sample
    return Step(
        at(job, part, job.x, row, job.gates), at(job, part, job.dp, row, job.gates),
        at(job, part, job.y, row, 1), at(job, part, job.h, sample, 1),
        at(job, part, job.c, sample, 1), at(job, part, job.saved, row, 1),
        part.units.size, job.hidden, job.steps * job.samples * job.hidden,
    )


cdef void clear(
    const Job* job, const Part* part, char* row, Py_ssize_t count, Py_ssize_t stride
) noexcept nogil:
    cdef Py_ssize_t size = job.kernels.itemsize, i
    for i in range(count if row else 0):
        memset(row + i * stride * size, 0, part.units.size * size)


cdef void times_weight(const Job* job, Part* part, const Product* p, Py_ssize_t i) noexcept nogil:
    """The part keeps its i-th block of weights packed."""
    cdef char* panels = <char*>part + job.panels + i * job.gate_bytes
    if job.strip:
        times_strips(job, part, p)
    elif job.packs:
        multiply_packed(p, &part.space, panels, part.packed)
    else:
        multiply(p, &part.space)


cdef void step_forward(const Job* job, Part* part, Py_ssize_t turn, Range band) noexcept nogil:
    """A sample's h is read from y, where the step before left it. So no part overwrites a state
    that another is still reading, and `job.h` keeps the first one until the end."""
    cdef Py_ssize_t size = job.kernels.itemsize, t = time_of(job, turn), units = part.units.size
    cdef Py_ssize_t row_bytes = job.hidden * size, sample, before, i
    cdef char* products = <char*>part + job.products
    cdef Product p
    cdef Step s
    for sample in range(band.start, band.start + band.size):
        before = length_of(job, sample)
        if turn == job.steps and before:
            s = step_of(job, part, 0 if job.reverse else before - 1, sample)
            memcpy(s.h, s.y, units * size)
        elif turn < job.steps and t >= before:
            s = step_of(job, part, t, sample)
            clear(job, part, s.y, 1, 0)
            clear(job, part, s.saved, job.gates + 2, s.part)
    select(job, part, t, band)
    if turn == job.steps or part.count == 0:
        return
    for i in range(part.count):
        sample, before = part.active[i], t + 1 if job.reverse else t - 1
        if 0 <= before < length_of(job, sample):
            part.rows[i] = (before * job.samples + sample) * job.hidden
        else:
            part.rows[i] = (job.h - job.y) // size + sample * job.hidden
    for i in range(1 if job.strip else job.gates):
        p = Product(
            job.kernels, Matrix(job.y, 0, &part.rows[0]),
            Matrix(job.weight + (i * job.hidden + part.units.start) * row_bytes, job.hidden, NULL),
            Matrix(products + i * units * size, job.gates * units, NULL),
            part.count, units, job.hidden, False, True,
            Epilogue(1, 0, NULL, at(job, part, job.bias, i, 1), False), Span(NULL, 0),
        )
        times_weight(job, part, &p, i)
    part.packed = True
    for i in range(part.count):
        s = step_of(job, part, t, part.active[i])
        s.p = products + i * job.gates * units * size
        s.h = job.y + (part.rows[i] + part.units.start) * size
        job.kernels.steps[job.gates - 3][0](&s)


cdef void step_back(const Job* job, Part* part, Py_ssize_t turn, Range band) noexcept nogil:
    """Start with the product of the step before, which needs the gradients of all units."""
    cdef Py_ssize_t wide = job.gates * job.hidden, t, sample, i
    cdef Product p
    cdef Step s
    if turn:
        t = time_of(job, turn - 1)
        select(job, part, t, band)
        for i in range(part.count):
            part.rows[i] = (t * job.samples + part.active[i]) * wide
            part.states[i] = part.active[i] * job.hidden
        p = Product(
            job.kernels, Matrix(job.dp, 0, &part.rows[0]),
            Matrix(at(job, part, job.weight, 0, 1), job.hidden, NULL),
            Matrix(at(job, part, job.h, 0, 1), 0, &part.states[0]),
            part.count, part.units.size, wide, False, False, Epilogue(1, 1, NULL, NULL, False),
            Span(NULL, 0),
        )
        if part.count:
            times_weight(job, part, &p, 0)
            part.packed = True
    t = time_of(job, turn)
    for sample in range(band.start, band.start + band.size if turn < job.steps else band.start):
        s = step_of(job, part, t, sample)
        if t < length_of(job, sample):
            job.kernels.steps[job.gates - 3][1](&s)
        else:
            clear(job, part, s.x, job.gates, job.hidden)
            clear(job, part, s.p, job.gates, job.hidden)
