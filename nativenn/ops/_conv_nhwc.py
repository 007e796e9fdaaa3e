"""The three passes of a convolution with channels last. Only the graph's passes make them.

Lines ``(N, L, C)`` run as images of height one. A residual comes first, to be overwritten.
"""

import math
from typing import Any

from nativenn._arguments import FLOAT32, Shape
from nativenn._dispatch.bind import bind, replaces
from nativenn._graph.node import Calls, Steady
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import current, operation
from nativenn.ops._packing import pack_filters, shifted
from nativenn.ops._window import Sliding, lift, reshaped
from nativenn.traits._epilogue import NO_CLIP
from nativenn.traits.channels_last import WINOGRAD_KERNELS


def geometry_for(x: Tensor, sliding: Sliding, groups: int, winograd: bool) -> dict[str, Any]:
    """Return the options of a pass, with ``winograd`` left on only where it applies."""
    window = sliding.window
    plain = groups == 1 and window.stride == window.dilation == (1, 1)
    winograd = winograd and plain and x.dtype == FLOAT32 and window.kernel in WINOGRAD_KERNELS
    winograd = winograd and replaces(current().backend, "winograd_conv2d", "conv2d_nhwc")
    return {"sliding": sliding, "groups": groups, "winograd": winograd}


@operation(in_place=1, takes_residual=True, takes_clip=True, takes_view=True)
def conv_nhwc(residual: Any, x: Tensor, w: Tensor, bias: Any, shape: Shape, **options: Any) -> Spec:
    return Spec(shape, x.dtype)


@operation(in_place=1, takes_residual=True)
def conv_transpose_nhwc(residual: Any, dy: Tensor, w: Tensor, shape: Shape, **options: Any) -> Spec:
    return Spec(shape, dy.dtype)


@operation()
def conv_filter_grad_nhwc(x: Tensor, dy: Tensor, shape: Shape, **options: Any) -> Spec:
    return Spec(shape, x.dtype)


@conv_nhwc.lowering
def _(backend: Any, out: Any, residual: Any, x: Any, w: Any, bias: Any, **options: Any) -> Calls:
    shape = _as_image(options["shape"])
    filters = shape[-1] if len(w.shape) == 5 else None
    images = reshaped(shape, out=out, residual=residual) | {"x": _image(x)}
    yield _bind(backend, "", w=lift(w), filters=filters, bias=bias, **images, **options)


@conv_transpose_nhwc.lowering
def _(backend: Any, out: Any, residual: Any, dy: Any, w: Any, **options: Any) -> Calls:
    shape = _as_image(out.shape)
    images = reshaped(shape, out=out, residual=residual) | {"dy": _image(dy)}
    yield _bind(backend, "_backward_input", w=lift(w), input_shape=shape, **images, **options)


@conv_filter_grad_nhwc.lowering
def _(backend: Any, out: Any, x: Any, dy: Any, **options: Any) -> Calls:
    out, images = lift(out), {"x": _image(x), "dy": _image(dy)}
    yield _bind(backend, "_backward_filter", out=out, filter_shape=out.shape, **images, **options)


def _bind(backend: Any, suffix: str, sliding: Sliding, winograd: bool, **arguments: Any) -> Any:
    name = ("winograd_conv2d" if winograd else "conv2d_nhwc") + suffix
    return bind(backend, name, **{"clip": NO_CLIP} | sliding.arguments() | arguments)


def _as_image(shape: Shape) -> Shape:
    return shape if len(shape) == 4 else (shape[0], 1, *shape[1:])


def _image(t: Any) -> Any:
    return t.reshape(_as_image(t.shape))


# Those of the direct sum, also for Winograd's method. Packed filters have their lanes on axis 4.
conv_nhwc.arithmetic(lambda y, residual, x, w, bias, **_: y.size * math.prod(w.shape[1:4]))
conv_transpose_nhwc.arithmetic(lambda dx, residual, dy, w, **_: dy.size * math.prod(w.shape[1:]))
conv_filter_grad_nhwc.arithmetic(lambda dw, x, dy, **_: dy.size * math.prod(dw.shape[1:]))


@conv_nhwc.packing
def _(steady: Steady, residual: Any, x: Tensor, w: Tensor, bias: Any, **options: Any) -> Any:
    return conv_nhwc(residual, x, pack_filters(w), bias, **options) if w in steady else None


@conv_nhwc.shifting
def _(steady: Steady, shift: Tensor, _: None, x: Any, w: Any, bias: Any, **options: Any) -> Any:
    return conv_nhwc(None, x, w, shifted(bias, shift, len(w)), **options)


@conv_nhwc.scaling
def _(steady: Steady, scale: Tensor, _: None, x: Any, w: Any, bias: Any, **options: Any) -> Any:
    if w not in steady:
        return None
    w = w * scale.reshape(scale.size, *[1] * (w.ndim - 1))
    return conv_nhwc(None, x, w, None if bias is None else bias * scale, **options)
