"""The windows of channels-last images, as the rows of a matrix."""

import torch

from nativenn.backends.torch._tensors import Tensor
from nativenn.traits import Window


def patches(x: Tensor, out: Tensor, window: Window | None, fill: float = 0) -> Tensor:
    """Return ``(*out.shape[:-1], taps, C)``. With no window, each row of ``x`` is its own."""
    if window is None:
        return x.unsqueeze(-2)
    places = []
    for axis in range(2):
        starts = torch.arange(out.shape[1 + axis], device=x.device) * window.stride[axis]
        taps = torch.arange(window.kernel[axis], device=x.device) * window.dilation[axis]
        at, length = starts[:, None] + taps - window.padding[axis][0], x.shape[1 + axis]
        # One more row and column stand for all of the padding, which may be vast.
        places.append(torch.where((at >= 0) & (at < length), at, length))
    bordered = torch.nn.functional.pad(x, (0, 0, 0, 1, 0, 1), value=fill)
    return bordered[:, places[0][:, None, :, None], places[1][None, :, None, :]].flatten(3, 4)


def separated(packed: Tensor, filters: int) -> Tensor:
    """Return ``(filters, ..., steps, n)`` for panels ``(panels, ..., steps, 16, n)``."""
    return packed.movedim(-2, 1).flatten(0, 1)[:filters]
