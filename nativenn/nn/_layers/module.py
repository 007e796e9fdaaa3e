"""`Module`: layers and parameters joined by a `forward` that is traced."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from nativenn._arguments import FLOAT32, Shape, real_array, shape_of
from nativenn._dispatch.registry import get_backend
from nativenn._graph.tensor import Spec
from nativenn._graph.trace import tracing
from nativenn._graph.trees import flatten
from nativenn.nn._layers.base import Part, check_depth
from nativenn.nn._layers.context import InitContext
from nativenn.nn._layers.scope import Scope, Tracer
from nativenn.nn._layers.tree import lay_out
from nativenn.nn._names import check_name, join

_Module = TypeVar("_Module", bound="Module")

# Our entries in a module's `vars`. No attribute has such a name, so a subclass keeps all to itself.
ARGUMENTS, SEALED, _SCOPE = "(arguments)", "(sealed)", "(scope)"


@dataclass(frozen=True, eq=False)
class Parameter:
    """A trained tensor of a module. ``fill`` is a number, an array or a function of the shape."""

    shape: int | Shape
    fill: Any = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", shape := shape_of("Parameter", "shape", self.shape))
        if not callable(self.fill):
            given = real_array("Parameter: fill", self.fill).shape
            pairs = zip(reversed(given), reversed(shape), strict=False)
            if len(given) > len(shape) or any(n not in (1, length) for n, length in pairs):
                raise ValueError(f"Parameter: fill has shape {given}, which does not fit {shape}")


class Module(Part):
    """A network that `forward` defines with `nativenn.ops`. Its gradients follow from that.

    Layers, modules and `Parameter`s go in attributes, alone or in lists and dicts, which name their
    tensors. Calling an attribute twice shares its weights, and two attributes never share. Like a
    layer, a module owns no tensors, and it cannot change once a model has been built from it.
    """

    training: bool = False
    """In `forward`, whether the pass is one of training."""

    def __new__(cls: type[_Module], *args: Any, **kwargs: Any) -> _Module:
        module = super().__new__(cls)
        vars(module)[ARGUMENTS] = _replaced((args, kwargs), lambda name, leaf: leaf)
        return module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Return a tensor, or a tuple or a dict of them."""
        raise NotImplementedError(f"{type(self).__name__} does not define forward")

    def output_shape(self, input_shape: Shape) -> Shape:
        """Return the shape that `forward` makes of one sample of floats."""
        root = lay_out(self)
        with tracing(FLOAT32, get_backend("numpy")) as trace:
            tracer = Tracer(rng=np.random.default_rng(0))
            Scope(tracer, root)(trace.input(("x", 0), Spec((2, *input_shape), FLOAT32)))
        shape: Shape = root.output_shape
        return shape

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Apply it, within another module's `forward`."""
        return vars(self).get(_SCOPE, super().__call__)(*args, **kwargs)

    def __repr__(self) -> str:
        args, kwargs = vars(self)[ARGUMENTS]
        given = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
        return f"{type(self).__name__}({', '.join(given)})"

    def __setattr__(self, name: str, value: Any) -> None:
        if SEALED in vars(self):
            raise AttributeError(
                f"{type(self).__name__}: cannot set {name!r}, since a model has traced this module "
                "and would not see the change; make a new module, or pass the value as an input"
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != SEALED}

    def _members(self, kind: type) -> dict[str, Any]:
        found: dict[str, Any] = {}

        def note(name: str, leaf: Any) -> None:
            if isinstance(leaf, kind):
                if name in found:
                    raise ValueError(f"{type(self).__name__}: two attributes are named {name!r}")
                for key in name.split("."):
                    check_name(type(self).__name__, key)
                found[name] = leaf

        _replaced({k: v for k, v in attributes(self).items() if _holds_members(v)}, note)
        return found

    def _parts(self) -> list[tuple[str, Part]]:
        return list(self._members(Part).items())

    def _declare(self, ctx: InitContext, input_shape: Shape | None) -> None:
        for name, parameter in self._members(Parameter).items():
            ctx.add_param(name, parameter.shape, parameter.fill)

    def _trace(self, scope: Scope, /, *args: Any, **kwargs: Any) -> Any:
        return _bound(scope).forward(*args, **kwargs)


def attributes(module: Module) -> dict[str, Any]:
    """Return a module's attributes, with those of its class that hold layers or parameters."""
    shared = {name: v for cls in reversed(type(module).__mro__) for name, v in vars(cls).items()}
    own = {name: value for name, value in vars(module).items() if not name.startswith("(")}
    return {name: value for name, value in shared.items() if _holds_members(value)} | own


def _holds_members(value: Any) -> bool:
    return any(isinstance(leaf, (Part, Parameter)) for leaf in flatten(value)[0])


def _replaced(value: Any, change: Callable[[str, Any], Any], name: str = "", depth: int = 0) -> Any:
    """Copy nested tuples, lists and dicts, with ``change(dotted name, leaf)`` for each leaf."""
    if not isinstance(value, (tuple, list, dict)):
        return change(name, value)
    check_depth("Module", depth)
    keyed = value if isinstance(value, dict) else dict(enumerate(value))
    items = [_replaced(v, change, join(name, str(key)), depth + 1) for key, v in keyed.items()]
    if isinstance(value, dict):
        return dict(zip(value, items, strict=True))
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def _bound(scope: Scope) -> Any:
    """Return what stands for a layer or a module within `forward`.

    For a module that is a copy, in which each attribute is the part or the tensor of that name.
    """
    module = scope.info.layer
    if not isinstance(module, Module):
        return _BoundLayer(scope)

    def bind(name: str, leaf: Any) -> Any:
        if isinstance(leaf, Parameter):
            return scope.tensor(name)
        if isinstance(leaf, Part) and name not in scope.children:
            raise ValueError(f"{scope.info.label}: {name!r} was added after the model was built")
        return _bound(scope.children[name]) if isinstance(leaf, Part) else leaf

    if scope.bound is None:
        scope.declare()
        scope.bound = object.__new__(type(module))
        found = {
            name: _replaced(value, bind, name) if _holds_members(value) else value
            for name, value in attributes(module).items()
        }
        ours = {ARGUMENTS: vars(module)[ARGUMENTS], _SCOPE: scope, "training": scope.training}
        vars(scope.bound).update(found | ours)
    return scope.bound


class _BoundLayer:
    """A layer within `forward`: callable, with its tensors, parts and settings as attributes."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._scope(*args, **kwargs)

    def __getitem__(self, key: int | str) -> Any:
        children = self._scope.children
        return _bound(children[key] if isinstance(key, str) else list(children.values())[key])

    def __len__(self) -> int:
        return len(self._scope.children)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        scope, info = self._scope, self._scope.info
        for owner in filter(None, (scope, scope.children.get(""))):  # that part adds no prefix
            if (found := owner.tensor(name)) is not None:
                return found
        if name in scope.children:
            return self[name]
        # The setting `bias` must not be taken for the tensor.
        if name != "bias" and hasattr(info.layer, name):
            return getattr(info.layer, name)
        if info.declared and name == "bias":
            return None
        hint = "" if info.declared else "; a layer's tensors can be read once it has been called"
        raise AttributeError(f"{info.label} has no {name!r}{hint}")
