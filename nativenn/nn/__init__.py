"""Layers, modules, models, losses, training and checkpoints, on any backend."""

from nativenn.nn._checkpoint.file import read_metadata
from nativenn.nn._layers.activation import Dropout, LogSoftmax, ReLU, Sigmoid, Softmax, Tanh
from nativenn.nn._layers.base import Layer
from nativenn.nn._layers.containers import Concat, Residual, Sequential
from nativenn.nn._layers.context import Context, InitContext
from nativenn.nn._layers.conv import Conv1d, Conv2d, Conv3d, ConvTranspose2d, ConvTranspose3d
from nativenn.nn._layers.linear import Linear
from nativenn.nn._layers.module import Module, Parameter
from nativenn.nn._layers.norm import BatchNorm
from nativenn.nn._layers.pool import (
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    GlobalAvgPool,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
)
from nativenn.nn._layers.shape import Flatten, Interpolate, Reshape, ZeroPadding2d
from nativenn.nn._model.inputs import Input
from nativenn.nn._model.load import load
from nativenn.nn._model.model import Model
from nativenn.nn._training.losses import CrossEntropyLoss, MseLoss, loss
from nativenn.nn._training.trainer import NonFiniteLoss, Trainer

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
    "Input",
    "Interpolate",
    "Layer",
    "Linear",
    "LogSoftmax",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "Model",
    "Module",
    "MseLoss",
    "NonFiniteLoss",
    "Parameter",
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
    "loss",
    "read_metadata",
]
