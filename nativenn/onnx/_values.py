"""`OrtValue` and `IOBinding`: ONNX Runtime's handles on the memory of inputs and outputs."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from nativenn._arguments import describe
from nativenn.onnx._description import CODES, TYPES
from nativenn.onnx._errors import Fail, InvalidArgument

_TYPE_NAMES = {"float32": "float", "float64": "double", None: "undefined"}


def tensor_type(dtype: str | None) -> str:
    """Spell the type of a tensor as ONNX does."""
    return f"tensor({_TYPE_NAMES.get(dtype, dtype)})"


class OrtValue:
    """A tensor on the CPU, which shares its memory with a NumPy array."""

    def __init__(self, array: NDArray[Any]) -> None:
        if not isinstance(array, np.ndarray) or array.dtype.name not in CODES:
            raise InvalidArgument(f"OrtValue: it needs an array of numbers, not {describe(array)}")
        # `data_ptr` promises elements that follow each other.
        self._array = np.asarray(array, order="C")

    @staticmethod
    def ortvalue_from_numpy(
        numpy_obj: NDArray[Any], device_type: str = "cpu", device_id: int = 0
    ) -> "OrtValue":
        """Wrap an array. Only one that is not contiguous is copied."""
        _check_device(device_type)
        return OrtValue(numpy_obj)

    @staticmethod
    def ortvalue_from_shape_and_type(
        shape: Sequence[int],
        element_type: DTypeLike | int,
        device_type: str = "cpu",
        device_id: int = 0,
    ) -> "OrtValue":
        """Allocate a tensor. Its type is NumPy's, or ONNX's code for one."""
        _check_device(device_type)
        return OrtValue(np.zeros(shape, _dtype(element_type)))

    def numpy(self) -> NDArray[Any]:
        """Return the array, and not a copy."""
        return self._array

    def update_inplace(self, data: "NDArray[Any] | OrtValue") -> None:
        """Copy in values of the same type and shape."""
        array = data.numpy() if isinstance(data, OrtValue) else np.asarray(data)
        self._check_fits("update_inplace: the tensor", array)
        self._array[...] = array

    def shape(self) -> list[int]:
        """Return its lengths."""
        return list(self._array.shape)

    def data_type(self) -> str:
        """Return its type, as in ``"tensor(float)"``."""
        return tensor_type(self._array.dtype.name)

    def element_type(self) -> int:
        """Return ONNX's code for its type."""
        return CODES[self._array.dtype.name]

    def data_ptr(self) -> int:
        """Return the address of its first element."""
        return self._array.ctypes.data

    def tensor_size_in_bytes(self) -> int:
        """Return the size of its elements together."""
        return self._array.nbytes

    def device_name(self) -> str:
        """Return ``"cpu"``."""
        return "cpu"

    def is_tensor(self) -> bool:
        """Return true, since there are no sequences or sparse tensors."""
        return True

    def has_value(self) -> bool:
        """Return true, since there are no optional values."""
        return True

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()

    def _check_fits(self, what: str, array: NDArray[Any]) -> None:
        own = self._array
        if (own.dtype, own.shape) != (array.dtype, array.shape):
            raise InvalidArgument(
                f"{what} is {own.dtype} of shape {own.shape}, and cannot take {array.dtype} of "
                f"shape {array.shape}"
            )
        if not own.flags.writeable:
            raise InvalidArgument(f"{what} is read-only")


class IOBinding:
    """The inputs and outputs of `InferenceSession.run_with_iobinding`.

    Each run reads the bound inputs as they are then, and writes to the bound outputs.
    """

    def __init__(self, session: object) -> None:
        self._inputs: dict[str, ArrayLike | OrtValue] = {}
        # An output that has no tensor of the caller's gets a new one from each run.
        self._outputs: dict[str, OrtValue | None] = {}
        self._results: list[OrtValue] | None = None

    def bind_cpu_input(self, name: str, arr_on_cpu: NDArray[Any]) -> None:
        """Read an input from an array."""
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """Read an input from a tensor."""
        self._inputs[name] = ortvalue

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: DTypeLike | int,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Read an input from an address, whose memory the caller keeps alive."""
        _check_device(device_type)
        self._inputs[name] = _at_address(buffer_ptr, element_type, shape)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Write an output to a tensor of its type and shape."""
        self._outputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: DTypeLike | int | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Ask for an output. With a type, a shape and an address, it is written there."""
        _check_device(device_type)
        if buffer_ptr is None:
            self._outputs[name] = None
        elif element_type is None or shape is None:
            raise InvalidArgument("bind_output: an address needs an element_type and a shape")
        else:
            self._outputs[name] = _at_address(buffer_ptr, element_type, shape)

    def get_outputs(self) -> list[OrtValue]:
        """Return the last run's outputs, in the order in which they were bound."""
        if self._results is None:
            raise Fail("IOBinding: there are no outputs before run_with_iobinding")
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[NDArray[Any]]:
        """Return copies of the last run's outputs."""
        return [value.numpy().copy() for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        """Forget the inputs."""
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        """Forget the outputs."""
        self._outputs.clear()
        self._results = None

    def synchronize_inputs(self) -> None:
        """Do nothing, since there is no device to wait for."""

    def synchronize_outputs(self) -> None:
        """Do nothing, since there is no device to wait for."""

    def _deliver(self, arrays: Sequence[NDArray[Any]]) -> None:
        """Store the results of a run. If one does not fit its tensor, none is written."""
        bound = list(zip(self._outputs.items(), arrays, strict=True))
        for (name, target), array in bound:
            if target is not None:
                target._check_fits(f"run_with_iobinding: the tensor bound to {name!r}", array)
        for (_, target), array in bound:
            if target is not None:
                target.numpy()[...] = array
        self._results = [target or OrtValue(array) for (_, target), array in bound]


def _check_device(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise InvalidArgument(f"there is no device {device_type!r}, only 'cpu'")


def _dtype(element_type: DTypeLike | int) -> np.dtype[Any]:
    name = TYPES.get(element_type) if isinstance(element_type, int) else np.dtype(element_type).name
    if name not in CODES or name == "bfloat16":
        raise InvalidArgument(f"there are no tensors of the type {element_type!r}")
    return np.dtype(name)


def _at_address(address: int, element_type: DTypeLike | int, shape: Sequence[int]) -> OrtValue:
    dtype = _dtype(element_type)
    size = math.prod(shape) * dtype.itemsize
    if not size:
        return OrtValue(np.zeros(shape, dtype))
    if not address:
        raise InvalidArgument("IOBinding: buffer_ptr is a null pointer")
    memory = memoryview((ctypes.c_byte * size).from_address(address))
    return OrtValue(np.frombuffer(memory, dtype).reshape(shape))
