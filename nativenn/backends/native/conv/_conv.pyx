"""The three passes of convolution. Each goes to the method that is quickest for its shape.

The methods estimate their own speed, from each cost that does not grow with the arithmetic. A poor
choice costs time, and never more accuracy than the operation's bound allows.
"""

cimport numpy as np
from libc.string cimport memset

from .._arrays cimport data_of, size_of
from .._geometry cimport Geometry, Operands, geometry_of, reversed_geometry
from ..runtime._engine cimport CHEAP_GRAIN, Engine
from ..runtime._ranges cimport Range, elements_of
from ..runtime._thread_pool cimport parallel_for
from ..simd._kernels cimport BLOCK_LANES, Finish, Panel
from . cimport (
    _depthwise, _depthwise_input, _direct, _direct_filter, _implicit_gemm, _nhwc, _nhwc_filter,
    _sliding, _winograd, _winograd_filter,
)
from ._filters cimport Filters, place_filters
from ._panels cimport adding
from ._tiling cimport BACKWARD_FILTER, BACKWARD_INPUT, FORWARD, Pass, Tiling, best_tiling

cpdef enum:  # the families of operations
    NCHW, NHWC, WINOGRAD

cdef struct Packing:
    Filters w
    Py_ssize_t count
    char* out

np.import_array()


def forward(
    Engine engine not None,
    int family,
    np.ndarray out,
    np.ndarray x,
    np.ndarray w,
    np.ndarray bias,
    np.ndarray residual,
    tuple clip,
    window,
    Py_ssize_t groups,
):
    """With `NCHW` there is no residual, and the clip is ReLU's or none."""
    if size_of(out) == 0:
        return
    cdef Geometry g = geometry_in(family, x, out, window)
    cdef Operands at = operands(engine, x, w, out, groups)
    cdef Tiling tiling = tiling_in(family, &at, &g, FORWARD)
    at.packed = w.ndim > x.ndim
    at.finish = Finish(data_of(residual), data_of(bias), clip[0], clip[1])
    if tiling.algorithm:
        _winograd.convolve(engine, &at, &tiling, False)
    elif family != NCHW and _sliding.suits(&at, &g):
        _sliding.convolve(engine, &at, &g, False)
    elif family != NCHW:
        _nhwc.convolve(engine, &at, &g, False)
    elif _depthwise.suits(&at, &g):
        _depthwise.forward(engine, &at, &g)
    elif _direct.speed(&at, &g) > _implicit_gemm.forward_speed(&at, &g):
        _direct.forward(engine, &at, &g, False)
    else:
        _implicit_gemm.forward(engine, &at, &g, False)


def backward_input(
    Engine engine not None,
    int family,
    np.ndarray out,
    np.ndarray dy,
    np.ndarray w,
    np.ndarray residual,
    window,
    Py_ssize_t groups,
):
    if size_of(out) == 0:
        return
    cdef Geometry g = geometry_in(family, out, dy, window), back = reversed_geometry(&g)
    cdef Operands at = operands(engine, out, w, dy, groups)
    cdef Operands swapped = operands(engine, dy, w, out, groups)
    cdef Tiling tiling = tiling_in(family, &at, &back, BACKWARD_INPUT)
    cdef double useful = <double>g.out_volume / g.volume  # the reverse also sums over padding
    cdef double direct = useful * _direct.speed(&swapped, &back)
    cdef double gathering = useful * _implicit_gemm.reverse_speed(&swapped, &back)
    cdef double scattering = _implicit_gemm.input_speed(&at, &g)
    cdef bint reversible = g.d.stride == g.h.stride == g.w.stride == 1
    at.finish.addend = swapped.finish.addend = data_of(residual)
    if tiling.algorithm:
        _winograd.convolve(engine, &swapped, &tiling, True)
    elif family != NCHW and reversible and _sliding.suits(&at, &g):
        _sliding.convolve(engine, &swapped, &back, True)
    elif family != NCHW:
        _nhwc.convolve(engine, &at, &g, True)
    elif _depthwise_input.try_backward_input(engine, &at, &g):
        return
    elif reversible and direct > max(scattering, gathering):
        _direct.forward(engine, &swapped, &back, True)
    elif reversible and gathering > scattering:
        _implicit_gemm.forward(engine, &swapped, &back, True)
    else:
        _implicit_gemm.backward_input(engine, &at, &g)


def backward_filter(
    Engine engine not None,
    int family,
    np.ndarray out,
    np.ndarray x,
    np.ndarray dy,
    window,
    Py_ssize_t groups,
):
    if size_of(out) == 0 or size_of(dy) == 0:
        memset(out.data, 0, np.PyArray_NBYTES(out))
        return
    cdef Geometry g = geometry_in(family, x, dy, window)
    cdef Operands at = operands(engine, x, out, dy, groups)
    cdef Tiling tiling = tiling_in(family, &at, &g, BACKWARD_FILTER)
    if tiling.algorithm:
        _winograd_filter.backward_filter(engine, &at, &tiling)
    elif family != NCHW:
        _nhwc_filter.backward_filter(engine, &at, &g, False)
    elif _depthwise.suits(&at, &g):
        _depthwise.backward_filter(engine, &at, &g)
    elif not _direct_filter.try_backward_filter(
        engine, &at, &g, _implicit_gemm.filter_speed(&at, &g)
    ):
        _implicit_gemm.backward_filter(engine, &at, &g)


def pack(Engine engine not None, np.ndarray out, np.ndarray w):
    if size_of(out) == 0:
        return
    cdef Packing job
    job.w = Filters(
        engine.kernels(np.PyArray_TYPE(w)), w.data, w.shape[1], w.shape[2] * w.shape[3], False
    )
    job.count, job.out = w.shape[0], out.data
    parallel_for(pack_blocks, &job, out.shape[0], engine.threads_for(size_of(out), CHEAP_GRAIN))


cdef void pack_blocks(const void* context, Range blocks, char* _) noexcept nogil:
    cdef const Packing* job = <Packing*>context
    cdef Py_ssize_t each = job.w.channels * job.w.taps * job.w.kernels.itemsize
    cdef Range filters = elements_of(blocks, BLOCK_LANES, job.count)
    cdef Panel p
    place_filters(&p, &job.w, filters, Range(0, job.w.channels), job.out + filters.start * each)


cdef Geometry geometry_in(int family, x, y, window) except *:
    if family == NCHW:
        return geometry_of(x.shape, y.shape, window)
    return geometry_of(channels_first(x.shape), channels_first(y.shape), window)


cdef tuple channels_first(tuple shape):
    return shape[0], shape[3], shape[1], shape[2]


cdef Tiling tiling_in(int family, const Operands* at, const Geometry* g, Pass which) noexcept:
    cdef Tiling none
    none.algorithm = NULL
    return best_tiling(at.kernels, g, which) if family == WINOGRAD else none


cdef Operands operands(
    Engine engine, np.ndarray x, np.ndarray w, np.ndarray y, Py_ssize_t groups
) noexcept:
    return Operands(
        engine.kernels(np.PyArray_TYPE(x)), data_of(x), data_of(w), data_of(y), groups, False,
        adding(NULL),
    )
