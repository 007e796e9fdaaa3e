"""Depthwise 3x3 convolution with channels last, straight from the unpadded input.

A task is one row of the result.
"""

from .._geometry cimport position
from ..runtime._engine cimport CHEAP_GRAIN
from ..runtime._ranges cimport Range, round_up
from ..runtime._scratch cimport Scratch, scratch_for
from ..runtime._thread_pool cimport parallel_for
from ..simd._kernels cimport BLOCK_LANES, DepthwiseRow, Panel
from ._filters cimport Filters, filters_of, place_filters
from ._panels cimport finish_part

cdef struct Job:
    const Operands* at
    const Geometry* g
    DepthwiseRow row


cdef int convolve(Engine engine, const Operands* at, const Geometry* g, bint flipped) except -1:
    """With `flipped`, the filters are those of the convolution that this is the reverse of."""
    cdef Py_ssize_t size = round_up(g.channels, BLOCK_LANES) * g.taps * at.kernels.itemsize
    cdef Filters w = filters_of(at, 1, g.taps)
    cdef Panel p
    cdef Scratch scratch = None if at.packed else scratch_for(1, size)
    place_filters(&p, &w, Range(0, g.channels), Range(0, 1), NULL if at.packed else scratch.part(0))
    cdef Job job
    job.at, job.g, job.row.filters, job.row.flipped = at, g, p.b, flipped
    job.row.channels, job.row.width, job.row.outputs = g.channels, g.w.size, g.w.out
    job.row.stride, job.row.before = g.w.stride, g.w.before
    cdef int threads = engine.threads_for(<double>g.batch * g.volume * g.channels, CHEAP_GRAIN)
    return parallel_for(sum_rows, &job, g.batch * g.h.out, threads)


cdef void sum_rows(const void* context, Range rows, char* _) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef const Geometry* g = job.g
    cdef Py_ssize_t pixel = g.channels * job.at.kernels.itemsize, i, tap, y, at
    cdef DepthwiseRow row = job.row
    for i in range(rows.start, rows.start + rows.size):
        for tap in range(3):
            y = position(&g.h, i % g.h.out, tap)
            at = (i // g.h.out * g.h.size + y) * g.w.size * pixel if 0 <= y < g.h.size else -1
            row.inputs[tap] = job.at.x + at if at >= 0 else NULL
        at = i * g.w.out * pixel
        row.out, row.finish = job.at.y + at, finish_part(&job.at.finish, NULL, at, 0, True, True)
        job.at.kernels.depthwise_row(&row)
