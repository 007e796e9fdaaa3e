"""Normalisation, over the batch or within each sample."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

from nativenn import ops, traits
from nativenn._arguments import Shape, flag, integer, non_negative
from nativenn._graph.tensor import Tensor
from nativenn.nn._layers.base import Format2Layer, TracedLayer, built_in
from nativenn.nn._layers.context import InitContext
from nativenn.nn._layers.scope import Scope
from nativenn.ops._base import filled
from nativenn.ops._norm import batch_moments, batch_norm, increment, running_average


@built_in
@dataclass(frozen=True, kw_only=True)
class BatchNorm(TracedLayer):
    """``(x - mean) / sqrt(var + eps) * weight + bias`` for each channel of ``(N, C, *spatial)``.

    Training uses the batch's statistics, and moves the running ones by ``momentum`` toward its
    mean and unbiased variance. The running ones serve otherwise: in `predict`, when the layer is
    frozen, and for a batch with a single value per channel, which has no variance.
    """

    eps: float = 1e-5
    momentum: float = 0.1
    affine: bool = True

    requires = (traits.BatchNorm, traits.Scale, traits.Axpy)
    _variances = ("running_var",)

    def __post_init__(self) -> None:
        self._settle("eps", non_negative)
        self._settle("momentum", non_negative)
        self._settle("affine", flag)
        if self.momentum > 1:
            raise ValueError(f"BatchNorm: momentum is {self.momentum}, but must be from 0 to 1")

    def output_shape(self, input_shape: Shape) -> Shape:
        if not input_shape:
            raise ValueError("it needs an axis of channels after the batch axis")
        return input_shape

    def init(self, ctx: InitContext, input_shape: Shape) -> None:
        channels = input_shape[:1]
        if self.affine:
            ctx.add_param("weight", channels, 1.0)
            ctx.add_param("bias", channels, 0.0)
        ctx.add_state("running_mean", channels, 0.0)
        ctx.add_state("running_var", channels, 1.0)
        ctx.add_state("num_batches_tracked", (), 0, "int64")

    def _trace(self, scope: Scope, x: Tensor) -> Any:
        count = x.shape[0] * math.prod(x.shape[2:])
        training = scope.training and count > 1
        mean, var = scope.tensor("running_mean"), scope.tensor("running_var")
        if training:
            keep, take, unbiased = 1 - self.momentum, self.momentum, count / (count - 1)
            (old_mean, old_var), (mean, var) = (mean, var), batch_moments(x)
            scope.update("running_mean", running_average(old_mean, mean, keep=keep, take=take))
            scope.update(
                "running_var", running_average(old_var, var, keep=keep, take=take * unbiased)
            )
            scope.update("num_batches_tracked", increment(scope.tensor("num_batches_tracked")))
        if self.affine:
            weight, bias = scope.tensor("weight"), scope.tensor("bias")
        else:
            weight, bias = (filled(mean.shape, value, x.dtype) for value in (1, 0))
        return batch_norm(x, mean, var, weight, bias, eps=self.eps, training=training)


@dataclass(frozen=True)
class _SampleNorm(Format2Layer):
    _: KW_ONLY
    eps: float = 1e-5
    affine: bool = True

    def __post_init__(self) -> None:
        self._settle("eps", non_negative)
        self._settle("affine", flag)

    def output_shape(self, input_shape: Shape) -> Shape:
        if not input_shape:
            raise ValueError("it needs an axis of features after the batch axis")
        return input_shape

    def _add_vectors(self, ctx: InitContext, length: int, **fills: float) -> None:
        for name, fill in fills.items() if self.affine else ():
            ctx.add_param(name, length, fill)


@built_in
class LayerNorm(_SampleNorm):
    """``(x - mean) / sqrt(var + eps) * weight + bias`` over the last axis, starting at 1 and 0."""

    def init(self, ctx: InitContext, input_shape: Shape) -> None:
        self._add_vectors(ctx, input_shape[-1], weight=1.0, bias=0.0)

    def _trace(self, scope: Scope, x: Tensor) -> Any:
        return ops.layer_norm(x, scope.tensor("weight"), scope.tensor("bias"), eps=self.eps)


@built_in
class RMSNorm(_SampleNorm):
    """``x / sqrt(mean(x**2) + eps) * weight`` over the last axis. ``weight`` starts at 1."""

    def init(self, ctx: InitContext, input_shape: Shape) -> None:
        self._add_vectors(ctx, input_shape[-1], weight=1.0)

    def _trace(self, scope: Scope, x: Tensor) -> Any:
        return ops.rms_norm(x, scope.tensor("weight"), eps=self.eps)


@built_in
@dataclass(frozen=True)
class GroupNorm(_SampleNorm):
    """As `LayerNorm`, over each of ``num_groups`` runs of the channels of ``(N, C, *spatial)``.

    ``weight`` and ``bias`` have an entry for each channel.
    """

    num_groups: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._settle("num_groups", integer, 1)

    def output_shape(self, input_shape: Shape) -> Shape:
        if (channels := super().output_shape(input_shape)[0]) % self.num_groups:
            raise ValueError(f"num_groups={self.num_groups} must divide the {channels} channels")
        return input_shape

    def init(self, ctx: InitContext, input_shape: Shape) -> None:
        self._add_vectors(ctx, input_shape[0], weight=1.0, bias=0.0)

    def _trace(self, scope: Scope, x: Tensor) -> Any:
        weight, bias = scope.tensor("weight"), scope.tensor("bias")
        return ops.group_norm(x, self.num_groups, weight, bias, eps=self.eps)
