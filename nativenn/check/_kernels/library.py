"""All that `check_kernel` needs to know about a kind of tensor, here for NumPy's arrays."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ClassVar

import numpy as np

from nativenn._arguments import Shape
from nativenn.check._judging.memory import aligned_bytes
from nativenn.check._judging.rounding import Array, size
from nativenn.check._judging.tolerance import Grid

LibraryTensor = Any
"""An array of NumPy, or a tensor of PyTorch."""
Allocate = Callable[[LibraryTensor, bool], LibraryTensor]
"""``allocate(tensor, poisoned)`` returns a guarded stand-in for a tensor that a kernel has made."""

FLOAT_TYPES = ("float64", "float32", "float16", "bfloat16")


class Steps:
    """Rounds the steps of one run of the reference, and records what they were like."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self.peak = 0.0
        """The largest finite magnitude of any step."""
        self.elements = 0
        """The most elements of any step."""
        self.sorts = False
        """Whether a step sorted, which leaves the order of ties open."""

    def rounded(self, values: Array) -> Array:
        """Round a step, unless it holds only whole numbers, as positions and counts do."""
        self.elements = max(self.elements, values.size)
        peak = max(values.max(initial=0.0), -values.min(initial=0.0))
        self.peak = max(self.peak, peak if np.isfinite(peak) else size(values).max())
        if not np.any(values.flat[:8] % 1) and (np.rint(values) == values).all():
            return values
        return self.grid(values)


class Library:
    """NumPy's arrays."""

    own_kernels_are_honest = False
    """Whether its own kernels keep sums in float32, whatever the tensors' type."""

    def type_name(self, tensor: LibraryTensor) -> str:
        """Return a name such as ``"bfloat16"``."""
        return str(tensor.dtype.name)

    def device(self, tensor: LibraryTensor) -> str:
        """Return the kind of device that a tensor is on."""
        return "cpu"

    def strides(self, tensor: LibraryTensor) -> Shape:
        """Return strides in elements."""
        return tuple(stride // tensor.itemsize for stride in tensor.strides)

    def read(self, tensor: LibraryTensor) -> Array:
        """Return a copy in NumPy, with floats in float64."""
        is_float = self.type_name(tensor) in FLOAT_TYPES
        return np.array(tensor, np.float64 if is_float else None, order="C")

    def write(self, tensor: LibraryTensor, values: Array) -> None:
        """Set the elements."""
        tensor[...] = values

    def new(
        self, values: Array, like: LibraryTensor, type_name: str | None = None
    ) -> LibraryTensor:
        """Return a tensor on the device of ``like``, by default in its type."""
        return np.array(values, type_name or like.dtype.newbyteorder("="), order="C")

    def memory(self, count: int, like: LibraryTensor, fenced: bool) -> LibraryTensor:
        """Return bytes on the device of ``like``."""
        return aligned_bytes(count, fenced)

    def view(
        self, memory: LibraryTensor, like: LibraryTensor, shape: Shape, strides: Shape, offset: int
    ) -> LibraryTensor:
        """Return a tensor of the type of ``like`` that starts ``offset`` elements into bytes."""
        in_bytes = tuple(stride * like.itemsize for stride in strides)
        dtype = like.dtype.newbyteorder("=")
        return np.ndarray(shape, dtype, memory, offset * like.itemsize, in_bytes)

    def synchronize(self, like: LibraryTensor) -> None:
        """Wait until the device of a tensor has finished its work."""

    def survives_fork(self) -> bool:
        """Say whether a forked child can use these tensors."""
        return True

    def recording(self, gradients: bool) -> AbstractContextManager[object]:
        """Return a context in which operations are recorded for a backward pass, or are not."""
        return nullcontext()

    def gradients(
        self,
        results: Sequence[LibraryTensor],
        upstream: Sequence[LibraryTensor],
        inputs: Sequence[LibraryTensor],
    ) -> Sequence[LibraryTensor | None]:
        """Return the gradient of each input, given those of the results."""
        raise TypeError("check_kernel: gradients=True needs PyTorch's tensors")

    def in_float64(self) -> AbstractContextManager[object]:
        """Return a context in which a reference's own weights and temporaries are float64."""
        return nullcontext()

    @contextmanager
    def stepwise(
        self, steps: Steps, inputs: Sequence[LibraryTensor]
    ) -> Iterator[Sequence[LibraryTensor]]:
        """Round what is computed from the tensors that this yields in place of ``inputs``."""
        kind = type("RoundingArray", (_RoundingArray,), {"steps": steps})
        yield [t.view(kind) if t.dtype == np.float64 else t for t in inputs]

    @contextmanager
    def allocating(self, allocate: Allocate) -> Iterator[None]:
        """Pass the tensors that a kernel makes through ``allocate``."""
        # Numba compiles calls of these functions, and must find NumPy's own.
        names = () if "numba" in sys.modules else ("empty", "empty_like", "zeros", "zeros_like")
        originals = {name: getattr(np, name) for name in names}
        for name, function in originals.items():
            setattr(np, name, _intercepted(function, allocate, name.startswith("empty")))
        try:
            yield
        finally:
            for name, function in originals.items():
                setattr(np, name, function)


def _intercepted(
    function: Callable[..., Array], allocate: Allocate, poisoned: bool
) -> Callable[..., Array]:
    thread = threading.get_ident()

    def allocator(*args: Any, **kwargs: Any) -> Array:
        array = function(*args, **kwargs)
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if threading.get_ident() != thread or caller.startswith(_LIBRARIES):
            return array
        numbers = array.dtype.kind in "biu" or array.dtype.name in FLOAT_TYPES
        return allocate(array, poisoned) if numbers and type(array) is np.ndarray else array

    return allocator


# What these allocate is not the kernel's own.
_LIBRARIES = ("numpy.", "scipy.", "triton.", "torch.", "nativenn.check.")


class _RoundingArray(np.ndarray):
    """An array that rounds whatever is computed from it."""

    steps: ClassVar[Steps]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        kwargs = {name: _plain(value) for name, value in kwargs.items()}
        return self._stored(getattr(ufunc, method)(*_plain(args), **kwargs), computed=True)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        self.steps.sorts |= function in (np.argsort, np.argpartition, np.lexsort)
        result = super().__array_function__(function, types, args, kwargs)
        return self._stored(result, computed=function in (np.dot, np.tensordot, np.inner))

    def argsort(self, *args: Any, **kwargs: Any) -> Any:
        self.steps.sorts = True
        return np.asarray(self).argsort(*args, **kwargs)

    def _stored(self, result: Any, computed: bool) -> Any:
        if not isinstance(result, np.ndarray) or result.dtype != np.float64:
            return result
        if computed:
            np.asarray(result)[...] = self.steps.rounded(np.asarray(result))
        return result.view(type(self))


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return np.asarray(value) if isinstance(value, _RoundingArray) else value


NUMPY = Library()
