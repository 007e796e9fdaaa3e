"""`Module`: layers and parameters joined by a `forward` that is traced.

A module holds no tensors, and may stand at several places of a model. So `forward` runs on a
stand-in: a copy for one place and one trace, whose attributes are that place's tensors and layers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from nativenn._arguments import FLOAT32, INT64, Shape, real_array, shape_of, storage_type
from nativenn._dispatch.registry import get_backend
from nativenn._graph.tensor import Spec
from nativenn._graph.trace import current, tracing
from nativenn._graph.trees import flatten
from nativenn._graph.watching import watch
from nativenn.nn._layers.base import BUILT_IN, Part, check_depth, is_library_class
from nativenn.nn._layers.context import Declared, seeded
from nativenn.nn._layers.mutation import state_error
from nativenn.nn._layers.scope import Scope, Tracer
from nativenn.nn._layers.tree import layer_tree
from nativenn.nn._names import check_name, join

_Module = TypeVar("_Module", bound="Module")

# Our entries in a module's `vars`. They are no identifiers, so no attribute can clash with them.
ARGUMENTS, SEALED, SCOPE = "(arguments)", "(sealed)", "(scope)"


@dataclass(frozen=True, eq=False)
class _ModuleTensor:
    shape: int | Shape
    fill: Any = 0.0

    def __post_init__(self) -> None:
        op = type(self).__name__
        shape = shape_of(op, "shape", self.shape)
        object.__setattr__(self, "shape", shape)
        if not callable(self.fill):
            given = real_array(f"{op}: fill", self.fill).shape
            if not broadcasts_to(given, shape):
                raise ValueError(f"{op}: fill has shape {given}, which does not fit {shape}")


@dataclass(frozen=True, eq=False)
class Parameter(_ModuleTensor):
    """A trained tensor of a module. ``fill`` is a number, an array or a function of the shape."""


@dataclass(frozen=True, eq=False)
class Buffer(_ModuleTensor):
    """A module's tensor that is saved but does not learn. `forward` may assign to it in training.

    It holds int64 if ``dtype`` is an integer type, and else the model's floats.
    """

    dtype: DTypeLike | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        is_integer = self.dtype is not None and storage_type("Buffer", self.dtype).kind != "f"
        object.__setattr__(self, "dtype", INT64.name if is_integer else None)


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    """Say whether an array of ``shape`` can stand for one of the shape ``target``."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(n in (length, 1) for n, length in pairs)


class Module(Part):
    """A network that `forward` defines with `nativenn.ops`. Its gradients follow from that.

    Layers, modules, `Parameter`s and `Buffer`s go in attributes, alone or in lists and dicts, which
    name their tensors. Calling an attribute twice shares its weights, and two attributes never
    share. A module owns no tensors. It cannot change in `forward`, but for its buffers, or once a
    model has been built from it.
    """

    training: bool = False
    """In `forward`, whether the pass is one of training."""

    def __new__(cls: type[_Module], *args: Any, **kwargs: Any) -> _Module:
        module = super().__new__(cls, *args, **kwargs)
        if BUILT_IN.get(cls.__name__) is not cls:
            vars(module)[ARGUMENTS] = _map_leaves((args, kwargs), lambda name, leaf: leaf)
        return module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Return a tensor, or a tuple or a dict of them."""
        raise NotImplementedError(f"{type(self).__name__} does not define forward")

    def output_shape(self, input_shape: Shape) -> Shape:
        """Return the shape that `forward` makes of one sample of floats."""
        return traced_output_shape(self, Spec((2, *input_shape), FLOAT32))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Apply it, within another module's `forward`."""
        scope = vars(self).get(SCOPE)
        return super().__call__(*args, **kwargs) if scope is None else scope(*args, **kwargs)

    def __repr__(self) -> str:
        args, kwargs = vars(self)[ARGUMENTS]
        given = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
        return f"{type(self).__name__}({', '.join(given)})"

    def __setattr__(self, name: str, value: Any) -> None:
        scope = vars(self).get(SCOPE)
        if scope is not None and name in scope.info.buffers:
            scope.assign(name, value)
            return
        _check_may_change(self, name, "sets")
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        _check_may_change(self, name, "deletes")
        super().__delattr__(name)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != SEALED}

    def _member_attributes(self) -> dict[str, Any]:
        """Return the attributes that hold layers or parameters, alone or in lists and dicts."""
        return {name: value for name, value in attributes(self).items() if _holds_members(value)}

    def _parts(self) -> list[tuple[str, Part]]:
        members: dict[str, Part | _ModuleTensor] = {}

        def collect(name: str, leaf: object) -> None:
            if isinstance(leaf, (Part, _ModuleTensor)):
                if name in members:
                    raise ValueError(f"{type(self).__name__}: two attributes are named {name!r}")
                for key in name.split("."):
                    check_name(type(self).__name__, key)
                members[name] = leaf

        _map_leaves(self._member_attributes(), collect)
        return [(name, member) for name, member in members.items() if isinstance(member, Part)]

    def _trace(self, scope: Scope, /, *args: Any, **kwargs: Any) -> Any:
        return stand_in(scope).forward(*args, **kwargs)


def _check_may_change(module: Module, name: str, change: str) -> None:
    if SCOPE in vars(module):
        raise state_error(vars(module)[SCOPE].info.label, name, change)
    if SEALED in vars(module):
        raise AttributeError(
            f"{type(module).__name__}: cannot set {name!r}, since a model has traced this module "
            "and would not see the change; make a new module, or pass the value as an input"
        )


def traced_output_shape(module: Module, batch: Spec) -> Shape:
    """Return the shape of one sample of what a module makes of such a batch."""
    root = layer_tree(module)
    with tracing(FLOAT32, get_backend("numpy")) as trace:
        tracer = Tracer(rng=seeded(0))
        Scope(tracer, root)(trace.input(("x", 0), batch))
    shape: Shape = root.output_shape
    return shape


def attributes(module: Module) -> dict[str, Any]:
    """Return a module's attributes, with those of its class that hold layers or parameters."""
    found: dict[str, Any] = {}
    for cls in reversed(type(module).__mro__[:-1]):
        if not is_library_class(cls):
            found.update(vars(cls))
    shared = {name: value for name, value in found.items() if _holds_members(value)}
    own = {name: value for name, value in vars(module).items() if not name.startswith("(")}
    return shared | own


def _holds_members(value: object) -> bool:
    return any(isinstance(leaf, (Part, _ModuleTensor)) for leaf in flatten(value)[0])


def _map_leaves(
    value: Any, change: Callable[[str, Any], Any], name: str = "", depth: int = 0
) -> Any:
    """Copy nested tuples, lists and dicts, with ``change(dotted name, leaf)`` for each leaf."""
    if not isinstance(value, (tuple, list, dict)):
        return change(name, value)
    check_depth("Module", depth)
    keyed = value if isinstance(value, dict) else dict(enumerate(value))
    items = [_map_leaves(v, change, join(name, str(key)), depth + 1) for key, v in keyed.items()]
    if isinstance(value, dict):
        return dict(zip(value, items, strict=True))
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def stand_in(scope: Scope) -> Any:
    """Return what represents the layer of a scope within `forward`."""
    if scope.stand_in is None:
        layer = scope.info.layer
        if isinstance(layer, Module):
            scope.stand_in = _module_stand_in(scope, layer)
        else:
            scope.stand_in = _LayerStandIn(scope)
    return scope.stand_in


def _module_stand_in(scope: Scope, module: Module) -> Module:
    def replace_member(name: str, leaf: Any) -> Any:
        if isinstance(leaf, Parameter):
            return scope.parameter(name, shape_of("Parameter", "shape", leaf.shape), leaf.fill)
        if isinstance(leaf, Buffer):
            shape, dtype = shape_of("Buffer", "shape", leaf.shape), leaf.dtype or current().dtype
            return scope.buffer(name, Declared(shape, np.dtype(dtype), leaf.fill))
        if not isinstance(leaf, Part):
            return leaf
        if name not in scope.children:
            raise ValueError(f"{scope.info.label}: {name!r} was added after the model was built")
        return stand_in(scope.children[name])

    copy = object.__new__(type(module))
    members = {
        name: _map_leaves(value, replace_member, name)
        for name, value in module._member_attributes().items()
    }
    vars(copy).update({**vars(module), **members, SCOPE: scope, "training": scope.training})
    assignable = members.keys() & scope.info.buffers
    for name in assignable:
        scope.tracer.attributes[scope.info.qualify(name)] = vars(copy), name
    if not is_library_class(type(module)):
        watch(module.forward)
        # A method that an attribute or a closure holds is bound to the module, and not to the copy.
        scope.tracer.mutations.add(scope.info.label, module)
        scope.tracer.mutations.add(scope.info.label, copy, assignable)
    return copy


def missing_attribute(scope: Scope, name: str) -> AttributeError:
    """Return the error for a name that is no setting or tensor of a layer."""
    message = f"{scope.info.label} has no {name!r}"
    if scope.info.sizes is None:
        message += "; a layer's tensors can be read once it has been called"
    return AttributeError(message)


class _LayerStandIn:
    """A custom layer within `forward`: callable, with its tensors and settings as attributes."""

    _scope: Scope

    def __init__(self, scope: Scope) -> None:
        vars(self)["_scope"] = scope

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._scope(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        found = self._scope.tensor(name)
        if found is not None:
            return found
        if not hasattr(self._scope.info.layer, name):
            raise missing_attribute(self._scope, name)
        return getattr(self._scope.info.layer, name)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise state_error(self._scope.info.label, name, "sets")
