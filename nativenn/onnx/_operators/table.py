"""The table of operators. An operator is a function, whose signature declares all the rest.

Its inputs come by position, and its attributes by keyword. A `Literal` lists the values of an
attribute that work, and any other value or attribute is refused when a model loads.
"""

import inspect
import math
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, get_args, get_origin

import numpy as np

from nativenn._arguments import broadcast_shape
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import operation
from nativenn.onnx._operators.length_arrays import LengthArray, entries_of
from nativenn.ops._base import numpy

Value = Any
"""A tensor. An operator that runs ``on_arrays`` gets small known values as arrays."""
Known = Annotated[Any, "known"]
"""An array, since its values decide a shape. If it holds free lengths, it is a `LengthArray`."""
Unconverted = Annotated[Any, "unconverted"]
"""A tensor, an array or a `LengthArray`, whichever the value is."""
Outline = Annotated[Any, "outline"]
"""A value of which only the shape and the type are read."""
Weight = Annotated[Any, "weight"]
"""A tensor. If the file holds it, it is a parameter."""
Statistic = Annotated[Any, "statistic"]
"""A tensor. If the file holds it, it is saved as a parameter is, and not trained."""
Frozen = Annotated[Any, "constant"]
"""A tensor. If the file holds it, it is a constant and no parameter, as a quantiser's scale is."""
Omissible = Annotated[Any, "omissible"]
"""A tensor or ``None``, though inputs that are needed follow it."""
Flag = Literal[0, 1]
AnyType = Literal[0, 1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13]
"""The code of one of NumPy's own types, or 0 for that of an input."""
Ints = tuple[int, ...]

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Operator(NamedTuple):
    """A row of the table."""

    function: Callable[..., Any]
    roles: tuple[str, ...]
    """The annotation of each input, such as ``"known"`` or ``"weight"``."""
    least: int
    """How many inputs it needs."""
    variadic: bool
    attributes: dict[str, tuple[Any, ...]]
    """The values that work for each attribute, or none where all do."""
    required: tuple[str, ...]
    results: float
    """How many outputs it can give. An iterator computes only those that the node names."""
    on_arrays: bool
    """Whether it runs at once on small known values, which it then gets as arrays."""
    limit: str
    """What it refuses only once it runs, as the manual's table words it."""
    other_role: str
    """The annotation of the inputs that follow, if it is variadic."""

    def role_of(self, place: int) -> str:
        """Return the annotation of an input."""
        return self.roles[place] if place < len(self.roles) else self.other_role


OPERATORS: dict[str, Operator] = {}


def define(
    name: str, function: _Function, *, results: float = 1, on_arrays: bool = False, limit: str = ""
) -> _Function:
    """Add a row to the table."""
    found = inspect.signature(function).parameters.values()
    inputs = [p for p in found if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    attributes = [p for p in found if p.kind == p.KEYWORD_ONLY]
    OPERATORS[name] = Operator(
        function,
        roles=tuple(map(_role, inputs)),
        least=sum(p.default is p.empty for p in inputs),
        variadic=any(p.kind == p.VAR_POSITIONAL for p in found),
        attributes={p.name: _choices(p.annotation) for p in attributes},
        required=tuple(p.name for p in attributes if p.default is p.empty),
        results=results,
        on_arrays=on_arrays,
        limit=limit,
        other_role="".join(_role(p) for p in found if p.kind == p.VAR_POSITIONAL),
    )
    return function


def _role(parameter: inspect.Parameter) -> str:
    return str(getattr(parameter.annotation, "__metadata__", [""])[0])


def _choices(annotation: Any) -> tuple[Any, ...]:
    if get_origin(annotation) is tuple:
        annotation = get_args(annotation)[0]
    return get_args(annotation) if get_origin(annotation) is Literal else ()


def operator(*, domain: str = "", **facts: Any) -> Callable[[_Function], _Function]:
    """Define the operator that has the function's name, after its domain's prefix."""
    return lambda function: define(domain + function.__name__, function, **facts)


def are_arrays(*values: Value) -> bool:
    """Say whether all of the values are NumPy's."""
    return not any(type(value) in (Tensor, LengthArray) for value in values)


def on_host(function: Any, *operands: Value, spec: Spec, options: Any = ()) -> Any:
    """Let NumPy compute ``function(*operands, *options)``."""
    if are_arrays(*operands):
        return function(*operands, *options)
    return numpy(*operands, function=function, spec=spec, options=options)


def map_on_host(function: Any, *operands: Value, options: Any = ()) -> Any:
    """As `on_host`, for a function that works element by element and keeps the first type."""
    if are_arrays(*operands):
        return function(*operands, *options)
    return _map_on_host(*operands, function=function, options=options)


@operation()
def _map_on_host(*operands: Tensor, function: Any, options: Any) -> Spec:
    return Spec(broadcast_shape("its inputs", *(t.shape for t in operands)), operands[0].dtype)


_map_on_host.on_host(lambda *arrays, function, options: function(*arrays, *options))


def is_float(x: Value) -> bool:
    """Say whether a value holds floats."""
    return bool(x.dtype.kind == "f")


def integers(array: Any) -> list[int]:
    """Return the entries of a known value, which lists lengths or axes."""
    if array.dtype.kind not in "iu" or array.size > 2**16:
        raise ValueError(f"it needs a few integers, but has {array.dtype} of shape {array.shape}")
    return entries_of(array)


def as_matrix(x: Value, axis: int) -> Any:
    """Return ``x`` with the axes before ``axis`` as one, and the others as one."""
    return x.reshape((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def along(axis: int, x: Value, part: Any) -> Any:
    """Return ``x`` at a subscript of one axis."""
    return x[(slice(None),) * axis + (part,)]


def lowest(dtype: np.dtype[Any]) -> Any:
    """Return the value that no other of its type is below."""
    if dtype.kind in "iu":
        return np.array(np.iinfo(dtype).min, dtype)
    return np.array(-np.inf if dtype.kind == "f" else False, dtype)


def reversed_order(x: Value) -> Any:
    """Return values that sort the other way round."""
    return -x if is_float(x) else ~x
