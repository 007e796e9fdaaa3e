"""The three passes of convolution. Each goes to the method that is quickest for its shape.

The methods estimate their own speed, from each cost that does not grow with the arithmetic. The
constants are fitted to timings with AVX2. A poor choice costs time, and never accuracy.
"""

from cython cimport floating

from .._geometry cimport Geometry, Operands, geometry_of, reversed_geometry
from ..runtime._engine cimport Engine
from ..runtime._ranges cimport address
from . cimport _depthwise, _depthwise_input, _direct, _direct_filter, _implicit_gemm


def forward(
    Engine engine not None,
    floating[::1] out,
    const floating[::1] x,
    const floating[::1] w,
    const floating[::1] bias,
    bint relu,
    tuple x_shape,
    tuple y_shape,
    window,
    Py_ssize_t groups,
):
    if out.shape[0] == 0:
        return
    cdef Geometry g = geometry_of(x_shape, y_shape, window)
    cdef Operands at = operands(engine, address(x), address(w), address(out), groups)
    at.bias, at.relu = <char*>address(bias), relu
    if _depthwise.suits(&at, &g):
        _depthwise.forward(engine, &at, &g)
    elif _direct.speed(&at, &g) > _implicit_gemm.forward_speed(&at, &g):
        _direct.forward(engine, &at, &g, False)
    else:
        _implicit_gemm.forward(engine, &at, &g)


def backward_input(
    Engine engine not None,
    floating[::1] out,
    const floating[::1] dy,
    const floating[::1] w,
    tuple x_shape,
    tuple y_shape,
    window,
    Py_ssize_t groups,
):
    if out.shape[0] == 0:
        return
    cdef Geometry g = geometry_of(x_shape, y_shape, window), back = reversed_geometry(&g)
    cdef Operands at = operands(engine, address(out), address(w), address(dy), groups)
    cdef Operands swapped = operands(engine, address(dy), address(w), address(out), groups)
    cdef double useful = <double>g.out_volume / g.volume  # the reverse also sums over padding
    if _depthwise_input.try_backward_input(engine, &at, &g):
        return
    if g.d.stride == g.h.stride == g.w.stride == 1 and (
        useful * _direct.speed(&swapped, &back) > _implicit_gemm.input_speed(&at, &g)
    ):
        _direct.forward(engine, &swapped, &back, True)
    else:
        _implicit_gemm.backward_input(engine, &at, &g)


def backward_filter(
    Engine engine not None,
    floating[::1] out,
    const floating[::1] x,
    const floating[::1] dy,
    tuple x_shape,
    tuple y_shape,
    window,
    Py_ssize_t groups,
):
    if out.shape[0] == 0 or dy.shape[0] == 0:
        out[:] = 0
        return
    cdef Geometry g = geometry_of(x_shape, y_shape, window)
    cdef Operands at = operands(engine, address(x), address(out), address(dy), groups)
    if _depthwise.suits(&at, &g):
        _depthwise.backward_filter(engine, &at, &g)
    elif not _direct_filter.try_backward_filter(
        engine, &at, &g, _implicit_gemm.filter_speed(&at, &g)
    ):
        _implicit_gemm.backward_filter(engine, &at, &g)


cdef inline Operands operands(
    Engine engine, floating* x, floating* w, floating* y, Py_ssize_t groups
) noexcept:
    return Operands(
        engine.kernels(sizeof(floating)), <char*>x, <char*>w, <char*>y, NULL, False, groups
    )
