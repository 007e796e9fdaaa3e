"""Layers, models, losses, training and checkpoints, on any backend."""

from nativenn.nn._activation import Dropout, LogSoftmax, ReLU, Sigmoid, Softmax, Tanh
from nativenn.nn._checkpoint import read_metadata
from nativenn.nn._containers import Concat, Residual, Sequential
from nativenn.nn._context import Context
from nativenn.nn._conv import Conv1d, Conv2d, Conv3d, ConvTranspose2d, ConvTranspose3d
from nativenn.nn._graph import InitContext
from nativenn.nn._layer import Layer
from nativenn.nn._linear import Linear
from nativenn.nn._load import load
from nativenn.nn._loss import CrossEntropyLoss, MseLoss
from nativenn.nn._model import Model
from nativenn.nn._norm import BatchNorm
from nativenn.nn._pool import (
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    GlobalAvgPool,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
)
from nativenn.nn._shape import Flatten, Interpolate, Reshape, ZeroPadding2d
from nativenn.nn._trainer import NonFiniteLoss, Trainer

__all__ = [
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "BatchNorm",
    "Concat",
    "Context",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "CrossEntropyLoss",
    "Dropout",
    "Flatten",
    "GlobalAvgPool",
    "InitContext",
    "Interpolate",
    "Layer",
    "Linear",
    "LogSoftmax",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "Model",
    "MseLoss",
    "NonFiniteLoss",
    "ReLU",
    "Reshape",
    "Residual",
    "Sequential",
    "Sigmoid",
    "Softmax",
    "Tanh",
    "Trainer",
    "ZeroPadding2d",
    "load",
    "read_metadata",
]
