"""From floats to bytes and back, with elements shared out in cache lines, and rows of a table."""

cimport numpy as np
from libc.stdint cimport int64_t

from .._arrays cimport data_of, size_of
from ..runtime._engine cimport CHEAP_GRAIN, Engine
from ..runtime._ranges cimport CACHE_LINE, Range, aligned_share, ceil_div, elements_of
from ..runtime._scratch cimport scratch_for
from ..runtime._thread_pool cimport parallel_for
from ..simd._quantized cimport AS_FLOAT, PANEL_FILTERS, QuantizedKernels, Values, WeightKind
from ._elements cimport element_of, kind_of, zero_point

cdef struct Span:
    const QuantizedKernels* kernels
    const float* x
    Py_ssize_t count, parts
    float* ranges  # the two ends of each part

cdef struct Requantize:
    const QuantizedKernels* kernels
    Values out, x, other
    float low, high
    Py_ssize_t count

cdef struct Take:
    const QuantizedKernels* kernels
    WeightKind kind
    float* out
    const char* w
    const float* scales
    const int64_t* indices
    Py_ssize_t rows, terms, panel_bytes, lane_bytes, blocks

np.import_array()


def dynamic_quantizer(Engine engine not None, np.ndarray out, np.ndarray x):
    cdef int threads = engine.threads_for(size_of(x), CHEAP_GRAIN), i
    scratch = scratch_for(1, 2 * threads * sizeof(float))
    cdef float* ranges = <float*>scratch.part(0)
    cdef Span job = Span(engine.quantized, <float*>x.data, size_of(x), threads, ranges)
    parallel_for(find_ranges, &job, threads, threads)
    cdef float low = 0, high = 0
    for i in range(threads):
        low, high = min(low, job.ranges[2 * i]), max(high, job.ranges[2 * i + 1])
    cdef float scale = (high - low) / <float>255
    if scale == 0:
        scale = 1
    (<float*>out.data)[0], (<float*>out.data)[1] = scale, zero_point(-low / scale, 0)


cdef void find_ranges(const void* context, Range parts, char* _) noexcept nogil:
    cdef const Span* job = <Span*>context
    cdef Py_ssize_t i
    cdef Range own
    for i in range(parts.start, parts.start + parts.size):
        own = aligned_share(job.count, job.parts, i, CACHE_LINE)
        job.kernels.span(job.ranges + 2 * i, job.x + own.start, own.size)


def requantize(
    Engine engine not None, np.ndarray out, np.ndarray x, np.ndarray other, tuple x_quantizer,
    tuple other_quantizer, tuple out_quantizer, tuple clip,
):
    cdef Requantize job = Requantize(
        engine.quantized, values_of(out, out_quantizer), values_of(x, x_quantizer),
        values_of(other, other_quantizer), clip[0], clip[1], size_of(out),
    )
    cdef int threads = engine.threads_for(job.count, CHEAP_GRAIN)
    parallel_for(requantize_lines, &job, ceil_div(job.count, CACHE_LINE), threads)


cdef Values values_of(np.ndarray t, tuple quantizer) except *:
    return Values(data_of(t), AS_FLOAT if t is None else element_of(t), quantizer[0], quantizer[1])


cdef void requantize_lines(const void* context, Range lines, char* _) noexcept nogil:
    cdef const Requantize* job = <Requantize*>context
    cdef Range own = elements_of(lines, CACHE_LINE, job.count)
    job.kernels.requantize(&job.out, &job.x, &job.other, job.low, job.high, own.start, own.size)


def take(
    Engine engine not None, np.ndarray out, np.ndarray w, np.ndarray scales, np.ndarray indices,
    format,
):
    if size_of(out) == 0:
        return
    cdef Take job = Take(
        engine.quantized, kind_of(format), <float*>out.data, w.data, <float*>data_of(scales),
        <int64_t*>indices.data, w.shape[0] * PANEL_FILTERS, out.shape[out.ndim - 1],
        size_of(w) // w.shape[0], w.shape[3], 0 if scales is None else scales.shape[1],
    )
    parallel_for(take_rows, &job, size_of(indices), engine.threads_for(size_of(out), CHEAP_GRAIN))


cdef void take_rows(const void* context, Range taken, char* _) noexcept nogil:
    cdef const Take* job = <Take*>context
    cdef Py_ssize_t i, row, panel, lane
    for i in range(taken.start, taken.start + taken.size):
        # The indices were checked, but another thread can change them, and must not crash us.
        row = min(<size_t>job.indices[i], <size_t>job.rows - 1)
        panel, lane = row // PANEL_FILTERS, row % PANEL_FILTERS
        job.kernels.widen(
            job.out + i * job.terms, job.w + panel * job.panel_bytes + lane * job.lane_bytes,
            job.terms, job.kind,
            job.scales + panel * job.blocks * PANEL_FILTERS + lane if job.scales else NULL,
            PANEL_FILTERS if job.blocks > 1 else 0,
        )
