"""Checks of the tensors of one call."""

from typing import Any, Protocol, TypeVar

import numpy as np

from nativenn._arguments import (
    FLOATS,
    INT64,
    Shape,
    check_size,
    describe,
    numpy_type,
)


class Tensor(Protocol):
    """All that code above the traits asks of a backend's tensors."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""

    @property
    def dtype(self) -> Any:
        """NumPy's, or an object that prints as a dotted name that ends in NumPy's."""

    def reshape(self, shape: tuple[int, ...], /) -> Any:
        """Return a contiguous tensor's own memory under another shape."""


T = TypeVar("T", bound=Tensor)


def require_shape(op: str, name: str, shape: Shape, wanted: Shape, because: str = "") -> None:
    """Require a shape. ``because`` completes the message with where it comes from."""
    if shape != wanted:
        message = f"{op}: {name} has shape {shape}, but must have {wanted} {because}"
        raise ValueError(message.strip())


class CheckedCall:
    """Checks a call's tensors, and readies them for its hook.

    Name the float tensors when you create it, then declare every output, and take the inputs
    last: an input that is not contiguous, or that overlaps an output, reaches the hook as a copy.
    """

    __slots__ = ("_backend", "_first", "_outputs", "dtype", "op")

    def __init__(self, backend: Any, op: str, /, **floats: Any) -> None:
        self._backend = backend
        self._outputs: list[tuple[str, Any]] = []
        self._first = ""
        self.op = op
        self.dtype: np.dtype[Any] = FLOATS[0]
        if floats and backend._are_plain(None, *floats.values()):
            self._first = first = next(iter(floats))
            self.dtype = floats[first].dtype
            return
        for name, t in floats.items():
            self.floating(name, t)

    def error(self, message: str) -> ValueError:
        """Return the error for a wrong shape or value."""
        return ValueError(f"{self.op}: {message}")

    def tensor(self, name: str, t: object) -> None:
        """Require one of the backend's tensors."""
        if not self._backend._is_tensor(t):
            raise TypeError(
                f"{self.op}: {name} must be a tensor, not {describe(t)}; "
                "convert it with backend.asarray"
            )

    def floating(self, name: str, t: Any) -> None:
        """Require a float tensor, of the same type as those before it."""
        self.tensor(name, t)
        dtype = numpy_type(t.dtype)
        if not self._first:
            if dtype not in FLOATS:
                raise TypeError(f"{self.op}: {name} is {dtype}, but must be float32 or float64")
            self._first, self.dtype = name, dtype
        elif dtype != self.dtype:
            raise TypeError(
                f"{self.op}: {name} is {dtype}, but {self._first} is {self.dtype}; "
                "all float tensors of a call must have one type"
            )

    def shaped(self, name: str, t: Tensor, shape: Shape, because: str = "") -> None:
        """Require a tensor to have a shape, as `require_shape` does."""
        require_shape(self.op, name, t.shape, shape, because)

    def alike(self, **tensors: Tensor) -> None:
        """Require equal shapes."""
        (first, model), *others = tensors.items()
        for name, t in others:
            if t.shape != model.shape:
                raise self.error(
                    f"{name} has shape {t.shape}, but {first} has {model.shape}; they must be equal"
                )

    def writable(self, name: str, t: Any) -> None:
        """Declare a tensor that the hook writes."""
        backend = self._backend
        self.tensor(name, t)
        if not backend._is_writable(t):
            raise self.error(f"{name} is read-only, but must be writable")
        if not backend._is_contiguous(t):
            raise self.error(f"{name} must be C-contiguous and aligned, since it is written to")
        for other_name, other in self._outputs:
            if backend._overlaps(t, other):
                raise self.error(f"{name} overlaps {other_name}, but both are written to")
        self._outputs.append((name, t))

    def output(
        self, out: T | None, shape: Shape, name: str = "out", dtype: np.dtype[Any] | None = None
    ) -> T:
        """Declare an output, and allocate it if none is given."""
        if out is None:
            check_size(self.op, shape)
            fresh: T = self._backend._empty(shape, self.dtype if dtype is None else dtype)
            return fresh
        self.writable(name, out)
        if dtype is None:
            self.floating(name, out)
        elif numpy_type(out.dtype) != dtype:
            raise TypeError(f"{self.op}: {name} is {out.dtype}, but must be {dtype}")
        self.shaped(name, out, shape)
        return out

    def several(self, out: object, count: int) -> tuple[Any, ...]:
        """Unpack the ``out`` of an operation with ``count`` results."""
        if out is None:
            return (None,) * count
        if not isinstance(out, (tuple, list)):
            raise TypeError(
                f"{self.op}: out must be a tuple of {count} tensors, not {describe(out)}"
            )
        if len(out) != count:
            raise self.error(f"out has {len(out)} tensors, but the result has {count}")
        return tuple(out)

    def outputs(self, out: object, *shapes: Shape) -> list[Any]:
        """Declare the float results of an operation that has several."""
        given = zip(self.several(out, len(shapes)), shapes, strict=True)
        return [self.output(t, shape, f"out[{i}]") for i, (t, shape) in enumerate(given)]

    def input(self, t: T, *, in_place: bool = False) -> T:
        """Return an input as the hook needs it. ``in_place`` lets it be the first output."""
        backend = self._backend
        if backend._is_contiguous(t):
            if in_place and self._outputs and t is self._outputs[0][1]:
                return t
            for _, output in self._outputs:
                if backend._overlaps(t, output):
                    break
            else:
                return t
        copy: T = backend._clone(t)
        return copy

    def optional_input(self, t: T | None, *, in_place: bool = False) -> T | None:
        """As `input`, for a tensor that may be left out."""
        return None if t is None else self.input(t, in_place=in_place)

    def positions(self, name: str, t: T, shape: Shape, limit: int, what: str) -> T:
        """Return labels or indices, which must lie in ``[0, limit)``, as int64."""
        self.tensor(name, t)
        dtype = numpy_type(t.dtype)
        if dtype.kind not in "iu":
            raise TypeError(f"{self.op}: {name} is {dtype}, but must have an integer type")
        self.shaped(name, t, shape)
        # Copied first, an absurdly long broadcast fails at once and is not scanned for hours.
        t = self.input(t)
        wide = t
        if dtype != INT64:
            wide = self.input(self._backend._asarray(self._backend._to_numpy(t).astype(INT64)))
        at = self._backend._first_outside(wide, limit)
        if at is not None:
            wrong = self._backend._to_numpy(t).flat[at]
            raise self.error(f"{name} holds {wrong}, but {what} only allow 0 to {limit - 1}")
        return wide


def unary(backend: Any, op: str, out: T | None, x: T) -> tuple[T, T]:
    """Check an element-wise operation of ``x``, and return its output and ``x`` for the hook."""
    if backend._are_plain(out, x):
        if out is None:
            return backend._empty(x.shape, x.dtype), x
        if out.shape == x.shape:
            return out, x
    call = CheckedCall(backend, op, x=x)
    return call.output(out, x.shape), call.input(x, in_place=True)


def binary(backend: Any, op: str, out: T | None, /, **inputs: T) -> tuple[T, T, T]:
    """As `unary`, for two inputs, which are passed by their names."""
    a, b = inputs.values()
    if backend._are_plain(out, a, b) and a.shape == b.shape:
        if out is None:
            return backend._empty(a.shape, a.dtype), a, b
        if out.shape == a.shape:
            return out, a, b
    call = CheckedCall(backend, op, **inputs)
    call.alike(**inputs)
    out = call.output(out, a.shape)
    return out, call.input(a, in_place=True), call.input(b, in_place=True)


def update(backend: Any, op: str, dst: T, a: T) -> T:
    """Check an element-wise update of ``dst`` from ``a``, and return ``a`` for the hook."""
    if dst is not None and backend._are_plain(dst, a) and dst.shape == a.shape:
        return a
    call = CheckedCall(backend, op, dst=dst, a=a)
    call.alike(dst=dst, a=a)
    call.writable("dst", dst)
    return call.input(a, in_place=True)
