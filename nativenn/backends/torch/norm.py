"""Normalisation, on centred values. PyTorch's own kernels lose digits when the mean is large."""

import math
from collections.abc import Sequence

import torch

from nativenn import traits
from nativenn.backends.torch._tensors import Tensor, all_but, along, finish, rounded, sum_over
from nativenn.traits._epilogue import Clip


class Norm(
    traits.BatchNorm[Tensor],
    traits.ChannelsLastBatchNorm[Tensor],
    traits.LayerNorm[Tensor],
    traits.RmsNorm[Tensor],
    traits.GroupNorm[Tensor],
):
    def _batch_moments(self, mean: Tensor, var: Tensor, x: Tensor) -> None:
        axes, x = all_but(1, x), x.double()
        rough = _mean(x, axes)
        centred = x - rough
        # An infinite mean leaves no remainder.
        remainder = _mean(centred, axes)
        mean.copy_((rough + remainder.nan_to_num(0, 0, 0)).flatten())
        var.copy_(_mean(centred.sub_(remainder).square_(), axes).flatten())

    def _batch_norm(
        self,
        out: Tensor,
        x: Tensor,
        mean: Tensor,
        var: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: float,
    ) -> None:
        mean, var, weight, bias = (along(t, 1, x.ndim) for t in (mean, var, weight, bias))
        torch.addcmul(bias, (x - mean).mul_((var + eps).rsqrt_()), weight, out=out)

    def _batch_norm_backward(
        self,
        dx: Tensor,
        dweight: Tensor,
        dbias: Tensor,
        dy: Tensor,
        x: Tensor,
        mean: Tensor,
        var: Tensor,
        weight: Tensor,
        eps: float,
        training: bool,
    ) -> None:
        mean, var, weight = (along(t, 1, x.ndim) for t in (mean, var, weight))
        inv = (var + eps).rsqrt_()
        xhat = (x - mean).mul_(inv)
        _affine_gradients(dweight, dbias, dy, xhat, 1)
        inner = _through_statistics(dy, xhat, all_but(1, x), True) if training else dy
        torch.mul(inner, weight * inv, out=dx)

    def _batch_norm_nhwc(
        self,
        out: Tensor,
        x: Tensor,
        mean: Tensor,
        var: Tensor,
        weight: Tensor,
        bias: Tensor,
        residual: Tensor | None,
        clip: Clip,
        eps: float,
    ) -> None:
        y = torch.empty_like(out) if out is residual else out
        Norm._batch_norm(self, _rows(y), _rows(x), mean, var, weight, bias, eps)
        finish(out, y, residual, clip)

    def _batch_norm_nhwc_backward(
        self,
        dx: Tensor,
        dweight: Tensor,
        dbias: Tensor,
        dy: Tensor,
        x: Tensor,
        mean: Tensor,
        var: Tensor,
        weight: Tensor,
        y: Tensor | None,
        clip: Clip,
        eps: float,
        training: bool,
    ) -> None:
        if y is not None:
            dy = dy.masked_fill((y <= rounded(clip[0], y)) | (y >= rounded(clip[1], y)), 0)
        tensors = _rows(dx), dweight, dbias, _rows(dy), _rows(x), mean, var, weight
        Norm._batch_norm_backward(self, *tensors, eps, training)

    def _layer_norm(self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> None:
        torch.addcmul(bias, _standardised(x, eps, True)[0], weight, out=out)

    def _layer_norm_backward(
        self,
        dx: Tensor,
        dweight: Tensor,
        dbias: Tensor | None,
        dy: Tensor,
        x: Tensor,
        weight: Tensor,
        eps: float,
    ) -> None:
        """Without ``dbias``, as in RMS norm, the mean counts as 0."""
        centred = dbias is not None
        xhat, inv = _standardised(x, eps, centred)
        _affine_gradients(dweight, dbias, dy, xhat, x.ndim - 1)
        torch.mul(_through_statistics(dy * weight, xhat, [-1], centred), inv, out=dx)

    def _rms_norm(self, out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
        torch.mul(_standardised(x, eps, False)[0], weight, out=out)

    def _rms_norm_backward(
        self, dx: Tensor, dweight: Tensor, dy: Tensor, x: Tensor, weight: Tensor, eps: float
    ) -> None:
        Norm._layer_norm_backward(self, dx, dweight, None, dy, x, weight, eps)

    def _group_norm(
        self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float
    ) -> None:
        xhat = _standardised(_by_group(x, groups), eps, True)[0].view(x.shape)
        torch.addcmul(along(bias, 1, x.ndim), xhat, along(weight, 1, x.ndim), out=out)

    def _group_norm_backward(
        self,
        dx: Tensor,
        dweight: Tensor,
        dbias: Tensor,
        dy: Tensor,
        x: Tensor,
        weight: Tensor,
        groups: int,
        eps: float,
    ) -> None:
        xhat, inv = _standardised(_by_group(x, groups), eps, True)
        _affine_gradients(dweight, dbias, dy, xhat.view(x.shape), 1)
        dxhat = _by_group(dy * along(weight, 1, x.ndim), groups)
        torch.mul(_through_statistics(dxhat, xhat, [-1], True), inv, out=_by_group(dx, groups))


def _rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2)


def _by_group(x: Tensor, groups: int) -> Tensor:
    return x.view(len(x), groups, math.prod(x.shape[1:]) // groups)


def _mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    return (sum_over(x, axes) / math.prod(x.shape[axis] for axis in axes)).to(x.dtype)


def _standardised(x: Tensor, eps: float, centred: bool) -> tuple[Tensor, Tensor]:
    """Return lines along the last axis with unit variance, and the factors that gave them that."""
    if centred:
        x = x - _mean(x, [-1])
        x -= _mean(x, [-1])  # what rounding left of the mean
    inv = _mean(x.square(), [-1]).add_(eps).rsqrt_()
    return x * inv, inv


def _affine_gradients(
    dweight: Tensor, dbias: Tensor | None, dy: Tensor, xhat: Tensor, axis: int
) -> None:
    dweight.copy_(sum_over(dy * xhat, all_but(axis, dy)).flatten())
    if dbias is not None:
        dbias.copy_(sum_over(dy, all_but(axis, dy)).flatten())


def _through_statistics(d: Tensor, xhat: Tensor, axes: Sequence[int], centred: bool) -> Tensor:
    """Take from a gradient the parts that only move the variance, or the mean."""
    rest = d - xhat * _mean(d * xhat, axes)
    return rest.sub_(_mean(d, axes)) if centred else rest
