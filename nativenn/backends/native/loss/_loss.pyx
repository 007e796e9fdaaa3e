"""Squared error and cross-entropy."""

cimport numpy as np
from cython cimport floating
from libc.math cimport NAN, log
from libc.stdint cimport int64_t

from .._arrays cimport bulk_of, data_of, for_type, layout_of, size_of
from .._sums cimport SUM_BLOCK, Layout
from ..activation._softmax cimport MAX_LINES, Lines, count_blocks, exponentiate, lines_at, rescale
from ..runtime._engine cimport CHEAP_GRAIN, COSTLY_GRAIN, Engine
from ..runtime._ranges cimport Range, ceil_div, share
from ..runtime._scratch cimport Scratch, scratch_for
from ..runtime._thread_pool cimport Body, parallel_for
from ..simd._kernels cimport Kernels

cdef struct Job:  # a task sums one of `parts` ranges of blocks
    const Kernels* kernels
    void* a  # for cross-entropy, the logits
    void* b  # for cross-entropy, the gradient of the logits
    const int64_t* labels
    Layout layout
    Py_ssize_t count  # of terms
    int parts
    double* sums

np.import_array()


def mse(Engine engine not None, np.ndarray a, np.ndarray b):
    cdef Job job
    job.kernels, job.count = engine.kernels(np.PyArray_TYPE(a)), size_of(a)
    job.a, job.b = data_of(a), data_of(b)
    body = for_type(a, <Body>sum_squares[float], <Body>sum_squares[double])
    return mean(body, &job, engine.threads_for(bulk_of(a), CHEAP_GRAIN))


cdef void sum_squares(const void* context, Range parts, floating* _) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef Py_ssize_t part, block, at
    cdef Range blocks
    cdef double total
    for part in range(parts.start, parts.start + parts.size):
        total, blocks = 0, share(ceil_div(job.count, SUM_BLOCK), job.parts, part)
        for block in range(blocks.start, blocks.start + blocks.size):
            at = block * SUM_BLOCK
            total += job.kernels.distance(
                <floating*>job.a + at, <floating*>job.b + at, min(job.count - at, SUM_BLOCK)
            )
        job.sums[part] = total


def cross_entropy(Engine engine not None, np.ndarray logits, np.ndarray grad, np.ndarray labels):
    if size_of(labels) == 0:
        return NAN
    cdef Job job
    job.kernels, job.layout = engine.kernels(np.PyArray_TYPE(logits)), layout_of(logits, 1)
    job.a, job.b = data_of(logits), data_of(grad)
    job.labels, job.count = <int64_t*>labels.data, size_of(labels)
    body = for_type(logits, <Body>sum_losses[float], <Body>sum_losses[double])
    return mean(body, &job, engine.threads_for(size_of(logits), COSTLY_GRAIN))


cdef void sum_losses(const void* context, Range parts, floating* _) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef Py_ssize_t part, block
    cdef Range blocks
    cdef Lines lines
    cdef double total
    for part in range(parts.start, parts.start + parts.size):
        total, blocks = 0, share(count_blocks(job.layout), job.parts, part)
        for block in range(blocks.start, blocks.start + blocks.size):
            lines = lines_at(job.layout, block)
            total += block_loss(
                job.kernels, <floating*>job.b, <floating*>job.a, job.labels + lines.first, lines,
                job.count,
            )
        job.sums[part] = total


cdef double block_loss(
    const Kernels* kernels,
    floating* grad,
    floating* logits,
    const int64_t* labels,
    Lines lines,
    Py_ssize_t count,
) noexcept nogil:
    cdef floating tops[MAX_LINES]
    cdef double sums[MAX_LINES]
    cdef double loss = 0
    cdef Py_ssize_t i, at
    exponentiate(kernels, grad, logits, lines, tops, sums)
    if grad:
        rescale(grad, lines, sums, count)
    for i in range(lines.count):
        # The labels were checked, but another thread can change them, and must not crash us.
        at = lines.start + i * lines.gap + max(min(labels[i], lines.length - 1), 0) * lines.step
        loss += log(sums[i]) + (<double>tops[i] - logits[at])
        if grad:
            grad[at] -= <floating>(1.0 / count)
    return loss


cdef double mean(Body body, Job* job, int threads) except? -1:
    """Add the parts' sums in their own order, not the order in which they finished."""
    cdef Scratch scratch = scratch_for(1, threads * sizeof(double))
    cdef double total = 0
    cdef int part
    job.parts, job.sums = threads, <double*>scratch.part(0)
    parallel_for(body, job, threads, threads)
    for part in range(threads):
        total += job.sums[part]
    return total / job.count if job.count else NAN
