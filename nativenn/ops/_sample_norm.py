"""Normalisation within each sample: layer, RMS and group norm."""

import math

from nativenn._arguments import integer, non_negative
from nativenn._graph.node import Gradients
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import operation
from nativenn.ops._base import Operand, filled, floats, public
from nativenn.ops._elementwise import sqrt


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


def _operands(op: str, x: Operand, axis: int, **vectors: Operand) -> list[Tensor]:
    """Return ``x`` and the vectors along its ``axis`` as tensors. An absent one changes nothing."""
    given = {name: vector for name, vector in vectors.items() if vector is not None}
    x, *present = floats(op, x, *given.values())
    if not -x.ndim <= axis < x.ndim:
        rule = "needs an axis to normalise" if axis < 0 else "must be (N, C, *spatial)"
        raise ValueError(f"{op}: x has shape {x.shape}, but {rule}")
    shape, tensors = (x.shape[axis],), dict(zip(given, present, strict=True))
    for name, vector in tensors.items():
        if vector.shape != shape:
            raise ValueError(
                f"{op}: {name} has shape {vector.shape}, but must have {shape} to match axis "
                f"{axis} of x, which has {x.shape}"
            )
    neutral = {"weight": 1, "bias": 0}
    for name in vectors:
        if name not in tensors:
            tensors[name] = filled(shape, neutral[name], x.dtype)
    return [x, *(tensors[name] for name in vectors)]


@public
def layer_norm(
    x: Operand, weight: Operand = None, bias: Operand = None, *, eps: float = 1e-5
) -> Tensor:
    """Return ``(x - mean) / sqrt(var + eps) * weight + bias`` along the last axis."""
    op = "layer_norm"
    operands = _operands(op, x, -1, weight=weight, bias=bias)
    return _layer_norm(*operands, eps=non_negative(op, "eps", eps))


@public
def rms_norm(x: Operand, weight: Operand = None, *, eps: float = 1e-5) -> Tensor:
    """Return ``x / sqrt(mean(x**2) + eps) * weight`` along the last axis."""
    op = "rms_norm"
    return _rms_norm(*_operands(op, x, -1, weight=weight), eps=non_negative(op, "eps", eps))


@public
def group_norm(
    x: Operand, num_groups: int, weight: Operand = None, bias: Operand = None, *, eps: float = 1e-5
) -> Tensor:
    """As `layer_norm`, over each of ``num_groups`` runs of the channels of ``(N, C, *spatial)``.

    ``weight`` and ``bias`` have an entry for each channel.
    """
    op = "group_norm"
    x, *vectors = _operands(op, x, 1, weight=weight, bias=bias)
    groups = integer(op, "num_groups", num_groups, 1)
    if x.shape[1] % groups or groups > max(x.shape[1], 1):
        raise ValueError(f"{op}: num_groups is {groups}, but must divide the {x.shape[1]} channels")
    return _group_norm(x, *vectors, groups=groups, eps=non_negative(op, "eps", eps))
