"""`Backend`, the base of every trait: storage, and the queries that argument checks need."""

import math
from abc import ABCMeta
from typing import Any, Generic, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from nativenn._arguments import (
    FLOAT64,
    FLOATS,
    Shape,
    as_real_array,
    converted,
    describe,
    first_outside,
    non_negative,
    numpy_type,
    real,
    shape_of,
    storage_type,
)
from nativenn.traits._call import CheckedCall, Tensor
from nativenn.traits._call import T as T
from nativenn.traits._kernel import kernel, refuse_overrides, register


class Unsupported(NotImplementedError):
    """Raised by a hook, before it writes anything, for a valid call that its kernel lacks."""


class _BackendType(ABCMeta):
    """Registers and guards the traits' operations, and lets an instance have traits of its own."""

    def __init__(cls, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        register(cls)
        refuse_overrides(cls)

    def __instancecheck__(cls, instance: Any) -> bool:
        if type.__instancecheck__(cls, instance):
            return True
        if isinstance(type(instance), _BackendType) and cls in instance._traits:
            return True
        return super().__instancecheck__(instance)


class Backend(Generic[T], metaclass=_BackendType):
    """Storage for tensors of type ``T``, which is `numpy.ndarray` unless its hooks are overridden.

    A public method checks its arguments and calls the hook of the same name, which has a leading
    underscore. Backends implement hooks, and overriding a method that has one is a ``TypeError``. A
    hook takes its outputs first and gets contiguous, aligned tensors, possibly empty, that overlap
    no output unless its docstring says so.
    """

    name: str = "Backend"
    """What reports call this backend: the name of its class, unless the class sets another."""

    _traits: frozenset[type] = frozenset()
    """The traits that an instance has besides those of its class, as one made of others does."""

    _survives_fork = True
    """Whether a forked child can use it. If not, the checker spawns its processes."""

    _slices_are_views = False
    """Whether ``t[start:stop]`` of a vector shares its memory, though it is no NumPy array."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "name" not in vars(cls):
            cls.name = cls.__name__

    def __repr__(self) -> str:
        return f"<{self.name} backend>"

    def info(self) -> dict[str, str]:
        """Describe how the backend runs here, such as its instruction set and threads."""
        return {}

    def synchronize(self) -> None:
        """Wait for queued work. A backend that computes at once has none."""

    @kernel(storage=True, writes=())
    def empty(self, shape: int | Shape, dtype: DTypeLike = "float32") -> T:
        """Return a new tensor whose elements are not set."""
        return self._empty(shape_of("empty", "shape", shape), storage_type("empty", dtype))

    @kernel(storage=True, writes=())
    def zeros(self, shape: int | Shape, dtype: DTypeLike = "float32") -> T:
        """Return a new tensor of zeros."""
        t = self._empty(shape_of("zeros", "shape", shape), storage_type("zeros", dtype))
        self._fill_scalar(t, 0.0)
        return t

    @kernel(storage=True, writes=())
    def asarray(self, data: Any, dtype: DTypeLike | None = None) -> T:
        """Return an array-like or a DLPack object as a tensor, without a copy where possible.

        Without ``dtype``, the type is the one that NumPy finds.
        """
        wanted = None if dtype is None else storage_type("asarray", dtype)
        if self._is_tensor(data):
            own = numpy_type(data.dtype)
            if own.kind in "biuf" and (wanted is None or own == wanted):
                return cast(T, data)
            data = self._to_numpy(data)
        array = as_real_array("asarray", data)
        return self._asarray(array if wanted is None else converted("asarray: data", array, wanted))

    @kernel(storage=True, writes=())
    def to_numpy(self, t: T) -> NDArray[Any]:
        """Return a tensor's values as a NumPy array, which may share its memory."""
        CheckedCall(self, "to_numpy").tensor("t", t)
        return self._to_numpy(t)

    @kernel(storage=True)
    def load(self, dst: T, data: ArrayLike) -> None:
        """Overwrite ``dst`` with ``data`` of the same shape, converted from any real type."""
        CheckedCall(self, "load").writable("dst", dst)
        array = as_real_array("load", data)
        if array.shape != dst.shape:
            raise ValueError(f"load: data has shape {array.shape}, but dst has {dst.shape}")
        dtype = numpy_type(dst.dtype)
        if dtype not in FLOATS and not np.can_cast(array.dtype, dtype):
            raise TypeError(f"load: {array.dtype} data does not fit dst of type {dtype}")
        self._load(dst, array)

    @kernel(storage=True)
    def fill_scalar(self, dst: T, value: float) -> None:
        """Set every element of ``dst`` to ``value``."""
        CheckedCall(self, "fill_scalar", dst=dst).writable("dst", dst)
        self._fill_scalar(dst, real("fill_scalar", "value", value))

    @kernel(storage=True)
    def fill_random(self, dst: T, mean: float, std: float, rng: "np.random.Generator") -> None:
        """Fill ``dst`` with normal draws. They are made in float64, so all backends agree."""
        op = "fill_random"
        CheckedCall(self, op, dst=dst).writable("dst", dst)
        mean, std = real(op, "mean", mean), non_negative(op, "std", std)
        if not isinstance(rng, np.random.Generator):
            raise TypeError(f"{op}: rng must be a numpy.random.Generator, not {describe(rng)}")
        self._load(dst, np.asarray(rng.normal(mean, std, dst.shape), FLOAT64))

    @kernel(storage=True, writes=())
    def resize_buffer(self, t: T, shape: int | Shape) -> T:
        """Return a new tensor that starts with the elements of ``t``, and is zero after them."""
        CheckedCall(self, "resize_buffer").tensor("t", t)
        shape = shape_of("resize_buffer", "shape", shape)
        values = np.zeros(math.prod(shape), numpy_type(t.dtype))
        kept = self._to_numpy(t).flat[: values.size]
        values[: kept.size] = kept
        return self._asarray(values.reshape(shape))

    # Storage hooks. A backend with another tensor type overrides all of them.

    def _empty(self, shape: Shape, dtype: np.dtype[Any]) -> T:
        """Allocate a contiguous tensor."""
        return cast(T, np.empty(shape, dtype))

    def _asarray(self, array: NDArray[Any]) -> T:
        """Turn an array, of any layout, into a tensor of the same type."""
        return cast(T, array)

    def _to_numpy(self, t: T) -> NDArray[Any]:
        """Turn a tensor, of any layout, into an array of the same type."""
        return np.asarray(t)

    def _load(self, dst: T, data: NDArray[Any]) -> None:
        """Convert an array, of any layout and real type, into ``dst``."""
        if data.dtype.itemsize <= dst.dtype.itemsize:
            _array(dst)[...] = data
            return
        with np.errstate(over="ignore"):
            _array(dst)[...] = data

    def _fill_scalar(self, dst: T, value: float) -> None:
        with np.errstate(over="ignore"):
            _array(dst).fill(value)

    def _clone(self, t: T) -> T:
        """Return a contiguous, aligned copy of a tensor of any layout."""
        return cast(T, np.array(t, order="C"))

    def _is_tensor(self, value: object) -> bool:
        # A matrix cannot be flattened, and a kernel would silently ignore a mask.
        return type(value) is np.ndarray or (
            isinstance(value, np.ndarray)
            and not isinstance(value, np.matrix)
            and not hasattr(value, "mask")
        )

    def _is_contiguous(self, t: Any) -> bool:
        """Say whether a tensor is C-contiguous and aligned."""
        flags = t.flags
        return flags.c_contiguous and flags.aligned  # type: ignore[no-any-return]

    def _is_writable(self, t: Any) -> bool:
        return t.flags.writeable  # type: ignore[no-any-return]

    def _overlaps(self, a: Any, b: Any) -> bool:
        """Say whether two contiguous tensors share memory."""
        if a.base is None and b.base is None:
            return a is b
        return np.may_share_memory(a, b)

    def _are_plain(self, out: object, /, *inputs: object) -> bool:
        """Vouch for a call's tensors at once, which spares small calls the four queries above.

        True means contiguous tensors of one float type, with ``out``, unless it is ``None``,
        writable and apart from the others. False is always safe.
        """
        return False

    def _first_outside(self, positions: T, limit: int) -> int | None:
        """Return the flat index of the first int64 in ``positions`` outside ``[0, limit)``."""
        return first_outside(self._to_numpy(positions), limit)

    def _variants(self) -> "dict[str, Backend[T] | str]":
        """Name the ways that this backend can run, so that the checker covers each of them.

        A value is the backend set up that way, or the reason why this machine cannot run it.
        """
        return {self.name: self}


def _array(t: Tensor) -> NDArray[Any]:
    return cast("NDArray[Any]", t)
