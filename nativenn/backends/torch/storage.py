"""`torch.Tensor` as a backend's tensor."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from nativenn._arguments import Shape, numpy_type
from nativenn.backends.torch._tensors import Tensor, rounded
from nativenn.traits import Backend

_TYPES = {np.dtype(code): getattr(torch, np.dtype(code).name) for code in "?bBhHiIqQefd"}
_SHARED_WITH_NUMPY = frozenset(_TYPES.values())


class Storage(Backend[Tensor]):
    device: torch.device
    _slices_are_views = True

    def _empty(self, shape: Shape, dtype: np.dtype[Any]) -> Tensor:
        try:
            # What is made in the caller's inference mode could not be written to after it.
            with torch.inference_mode(False):
                return torch.empty(shape, dtype=_TYPES[numpy_type(dtype)], device=self.device)
        except RuntimeError as error:
            size = math.prod(shape) * dtype.itemsize
            raise MemoryError(f"cannot allocate {size:,} bytes on {self.device}") from error

    def _asarray(self, array: NDArray[Any]) -> Tensor:
        return _on_host(array).to(self.device)

    def _to_numpy(self, t: Tensor) -> NDArray[Any]:
        array: NDArray[Any] = t.numpy(force=True)
        return array

    def _load(self, dst: Tensor, data: NDArray[Any]) -> None:
        source = _on_host(data)
        # PyTorch refuses to copy between parts of one block of memory.
        shared = dst.is_cpu and np.may_share_memory(dst.numpy(), data)
        dst.copy_(source.clone() if shared else source)

    def _fill_scalar(self, dst: Tensor, value: float) -> None:
        dst.fill_(rounded(value, dst))

    def _clone(self, t: Tensor) -> Tensor:
        return t.clone(memory_format=torch.contiguous_format)

    def _is_tensor(self, value: object) -> bool:
        return (
            isinstance(value, torch.Tensor)
            and value.device == self.device
            and value.dtype in _SHARED_WITH_NUMPY
            and value.layout == torch.strided
            and not value.requires_grad
        )

    def _is_contiguous(self, t: Tensor) -> bool:
        return bool(t.is_contiguous() and t.data_ptr() % t.itemsize == 0)

    def _is_writable(self, t: Tensor) -> bool:
        return bool(not t.is_inference() or torch.is_inference_mode_enabled())

    def _overlaps(self, a: Tensor, b: Tensor) -> bool:
        first, second = a.data_ptr(), b.data_ptr()
        return bool(max(first, second) < min(first + a.nbytes, second + b.nbytes))


def _on_host(array: NDArray[Any]) -> Tensor:
    """Return a tensor on an array's own memory, unless PyTorch has no such layout or type."""
    if array.dtype not in _TYPES:
        array = array.astype(array.dtype.name if array.itemsize <= 8 else np.float64)
    forward = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    if not (forward and array.flags.writeable and array.flags.aligned):
        array = array.copy()
    # C has two names for a 64-bit integer, of which PyTorch knows one.
    return torch.from_numpy(array.view(array.dtype.name))
