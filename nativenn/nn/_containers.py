"""Layers made of layers. Wherever one takes a layer, a list or a dict stands for a `Sequential`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Union

from nativenn import traits
from nativenn.nn._activation import ReLU
from nativenn.nn._layer import JointLayer, Layer, built_in, is_built_in
from nativenn.nn._pool import MaxPool
from nativenn.traits._values import Shape, describe

if TYPE_CHECKING:
    from nativenn.nn._context import Context

MAX_DEPTH = 32

Layers = Union[Sequence["LayerLike"], Mapping[str, "LayerLike"]]  # noqa: UP007
LayerLike = Union[Layer, Layers]  # noqa: UP007


class Container(JointLayer):
    """A layer whose parts run one after another, or all on its input."""

    _in_series: ClassVar[bool] = False

    def _parts(self) -> list[tuple[str, Layer]]:
        """List each part with the name that prefixes its tensors."""
        raise NotImplementedError


@built_in
@dataclass(frozen=True)
class Sequential(Container):
    """Layers that run in turn. A list numbers them, and a dict names them."""

    layers: Layers

    _in_series = True

    def __post_init__(self) -> None:
        self._settle("layers", _as_layers)

    def __hash__(self) -> int:
        return hash(tuple(sorted(self._parts())))

    def _parts(self) -> list[tuple[str, Layer]]:
        return _named(self.layers)

    def output_shape(self, input_shape: Shape) -> Shape:
        for _, layer in self._parts():
            input_shape = tuple(layer.output_shape(input_shape))
        return input_shape

    def forward(self, ctx: "Context", x: Any) -> Any:
        ctx._kept = []
        for child in ctx._children:
            x = child._forward(x)
            ctx._kept.append(x)
        return x

    def _backward(self, ctx: "Context", dy: Any, param_grads: bool, input_grad: bool) -> Any:
        children = ctx._children
        lowest = next((i for i, child in enumerate(children) if child._learns), len(children))
        i = len(children) - 1
        while i >= (0 if input_grad else lowest):
            if (input_grad or i > lowest) and i and _pools_relu(*children[i - 1 : i + 1]):
                # A maximum is positive exactly where the element that it came from is, so ReLU's
                # mask can be taken from the pooled tensor, which is smaller.
                dy = ctx.backend.relu_grad(ctx._kept[i], dy, out=ctx.empty(dy.shape))
                dy = children[i]._backward(dy, False, True)
                i -= 2
            else:
                dy = children[i]._backward(dy, param_grads, input_grad or i > lowest)
                i -= 1
        return dy


@built_in
@dataclass(frozen=True)
class Residual(Container):
    """``body(x) + shortcut(x)``, or ``body(x) + x`` without a shortcut.

    The body adds no prefix to the names of its tensors, and the shortcut is named ``downsample``.
    """

    body: LayerLike
    shortcut: LayerLike | None = None

    requires = (traits.Add,)

    def __post_init__(self) -> None:
        self._settle("body", as_layer)
        if self.shortcut is not None:
            self._settle("shortcut", as_layer)

    def _parts(self) -> list[tuple[str, Layer]]:
        parts = {"": self.body, "downsample": self.shortcut}
        return [(name, part) for name, part in parts.items() if isinstance(part, Layer)]

    def output_shape(self, input_shape: Shape) -> Shape:
        body, other, *_ = *_branch_shapes(self, input_shape), input_shape
        if body != other:
            beside = "its input has" if self.shortcut is None else "the shortcut gives"
            raise ValueError(
                f"the body gives shape {body} and {beside} {other}; they must be equal"
            )
        return body

    def forward(self, ctx: "Context", x: Any) -> Any:
        return _total(ctx, self._with_identity([c._forward(x) for c in ctx._children], x))

    def _backward(self, ctx: "Context", dy: Any, param_grads: bool, input_grad: bool) -> Any:
        terms = [child._backward(dy, param_grads, input_grad) for child in ctx._children]
        return _total(ctx, self._with_identity(terms, dy)) if input_grad else None

    def _with_identity(self, terms: list[Any], passed: Any) -> list[Any]:
        return [*terms, passed] if self.shortcut is None else terms


@built_in
@dataclass(frozen=True)
class Concat(Container):
    """The outputs of ``branches`` on one input, joined along axis 1. ``[]`` passes the input on."""

    branches: Layers

    requires = (traits.Concat, traits.Add)

    def __post_init__(self) -> None:
        self._settle("branches", _as_layers)
        if not self.branches:
            raise ValueError("Concat: branches is empty, but needs at least one")

    def __hash__(self) -> int:
        return hash(tuple(sorted(self._parts())))

    def _parts(self) -> list[tuple[str, Layer]]:
        return _named(self.branches)

    def output_shape(self, input_shape: Shape) -> Shape:
        shapes = _branch_shapes(self, input_shape)
        if any(not shape or shape[1:] != shapes[0][1:] for shape in shapes):
            raise ValueError(
                f"the branches give shapes {shapes}, but those may differ only in their channels"
            )
        return (sum(shape[0] for shape in shapes), *shapes[0][1:])

    def forward(self, ctx: "Context", x: Any) -> Any:
        parts = tuple(child._forward(x) for child in ctx._children)
        ctx._kept = sizes = tuple(part.shape[1] for part in parts)
        out = ctx.empty((x.shape[0], sum(sizes), *parts[0].shape[2:]))
        return ctx.backend.concat(parts, out=out)

    def _backward(self, ctx: "Context", dy: Any, param_grads: bool, input_grad: bool) -> Any:
        parts = tuple(ctx.empty((dy.shape[0], size, *dy.shape[2:])) for size in ctx._kept)
        ctx.backend.split(dy, ctx._kept, out=parts)
        branches = zip(ctx._children, parts, strict=True)
        terms = [child._backward(part, param_grads, input_grad) for child, part in branches]
        return _total(ctx, terms) if input_grad else None


def as_layer(op: str, name: str, value: Any, depth: int = 0) -> Layer:
    """Return a layer as it is, and a list or a dict of layers as a `Sequential`."""
    if isinstance(value, Layer):
        return value
    return Sequential(_as_layers(op, name, value, depth + 1))


def _as_layers(op: str, name: str, value: Any, depth: int = 0) -> Layers:
    check_depth(op, depth)
    if isinstance(value, Mapping):
        return {
            check_name(op, key): as_layer(op, f"{name}[{key!r}]", item, depth)
            for key, item in value.items()
        }
    if isinstance(value, type) and issubclass(value, Layer):
        raise TypeError(f"{op}: {name} is a class; write {value.__name__}() to make a layer")
    if not isinstance(value, (list, tuple)):
        raise TypeError(
            f"{op}: {name} must be {'a layer, or ' * bool(depth)}a list or a dict of layers, "
            f"not {describe(value)}"
        )
    return tuple(as_layer(op, f"{name}[{i}]", item, depth) for i, item in enumerate(value))


def check_depth(op: str, depth: int) -> None:
    """Refuse nesting that would exhaust the stack."""
    if depth > MAX_DEPTH:
        raise ValueError(f"{op}: layers are nested more than {MAX_DEPTH} deep")


def check_name(op: str, name: Any) -> str:
    """Require a name that can be one part of a tensor's full name."""
    if not isinstance(name, str):
        raise TypeError(f"{op}: a name must be a string, not {describe(name)}")
    if not name or not name.isprintable() or "." in name or "/" in name:
        raise ValueError(
            f"{op}: the name {describe(name)} must be printable, not empty, and without '.' or '/'"
        )
    return name


def _named(layers: Any) -> list[tuple[str, Layer]]:
    items: Iterable[tuple[Any, Layer]]
    items = layers.items() if isinstance(layers, dict) else enumerate(layers)
    return [(str(name), layer) for name, layer in items]


def _branch_shapes(container: Container, input_shape: Shape) -> list[Shape]:
    return [tuple(part.output_shape(input_shape)) for _, part in container._parts()]


def _total(ctx: "Context", terms: list[Any]) -> Any:
    total = ctx._copy(terms[0])
    for term in terms[1:]:
        ctx.backend.add(total, term)
    return total


def _pools_relu(first: "Context", second: "Context") -> bool:
    pool = second._node.layer
    return type(first._node.layer) is ReLU and isinstance(pool, MaxPool) and is_built_in(pool)
