"""The default backend: Cython around vector micro-kernels, on a thread pool."""

from nativenn import _threadpoolctl
from nativenn.backends.native.activation import NativeActivation
from nativenn.backends.native.attention import NativeAttention
from nativenn.backends.native.broadcast import NativeBroadcast
from nativenn.backends.native.conv import NativeConv
from nativenn.backends.native.elementwise import NativeElementwise
from nativenn.backends.native.linalg import NativeLinalg
from nativenn.backends.native.loss import NativeLoss
from nativenn.backends.native.movement import NativeMovement
from nativenn.backends.native.norm import NativeNorm
from nativenn.backends.native.optim import NativeOptim
from nativenn.backends.native.pool import NativePool
from nativenn.backends.native.quantized import NativeQuantized
from nativenn.backends.native.recurrent import NativeRecurrent
from nativenn.backends.native.reduction import NativeReduction
from nativenn.backends.native.resample import NativeResample
from nativenn.backends.native.runtime._recording import with_shortcuts

__all__ = ["NativeBackend"]

_threadpoolctl.register()


@with_shortcuts
class NativeBackend(
    NativeConv,
    NativeLinalg,
    NativeOptim,
    NativeActivation,
    NativeElementwise,
    NativeLoss,
    NativeNorm,
    NativePool,
    NativeResample,
    NativeBroadcast,
    NativeReduction,
    NativeMovement,
    NativeAttention,
    NativeRecurrent,
    NativeQuantized,
):
    """Every trait, vectorised for this CPU and threaded."""

    name = "native"
