"""Normalisation within each sample: layer, RMS and group norm."""

import math
from functools import partial

from nativenn._arguments import non_negative
from nativenn._graph.node import Gradients, Rule
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import operation
from nativenn.ops._base import Operand, filled, floats, public
from nativenn.ops._elementwise import sqrt
from nativenn.ops._second_order import differentiate_as, pullback
from nativenn.traits.norm import channel_shape
from nativenn.traits.sample_norm import check_groups, feature_shape

_NEUTRAL = {"weight": 1, "bias": 0}


def _scaled(x: Tensor, eps: float) -> Tensor:
    return x / sqrt((x * x).mean(-1, keepdims=True) + eps)


def _standardised(x: Tensor, eps: float) -> Tensor:
    return _scaled(x - x.mean(-1, keepdims=True), eps)


@operation(in_place=1, hook="_layer_norm")
def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return x


@operation(several=True, in_place=1, hook="_layer_norm_backward")
def _layer_norm_grad(dy: Tensor, x: Tensor, weight: Tensor, eps: float) -> Gradients:
    return x, weight, weight


_layer_norm.gradient(lambda dy, y, x, weight, bias, eps: _layer_norm_grad(dy, x, weight, eps=eps))


@_layer_norm.decomposition
def _layer_norm_in_steps(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return _standardised(x, eps) * weight + bias


@operation(in_place=1, hook="_rms_norm")
def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x


@operation(several=True, in_place=1, hook="_rms_norm_backward")
def _rms_norm_grad(dy: Tensor, x: Tensor, weight: Tensor, eps: float) -> Gradients:
    return x, weight


_rms_norm.gradient(lambda dy, y, x, weight, eps: _rms_norm_grad(dy, x, weight, eps=eps))


@_rms_norm.decomposition
def _rms_norm_in_steps(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _scaled(x, eps) * weight


@operation(in_place=1, hook="_group_norm")
def _group_norm(x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float) -> Tensor:
    return x


@operation(several=True, in_place=1, hook="_group_norm_backward")
def _group_norm_grad(dy: Tensor, x: Tensor, weight: Tensor, groups: int, eps: float) -> Gradients:
    return x, weight, weight


_group_norm.gradient(lambda dy, y, x, weight, bias, **rest: _group_norm_grad(dy, x, weight, **rest))


@_group_norm.decomposition
def _group_norm_in_steps(
    x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float
) -> Tensor:
    sets = x.reshape(x.shape[0], groups, math.prod(x.shape[1:]) // groups)
    column = x.shape[1:2] + (1,) * (x.ndim - 2)
    return _standardised(sets, eps).reshape(x.shape) * weight.reshape(column) + bias.reshape(column)


# The bias has no part in any gradient, so the weight stands in for it.


@differentiate_as(_layer_norm_grad)
def _layer_norm_grad_in_steps(dy: Tensor, x: Tensor, weight: Tensor, eps: float) -> Gradients:
    return pullback(_layer_norm_in_steps, (x, weight, weight), dy, eps=eps)


@differentiate_as(_group_norm_grad)
def _group_norm_grad_in_steps(dy: Tensor, x: Tensor, weight: Tensor, **options: float) -> Gradients:
    return pullback(_group_norm_in_steps, (x, weight, weight), dy, **options)


@differentiate_as(_rms_norm_grad)
def _rms_norm_grad_in_steps(dy: Tensor, x: Tensor, weight: Tensor, eps: float) -> Gradients:
    return pullback(_rms_norm_in_steps, (x, weight), dy, eps=eps)


def _operands(op: str, x: Operand, shape_rule: Rule, **vectors: Operand | None) -> list[Tensor]:
    """Return ``x`` and the vectors as tensors. One that is absent becomes one that does nothing."""
    given = {name: vector for name, vector in vectors.items() if vector is not None}
    first, *present = floats(op, x, *given.values())
    tensors = dict(zip(given, present, strict=True))
    shape = shape_rule(op, first.shape, **{name: t.shape for name, t in tensors.items()})
    for name in vectors:
        if name not in tensors:
            tensors[name] = filled(shape, _NEUTRAL[name], first.dtype)
    return [first, *(tensors[name] for name in vectors)]


@public
def layer_norm(
    x: Operand, weight: Operand | None = None, bias: Operand | None = None, *, eps: float = 1e-5
) -> Tensor:
    """Return ``(x - mean) / sqrt(var + eps) * weight + bias`` along the last axis."""
    op = "layer_norm"
    operands = _operands(op, x, feature_shape, weight=weight, bias=bias)
    return _layer_norm(*operands, eps=non_negative(op, "eps", eps))


@public
def rms_norm(x: Operand, weight: Operand | None = None, *, eps: float = 1e-5) -> Tensor:
    """Return ``x / sqrt(mean(x**2) + eps) * weight`` along the last axis."""
    op = "rms_norm"
    return _rms_norm(
        *_operands(op, x, feature_shape, weight=weight), eps=non_negative(op, "eps", eps)
    )


@public
def group_norm(
    x: Operand,
    num_groups: int,
    weight: Operand | None = None,
    bias: Operand | None = None,
    *,
    eps: float = 1e-5,
) -> Tensor:
    """As `layer_norm`, over each of ``num_groups`` runs of the channels of ``(N, C, *spatial)``.

    ``weight`` and ``bias`` have an entry for each channel.
    """
    op = "group_norm"
    x, *vectors = _operands(op, x, partial(channel_shape, axis=1), weight=weight, bias=bias)
    groups = check_groups(op, x.shape, num_groups)
    return _group_norm(x, *vectors, groups=groups, eps=non_negative(op, "eps", eps))
