"""Layers, modules, models, losses, training and checkpoints, on any backend."""

from typing import TYPE_CHECKING

from nativenn._lazy import lazy_names
from nativenn.nn._checkpoint.file import read_metadata
from nativenn.nn._layers.context import Context, InitContext
from nativenn.nn._layers.custom import Layer
from nativenn.nn._layers.module import Buffer, Module, Parameter
from nativenn.nn._model.inputs import Input
from nativenn.nn._model.load import load
from nativenn.nn._model.model import Model

if TYPE_CHECKING:
    from nativenn.nn._layers.activation import (
        ELU,
        GELU,
        Dropout,
        Hardsigmoid,
        Hardswish,
        LeakyReLU,
        LogSoftmax,
        ReLU,
        ReLU6,
        Sigmoid,
        SiLU,
        Softmax,
        Softplus,
        Tanh,
    )
    from nativenn.nn._layers.attention import MultiheadAttention
    from nativenn.nn._layers.containers import Concat, Residual, Sequential
    from nativenn.nn._layers.conv import (
        Conv1d,
        Conv2d,
        Conv3d,
        ConvTranspose1d,
        ConvTranspose2d,
        ConvTranspose3d,
    )
    from nativenn.nn._layers.embedding import Embedding
    from nativenn.nn._layers.linear import Linear
    from nativenn.nn._layers.norm import BatchNorm, GroupNorm, LayerNorm, RMSNorm
    from nativenn.nn._layers.pool import (
        AdaptiveAvgPool2d,
        AvgPool1d,
        AvgPool2d,
        AvgPool3d,
        GlobalAvgPool,
        MaxPool1d,
        MaxPool2d,
        MaxPool3d,
    )
    from nativenn.nn._layers.recurrent import GRU, LSTM
    from nativenn.nn._layers.shape import (
        Flatten,
        Identity,
        Interpolate,
        Reshape,
        Transpose,
        ZeroPadding2d,
    )
    from nativenn.nn._layers.transformer import TransformerDecoderLayer, TransformerEncoderLayer
    from nativenn.nn._model.lora import lora, merge_lora
    from nativenn.nn._model.quantize import quantize
    from nativenn.nn._training.losses import (
        BCEWithLogitsLoss,
        CrossEntropyLoss,
        CTCLoss,
        HuberLoss,
        L1Loss,
        MSELoss,
        MseLoss,
        loss,
    )
    from nativenn.nn._training.step import NonFiniteLoss
    from nativenn.nn._training.trainer import Trainer

__all__ = [
    "ELU",
    "GELU",
    "GRU",
    "LSTM",
    "AdaptiveAvgPool2d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "BCEWithLogitsLoss",
    "BatchNorm",
    "Buffer",
    "CTCLoss",
    "Concat",
    "Context",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "CrossEntropyLoss",
    "Dropout",
    "Embedding",
    "Flatten",
    "GlobalAvgPool",
    "GroupNorm",
    "Hardsigmoid",
    "Hardswish",
    "HuberLoss",
    "Identity",
    "InitContext",
    "Input",
    "Interpolate",
    "L1Loss",
    "Layer",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LogSoftmax",
    "MSELoss",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "Model",
    "Module",
    "MseLoss",
    "MultiheadAttention",
    "NonFiniteLoss",
    "Parameter",
    "RMSNorm",
    "ReLU",
    "ReLU6",
    "Reshape",
    "Residual",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "Tanh",
    "Trainer",
    "TransformerDecoderLayer",
    "TransformerEncoderLayer",
    "Transpose",
    "ZeroPadding2d",
    "load",
    "lora",
    "loss",
    "merge_lora",
    "quantize",
    "read_metadata",
]

# The layers and training load on first use, since running an ONNX file needs neither.
_LAZY_NAMES = {
    **{name: "_layers.families" for name in __all__ if name not in globals()},
    **{name: "_training.losses" for name in __all__ if name.lower().endswith("loss")},
    "NonFiniteLoss": "_training.step",
    "Trainer": "_training.trainer",
    "lora": "_model.lora",
    "merge_lora": "_model.lora",
    "quantize": "_model.quantize",
}
if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_names(__name__, _LAZY_NAMES)
