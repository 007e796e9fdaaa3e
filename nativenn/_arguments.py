"""Checks of the arguments that are not tensors. ``op`` names the caller in each message."""

import math
import numbers
import operator
import sys
from collections.abc import Collection, Sequence
from functools import update_wrapper
from types import FunctionType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nativenn._lengths import Length, larger, present
from nativenn._lengths.sameness import same

Shape = tuple[int, ...]

FLOAT32, FLOAT64, INT64 = np.dtype("float32"), np.dtype("float64"), np.dtype("int64")
FLOATS = (FLOAT32, FLOAT64)

MAX_AXES = 32
MAX_ENTRIES = 2**20
# With eight bytes an element, every byte offset still fits a signed 64-bit integer.
MAX_ELEMENTS = sys.maxsize // 8


def integer(op: str, name: str, value: Any, low: int = 0, high: int = MAX_ELEMENTS) -> int:
    """Return ``value`` as an ``int`` from ``low`` to ``high``. A `Length` stays one."""
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{op}: {name} must be an integer, not {describe(value)}")
        if not isinstance(value, Length):
            value = int(operator.index(value))
    if not low <= value <= high:
        rule = f"at least {low}" if value < low else f"at most {high}"
        raise ValueError(f"{op}: {name} is {_digits(value)}, but must be {rule}")
    return value  # type: ignore[no-any-return]


def real(op: str, name: str, value: Any) -> float:
    """Return ``value`` as a Python ``float``, which never widens float32. A `Length` stays free."""
    if type(value) is float:
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{op}: {name} must be a real number, not {describe(value)}")
    if isinstance(value, Length):
        return value * 1.0
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{op}: {name} is too large for a float") from None


def non_negative(op: str, name: str, value: Any, below: float = math.inf) -> float:
    """Return ``value`` as a ``float`` in ``[0, below)``."""
    number = real(op, name, value)
    if not 0 <= number < below:
        rule = "finite" if below == math.inf else f"less than {below:g}"
        raise ValueError(f"{op}: {name} is {number}, but must be at least 0 and {rule}")
    return number


def probability(op: str, name: str, value: Any) -> float:
    """Return ``value`` as a ``float`` from 0 to 1."""
    number = real(op, name, value)
    if not 0 <= number <= 1:
        raise ValueError(f"{op}: {name} is {number}, but must be from 0 to 1")
    return number


def require_functions(op: str, **functions: object) -> None:
    """Require each of these arguments to be callable."""
    for name, f in functions.items():
        if not callable(f):
            raise TypeError(f"{op}: {name} must be a function, not {describe(f)}")


def seed_of(op: str, value: Any) -> int:
    """Return ``value`` as a seed of 64 bits."""
    return integer(op, "seed", value, 0, 2**64 - 1)


def flag(op: str, name: str, value: Any) -> bool:
    """Return ``value`` as a ``bool``."""
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{op}: {name} must be True or False, not {describe(value)}")
    return bool(value)


def choice(op: str, name: str, value: Any, options: Collection[str | None]) -> None:
    """Refuse a ``value`` that is not among ``options``."""
    named = value is None or isinstance(value, str)
    if not (named and value in options):
        raise (ValueError if named else TypeError)(
            f"{op}: {name} is {describe(value)}, but must be one of {', '.join(map(repr, options))}"
        )


def is_sequence(value: Any) -> bool:
    """Say whether ``value`` lists several things, as a tuple, a list or an array does."""
    if isinstance(value, (tuple, list)):
        return True
    # A range or a broadcast array can claim more entries than could ever be walked through.
    lazy = isinstance(value, range) or (isinstance(value, np.ndarray) and value.ndim > 0)
    return lazy and len(value[: MAX_ENTRIES + 1]) <= MAX_ENTRIES


def sequence(op: str, name: str, value: Any, length: int) -> Sequence[Any]:
    """Return ``value``, which must have ``length`` entries."""
    if not is_sequence(value):
        raise TypeError(f"{op}: {name} must be a sequence of {length}, not {describe(value)}")
    if len(value) != length:
        raise ValueError(f"{op}: {name} has {len(value)} entries, but needs {length}")
    return tuple(value)


def per_axis(
    op: str, name: str, value: Any, axes: int, low: int, high: int = MAX_ELEMENTS
) -> Shape:
    """Return one ``int`` per axis, given that or one for all."""
    if not is_sequence(value):
        return (integer(op, name, value, low, high),) * axes
    return tuple(integer(op, name, v, low, high) for v in sequence(op, name, value, axes))


def shape_of(op: str, name: str, value: Any) -> Shape:
    """Return ``value``, a length or a sequence of them, as a shape that can be addressed."""
    lengths = value if is_sequence(value) else (value,)
    if len(lengths) > MAX_AXES:
        raise ValueError(f"{op}: {name} has {len(lengths)} axes, but at most {MAX_AXES} work")
    what = f"a length in {name}"
    shape = tuple([integer(op, what, length) for length in lengths])
    check_size(op, shape)
    return shape


def check_size(op: str, shape: Shape) -> None:
    """Refuse a shape whose offsets would overflow, even if an axis of length 0 hides that."""
    size = math.prod(shape)
    if not present(size):
        size = math.prod([larger(length, 1) for length in shape])
    if size > MAX_ELEMENTS:
        raise ValueError(f"{op}: shape {shape} is too large: its size overflows 64 bits")


def axis_of(op: str, axis: Any, shape: Shape) -> int:
    """Return ``axis`` counted from the front of ``shape``."""
    if type(axis) is int and 0 <= axis < len(shape):
        return axis
    index = integer(op, "axis", axis, -MAX_ELEMENTS)
    if not -len(shape) <= index < len(shape):
        raise ValueError(f"{op}: axis {index} does not exist in shape {shape}")
    return index % len(shape)


def permutation(op: str, axes: Any, shape: Shape) -> Shape:
    """Return ``axes``, which list each axis of ``shape`` once, counted from the front."""
    order = tuple(axis_of(op, axis, shape) for axis in sequence(op, "axes", axes, len(shape)))
    if len(set(order)) < len(order):
        raise ValueError(f"{op}: axes is {order}, but must list each axis of shape {shape} once")
    return order


def broadcast_shape(op: str, *shapes: Shape) -> Shape:
    """Return the shape that all of ``shapes`` broadcast to."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, length in enumerate(shape, len(result) - len(shape)):
            known = result[axis]
            if length is known:
                continue
            if type(known) is int and known == 1:
                result[axis] = length
                continue
            if present(known) == 1 and present(length) != 1:
                result[axis], length = length, known
            if not broadcasts_to(length, result[axis]):
                raise ValueError(
                    f"{op}: shapes {' and '.join(map(str, shapes))} do not broadcast; counted from "
                    "the end, their lengths must be equal or 1"
                )
    return tuple(result)


def broadcasts_to(length: int, wanted: int) -> bool:
    """Say whether an axis is as long as ``wanted``, or has length 1.

    Only the comparison that holds becomes a condition, so a plan also serves where both do.
    """
    return same(length, 1) or length == (wanted if present(length) == present(wanted) else 1)


def subscript(shape: Shape, starts: Shape, steps: Shape) -> tuple[Any, ...]:
    """Return NumPy's subscript for a view of evenly spaced elements, as `Slice` describes them."""
    stops = (start + count * step for count, start, step in zip(shape, starts, steps, strict=True))
    return (*map(slice, starts, (None if stop < 0 else stop for stop in stops), steps), ...)


def numpy_type(dtype: Any) -> np.dtype[Any]:
    """Return a tensor's type as NumPy's. Another library's prints as, say, ``torch.float32``."""
    return dtype if isinstance(dtype, np.dtype) else np.dtype(str(dtype).rpartition(".")[2])


def storage_type(op: str, dtype: DTypeLike) -> np.dtype[Any]:
    """Return ``dtype`` as one that a backend stores: a float type, or an integer one."""
    try:
        foreign = type(dtype).__name__ == "dtype"
        resolved = None if dtype is None else numpy_type(dtype) if foreign else np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError, OverflowError):
        resolved = None
    if resolved is None or not (resolved in FLOATS or resolved.kind in "iu"):
        given = describe(dtype) if resolved is None else resolved
        raise TypeError(
            f"{op}: dtype is {given}, but must be float32, float64 or, for labels and indices, "
            "an integer type"
        )
    return resolved


def as_real_array(op: str, data: Any) -> NDArray[Any]:
    """Return ``data`` as a NumPy array of real numbers."""
    if type(data) is np.ndarray:
        array = data
    elif "numpy.ma" in sys.modules and _has_masked(data):
        raise ValueError(f"{op} has masked values; fill or drop them first")
    elif hasattr(data, "tocsr"):  # SciPy's sparse matrices
        array = data.toarray()
    elif hasattr(data, "requires_grad") and hasattr(data, "detach"):  # PyTorch's, on any device
        narrow = data.is_floating_point() and "float16" not in str(data.dtype).split(".")
        array = (data.float() if narrow and data.itemsize < 4 else data).numpy(force=True)
    elif hasattr(data, "__dlpack__") and not hasattr(data, "__array__"):
        array = np.from_dlpack(data)
    else:
        try:
            array = np.asarray(data)
        except ValueError as error:
            raise ValueError(f"{op}: data is not a regular array: {error}") from error
    if array.dtype.kind not in "biuf":
        if array.dtype.name == "bfloat16":  # JAX's arrays can have this type
            return array.astype(FLOAT32)
        raise TypeError(f"{op}: data has type {array.dtype}, but must hold real numbers")
    return array


def _has_masked(data: Any, depth: int = MAX_AXES) -> bool:
    if not isinstance(data, (list, tuple)):
        return isinstance(data, np.ndarray) and bool(np.any(getattr(data, "mask", False)))
    nested = any(issubclass(kind, (list, tuple, np.ndarray)) for kind in set(map(type, data)))
    return nested and depth > 0 and any(_has_masked(item, depth - 1) for item in data)


def converted(what: str, array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Round to a float type, or convert exactly to another."""
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
    if dtype not in FLOATS:
        changed = result != array
        if changed.any():
            raise ValueError(f"{what} holds {array[changed].flat[0]}, which {dtype} cannot hold")
    return result


def real_array(name: str, data: Any) -> NDArray[Any]:
    """Return a user's array-like, such as a frame, as real numbers, without a copy if possible."""
    if type(data) is not np.ndarray and hasattr(data, "iloc"):
        array = np.asarray(data)
        data = _numeric_frame(name, data) if array.dtype.kind == "O" else array
    return as_real_array(name, data)


def _numeric_frame(name: str, frame: Any) -> Any:
    """Convert pandas columns of mixed or nullable types, which NumPy sees as objects."""
    columns = frame.dtypes.items() if frame.ndim == 2 else [(frame.name, frame.dtype)]
    for column, dtype in columns:
        if dtype.kind not in "biuf":
            raise TypeError(f"{name}: column {column!r} has type {dtype}, but must hold numbers")
    return frame.to_numpy(np.float64, na_value=np.nan)


def plain(value: Any) -> Any:
    """Return a checked setting with tuples for its sequences and Python numbers for NumPy's."""
    if is_sequence(value):
        return tuple(map(plain, value))
    return value.item() if isinstance(value, np.generic) else value


def first_outside(positions: NDArray[np.int64], limit: int) -> int | None:
    """Return the flat index of the first of some int64 values that is not in ``[0, limit)``."""
    # Seen as unsigned, a negative value is huge, so one pass checks both ends.
    unsigned = positions.view(np.uint64)
    # A call of argmax costs less than one of max.
    if positions.size and unsigned.item(unsigned.argmax()) >= limit:
        return int(np.argmax(unsigned >= limit))
    return None


def describe(value: object) -> str:
    """Name a wrong argument briefly."""
    if value is None or isinstance(value, (bool, float, str)):
        return repr(value)[:60]
    public = next(kind for kind in type(value).__mro__ if not kind.__name__.startswith("_"))
    name = "function" if public is object and callable(value) else public.__name__
    return f"an object of type {name}"


def name_constructor(cls: Any) -> None:
    """Let Python's errors for wrong arguments name ``cls``, and not a private base of it."""
    inherited = cls.__init__
    if "__init__" not in vars(cls) and isinstance(inherited, FunctionType):
        parts = inherited.__globals__, "__init__", inherited.__defaults__, inherited.__closure__
        own = FunctionType(inherited.__code__, *parts)
        own.__kwdefaults__, own.__qualname__ = inherited.__kwdefaults__, f"{cls.__name__}.__init__"
        cls.__init__ = update_wrapper(own, inherited, ("__module__", "__doc__", "__annotations__"))


def _digits(value: int) -> str:
    return str(value) if value.bit_length() <= 128 else f"a {value.bit_length()}-bit integer"
