"""Softmax, log-softmax and their gradients, a block of lines at a time.

A contiguous line is vectorised along itself. Along any other axis, neighbouring lines are
contiguous, and each takes one lane.
"""

cimport numpy as np
from libc.math cimport INFINITY

from .._arrays cimport data_of, for_type, layout_of, size_of
from .._sums cimport sum_channels, sum_line
from ..runtime._engine cimport COSTLY_GRAIN, Engine
from ..runtime._ranges cimport Range
from ..runtime._thread_pool cimport Body, parallel_for

cdef enum:
    PIECE = 512  # elements whose exponentials are summed, or kept on the stack, at once
    SHORT = 24  # elements of a contiguous line that fill too few vectors to be worth two calls

cdef struct Job:
    const Kernels* kernels
    void* out
    void* x
    void* d
    Layout layout
    bint logarithm

np.import_array()


def softmax(
    Engine engine not None, np.ndarray out, np.ndarray x, np.ndarray d, int axis, bint logarithm
):
    """Run the forward pass if d is None, and else the backward pass, with its result as x."""
    cdef Job job = Job(
        engine.kernels(np.PyArray_TYPE(x)), data_of(out), data_of(x), data_of(d),
        layout_of(x, axis), logarithm,
    )
    cdef int threads = engine.threads_for(size_of(x), COSTLY_GRAIN)
    body = for_type(x, <Body>run_blocks[float], <Body>run_blocks[double])
    parallel_for(body, &job, count_blocks(job.layout), threads)


cdef void run_blocks(const void* context, Range blocks, floating* _) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef floating* out = <floating*>job.out
    cdef floating* x = <floating*>job.x
    cdef floating* d = <floating*>job.d
    cdef Py_ssize_t block
    cdef Lines lines
    for block in range(blocks.start, blocks.start + blocks.size):
        lines = lines_at(job.layout, block)
        if d == NULL:
            normalise(job.kernels, out, x, lines, job.logarithm)
        elif job.layout.inner == 1:
            rows_backward(job.kernels, out, x, d, lines, job.logarithm)
        else:
            columns_backward(job.kernels, out, x, d, lines, job.logarithm)


cdef void exponentiate(
    const Kernels* kernels, floating* out, floating* x, Lines lines, floating* tops, double* sums
) noexcept nogil:
    """Find each line's maximum, and sum exp(x - maximum). Store the terms unless out is NULL."""
    cdef floating shifted[MAX_LINES]
    cdef floating* terms = shifted
    cdef Py_ssize_t i, j, at
    if lines.step == 1 and lines.length <= SHORT:
        exponentiate_short(kernels, out, x, lines, tops, sums)
        return
    if lines.step == 1:
        for i in range(lines.count):
            tops[i] = <floating>kernels.largest(x + lines.start + i * lines.gap, lines.length)
        for i in range(lines.count):
            sums[i], j = 0, 0
            while j < lines.length:
                at = lines.start + i * lines.gap + j
                sums[i] += kernels.exp_below(
                    out + at if out else NULL, x + at, tops[i], min(lines.length - j, PIECE)
                )
                j += PIECE
        return
    for i in range(lines.count):
        tops[i], sums[i] = -INFINITY, 0
    for j in range(lines.length):
        at = lines.start + j * lines.step
        for i in range(lines.count):
            tops[i] = max(tops[i], x[at + i])
    # Rows that follow each other without a gap share the vectors of one call.
    cdef Py_ssize_t n = lines.count, together = MAX_LINES // n if n == lines.step else 1, rows, row
    j = 0
    while j < lines.length:
        at, rows = lines.start + j * lines.step, min(together, lines.length - j)
        for row in range(rows):
            for i in range(n):
                shifted[row * n + i] = x[at + row * n + i] - tops[i]
        if out:
            terms = out + at
        kernels.exp_below(terms, shifted, 0, rows * n)
        for row in range(rows):
            for i in range(n):
                sums[i] += terms[row * n + i]
        j += rows


cdef void exponentiate_short(
    const Kernels* kernels, floating* out, floating* x, Lines lines, floating* tops, double* sums
) noexcept nogil:
    """Short lines that follow each other share the vectors of one call."""
    cdef floating spare[MAX_LINES * SHORT]
    cdef floating* terms = out + lines.start if out else spare
    cdef floating top
    cdef double total
    cdef Py_ssize_t n = lines.length, i, j
    x += lines.start
    for i in range(lines.count):
        top = x[i * n]
        for j in range(1, n):
            top = max(top, x[i * n + j])
        for j in range(n):
            terms[i * n + j] = x[i * n + j] - top
        tops[i] = top
    kernels.exp_below(terms, terms, 0, lines.count * n)
    for i in range(lines.count):
        total = 0
        for j in range(n):
            total += terms[i * n + j]
        sums[i] = total


cdef void rescale(floating* out, Lines lines, const double* sums, double divisor) noexcept nogil:
    """Divide each line by its sum, and by `divisor`."""
    cdef floating factors[MAX_LINES]
    cdef floating factor
    cdef Py_ssize_t i, j
    for i in range(lines.count):
        factors[i] = <floating>(1 / (sums[i] * divisor))
    out += lines.start
    if lines.step == 1:
        for i in range(lines.count):
            factor = factors[i]
            for j in range(i * lines.gap, i * lines.gap + lines.length):
                out[j] *= factor
    else:
        for j in range(lines.length):
            for i in range(lines.count):
                out[j * lines.step + i] *= factors[i]


cdef void normalise(
    const Kernels* kernels, floating* out, floating* x, Lines lines, bint logarithm
) noexcept nogil:
    cdef floating tops[MAX_LINES]
    cdef floating logs[MAX_LINES]
    cdef double sums[MAX_LINES]
    cdef Py_ssize_t i, j
    if not logarithm:
        exponentiate(kernels, out, x, lines, tops, sums)
        rescale(out, lines, sums, 1)
        return
    exponentiate(kernels, <floating*>NULL, x, lines, tops, sums)
    for i in range(lines.count):
        logs[i] = <floating>(sums[i] - 1)  # the largest term is 1, and would swallow small ones
    kernels.log1p(logs, logs, NULL, NULL, lines.count)
    out, x = out + lines.start, x + lines.start
    if lines.step == 1:
        for i in range(lines.count):
            for j in range(lines.length):
                out[i * lines.gap + j] = (x[i * lines.gap + j] - tops[i]) - logs[i]
    else:
        for j in range(lines.length):
            for i in range(lines.count):
                out[j * lines.step + i] = (x[j * lines.step + i] - tops[i]) - logs[i]


cdef void rows_backward(
    const Kernels* kernels, floating* out, floating* z, floating* d, Lines lines, bint logarithm
) noexcept nogil:
    cdef floating exps[PIECE]
    cdef floating total
    cdef Py_ssize_t i, j, at, end, size
    for i in range(lines.count):
        at = lines.start + i * lines.gap
        end = at + lines.length
        if not logarithm:
            total = <floating>sum_line(kernels, d + at, 0, z + at, 0, lines.length)
            for j in range(at, end):
                out[j] = z[j] * (d[j] - total)
            continue
        total = <floating>sum_line(kernels, d + at, 0, <floating*>NULL, 0, lines.length)
        while at < end:
            size = min(end - at, PIECE)
            kernels.exp(exps, z + at, NULL, NULL, size)
            for j in range(size):
                out[at + j] = d[at + j] - exps[j] * total
            at += size


cdef void columns_backward(
    const Kernels* kernels, floating* out, floating* z, floating* d, Lines lines, bint logarithm
) noexcept nogil:
    cdef floating exps[MAX_LINES]
    cdef floating totals[MAX_LINES]
    cdef double sums[MAX_LINES]
    cdef double zeros[MAX_LINES]
    cdef Py_ssize_t i, j, at
    out, z, d = out + lines.start, z + lines.start, d + lines.start
    for i in range(lines.count):
        zeros[i] = 0
    sum_channels(
        kernels, sums, d, zeros, <floating*>NULL if logarithm else z, zeros,
        Layout(lines.length, lines.step, 1), Range(0, lines.count),
    )
    for i in range(lines.count):
        totals[i] = <floating>sums[i]
    for j in range(lines.length):
        at = j * lines.step
        if logarithm:
            kernels.exp(exps, z + at, NULL, NULL, lines.count)
            for i in range(lines.count):
                out[at + i] = d[at + i] - exps[i] * totals[i]
        else:
            for i in range(lines.count):
                out[at + i] = z[at + i] * (d[at + i] - totals[i])
