"""The geometry, arithmetic and argument checks that all convolutions share."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

from nativenn._arguments import Shape, integer, shape_of
from nativenn.traits._call import CheckedCall, Tensor
from nativenn.traits._epilogue import check_epilogue
from nativenn.traits.backend import Backend, T
from nativenn.traits.window import Padding, PerAxis, Window, check_layout, resolve_window

BoundHook = Callable[..., None]


def convolution_geometry(
    op: str, x: Shape, w: Shape, groups: int, stride: PerAxis, padding: Padding, dilation: PerAxis
) -> tuple[Window, int, Shape]:
    """Return the window, the groups and the result's shape, for ``x`` of ``(N, C, *spatial)``."""
    if len(w) != len(x):
        raise ValueError(
            f"{op}: w has shape {w}, but must be (C_out, C_in / groups, *kernel) "
            f"with {len(x) - 2} kernel lengths"
        )
    groups = integer(op, "groups", groups, 1)
    if w[0] % groups:
        raise ValueError(
            f"{op}: w of shape {w} has {w[0]} filters; groups={groups} must divide that"
        )
    if x[1] != w[1] * groups:
        raise ValueError(
            f"{op}: x has {x[1]} channels, but w of shape {w} with groups={groups} "
            f"expects {w[1] * groups}"
        )
    window, size = resolve_window(op, x[2:], w[2:], stride, padding, dilation)
    return window, groups, (x[0], w[0], *size)


# All three count the direct sum, whichever algorithm runs.


def count_forward(x: Tensor, w: Tensor, out: Tensor, **_: object) -> int:
    """Count the multiply-adds of a forward pass. Packed filters have one more axis, at the end."""
    return math.prod(out.shape) * math.prod(w.shape[1 : len(x.shape)])


def count_backward_input(dy: Tensor, w: Tensor, **_: object) -> int:
    """Count the multiply-adds of the input's gradient."""
    return math.prod(dy.shape) * math.prod(w.shape[1:])


def count_backward_filter(dy: Tensor, filter_shape: Shape, **_: object) -> int:
    """Count the multiply-adds of the filters' gradient."""
    return math.prod(dy.shape) * math.prod(filter_shape[1:])


@dataclass
class Convolution(Generic[T]):
    """The checks of the three passes, for any number of spatial axes."""

    backend: Backend[T]
    name: str
    axes: int
    groups: int
    stride: PerAxis
    padding: Padding
    dilation: PerAxis

    def forward(
        self,
        plain: BoundHook,
        fused: BoundHook,
        out: T | None,
        x: T,
        w: T,
        bias: T | None,
        activation: str | None,
    ) -> T:
        call = CheckedCall(self.backend, f"{self.name}_forward", x=x, w=w)
        window, groups, shape = self.resolve(call, x.shape, w.shape)
        check_epilogue(call, bias, activation, w.shape[0])
        out = call.output(out, shape)
        x, w = call.input(x), call.input(w)
        if bias is None and activation is None:
            plain(out, x, w, window, groups)
        else:
            fused(out, x, w, call.optional_input(bias), activation, window, groups)
        return out

    def backward_input(self, hook: BoundHook, out: T | None, dy: T, w: T, input_shape: Shape) -> T:
        call = CheckedCall(self.backend, f"{self.name}_backward_input", dy=dy, w=w)
        input_shape = shape_of(call.op, "input_shape", input_shape)
        window, groups = self.resolve_backward(call, input_shape, w.shape, dy)
        out = call.output(out, input_shape)
        hook(out, call.input(dy), call.input(w), window, groups)
        return out

    def backward_filter(
        self, hook: BoundHook, out: T | None, x: T, dy: T, filter_shape: Shape
    ) -> T:
        call = CheckedCall(self.backend, f"{self.name}_backward_filter", x=x, dy=dy)
        filter_shape = shape_of(call.op, "filter_shape", filter_shape)
        window, groups = self.resolve_backward(call, x.shape, filter_shape, dy)
        out = call.output(out, filter_shape)
        hook(out, call.input(x), call.input(dy), window, groups)
        return out

    def resolve_backward(self, call: CheckedCall, x: Shape, w: Shape, dy: T) -> tuple[Window, int]:
        """Return the window and the groups, and require ``dy`` to fit them."""
        window, groups, shape = self.resolve(call, x, w)
        call.shaped("dy", dy, shape, "like the forward output")
        return window, groups

    def resolve(self, call: CheckedCall, x: Shape, w: Shape) -> tuple[Window, int, Shape]:
        """Return the window, the groups and the forward output's shape."""
        check_layout(call.op, "x", x, self.axes)
        return convolution_geometry(
            call.op, x, w, self.groups, self.stride, self.padding, self.dilation
        )
