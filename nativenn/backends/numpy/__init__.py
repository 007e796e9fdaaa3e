"""The vectorised NumPy backend: the oracle at large sizes, and the baseline for speed."""

from nativenn.backends.numpy.activation import Activation
from nativenn.backends.numpy.attention import Attention
from nativenn.backends.numpy.broadcast import Broadcast
from nativenn.backends.numpy.channels_last import ChannelsLast
from nativenn.backends.numpy.conv import Conv
from nativenn.backends.numpy.elementwise import Elementwise
from nativenn.backends.numpy.integer import Integers
from nativenn.backends.numpy.linalg import Linalg
from nativenn.backends.numpy.loss import Loss
from nativenn.backends.numpy.movement import Movement
from nativenn.backends.numpy.norm import Norm
from nativenn.backends.numpy.optim import Optim
from nativenn.backends.numpy.pool import Pool
from nativenn.backends.numpy.quantized import FewerBits
from nativenn.backends.numpy.recurrent import Recurrent
from nativenn.backends.numpy.reduction import Reduction
from nativenn.backends.numpy.resample import Resample
from nativenn.backends.numpy.sample_norm import SampleNorm

__all__ = ["NumpyBackend"]


class NumpyBackend(
    Linalg,
    ChannelsLast,
    Norm,
    Conv,
    Pool,
    Resample,
    SampleNorm,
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
    """Every trait, on NumPy's ufuncs and its BLAS."""

    name = "numpy"
