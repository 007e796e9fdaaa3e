"""The reference backend: the definition of every operation, in plain Python.

NumPy only stores the tensors. Arithmetic is on Python floats, sums are exact until they are
rounded, and a float32 result is rounded once, when it is stored.
"""

from nativenn.backends.reference.activation import Activation
from nativenn.backends.reference.attention import Attention
from nativenn.backends.reference.broadcast import Broadcast
from nativenn.backends.reference.channels_last import ChannelsLast
from nativenn.backends.reference.conv import Conv
from nativenn.backends.reference.elementwise import Elementwise
from nativenn.backends.reference.integer import Integers
from nativenn.backends.reference.linalg import Linalg
from nativenn.backends.reference.loss import Loss
from nativenn.backends.reference.movement import Movement
from nativenn.backends.reference.norm import Norm
from nativenn.backends.reference.optim import Optim
from nativenn.backends.reference.pool import Pool
from nativenn.backends.reference.quantized import FewerBits
from nativenn.backends.reference.recurrent import Recurrent
from nativenn.backends.reference.reduction import Reduction
from nativenn.backends.reference.resample import Resample
from nativenn.backends.reference.sample_norm import SampleNorm

__all__ = ["ReferenceBackend"]


class ReferenceBackend(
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
    """Every trait, written to be read and not to be fast."""

    name = "reference"
