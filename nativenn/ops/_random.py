"""Random draws inside a model. They come from its seed, so a resumed run makes the same."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from nativenn._arguments import Shape, numpy_type, real, shape_of
from nativenn._dispatch.bind import bind, replaces, unchecked
from nativenn._graph.node import Call, Calls
from nativenn._graph.tensor import PYTHON, Spec, Tensor
from nativenn._graph.trace import current, operation
from nativenn.ops._base import Operand, floats, public
from nativenn.traits.elementwise import MASK_TYPE, mask_shape


def fraction(op: str, name: str, value: Any) -> float:
    """Return ``value``, such as a rate of dropout, as a ``float`` from 0 to 1."""
    if not 0 <= (number := real(op, name, value)) <= 1:
        raise ValueError(f"{op}: {name} is {number}, but must be from 0 to 1")
    return number


def _scope(op: str) -> Any:
    if (scope := current().scope) is None:
        raise ValueError(
            f"{op}: it draws from a model's seed, so it works only in a module's forward or in a "
            "loss; elsewhere, draw with NumPy and pass the array in"
        )
    return scope


@operation(early=True)
def _seed(source: Tensor, key: Any) -> Spec:
    return Spec((), PYTHON)


@_seed.lowering
def _(backend: Any, out: Any, source: Any, key: Any) -> Calls:
    def draw() -> None:
        out.value = source.value.generator(key).bit_generator.random_raw()

    yield draw


def dropout_seed(op: str, rate: float) -> Any:
    """Return the seed of a new mask, or ``None`` if this pass drops nothing."""
    scope = _scope(op)
    return _seed(scope.source, key=scope.next_key()) if scope.training and rate else None


def bind_seeded(backend: Any, op: str, seed: Any, **arguments: Any) -> Call:
    """As `bind`, with the value that ``seed``, if there is one, has when the call is made."""
    call = bind(backend, op, seed=0, **arguments)
    if seed is None:
        return call
    if "seed" in call.keywords:
        return lambda: call(seed=seed.value)
    rest = partial(call.func, *call.args[:-1], **call.keywords)  # otherwise it comes last
    return lambda: rest(seed.value)


@operation(in_place=1)
def _dropout(x: Tensor, seed: Tensor, rate: float) -> Tensor:
    return x


_dropout.gradient(lambda dy, y, x, seed, rate: [_dropout(dy, seed, rate=rate)])


@_dropout.lowering
def _(backend: Any, out: Any, x: Any, seed: Any, rate: float) -> Calls:
    yield bind_seeded(backend, "dropout", seed, out=out, x=x, rate=rate)


@operation(several=True, in_place=1)
def _dropout_with_mask(x: Tensor, seed: Tensor, rate: float) -> Any:
    return x, Spec(mask_shape(x.shape), MASK_TYPE)


@operation(in_place=1)
def _dropout_by_mask(x: Tensor, mask: Tensor, rate: float) -> Tensor:
    return x


_dropout_with_mask.gradient(lambda dy, y, x, seed, rate: [_dropout_by_mask(dy[0], y[1], rate=rate)])
_dropout_by_mask.gradient(lambda dy, y, x, mask, rate: [_dropout_by_mask(dy, mask, rate=rate)])


@_dropout_with_mask.lowering
def _(backend: Any, out: Any, x: Any, seed: Any, rate: float) -> Calls:
    results = {"out": out, "y": out[0], "mask": out[1]}
    yield bind_seeded(backend, "dropout_with_mask", seed, x=x, rate=rate, **results)


@_dropout_by_mask.lowering
def _(backend: Any, out: Any, x: Any, mask: Any, rate: float) -> Calls:
    yield bind(backend, "dropout_by_mask", out=out, x=x, mask=mask, rate=rate)


def seeded_dropout(x: Tensor, seed: Tensor | None, rate: float) -> Any:
    """Apply the mask of what `dropout_seed` returned."""
    if seed is None:
        return x
    if replaces(current().backend, "dropout_with_mask", "dropout"):
        return _dropout_with_mask(x, seed, rate=rate)[0]
    return _dropout(x, seed, rate=rate)


@public
def dropout(x: Operand, rate: float = 0.5) -> Any:
    """In training, zero each element with probability ``rate``, and divide by ``1 - rate``."""
    (x,), rate = floats("dropout", x), fraction("dropout", "rate", rate)
    return seeded_dropout(x, dropout_seed("dropout", rate), rate)


@operation(name="random")
def _draw(source: Tensor, key: Any, method: str, shape: Shape) -> Spec:
    return Spec(shape, current().dtype)


@_draw.lowering
def _(backend: Any, out: Any, source: Any, key: Any, method: str, shape: Shape) -> Calls:
    # A uniform draw in float64 could round up to 1.
    values = np.empty(shape, numpy_type(out.dtype) if method == "random" else np.float64)
    generator, load = np.random.Generator(np.random.PCG64(0)), unchecked(backend, "load")

    def draw() -> None:
        generator.bit_generator.state = source.value.state(key)
        load(out, getattr(generator, method)(dtype=values.dtype, out=values))

    yield draw


def _drawn(op: str, method: str, shape: Any) -> Any:
    scope = _scope(op)
    shape = shape_of(op, "shape", shape)
    return _draw(scope.source, key=scope.next_key(), method=method, shape=shape)


@public
def random_normal(shape: int | Sequence[int]) -> Any:
    """Return standard normal draws. Each training pass has new ones."""
    return _drawn("random_normal", "standard_normal", shape)


@public
def random_uniform(shape: int | Sequence[int]) -> Any:
    """Return draws from ``[0, 1)``. Each training pass has new ones."""
    return _drawn("random_uniform", "random", shape)
