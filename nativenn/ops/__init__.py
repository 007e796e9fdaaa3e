"""Differentiable functions, with NumPy's names, broadcasting and keywords.

On a `nativenn.Tensor`, each adds to the graph that is being traced. On arrays, it runs at once.
"""

from nativenn.ops import _passes as _passes
from nativenn.ops._arithmetic import abs, clip, maximum, minimum, square, where
from nativenn.ops._attention import attention
from nativenn.ops._base import stop_gradient
from nativenn.ops._conv import conv, conv_transpose
from nativenn.ops._creation import arange, eye, full, ones, tril, triu, zeros
from nativenn.ops._elementwise import (
    cos,
    elu,
    erf,
    exp,
    gelu,
    hard_sigmoid,
    hard_swish,
    leaky_relu,
    log,
    log1p,
    relu,
    sigmoid,
    silu,
    sin,
    softplus,
    sqrt,
    tanh,
)
from nativenn.ops._indexing import flip, take, take_along_axis
from nativenn.ops._losses import cross_entropy
from nativenn.ops._movement import (
    broadcast_to,
    concat,
    expand_dims,
    ones_like,
    reshape,
    split,
    squeeze,
    stack,
    swapaxes,
    transpose,
    zeros_like,
)
from nativenn.ops._padding import pad
from nativenn.ops._pool import avg_pool, max_pool
from nativenn.ops._products import linear, matmul
from nativenn.ops._random import dropout, random_normal, random_uniform
from nativenn.ops._reduction import argmax, cumsum, logsumexp, max, mean, min, sum, var
from nativenn.ops._resample import interpolate
from nativenn.ops._sample_norm import group_norm, layer_norm, rms_norm
from nativenn.ops._softmax import log_softmax, softmax

__all__ = [
    "abs",
    "arange",
    "argmax",
    "attention",
    "avg_pool",
    "broadcast_to",
    "clip",
    "concat",
    "conv",
    "conv_transpose",
    "cos",
    "cross_entropy",
    "cumsum",
    "dropout",
    "elu",
    "erf",
    "exp",
    "expand_dims",
    "eye",
    "flip",
    "full",
    "gelu",
    "group_norm",
    "hard_sigmoid",
    "hard_swish",
    "interpolate",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log",
    "log1p",
    "log_softmax",
    "logsumexp",
    "matmul",
    "max",
    "max_pool",
    "maximum",
    "mean",
    "min",
    "minimum",
    "ones",
    "ones_like",
    "pad",
    "random_normal",
    "random_uniform",
    "relu",
    "reshape",
    "rms_norm",
    "sigmoid",
    "silu",
    "sin",
    "softmax",
    "softplus",
    "split",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "stop_gradient",
    "sum",
    "swapaxes",
    "take",
    "take_along_axis",
    "tanh",
    "transpose",
    "tril",
    "triu",
    "var",
    "where",
    "zeros",
    "zeros_like",
]
