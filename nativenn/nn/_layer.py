"""`Layer`, and what the built-in layers share."""

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np

from nativenn.traits._values import Shape, is_sequence

if TYPE_CHECKING:
    from nativenn.nn._context import Context
    from nativenn.nn._graph import InitContext

Made = TypeVar("Made", bound="Layer")


class Layer:
    """A step of a model: a frozen dataclass of settings that owns no tensors.

    Shapes leave out the batch axis, and tensors have it. A subclass defines `forward`, and those
    of the other methods that it needs. It may change the tensors that it is given.
    """

    requires: ClassVar[tuple[type, ...]] = ()
    """The traits that the layer needs. A model checks them when it is built."""

    def __new__(cls: "type[Made]", *args: Any, **kwargs: Any) -> "Made":
        allowed = getattr(cls, "__match_args__", ())
        if BUILT_IN.get(cls.__name__) is cls and len(args) > len(allowed):
            raise TypeError(
                f"{cls.__name__} got {len(args)} positional arguments, but takes only "
                f"({', '.join(allowed)}); the model infers input sizes, and other settings go by "
                "keyword"
            )
        return super().__new__(cls)

    def output_shape(self, input_shape: Shape) -> Shape:
        """Return one sample's shape after this layer, or raise `ValueError` if it does not fit."""
        return input_shape

    def init(self, ctx: "InitContext", input_shape: Shape) -> None:
        """Declare parameters and state, with ``ctx.add_param`` and ``ctx.add_state``."""

    def forward(self, ctx: "Context", x: Any) -> Any:
        """Return the output for a batch, and leave in ``ctx.saved`` what the gradients need."""
        raise NotImplementedError(f"{type(self).__name__} does not define forward")

    def backward_input(self, ctx: "Context", dy: Any) -> Any:
        """Return the gradient of the input."""
        raise NotImplementedError(f"{type(self).__name__} does not define backward_input")

    def backward_params(self, ctx: "Context", dy: Any) -> None:
        """Overwrite ``ctx.grads``. This runs before `backward_input`."""
        if ctx.params:
            raise NotImplementedError(f"{type(self).__name__} does not define backward_params")

    def _settle(self, name: str, check: Callable[..., Any], *rules: Any) -> None:
        """Check a setting with one of the traits' value checks, and store its plain form."""
        value = check(type(self).__name__, name, getattr(self, name), *rules)
        object.__setattr__(self, name, value)


class JointLayer(Layer):
    """A layer that finds the gradients of its parameters and of its input in one pass."""

    def backward_input(self, ctx: "Context", dy: Any) -> Any:
        return self._backward(ctx, dy, False, True)

    def backward_params(self, ctx: "Context", dy: Any) -> None:
        self._backward(ctx, dy, True, False)

    def _backward(self, ctx: "Context", dy: Any, param_grads: bool, input_grad: bool) -> Any:
        raise NotImplementedError


BUILT_IN: dict[str, type[Layer]] = {}

L = TypeVar("L", bound=type[Layer])


def built_in(cls: L) -> L:
    """Register a layer that checkpoints can name, and whose calls depend on shapes alone."""
    BUILT_IN[cls.__name__] = cls
    return cls


def is_built_in(layer: Layer) -> bool:
    """Say whether ``layer`` is one of ours. A subclass is not: it may do anything."""
    return BUILT_IN.get(type(layer).__name__) is type(layer)


def plain(value: Any) -> Any:
    """Return a checked setting with tuples for its sequences and Python numbers for NumPy's."""
    if is_sequence(value):
        return tuple(map(plain, value))
    return value.item() if isinstance(value, np.generic) else value


def add_weights(ctx: "InitContext", shape: Shape, biases: int | None) -> None:
    """Declare a weight and its bias, uniform within ``1 / sqrt(fan_in)`` as in PyTorch."""
    bound = 1 / math.sqrt(math.prod(shape[1:]))
    draw = partial(ctx.rng.uniform, -bound, bound)
    ctx.add_param("weight", shape, draw)
    if biases is not None:
        ctx.add_param("bias", (biases,), draw)
