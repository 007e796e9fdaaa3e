"""Random draws inside a model. They come from its seed, so a resumed run makes the same."""

from collections.abc import Hashable, Sequence

import numpy as np

from nativenn._arguments import Shape, numpy_type, probability, shape_of
from nativenn._dispatch.kernel_call import Cell
from nativenn._dispatch.owners import may_take_over
from nativenn._graph.lower import Backend, BackendTensor
from nativenn._graph.node import Calls, Gradients
from nativenn._graph.tensor import PYTHON, Shaped, Spec, Tensor
from nativenn._graph.trace import LayerScope, current, operation
from nativenn.ops._base import Operand, floats, public
from nativenn.traits.elementwise import MASK_TYPE, mask_shape


def _scope(op: str) -> LayerScope:
    scope = current().scope
    if scope is None:
        raise ValueError(
            f"{op}: it draws from a model's seed, so it works only in a module's forward or in a "
            "loss; elsewhere, draw with NumPy and pass the array in"
        )
    return scope


@operation(early=True)
def _seed(runtime: Tensor, key: Hashable) -> Spec:
    """The seed of the draw named ``key``, in the pass that the model is at."""
    return Spec((), PYTHON)


@_seed.lowering
def _lower_seed(backend: Backend, out: Cell, runtime: Cell, key: Hashable) -> Calls:
    def find_seed() -> None:
        out.value = runtime.value.seed(key)

    yield find_seed


def dropout_seed(op: str, rate: float) -> Tensor | None:
    """Return the seed of a new mask, or ``None`` if this pass drops nothing."""
    scope = _scope(op)
    return _seed(scope.runtime, key=scope.next_key()) if scope.training and rate else None


@operation(in_place=1, hook="_dropout")
def _dropout(x: Tensor, seed: Tensor, rate: float) -> Tensor:
    return x


_dropout.gradient(lambda dy, y, x, seed, rate: [_dropout(dy, seed, rate=rate)])


@operation(several=True, in_place=1, hook="_dropout_with_mask")
def _dropout_with_mask(x: Tensor, seed: Tensor, rate: float) -> list[Shaped]:
    """It keeps the mask as bits, which the backward pass reads sooner than it would hash them."""
    return [x, Spec(mask_shape(x.shape), MASK_TYPE)]


@operation(in_place=1, hook="_dropout_by_mask")
def _dropout_by_mask(x: Tensor, mask: Tensor, rate: float) -> Tensor:
    return x


@_dropout_with_mask.gradient
def _dropout_with_mask_gradients(
    dy: Gradients, y: Sequence[Tensor], x: Tensor, seed: Tensor, rate: float
) -> Gradients:
    return [_dropout_by_mask(dy[0], y[1], rate=rate)]


_dropout_by_mask.gradient(lambda dy, y, x, mask, rate: [_dropout_by_mask(dy, mask, rate=rate)])


def seeded_dropout(x: Tensor, seed: Tensor | None, rate: float) -> Tensor:
    """Apply the mask of what `dropout_seed` returned."""
    if seed is None:
        return x
    backend = current().backend
    hooks = "_dropout_with_mask", "_dropout_by_mask"
    if all(may_take_over(backend, hook, "_dropout") for hook in hooks):
        return _dropout_with_mask(x, seed, rate=rate)[0]
    return _dropout(x, seed, rate=rate)


@public
def dropout(x: Operand, rate: float = 0.5) -> Tensor:
    """In training, zero each element with probability ``rate``, and divide by ``1 - rate``."""
    (x,) = floats("dropout", x)
    rate = probability("dropout", "rate", rate)
    return seeded_dropout(x, dropout_seed("dropout", rate), rate)


@operation(name="random")
def _draw(runtime: Tensor, key: Hashable, method: str, shape: Shape) -> Spec:
    return Spec(shape, current().dtype)


@_draw.lowering
def _lower_draw(
    backend: Backend, out: BackendTensor, runtime: Cell, key: Hashable, method: str, shape: Shape
) -> Calls:
    # A uniform draw in float64 could round up to 1.
    dtype = numpy_type(out.dtype) if method == "random" else np.float64
    generator = np.random.Generator(np.random.PCG64(0))

    def draw() -> None:
        generator.bit_generator.state = runtime.value.state(key)
        backend._load(out, getattr(generator, method)(shape, dtype))

    yield draw


def _drawn(op: str, method: str, shape: int | Sequence[int]) -> Tensor:
    scope = _scope(op)
    shape = shape_of(op, "shape", shape)
    return _draw(scope.runtime, key=scope.next_key(), method=method, shape=shape)


@public
def random_normal(shape: int | Sequence[int]) -> Tensor:
    """Return standard normal draws. Each training pass has new ones."""
    return _drawn("random_normal", "standard_normal", shape)


@public
def random_uniform(shape: int | Sequence[int]) -> Tensor:
    """Return draws from ``[0, 1)``. Each training pass has new ones."""
    return _drawn("random_uniform", "random", shape)
