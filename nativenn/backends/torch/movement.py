"""Transposes, slices and gathers."""

import torch

from nativenn._arguments import Shape
from nativenn.backends.torch._tensors import Tensor, add_at
from nativenn.traits import Gather, Slice, Transpose


class Movement(Transpose[Tensor], Slice[Tensor], Gather[Tensor]):
    def _transpose(self, out: Tensor, x: Tensor, axes: Shape) -> None:
        out.copy_(x.permute(axes))

    def _strided_slice(self, out: Tensor, x: Tensor, starts: Shape, steps: Shape) -> None:
        if out.numel():
            out.copy_(_turned(_rising(x, out.shape, starts, steps), steps))

    def _strided_slice_backward(self, out: Tensor, dy: Tensor, starts: Shape, steps: Shape) -> None:
        out.zero_()
        if dy.numel():
            _rising(out, dy.shape, starts, steps).copy_(_turned(dy, steps))

    def _update_slice(
        self, out: Tensor, x: Tensor, values: Tensor, start: Tensor, axis: int
    ) -> None:
        if out is not x:
            out.copy_(x)
        out.narrow(axis, int(start), values.shape[axis]).copy_(values)

    def _take(self, out: Tensor, x: Tensor, indices: Tensor, axis: int) -> None:
        if out.numel():
            torch.index_select(x, axis, indices.flatten(), out=_in_a_row(out, x, axis))

    def _take_backward(self, out: Tensor, dy: Tensor, indices: Tensor, axis: int) -> None:
        if dy.numel():
            add_at(out, axis, indices.flatten(), _in_a_row(dy, out, axis))
        else:
            out.zero_()


def _rising(x: Tensor, shape: Shape, starts: Shape, steps: Shape) -> Tensor:
    """View a part with its elements in the order of ``x``, since PyTorch cannot step backwards."""
    for axis, (count, start, step) in enumerate(zip(shape, starts, steps, strict=True)):
        reach = (count - 1) * step
        x = x.narrow(axis, min(start, start + reach), abs(reach) + 1)
        x = x[(slice(None),) * axis + (slice(None, None, abs(step) if reach else 1),)]
    return x


def _turned(x: Tensor, steps: Shape) -> Tensor:
    backwards = [axis for axis, step in enumerate(steps) if step < 0]
    return x.flip(backwards) if backwards else x


def _in_a_row(taken: Tensor, source: Tensor, axis: int) -> Tensor:
    """View what was taken with one axis for all those of the indices."""
    return taken.view(*source.shape[:axis], -1, *source.shape[axis + 1 :])
