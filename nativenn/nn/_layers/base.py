"""`Layer`, and what layers and modules share."""

import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any, ClassVar, TypeVar

from nativenn._arguments import Shape, name_constructor
from nativenn._graph.trace import ACTIVE
from nativenn.nn._layers.context import Context, InitContext
from nativenn.nn._names import check_name

MAX_DEPTH = 32
MAX_LAYERS = 10_000

ALLOWANCE: ContextVar[Iterator[int] | None] = ContextVar("allowance", default=None)
"""While a file's arguments drive constructors, what is left of the layers that they may make."""

Made = TypeVar("Made", bound="Part")


class Part:
    """What a model is made of: a layer, or a module."""

    requires: ClassVar[tuple[type, ...]] = ()
    """The traits that it needs. A model checks them when it is built."""
    _variances: ClassVar[tuple[str, ...]] = ()
    """The names of its running variances, which a step must leave finite."""
    _format: ClassVar[int] = 1
    """The oldest checkpoint format that knows its class."""

    def __new__(cls: "type[Made]", *args: Any, **kwargs: Any) -> "Made":
        allowed = getattr(cls, "__match_args__", ())
        if BUILT_IN.get(cls.__name__) is cls and len(args) > len(allowed):
            raise TypeError(
                f"{cls.__name__} got {len(args)} positional arguments, but takes only "
                f"({', '.join(allowed)}); the model infers input sizes, and other settings go by "
                "keyword"
            )
        if (left := ALLOWANCE.get()) is not None and next(left, None) is None:
            raise ValueError(f"there are more than {MAX_LAYERS} layers")
        return super().__new__(cls)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Apply it, within a module's `forward`."""
        trace = ACTIVE.get()
        if trace is None or trace.scope is None:
            raise TypeError(
                f"{type(self).__name__} owns no tensors, so only a module's forward can call it; "
                "to run it on data, build an nn.Model and use predict"
            )
        return trace.scope.inline(self)(*args, **kwargs)

    def output_shape(self, input_shape: Shape) -> Shape:
        """Return one sample's shape after this layer, or raise `ValueError` if it does not fit."""
        return input_shape

    def _saved_settings(self) -> dict[str, Any]:
        """Return the keywords that make it again, besides its fields. Format 1 has none."""
        return getattr(self, "_format_2_settings", dict)()

    def _own_inputs(self) -> Any:
        """Return the `Inputs` of a model that is this part alone, if it can tell."""
        return None

    def _parts(self) -> list[tuple[str, "Part"]]:
        """List each part within this one, with the name that prefixes its tensors."""
        return []

    def _declare(self, ctx: InitContext, input_shape: Any) -> None:
        """Declare its own tensors."""

    def _trace(self, scope: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Return the output, in terms of `ops` and of the `Scope`'s tensors and parts."""
        raise NotImplementedError


class Layer(Part):
    """A step of a model: a frozen dataclass of settings that owns no tensors.

    Shapes leave out the batch axis, and tensors have it. A subclass defines `forward`, and those
    of the other methods that it needs. It may change the tensors that it is given.
    """

    _holds_parts: ClassVar[bool] = False
    _keeps_integers: ClassVar[bool] = False

    def init(self, ctx: InitContext, input_shape: Shape) -> None:
        """Declare parameters and state, with ``ctx.add_param`` and ``ctx.add_state``."""

    def forward(self, ctx: Context, x: Any) -> Any:
        """Return the output for a batch, and leave in ``ctx.saved`` what the gradients need."""
        raise NotImplementedError(f"{type(self).__name__} does not define forward")

    def backward_input(self, ctx: Context, dy: Any) -> Any:
        """Return the gradient of the input."""
        raise NotImplementedError(f"{type(self).__name__} does not define backward_input")

    def backward_params(self, ctx: Context, dy: Any) -> None:
        """Overwrite ``ctx.grads``. This runs before `backward_input`."""
        if ctx.params:
            raise NotImplementedError(f"{type(self).__name__} does not define backward_params")

    def _declare(self, ctx: InitContext, input_shape: Any) -> None:
        self.init(ctx, input_shape)
        for name in (*ctx.params, *ctx.state):
            check_name("init", name)

    def _settle(self, name: str, check: Callable[..., Any], *rules: Any) -> None:
        """Check a setting with one of the traits' value checks, and store its plain form."""
        value = check(type(self).__name__, name, getattr(self, name), *rules)
        object.__setattr__(self, name, value)


class TracedLayer(Layer):
    """A layer that `_trace` defines. Only custom layers call these methods, which run its graph."""

    def forward(self, ctx: Context, x: Any) -> Any:
        return ctx._inherited.forward(ctx, self, x)

    def backward_input(self, ctx: Context, dy: Any) -> Any:
        return ctx._inherited.backward(ctx, self, dy, input_grad=True)

    def backward_params(self, ctx: Context, dy: Any) -> None:
        ctx._inherited.backward(ctx, self, dy, input_grad=False)


class Format2Layer(TracedLayer):
    """A layer that format 1 lacks. A subclass is traced too, unless it defines a pass."""

    _format = 2


class SequenceLayer(Format2Layer):
    """A layer over ``(N, T, C)``. Its call takes all the arguments that its `_trace` names."""

    def output_shape(self, input_shape: Shape) -> Shape:
        if len(input_shape) != 2:
            raise ValueError("it needs (T, C) after the batch axis")
        return input_shape


BUILT_IN: dict[str, type[Part]] = {}

P = TypeVar("P", bound=type[Part])


def built_in(cls: P) -> P:
    """Register a layer that checkpoints can name, and that models trace."""
    BUILT_IN[cls.__name__] = cls
    name_constructor(cls)
    return cls


def is_built_in(layer: Part) -> bool:
    """Say whether ``layer`` is one of ours. A subclass is not: it may do anything."""
    return BUILT_IN.get(type(layer).__name__) is type(layer)


def is_traced(layer: Part) -> bool:
    """Say whether the `_trace` of a layer is all that it does."""
    passes = ("forward", "backward_input", "backward_params")
    return is_built_in(layer) or (
        isinstance(layer, Format2Layer)
        and all(getattr(type(layer), name) is getattr(TracedLayer, name) for name in passes)
    )


def check_depth(op: str, depth: int) -> None:
    """Refuse nesting that would exhaust the stack."""
    if depth > MAX_DEPTH:
        raise ValueError(f"{op}: layers are nested more than {MAX_DEPTH} deep")


def add_weights(ctx: InitContext, shape: Shape, biases: int | None) -> None:
    """Declare a weight and its bias, uniform within ``1 / sqrt(fan_in)`` as in PyTorch."""
    bound = 1 / math.sqrt(math.prod(shape[1:]))
    draw = partial(ctx.rng.uniform, -bound, bound)
    ctx.add_param("weight", shape, draw)
    if biases is not None:
        ctx.add_param("bias", (biases,), draw)
