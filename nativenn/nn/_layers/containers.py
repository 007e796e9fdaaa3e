"""Layers made of layers. Wherever one takes a layer, a list or a dict stands for a `Sequential`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Union

from nativenn import ops
from nativenn._arguments import describe
from nativenn._graph.tensor import Tensor
from nativenn.nn._layers.base import Part, built_in, check_depth
from nativenn.nn._layers.builtin import BuiltInLayer, scope_of
from nativenn.nn._layers.module import SCOPE, stand_in
from nativenn.nn._layers.scope import Scope
from nativenn.nn._names import check_name

Layers = Union[Sequence["LayerLike"], Mapping[str, "LayerLike"]]  # noqa: UP007
LayerLike = Union[Part, Layers]  # noqa: UP007


class _LayerGroup(BuiltInLayer):
    """A layer whose setting is a list or a dict of layers. It can be indexed and iterated over."""

    def _named_layers(self) -> dict[str, Any]:
        """Return its layers by name. Within `forward`, those are their scopes."""
        scope = vars(self).get(SCOPE)
        layers = vars(self)[self._shadowed[0]]
        items = layers.items() if isinstance(layers, dict) else enumerate(layers)
        if scope is None:
            return {str(name): layer for name, layer in items}
        return {str(name): scope.children[str(name)] for name, _ in items}

    def __getitem__(self, key: int | str) -> Any:
        layers = self._named_layers()
        layer = layers[key] if isinstance(key, str) else list(layers.values())[key]
        return stand_in(layer) if isinstance(layer, Scope) else layer

    def __iter__(self) -> Iterator[Any]:
        for layer in self._named_layers().values():
            yield stand_in(layer) if isinstance(layer, Scope) else layer

    def __len__(self) -> int:
        return len(self._named_layers())

    def __bool__(self) -> bool:
        return True

    def _parts(self) -> list[tuple[str, Part]]:
        return [*self._named_layers().items(), *super()._parts()]

    def _traced_attribute(self, scope: Scope, name: str) -> Any:
        if name not in self._shadowed:
            return super()._traced_attribute(scope, name)
        layers = vars(self)[name]
        return dict(zip(layers, self, strict=True)) if isinstance(layers, dict) else tuple(self)


class _OrderedLayers(dict[str, Part]):
    """Named layers. The same ones in another order are another network."""

    def __eq__(self, other: object) -> bool:
        same_order = not isinstance(other, _OrderedLayers) or list(self) == list(other)
        return same_order and super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self.items()))


@built_in
@dataclass(frozen=True)
class Sequential(_LayerGroup):
    """Layers that run in turn. A list numbers them, and a dict names them."""

    layers: Layers

    _shadowed = ("layers",)

    def __post_init__(self) -> None:
        self._check_setting("layers", _as_layers)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Pass all arguments to the first layer, and each layer's output to the next."""
        scope = scope_of(self)
        if not len(self):
            return scope.one_tensor(*args, **kwargs)
        first, *others = stand_in(scope)
        x = first(*args, **kwargs)
        for layer in others:
            x = layer(x)
        return x


@built_in
@dataclass(frozen=True)
class Concat(_LayerGroup):
    """The outputs of ``branches`` on one input, joined along axis 1. ``[]`` passes the input on."""

    branches: Layers

    _shadowed = ("branches",)

    def __post_init__(self) -> None:
        self._check_setting("branches", _as_layers)
        if not self.branches:
            raise ValueError("Concat: branches is empty, but needs at least one")

    def forward(self, /, *args: Any, **kwargs: Any) -> Tensor:
        """Return the joined outputs for one tensor."""
        scope = scope_of(self)
        x = scope.one_tensor(*args, **kwargs)
        outputs = [scope.one_tensor(branch(x)) for branch in stand_in(scope)]
        shapes = [output.shape[1:] for output in outputs]
        with scope.blaming(x):
            if any(not shape or shape[1:] != shapes[0][1:] for shape in shapes):
                raise ValueError(
                    f"the branches give shapes {shapes}, but those may differ only in their "
                    "channels"
                )
        return ops.concat(outputs, axis=1)


@built_in
@dataclass(frozen=True)
class Residual(BuiltInLayer):
    """``body(x) + shortcut(x)``, or ``body(x) + x`` without a shortcut.

    The body adds no prefix to the names of its tensors, and the shortcut is named ``downsample``.
    """

    body: LayerLike
    shortcut: LayerLike | None = None

    _shadowed = ("body", "shortcut")

    def __post_init__(self) -> None:
        self._check_setting("body", as_layer)
        if self.shortcut is not None:
            self._check_setting("shortcut", as_layer)

    def forward(self, /, *args: Any, **kwargs: Any) -> Tensor:
        """Return the sum for one tensor."""
        scope = scope_of(self)
        x = scope.one_tensor(*args, **kwargs)
        body = scope.one_tensor(scope.children[""](x))
        if vars(self)["shortcut"] is None:
            other, origin = x, "its input has"
        else:
            other, origin = scope.one_tensor(scope.children["downsample"](x)), "the shortcut gives"
        with scope.blaming(x):
            if body.shape[1:] != other.shape[1:]:
                raise ValueError(
                    f"the body gives shape {body.shape[1:]} and {origin} {other.shape[1:]}; they "
                    "must be equal"
                )
        return body + other

    def _parts(self) -> list[tuple[str, Part]]:
        branches = {"": self.body, "downsample": self.shortcut}
        own = [(name, part) for name, part in branches.items() if isinstance(part, Part)]
        return own + super()._parts()

    def _traced_attribute(self, scope: Scope, name: str) -> Any:
        if name == "shortcut" and vars(self)["shortcut"] is None:
            return None
        if name in self._shadowed:
            return stand_in(scope.children["" if name == "body" else "downsample"])
        if name in scope.children:
            return super()._traced_attribute(scope, name)
        # The body adds no prefix, so its tensors and layers are found here too.
        return getattr(self.body, name)


def as_layer(op: str, name: str, value: Any, depth: int = 0) -> Part:
    """Return a layer as it is, and a list or a dict of layers as a `Sequential`."""
    if isinstance(value, Part):
        return value
    return Sequential(_as_layers(op, name, value, depth + 1))


def _as_layers(op: str, name: str, value: Any, depth: int = 0) -> Layers:
    check_depth(op, depth)
    if isinstance(value, Mapping):
        return _OrderedLayers(
            (check_name(op, key), as_layer(op, f"{name}[{key!r}]", item, depth))
            for key, item in value.items()
        )
    if isinstance(value, type) and issubclass(value, Part):
        raise TypeError(f"{op}: {name} is a class; write {value.__name__}() to make a layer")
    if not isinstance(value, (list, tuple)):
        expected = "a list or a dict of layers"
        if depth:
            expected = f"a layer, or {expected}"
        raise TypeError(f"{op}: {name} must be {expected}, not {describe(value)}")
    return tuple(as_layer(op, f"{name}[{i}]", item, depth) for i, item in enumerate(value))
