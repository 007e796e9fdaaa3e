"""`Tensor`: a value of the graph, as a traced function sees it."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np
from numpy.typing import DTypeLike

from nativenn._arguments import Shape

FUNCTIONS: dict[str, Callable[..., "Tensor"]] = {}
"""The functions behind the operators, by NumPy's names. `nativenn.ops` enters them."""

PYTHON = np.dtype(object)
"""The type of a value that is any Python object, and stays on the host."""

_NO_VALUES = "a Tensor has no values while its function is traced"
Axes = int | tuple[int, ...] | None


class Shaped(Protocol):
    """Anything with a shape and a type: a `Spec`, a `Tensor` or an array."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...


class Spec(NamedTuple):
    """What is known of a value before it is computed."""

    shape: Shape
    dtype: np.dtype[Any]


def _size_of(shape: Shape) -> int:
    """Multiply the fixed lengths first, which makes fewer formulas."""
    size, free = 1, []
    for length in shape:
        if type(length) is int:
            size *= length
        else:
            free.append(length)
    return math.prod(free, start=size) if free else size


def _operator(name: str, *, swapped: bool = False) -> Callable[["Tensor", object], "Tensor"]:
    def method(self: "Tensor", other: object) -> Any:
        if other is None or isinstance(other, str):
            return NotImplemented
        return FUNCTIONS[name](other, self) if swapped else FUNCTIONS[name](self, other)

    return method


def _both_ways(name: str) -> tuple[Callable[["Tensor", object], "Tensor"], ...]:
    return _operator(name), _operator(name, swapped=True)


class Tensor:
    """Stands for an array while a function is traced: it has a shape and a type, and no values.

    Operators, indexing and methods are NumPy's. `nativenn.ops` has the other functions.
    """

    __slots__ = ("_size", "dtype", "shape")

    def __init__(self, shape: Shape, dtype: np.dtype[Any]) -> None:
        self.shape, self.dtype = shape, dtype
        self._size = _size_of(shape)

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={self.dtype})"

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._size

    @property
    def T(self) -> "Tensor":
        """The tensor with its axes in reverse order."""
        return self.transpose()

    @property
    def mT(self) -> "Tensor":
        """The tensor with its last two axes swapped."""
        return FUNCTIONS["swapaxes"](self, -1, -2)

    def reshape(self, *shape: Any) -> "Tensor":
        """As `ops.reshape`. The lengths may be given one by one."""
        return FUNCTIONS["reshape"](self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> "Tensor":
        """As `ops.transpose`. The axes may be given one by one."""
        return FUNCTIONS["transpose"](self, axes[0] if len(axes) == 1 else axes or None)

    def astype(self, dtype: DTypeLike) -> "Tensor":
        """Return the values in another type: float32, float64, an integer type or bool."""
        return FUNCTIONS["astype"](self, dtype)

    def sum(self, axis: Axes = None, *, keepdims: bool = False) -> "Tensor":
        """As `ops.sum`."""
        return FUNCTIONS["sum"](self, axis, keepdims=keepdims)

    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> "Tensor":
        """As `ops.mean`."""
        return FUNCTIONS["mean"](self, axis, keepdims=keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> "Tensor":
        """As `ops.max`."""
        return FUNCTIONS["max"](self, axis, keepdims=keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> "Tensor":
        """As `ops.min`."""
        return FUNCTIONS["min"](self, axis, keepdims=keepdims)

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("subtract")
    __mul__, __rmul__ = _both_ways("multiply")
    __truediv__, __rtruediv__ = _both_ways("divide")
    __floordiv__, __rfloordiv__ = _both_ways("floor_divide")
    __mod__, __rmod__ = _both_ways("remainder")
    __pow__, __rpow__ = _both_ways("power")
    __matmul__, __rmatmul__ = _both_ways("matmul")
    __and__, __rand__ = _both_ways("bitwise_and")
    __or__, __ror__ = _both_ways("bitwise_or")
    __lt__, __gt__ = _both_ways("less")
    __le__, __ge__ = _both_ways("less_equal")
    __eq__ = _operator("equal")  # type: ignore[assignment]
    __ne__ = _operator("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __pos__(self) -> "Tensor":
        return self

    def __neg__(self) -> "Tensor":
        return FUNCTIONS["negative"](self)

    def __abs__(self) -> "Tensor":
        return FUNCTIONS["abs"](self)

    def __invert__(self) -> "Tensor":
        return FUNCTIONS["invert"](self)

    def __getitem__(self, index: object) -> "Tensor":
        return FUNCTIONS["index"](self, index)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a Tensor without axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[i] for i in range(len(self)))

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: object, **options: object
    ) -> Any:
        """Serve an operator whose left side is an array."""
        if method != "__call__" or options or ufunc.__name__ not in FUNCTIONS:
            raise TypeError(
                f"numpy.{ufunc.__name__}: {_NO_VALUES}; use nativenn.ops, and write a = a + t "
                "for an array's a += t"
            )
        return FUNCTIONS[ufunc.__name__](*inputs)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            f"bool(t): {_NO_VALUES}, so Python cannot branch on it; write "
            "ops.where(condition, a, b) or ops.cond, and & | ~ for and, or and not"
        )

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            f"np.asarray(t): {_NO_VALUES}, so NumPy cannot read it; use the functions of "
            "nativenn.ops, such as ops.stack, or return the tensor to get an array"
        )

    def __float__(self) -> NoReturn:
        raise TypeError(f"float(t): {_NO_VALUES}; use nativenn.ops, or return the tensor")

    def __setitem__(self, index: object, value: object) -> NoReturn:
        raise TypeError("a Tensor cannot be changed; make a new one with ops.where or ops.concat")
