"""Arithmetic on tensors that several families share."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch.nn import functional

from nativenn.backends.torch._precision import full_precision
from nativenn.traits._epilogue import NO_CLIP, Clip

Tensor: TypeAlias = torch.Tensor
Pairs = Sequence[tuple[int, int]]

SHORT_SUM = 512
"""The most terms that a kernel adds in float32 in one go. Some keep running sums, which drift."""


def rounded(value: float, like: Tensor) -> float:
    """Round a number to a tensor's type. PyTorch refuses one that overflows it."""
    with np.errstate(over="ignore"):
        return float(np.float32(value)) if like.dtype == torch.float32 else value


def for_sum(t: Tensor, terms: int) -> Tensor:
    """Return ``t`` in a type in which a running sum of ``terms`` values does not drift."""
    return t.double() if terms > SHORT_SUM else t


def aligned(t: Tensor) -> Tensor:
    """Return ``t`` in memory that starts on a cache line. MKL repeats its results only there."""
    return t.clone() if t.untyped_storage().data_ptr() % 64 else t


def along(vector: Tensor, axis: int, ndim: int) -> Tensor:
    """Return ``vector`` shaped to broadcast along ``axis`` of a tensor with ``ndim`` axes."""
    return vector.reshape(-1, *[1] * (ndim - axis - 1))


def sum_over(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Sum over ``axes``, and keep them. PyTorch would take none for all."""
    if len(axes) > 1:  # Over one axis it adds pairwise, but over several it drifts.
        x = for_sum(x, math.prod(x.shape[axis] for axis in axes))
    return x.sum(tuple(axes), keepdim=True) if axes else x


def all_but(axis: int, x: Tensor) -> list[int]:
    """List the other axes."""
    return [i for i in range(x.ndim) if i != axis]


def padded(x: Tensor, pairs: Pairs) -> Tensor:
    """Add zeros before and after each of the last axes. A negative amount crops."""
    amounts = [amount for pair in reversed(pairs) for amount in pair]
    return functional.pad(x, amounts) if any(amounts) else x


def cropped(x: Tensor, pairs: Pairs) -> Tensor:
    """The adjoint of `padded`."""
    return padded(x, [(-before, -after) for before, after in pairs])


def finish(out: Tensor, y: Tensor, residual: Tensor | None, clip: Clip) -> None:
    """Write ``y`` plus a residual, within the limits of a clip. ``out`` may be either."""
    if residual is None:
        out.copy_(y)
    else:
        torch.add(y, residual, out=out)
    if clip != NO_CLIP:
        out.clamp_(*(rounded(limit, out) for limit in clip))


def add_at(out: Tensor, axis: int, indices: Tensor, terms: Tensor) -> None:
    """Set ``out`` to the sums of the slices of ``terms`` that have each index along ``axis``."""
    sums = torch.zeros_like(out, dtype=torch.float64)
    # On a GPU, index_add_ adds in the order that threads finish, and this does not.
    sums.movedim(axis, 0).index_put_((indices,), terms.movedim(axis, 0).double(), accumulate=True)
    out.copy_(sums)


def product(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """Return ``a @ b``, with the same bits each time and without drift."""
    if a.shape[-2] == 1 or b.shape[-1] == 1:
        # The last bit of MKL's product with a vector can differ from run to run.
        return torch.sum(a.unsqueeze(-1) * b.unsqueeze(-3), -2, out=out)
    if a.shape[-1] <= SHORT_SUM:
        with full_precision(a):
            return torch.matmul(aligned(a), aligned(b), out=out)
    (left, right), (upper, lower) = a.tensor_split(2, -1), b.tensor_split(2, -2)
    return product(left, upper, out).add_(product(right, lower))
