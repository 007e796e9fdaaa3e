"""Traits: groups of operations that a backend may have. All argument checks live here."""

from nativenn.traits._call import Tensor
from nativenn.traits._formats import pack_integers, pack_weight, quantize_weight
from nativenn.traits.activation import ReLU, Sigmoid, Softmax, Tanh
from nativenn.traits.attention import Attention, Heads
from nativenn.traits.backend import Backend, Unsupported
from nativenn.traits.broadcast import Elementwise
from nativenn.traits.channels_last import ChannelsLastConv, Winograd
from nativenn.traits.conv import Conv2d, Conv3d, Im2col
from nativenn.traits.elementwise import (
    Add,
    Axpy,
    Axpys,
    Concat,
    Copy,
    Dropout,
    DropoutMask,
    Maximum,
    Mul,
    Scale,
    Sub,
)
from nativenn.traits.integer import IntegerProduct
from nativenn.traits.linalg import Bias, Gemm, Linear
from nativenn.traits.loss import CrossEntropy, Mse
from nativenn.traits.movement import Gather, Slice, Transpose
from nativenn.traits.norm import BatchNorm, ChannelsLastBatchNorm
from nativenn.traits.optim import Adam, Sgd
from nativenn.traits.pool import AvgPool2d, AvgPool3d, MaxPool2d, MaxPool3d
from nativenn.traits.quantized import Quantized
from nativenn.traits.recurrent import Gru, Lstm
from nativenn.traits.reduction import Reduce
from nativenn.traits.resample import Interpolate, PaddingCopy2d
from nativenn.traits.sample_norm import GroupNorm, LayerNorm, RmsNorm
from nativenn.traits.window import Window

__all__ = [
    "Adam",
    "Add",
    "Attention",
    "AvgPool2d",
    "AvgPool3d",
    "Axpy",
    "Axpys",
    "Backend",
    "BatchNorm",
    "Bias",
    "ChannelsLastBatchNorm",
    "ChannelsLastConv",
    "Concat",
    "Conv2d",
    "Conv3d",
    "Copy",
    "CrossEntropy",
    "Dropout",
    "DropoutMask",
    "Elementwise",
    "Gather",
    "Gemm",
    "GroupNorm",
    "Gru",
    "Heads",
    "Im2col",
    "IntegerProduct",
    "Interpolate",
    "LayerNorm",
    "Linear",
    "Lstm",
    "MaxPool2d",
    "MaxPool3d",
    "Maximum",
    "Mse",
    "Mul",
    "PaddingCopy2d",
    "Quantized",
    "ReLU",
    "Reduce",
    "RmsNorm",
    "Scale",
    "Sgd",
    "Sigmoid",
    "Slice",
    "Softmax",
    "Sub",
    "Tanh",
    "Tensor",
    "Transpose",
    "Unsupported",
    "Window",
    "Winograd",
    "pack_integers",
    "pack_weight",
    "quantize_weight",
]
