"""The three passes of a convolution with channels last. Only the graph's passes make them.

Lines ``(N, L, C)`` run as images of height one. A residual comes first, to be overwritten.
"""

import math
from collections.abc import Container
from typing import Any

from nativenn._arguments import FLOAT32, Shape
from nativenn._dispatch.bind import bind, replaces
from nativenn._graph.node import Calls
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import current, operation
from nativenn.ops._window import Sliding, lift
from nativenn.traits._epilogue import NO_CLIP
from nativenn.traits.channels_last import packed_shape


def geometry_for(x: Tensor, sliding: Sliding, groups: int, winograd: bool) -> dict[str, Any]:
    """Return the options of a pass, with ``winograd`` left on only where it applies."""
    window = sliding.window
    plain = groups == 1 and window.stride == window.dilation == (1, 1)
    winograd = winograd and plain and x.dtype == FLOAT32 and window.kernel in ((3, 3), (5, 5))
    winograd = winograd and replaces(current().backend, "winograd_conv2d", "conv2d_nhwc")
    return {"sliding": sliding, "groups": groups, "winograd": winograd}


@operation(in_place=1, takes_residual=True, takes_clip=True)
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
    filters = out.shape[-1] if len(w.shape) == 5 else None
    images = _images(out=out, residual=residual, x=x)
    yield _bind(backend, "", w=lift(w), filters=filters, bias=bias, **images, **options)


@conv_transpose_nhwc.lowering
def _(backend: Any, out: Any, residual: Any, dy: Any, w: Any, **options: Any) -> Calls:
    images = _images(out=out, residual=residual, dy=dy)
    shape = images["out"].shape
    yield _bind(backend, "_backward_input", w=lift(w), input_shape=shape, **images, **options)


@conv_filter_grad_nhwc.lowering
def _(backend: Any, out: Any, x: Any, dy: Any, **options: Any) -> Calls:
    out, images = lift(out), _images(x=x, dy=dy)
    yield _bind(backend, "_backward_filter", out=out, filter_shape=out.shape, **images, **options)


def _bind(backend: Any, suffix: str, sliding: Sliding, winograd: bool, **arguments: Any) -> Any:
    name = ("winograd_conv2d" if winograd else "conv2d_nhwc") + suffix
    return bind(backend, name, **{"clip": NO_CLIP} | sliding.arguments() | arguments)


def _images(**tensors: Any) -> dict[str, Any]:
    """Return lines as images. Equal tensors stay one object, as work in place requires."""
    lines = (t for t in tensors.values() if t is not None and len(t.shape) == 3)
    lifted = {id(t): t.reshape((t.shape[0], 1, *t.shape[1:])) for t in lines}
    return {name: lifted.get(id(t), t) for name, t in tensors.items()}


# Those of the direct sum, also for Winograd's method. Packed filters have their lanes on axis 4.
conv_nhwc.arithmetic(lambda y, residual, x, w, bias, **_: y.size * math.prod(w.shape[1:4]))
conv_transpose_nhwc.arithmetic(lambda dx, residual, dy, w, **_: dy.size * math.prod(w.shape[1:]))
conv_filter_grad_nhwc.arithmetic(lambda dw, x, dy, **_: dy.size * math.prod(dw.shape[1:]))


@operation(prepares=True)
def _pack_filters(w: Tensor) -> Spec:
    return Spec(packed_shape(w.shape if w.ndim == 4 else (*w.shape[:2], 1, w.shape[2])), w.dtype)


@_pack_filters.lowering
def _(backend: Any, out: Any, w: Any) -> Calls:
    yield bind(backend, "pack_filters", out=out, w=lift(w))


@conv_nhwc.packing
def _(
    steady: Container[Tensor], residual: Any, x: Tensor, w: Tensor, bias: Any, **options: Any
) -> Any:
    return conv_nhwc(residual, x, _pack_filters(w), bias, **options) if w in steady else None
