"""Every trait on PyTorch's tensors and kernels, on the CPU or on a GPU."""

try:
    import torch
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"the torch backend needs the 'torch' extra: pip install 'nativenn[torch]' ({error})",
        name=error.name,
    ) from error

from nativenn.backends.torch.activation import Activation
from nativenn.backends.torch.attention import Attention
from nativenn.backends.torch.broadcast import Broadcast
from nativenn.backends.torch.channels_last import ChannelsLast
from nativenn.backends.torch.conv import Conv
from nativenn.backends.torch.elementwise import Elementwise
from nativenn.backends.torch.integer import Integers
from nativenn.backends.torch.linalg import Linalg
from nativenn.backends.torch.loss import Loss
from nativenn.backends.torch.movement import Movement
from nativenn.backends.torch.norm import Norm
from nativenn.backends.torch.optim import Optim
from nativenn.backends.torch.pool import Pool
from nativenn.backends.torch.quantized import FewerBits
from nativenn.backends.torch.recurrent import Recurrent
from nativenn.backends.torch.reduction import Reduction
from nativenn.backends.torch.resample import Resample
from nativenn.backends.torch.storage import Storage

__all__ = ["TorchBackend"]


class TorchBackend(
    Storage,
    Linalg,
    ChannelsLast,
    Norm,
    Conv,
    Pool,
    Resample,
    Attention,
    Recurrent,
    Activation,
    Loss,
    Optim,
    Elementwise,
    Broadcast,
    Reduction,
    Movement,
    FewerBits,
    Integers,
):
    """Every trait, on `torch.Tensor`. ``device`` is ``"cpu"``, ``"cuda"`` or ``"cuda:N"``."""

    name = "torch"

    def __init__(self, device: str | torch.device = "cpu") -> None:
        self.device = _available(device)
        if self.device.type == "cuda":
            self.name, self._survives_fork = "torch-cuda", False

    def info(self) -> dict[str, str]:
        """Name PyTorch's version, and the GPU or else the instruction set and threads."""
        if self.device.type == "cuda":
            return {"PyTorch": torch.__version__, "device": torch.cuda.get_device_name(self.device)}
        return {
            "PyTorch": torch.__version__,
            "instruction set": torch.backends.cpu.get_cpu_capability().lower(),
            "threads": str(torch.get_num_threads()),
        }

    def synchronize(self) -> None:
        """Wait for the GPU."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


class _OnGpu(TorchBackend):
    """What the name ``"torch-cuda"`` stands for."""

    def __init__(self) -> None:
        super().__init__("cuda")


def _available(given: str | torch.device) -> torch.device:
    kind, _, number = str(given).partition(":")
    if kind not in ("cpu", "cuda") or not (number or "0").isdecimal():
        raise ValueError(
            f"TorchBackend: device is {given!r}, but must be 'cpu', 'cuda' or 'cuda:N'"
        )
    if kind == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        why = "finds none" if torch.backends.cuda.is_built() else "was built without CUDA"
        raise ValueError(
            f"TorchBackend: device {given!r} needs a GPU, but PyTorch {torch.__version__} {why}"
        )
    index = int(number) if number else torch.cuda.current_device()
    count = torch.cuda.device_count()
    if index >= count:
        raise ValueError(f"TorchBackend: device is {given!r}, but the last is 'cuda:{count - 1}'")
    return torch.device("cuda", index)
