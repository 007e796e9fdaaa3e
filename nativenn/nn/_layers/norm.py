"""Normalisation, over the batch or within each sample."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

from nativenn import ops
from nativenn._arguments import Shape, flag, integer, non_negative
from nativenn._graph.tensor import Tensor
from nativenn.nn._layers.base import built_in
from nativenn.nn._layers.builtin import BuiltInLayer, checks_input, last_length, scope_of
from nativenn.nn._layers.context import InitContext
from nativenn.ops._base import filled
from nativenn.ops._norm import batch_moments, batch_norm, increment, running_average


@built_in
@dataclass(frozen=True, kw_only=True)
class BatchNorm(BuiltInLayer):
    """``(x - mean) / sqrt(var + eps) * weight + bias`` for each channel of ``(N, C, *spatial)``.

    Training uses the batch's statistics, and moves the running ones by ``momentum`` toward its
    mean and unbiased variance. The running ones serve otherwise: in `predict`, when the layer is
    frozen, and for a batch with a single value per channel, which has no variance.
    """

    eps: float = 1e-5
    momentum: float = 0.1
    affine: bool = True

    _variances = ("running_var",)

    def __post_init__(self) -> None:
        self._check_setting("eps", non_negative)
        self._check_setting("momentum", non_negative)
        self._check_setting("affine", flag)
        if self.momentum > 1:
            raise ValueError(f"BatchNorm: momentum is {self.momentum}, but must be from 0 to 1")

    def _input_sizes(self, sample: Shape) -> Shape:
        return (_channels(sample),)

    def _declare(self, ctx: InitContext, sizes: Shape) -> None:
        if self.affine:
            ctx.add_param("weight", sizes, 1.0)
            ctx.add_param("bias", sizes, 0.0)
        ctx.add_state("running_mean", sizes, 0.0)
        ctx.add_state("running_var", sizes, 1.0)
        ctx.add_state("num_batches_tracked", (), 0, "int64")

    @checks_input
    def forward(self, x: Tensor) -> Tensor:
        scope = scope_of(self)
        mean, var = self.running_mean, self.running_var
        count = x.shape[0] * math.prod(x.shape[2:])
        training = self.training and not scope.info.is_frozen(scope.tracer.frozen) and count > 1
        if training:
            mean, var = batch_moments(x)
            self._update_statistics(mean, var, unbiasing=count / (count - 1))
        if self.affine:
            weight, bias = self.weight, self.bias
        else:
            weight, bias = filled(mean.shape, 1, x.dtype), filled(mean.shape, 0, x.dtype)
        return batch_norm(x, mean, var, weight, bias, eps=self.eps, training=training)

    def _update_statistics(self, mean: Tensor, var: Tensor, unbiasing: float) -> None:
        scope, keep, take = scope_of(self), 1 - self.momentum, self.momentum
        new_mean = running_average(self.running_mean, mean, keep=keep, take=take)
        new_var = running_average(self.running_var, var, keep=keep, take=take * unbiasing)
        scope.update("running_mean", new_mean)
        scope.update("running_var", new_var)
        scope.update("num_batches_tracked", increment(self.num_batches_tracked))


def _channels(sample: Shape) -> int:
    if not sample:
        raise ValueError("it needs an axis of channels after the batch axis")
    return sample[0]


@dataclass(frozen=True)
class _SampleNorm(BuiltInLayer):
    _: KW_ONLY
    eps: float = 1e-5
    affine: bool = True

    if TYPE_CHECKING:

        @property
        def bias(self) -> Tensor | None: ...

    def __post_init__(self) -> None:
        self._check_setting("eps", non_negative)
        self._check_setting("affine", flag)

    def _input_sizes(self, sample: Shape) -> Shape:
        return (last_length(sample),)

    def _declare(self, ctx: InitContext, sizes: Shape) -> None:
        if self.affine:
            ctx.add_param("weight", sizes, 1.0)
            ctx.add_param("bias", sizes, 0.0)


@built_in
class LayerNorm(_SampleNorm):
    """``(x - mean) / sqrt(var + eps) * weight + bias`` over the last axis, starting at 1 and 0."""

    @checks_input
    def forward(self, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.weight, self.bias, eps=self.eps)


@built_in
class RMSNorm(_SampleNorm):
    """``x / sqrt(mean(x**2) + eps) * weight`` over the last axis. ``weight`` starts at 1."""

    def _declare(self, ctx: InitContext, sizes: Shape) -> None:
        if self.affine:
            ctx.add_param("weight", sizes, 1.0)

    @checks_input
    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, eps=self.eps)


@built_in
@dataclass(frozen=True)
class GroupNorm(_SampleNorm):
    """As `LayerNorm`, over each of ``num_groups`` runs of the channels of ``(N, C, *spatial)``.

    ``weight`` and ``bias`` have an entry for each channel.
    """

    num_groups: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_setting("num_groups", integer, 1)

    def _input_sizes(self, sample: Shape) -> Shape:
        channels = _channels(sample)
        if channels % self.num_groups:
            raise ValueError(f"num_groups={self.num_groups} must divide the {channels} channels")
        return (channels,)

    @checks_input
    def forward(self, x: Tensor) -> Tensor:
        return ops.group_norm(x, self.num_groups, self.weight, self.bias, eps=self.eps)
