"""Differentiable functions, with NumPy's names, broadcasting and keywords.

On a `nativenn.Tensor`, each adds to the graph that is being traced. On arrays, it runs at once.
"""

from nativenn.ops import _passes as _passes
from nativenn.ops._arithmetic import abs, clip, maximum, minimum, sign, square, where
from nativenn.ops._attention import attention
from nativenn.ops._base import stop_gradient
from nativenn.ops._conv import conv, conv_transpose
from nativenn.ops._creation import arange, eye, full, ones, tril, triu, zeros
from nativenn.ops._elementwise import (
    ceil,
    elu,
    erf,
    exp,
    expm1,
    floor,
    gelu,
    hard_sigmoid,
    hard_swish,
    leaky_relu,
    log,
    log1p,
    relu,
    round,
    sigmoid,
    silu,
    softplus,
    sqrt,
    tanh,
)
from nativenn.ops._fourier import dft, stft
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
from nativenn.ops._selection import nonzero, repeat
from nativenn.ops._softmax import log_softmax, softmax
from nativenn.ops._trigonometry import (
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atanh,
    cos,
    cosh,
    sin,
    sinh,
    tan,
)
from nativenn.ops._updates import update_slice

__all__ = [
    "abs",
    "acos",
    "acosh",
    "arange",
    "argmax",
    "asin",
    "asinh",
    "atan",
    "atanh",
    "attention",
    "avg_pool",
    "broadcast_to",
    "ceil",
    "clip",
    "concat",
    "conv",
    "conv_transpose",
    "cos",
    "cosh",
    "cross_entropy",
    "cumsum",
    "dft",
    "dropout",
    "elu",
    "erf",
    "exp",
    "expand_dims",
    "expm1",
    "eye",
    "flip",
    "floor",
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
    "nonzero",
    "ones",
    "ones_like",
    "pad",
    "random_normal",
    "random_uniform",
    "relu",
    "repeat",
    "reshape",
    "rms_norm",
    "round",
    "sigmoid",
    "sign",
    "silu",
    "sin",
    "sinh",
    "softmax",
    "softplus",
    "split",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "stft",
    "stop_gradient",
    "sum",
    "swapaxes",
    "take",
    "take_along_axis",
    "tan",
    "tanh",
    "transpose",
    "tril",
    "triu",
    "update_slice",
    "var",
    "where",
    "zeros",
    "zeros_like",
]
