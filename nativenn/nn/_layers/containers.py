"""Layers made of layers. Wherever one takes a layer, a list or a dict stands for a `Sequential`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Union

from nativenn import ops, traits
from nativenn._arguments import Shape, describe
from nativenn._graph.tensor import Tensor
from nativenn.nn._layers.base import Part, TracedLayer, built_in, check_depth
from nativenn.nn._layers.scope import Scope
from nativenn.nn._names import check_name

Layers = Union[Sequence["LayerLike"], Mapping[str, "LayerLike"]]  # noqa: UP007
LayerLike = Union[Part, Layers]  # noqa: UP007


class Container(TracedLayer):
    """A layer whose parts run one after another, or all on its input."""

    _holds_parts = True


class _InOrder(dict[str, Part]):
    """Named layers. Those in another order are another network."""

    def __eq__(self, other: object) -> bool:
        same_order = not isinstance(other, _InOrder) or list(self) == list(other)
        return same_order and super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other


@built_in
@dataclass(frozen=True)
class Sequential(Container):
    """Layers that run in turn. A list numbers them, and a dict names them."""

    layers: Layers

    def __post_init__(self) -> None:
        self._settle("layers", _as_layers)

    def __hash__(self) -> int:
        return hash(tuple(self._parts()))

    def _parts(self) -> list[tuple[str, Part]]:
        return _named(self.layers)

    def output_shape(self, input_shape: Shape) -> Shape:
        for _, layer in self._parts():
            input_shape = tuple(layer.output_shape(input_shape))
        return input_shape

    def _trace(self, scope: Scope, /, *args: Any, **kwargs: Any) -> Any:
        if not scope.children:
            return scope.single(args, kwargs)
        for child in scope.children.values():
            args, kwargs = (child(*args, **kwargs),), {}
        return args[0]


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

    def _parts(self) -> list[tuple[str, Part]]:
        parts = {"": self.body, "downsample": self.shortcut}
        return [(name, part) for name, part in parts.items() if isinstance(part, Part)]

    def output_shape(self, input_shape: Shape) -> Shape:
        return self._joined(*_branch_shapes(self, input_shape), input_shape)

    def _joined(self, body: Shape, other: Shape, *_: Shape) -> Shape:
        if body != other:
            beside = "its input has" if self.shortcut is None else "the shortcut gives"
            raise ValueError(
                f"the body gives shape {body} and {beside} {other}; they must be equal"
            )
        return body

    def _trace(self, scope: Scope, /, *args: Any, **kwargs: Any) -> Any:
        x = scope.single(args, kwargs)
        body, other, *_ = *_branches(scope, x), x
        with scope.fitting(x):
            self._joined(body.shape[1:], other.shape[1:])
        return body + other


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
        return hash(tuple(self._parts()))

    def _parts(self) -> list[tuple[str, Part]]:
        return _named(self.branches)

    def output_shape(self, input_shape: Shape) -> Shape:
        return self._joined(_branch_shapes(self, input_shape))

    def _joined(self, shapes: list[Shape]) -> Shape:
        if any(not shape or shape[1:] != shapes[0][1:] for shape in shapes):
            raise ValueError(
                f"the branches give shapes {shapes}, but those may differ only in their channels"
            )
        return (sum(shape[0] for shape in shapes), *shapes[0][1:])

    def _trace(self, scope: Scope, /, *args: Any, **kwargs: Any) -> Any:
        x = scope.single(args, kwargs)
        parts = _branches(scope, x)
        with scope.fitting(x):
            self._joined([part.shape[1:] for part in parts])
        return ops.concat(parts, axis=1)


def as_layer(op: str, name: str, value: Any, depth: int = 0) -> Part:
    """Return a layer as it is, and a list or a dict of layers as a `Sequential`."""
    if isinstance(value, Part):
        return value
    return Sequential(_as_layers(op, name, value, depth + 1))


def _as_layers(op: str, name: str, value: Any, depth: int = 0) -> Layers:
    check_depth(op, depth)
    if isinstance(value, Mapping):
        return _InOrder(
            (check_name(op, key), as_layer(op, f"{name}[{key!r}]", item, depth))
            for key, item in value.items()
        )
    if isinstance(value, type) and issubclass(value, Part):
        raise TypeError(f"{op}: {name} is a class; write {value.__name__}() to make a layer")
    if not isinstance(value, (list, tuple)):
        raise TypeError(
            f"{op}: {name} must be {'a layer, or ' * bool(depth)}a list or a dict of layers, "
            f"not {describe(value)}"
        )
    return tuple(as_layer(op, f"{name}[{i}]", item, depth) for i, item in enumerate(value))


def _named(layers: Any) -> list[tuple[str, Part]]:
    items: Iterable[tuple[Any, Part]]
    items = layers.items() if isinstance(layers, dict) else enumerate(layers)
    return [(str(name), layer) for name, layer in items]


def _branch_shapes(container: Container, input_shape: Shape) -> list[Shape]:
    return [tuple(part.output_shape(input_shape)) for _, part in container._parts()]


def _branches(scope: Scope, x: Tensor) -> list[Tensor]:
    return [scope.single((child(x),), {}) for child in scope.children.values()]
