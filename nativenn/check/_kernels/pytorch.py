"""PyTorch's tensors, for `check_kernel`. Only a check that is given some imports this."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from nativenn._arguments import Shape
from nativenn.check._judging.rounding import Array
from nativenn.check._kernels.library import Allocate, Library, LibraryTensor, Steps

_EMPTY = (
    "empty",
    "empty_like",
    "empty_strided",
    "empty_permuted",
    "new_empty",
    "new_empty_strided",
)
_FILLED = ("zeros", "zeros_like", "new_zeros", "full", "full_like", "new_full", "ones", "ones_like")


class PyTorch(Library):
    """PyTorch's tensors, on any device."""

    own_kernels_are_honest = True

    def type_name(self, tensor: LibraryTensor) -> str:
        return str(tensor.dtype).removeprefix("torch.")

    def device(self, tensor: LibraryTensor) -> str:
        return str(tensor.device.type)

    def strides(self, tensor: LibraryTensor) -> Shape:
        return tuple(tensor.stride())

    def read(self, tensor: LibraryTensor) -> Array:
        host = tensor.detach().cpu()
        host = host.double() if host.is_floating_point() else host
        return np.array(host.numpy(force=True), order="C")

    def write(self, tensor: LibraryTensor, values: Array) -> None:
        # This counts as a change of the tensor, which an honest cache may look for.
        tensor.detach().copy_(torch.from_numpy(np.array(values)).to(tensor.dtype))

    def new(
        self, values: Array, like: LibraryTensor, type_name: str | None = None
    ) -> LibraryTensor:
        dtype = like.dtype if type_name is None else getattr(torch, type_name)
        # Apple's GPUs have no float64, so a reference runs on the CPU there.
        on_host = type_name is not None and like.device.type == "mps"
        tensor = torch.from_numpy(np.array(values, order="C")).to(dtype)
        return tensor if on_host else tensor.to(like.device)

    def memory(self, count: int, like: LibraryTensor, fenced: bool) -> LibraryTensor:
        if like.device.type == "cpu":
            return super().memory(count, like, fenced)
        return torch.empty(count, dtype=torch.uint8, device=like.device)

    def view(
        self, memory: LibraryTensor, like: LibraryTensor, shape: Shape, strides: Shape, offset: int
    ) -> LibraryTensor:
        if not len(memory):
            return like.new_empty(shape)
        typed = torch.as_tensor(memory).view(like.dtype)
        return typed.as_strided(shape, strides, typed.storage_offset() + offset).detach()

    def synchronize(self, like: LibraryTensor) -> None:
        if like.device.type != "cpu":
            torch.accelerator.synchronize(like.device)

    def survives_fork(self) -> bool:
        # Where there is a GPU, neither its context nor the threads of autograd survive.
        return not torch.accelerator.is_available()

    def recording(self, gradients: bool) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = torch.set_grad_enabled(gradients)
        return context

    def gradients(
        self,
        results: Sequence[LibraryTensor],
        upstream: Sequence[LibraryTensor],
        inputs: Sequence[LibraryTensor],
    ) -> Sequence[LibraryTensor | None]:
        return list(torch.autograd.grad(results, inputs, upstream, allow_unused=True))

    def in_float64(self) -> AbstractContextManager[object]:
        return _InFloat64()

    @contextmanager
    def stepwise(
        self, steps: Steps, inputs: Sequence[LibraryTensor]
    ) -> Iterator[Sequence[LibraryTensor]]:
        # The fused kernels would hide the scores and weights, which attention may store.
        with sdpa_kernel(SDPBackend.MATH), _RoundingMode(steps):
            yield inputs

    @contextmanager
    def allocating(self, allocate: Allocate) -> Iterator[None]:
        with _Allocating(allocate):
            yield


class _InFloat64(TorchFunctionMode):  # type: ignore[misc]
    """Widens every float tensor that an operation takes or returns."""

    def __init__(self) -> None:
        super().__init__()
        # A weight is widened once. The original is kept so that its id stays its own.
        self._widened: dict[int, tuple[LibraryTensor, LibraryTensor]] = {}

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(torch.Tensor, self._operand, (args, dict(kwargs or {})))
        if kwargs.get("dtype") == torch.float32:
            kwargs["dtype"] = torch.float64
        result = function(*args, **kwargs)
        return result.double() if _is_narrow(result) else result

    def _operand(self, tensor: LibraryTensor) -> LibraryTensor:
        if not _is_narrow(tensor):
            return tensor
        if id(tensor) not in self._widened:
            host = tensor.cpu() if tensor.device.type == "mps" else tensor
            self._widened[id(tensor)] = tensor, host.double()
        return self._widened[id(tensor)][1]


def _is_narrow(value: object) -> bool:
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
    return bool(is_float and value.dtype != torch.float64)  # type: ignore[attr-defined]


class _Mode(TorchDispatchMode):  # type: ignore[misc]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Spare the import of the compiler, which takes seconds."""
        return False


class _RoundingMode(_Mode):
    """Rounds the result of every operation, in the backward pass too."""

    def __init__(self, steps: Steps) -> None:
        super().__init__()
        self._steps = steps

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__
        self._steps.sorts |= name in ("sort", "argsort", "topk", "kthvalue", "median", "mode")
        if op.is_view or name in _EMPTY:
            return result
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.dtype == torch.float64:
                rounded = self._steps.rounded(tensor.numpy(force=True))
                tensor.data.copy_(torch.from_numpy(rounded))
        return result


class _Allocating(_Mode):
    """Guards what a kernel allocates, be it in Python or in an extension."""

    def __init__(self, allocate: Allocate) -> None:
        super().__init__()
        self._allocate = allocate

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Let ``torch.compile`` compile, where it would otherwise run the kernel's Python."""
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__
        if name not in _EMPTY and name not in _FILLED:
            return result
        plain = type(result) is torch.Tensor and result.layout == torch.strided
        if not plain or result.is_meta or result.is_complex() or "out" in (kwargs or {}):
            return result
        return self._allocate(result, name in _EMPTY)
