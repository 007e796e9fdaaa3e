"""Normalisation within each sample: layer, RMS and group norm."""

import math
from collections.abc import Callable
from typing import Any

from nativenn import traits
from nativenn._arguments import integer, non_negative
from nativenn._dispatch.bind import bind
from nativenn._graph.node import Calls
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import Primitive, operation
from nativenn.ops._base import Operand, filled, floats, public
from nativenn.ops._elementwise import sqrt


def _norm(name: str, trait: type) -> Callable[[Callable[..., Any]], Primitive]:
    """Define a trait's operation, on ``x``, a weight and perhaps a bias, by its decomposition."""
    forward = operation(name=name, in_place=1, trait=trait)(lambda x, *vectors, **options: x)

    @operation(name=f"{name}_grad", several=True, in_place=1)
    def backward(dy: Tensor, x: Tensor, weight: Tensor, count: int, **options: Any) -> Any:
        return [x, *[weight] * count]

    @forward.gradient
    def _(dy: Tensor, y: Tensor, x: Tensor, *vectors: Tensor, **options: Any) -> Any:
        return backward(dy, x, vectors[0], count=len(vectors), **options)

    @forward.lowering
    def _(backend: Any, out: Any, *inputs: Any, **options: Any) -> Calls:
        named = dict(zip(("x", "weight", "bias"), inputs, strict=False))
        yield bind(backend, name, out=out, **named, **options)

    @backward.lowering
    def _(backend: Any, out: Any, dy: Any, x: Any, weight: Any, **options: Any) -> Calls:
        named = dict(zip(("dx", "dweight", "dbias"), out, strict=False))
        yield bind(
            backend, f"{name}_backward", out=out, dy=dy, x=x, weight=weight, **named, **options
        )

    def define(decomposition: Callable[..., Any]) -> Primitive:
        forward.decomposition(decomposition)
        return forward

    return define


def _scaled(x: Tensor, eps: float) -> Any:
    return x / sqrt((x * x).mean(-1, keepdims=True) + eps)


def _standardised(x: Tensor, eps: float) -> Any:
    return _scaled(x - x.mean(-1, keepdims=True), eps)


@_norm("layer_norm", traits.LayerNorm)
def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Any:
    return _standardised(x, eps) * weight + bias


@_norm("rms_norm", traits.RmsNorm)
def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Any:
    return _scaled(x, eps) * weight


@_norm("group_norm", traits.GroupNorm)
def _group_norm(x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float) -> Any:
    sets = x.reshape(x.shape[0], groups, math.prod(x.shape[1:]) // groups)
    column = x.shape[1:2] + (1,) * (x.ndim - 2)
    return _standardised(sets, eps).reshape(x.shape) * weight.reshape(column) + bias.reshape(column)


def _operands(op: str, x: Operand, axis: int, **vectors: Operand) -> list[Any]:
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
    return [x, *(tensors[n] if n in given else filled(shape, neutral[n], x.dtype) for n in vectors)]


@public
def layer_norm(
    x: Operand, weight: Operand = None, bias: Operand = None, *, eps: float = 1e-5
) -> Any:
    """Return ``(x - mean) / sqrt(var + eps) * weight + bias`` along the last axis."""
    op = "layer_norm"
    operands = _operands(op, x, -1, weight=weight, bias=bias)
    return _layer_norm(*operands, eps=non_negative(op, "eps", eps))


@public
def rms_norm(x: Operand, weight: Operand = None, *, eps: float = 1e-5) -> Any:
    """Return ``x / sqrt(mean(x**2) + eps) * weight`` along the last axis."""
    op = "rms_norm"
    return _rms_norm(*_operands(op, x, -1, weight=weight), eps=non_negative(op, "eps", eps))


@public
def group_norm(
    x: Operand, num_groups: int, weight: Operand = None, bias: Operand = None, *, eps: float = 1e-5
) -> Any:
    """As `layer_norm`, over each of ``num_groups`` runs of the channels of ``(N, C, *spatial)``.

    ``weight`` and ``bias`` have an entry for each channel.
    """
    op = "group_norm"
    x, *vectors = _operands(op, x, 1, weight=weight, bias=bias)
    groups = integer(op, "num_groups", num_groups, 1)
    if x.shape[1] % groups or groups > max(x.shape[1], 1):
        raise ValueError(f"{op}: num_groups is {groups}, but must divide the {x.shape[1]} channels")
    return _group_norm(x, *vectors, groups=groups, eps=non_negative(op, "eps", eps))
