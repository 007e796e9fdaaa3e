"""What the built-in layers share. They are modules whose tensors' shapes follow from the input."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, cast

from nativenn._arguments import INT64, Shape
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import current
from nativenn.nn._layers.base import calling_scope, is_library_class
from nativenn.nn._layers.context import InitContext
from nativenn.nn._layers.module import (
    SCOPE,
    Module,
    Parameter,
    missing_attribute,
    stand_in,
    traced_output_shape,
)
from nativenn.nn._layers.scope import Scope

_Forward = TypeVar("_Forward", bound=Callable[..., Any])

_LAYER_METHODS = ("init", "backward_input", "backward_params", "output_shape")
_UPGRADE = (
    "Built-in layers are modules: write forward(self, x) with super().forward(x) and nativenn.ops, "
    "put further tensors in attributes as nn.Parameter, and delete init, output_shape and the "
    "backward methods. For a backward pass of your own, subclass nn.Layer"
)

# Reading another name, as `hasattr` may, must not decide the shapes of a layer's tensors.
_TENSOR_PREFIXES = ("weight", "bias", "running_", "num_batches_", "in_proj_", "q_", "k_", "v_")


@dataclass(frozen=True)
class BuiltInLayer(Module):
    """A frozen dataclass of settings. Within `forward`, its tensors and layers are attributes."""

    _keeps_integers: ClassVar[bool] = False
    """Whether it takes integers as they are. Other layers convert them to the model's type."""
    _shadowed: ClassVar[tuple[str, ...]] = ()
    """The settings whose names mean a tensor or layers within `forward`, such as ``bias``."""

    if TYPE_CHECKING:

        @property
        def weight(self) -> Tensor: ...

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if is_library_class(cls):
            return
        _refuse_layer_methods(cls)
        if "__init__" in vars(cls):
            # The fields no longer describe such a layer, so it prints and compares as a module.
            for name in {"__repr__", "__eq__", "__hash__"} - vars(cls).keys():
                setattr(cls, name, getattr(Module, name))

    def __getattribute__(self, name: str) -> Any:
        scope = object.__getattribute__(self, "__dict__").get(SCOPE)
        if scope is None:
            return object.__getattribute__(self, name)
        if name in type(self)._shadowed:
            return self._traced_attribute(scope, name)
        try:
            return object.__getattribute__(self, name)
        except AttributeError:
            if hasattr(type(self), name):  # It comes from within a property.
                raise
        return self._traced_attribute(scope, name)

    def output_shape(self, input_shape: Shape) -> Shape:
        """Return the shape that it makes of one sample."""
        try:
            return super().output_shape(input_shape)
        except TypeError:  # An embedding takes no floats.
            return traced_output_shape(self, Spec((2, *input_shape), INT64))

    def _input_sizes(self, sample: Shape) -> Shape:
        """Return the lengths of a sample that its tensors' shapes follow, or refuse the sample."""
        return ()

    def _traced_attribute(self, scope: Scope, name: str) -> Any:
        """Return a tensor or a layer within this one. An absent weight or bias is ``None``."""
        if name in scope.children:
            return stand_in(scope.children[name])
        x = scope.input
        if x is not None and x is not scope.declared_for and name.startswith(_TENSOR_PREFIXES):
            scope.declare(self._input_sizes(x.shape[1:]))
        found = scope.tensor(name)
        is_optional = name in ("weight", "bias") and scope.info.sizes is not None
        if found is None and not is_optional:
            raise missing_attribute(scope, name)
        return found

    def _member_attributes(self) -> dict[str, Any]:
        if is_library_class(type(self)):
            return {}
        members = super()._member_attributes()
        for name in self._shadowed:
            members.pop(name, None)
        # The instance's setting hides a parameter of that name in its class.
        bias = getattr(type(self), "bias", None)
        return members | {"bias": bias} if isinstance(bias, Parameter) else members

    def _trace(self, scope: Scope, /, *args: Any, **kwargs: Any) -> Any:
        forward = stand_in(scope).forward
        if not is_library_class(type(self)):
            if not hasattr(forward, "__wrapped__"):  # An inherited one checks its own arguments.
                _check_arguments(scope, forward, args, kwargs, f". {_UPGRADE}")
            # A subclass may read the tensors without calling the inherited `forward`.
            first = next(iter((*args, *kwargs.values())), None)
            scope.input = first if isinstance(first, Tensor) else None
        return forward(*args, **kwargs)

    def _check_setting(self, name: str, check: Callable[..., Any], *rules: Any) -> None:
        """Check a setting with ``check(op, name, value, *rules)``, and store what that returns."""
        value = check(type(self).__name__, name, getattr(self, name), *rules)
        object.__setattr__(self, name, value)


def _refuse_layer_methods(cls: type[BuiltInLayer]) -> None:
    methods = [
        name
        for name in _LAYER_METHODS
        if callable(getattr(cls, name, None))
        and getattr(cls, name) is not getattr(BuiltInLayer, name, None)
    ]
    if list(inspect.signature(cls.forward).parameters)[1:2] in (["ctx"], ["_ctx"]):
        methods.insert(0, "forward(ctx, x)")
    if methods:
        raise TypeError(
            f"{cls.__name__} defines {', '.join(methods)}, as an nn.Layer would. {_UPGRADE}"
        )


def _check_arguments(
    scope: Scope, forward: Callable[..., Any], args: Any, kwargs: Any, hint: str = ""
) -> None:
    """Refuse a call that ``forward`` does not take, with the layer's name and its signature."""
    signature = inspect.signature(forward)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        plain = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        raise TypeError(
            f"{scope.info.label} is called as {inspect.Signature(plain)}: {error}{hint}"
        ) from None


def scope_of(layer: BuiltInLayer) -> Scope:
    """Return the scope of a layer that is running. One that is no attribute gets a new scope."""
    scope: Scope = vars(layer).get(SCOPE) or calling_scope(layer).inline(layer)
    return scope


def checks_input(forward: _Forward) -> _Forward:
    """Give a built-in `forward` a batch in the model's type, and name the layer in its errors.

    That batch becomes the scope's `input`, for which reading a tensor declares the layer's tensors.
    """
    takes_one = forward.__code__.co_argcount + forward.__code__.co_kwonlyargcount == 2
    input_name = forward.__code__.co_varnames[1]

    @wraps(forward)
    def checked(self: BuiltInLayer, /, *args: Any, **kwargs: Any) -> Any:
        scope = scope_of(self)
        if current().scope is not scope:  # The caller has named the method, as in `a.forward(x)`.
            with scope.entered():
                return checked(stand_in(scope), *args, **kwargs)
        method = partial(forward, self)
        if not args and input_name in kwargs:
            args = (kwargs.pop(input_name),)
        if takes_one:
            x = scope.one_tensor(*args, **kwargs)
        else:
            _check_arguments(scope, method, args, kwargs)
            x = scope.one_tensor(args[0])
        with scope.blaming(x):
            if not x.ndim:
                raise ValueError("it needs a batch axis")
            scope.input = x if type(self)._keeps_integers else scope.floats(x)
            return method(scope.input, *args[1:], **kwargs)

    return cast(_Forward, checked)


def last_length(sample: Shape) -> int:
    """Return the number of features of a sample, which lie along its last axis."""
    if not sample:
        raise ValueError("it needs an axis of features after the batch axis")
    return sample[-1]


def sequence_width(sample: Shape) -> int:
    """Return the number of features of a sample that must be a sequence."""
    if len(sample) != 2:
        raise ValueError("it needs (T, C) after the batch axis")
    return sample[1]


def add_weights(ctx: InitContext, shape: Shape, biases: int | None) -> None:
    """Declare a weight and its bias, uniform within ``1 / sqrt(fan_in)`` as in PyTorch."""
    bound = 1 / math.sqrt(math.prod(shape[1:]))
    draw = partial(ctx.rng.uniform, -bound, bound)
    ctx.add_param("weight", shape, draw)
    if biases is not None:
        ctx.add_param("bias", (biases,), draw)
