"""Differentiable functions, with NumPy's names, broadcasting and keywords.

On a `nativenn.Tensor`, each adds to the graph that is being traced. On arrays, it runs at once.
"""

from nativenn.ops import _passes as _passes
from nativenn.ops._arithmetic import abs, clip, maximum, minimum, sign, square, where
from nativenn.ops._attention import attention
from nativenn.ops._base import stop_gradient
from nativenn.ops._control import cond, scan, while_loop
from nativenn.ops._conv import conv, conv_transpose
from nativenn.ops._creation import arange, eye, full, ones, tril, triu, zeros
from nativenn.ops._debug import debug
from nativenn.ops._einsum import einsum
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
from nativenn.ops._grids import affine_grid, grid_sample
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
from nativenn.ops._patches import fold, max_pool_indices
from nativenn.ops._placing import one_hot, roll, scatter_add, tile
from nativenn.ops._pool import avg_pool, max_pool
from nativenn.ops._products import linear, matmul
from nativenn.ops._random import dropout, random_normal, random_uniform
from nativenn.ops._reduction import (
    argmax,
    cumsum,
    logsumexp,
    max,
    mean,
    min,
    norm,
    prod,
    std,
    sum,
    var,
)
from nativenn.ops._regions import roi_align
from nativenn.ops._resample import interpolate
from nativenn.ops._rotary import rotary_embedding
from nativenn.ops._sample_norm import group_norm, layer_norm, rms_norm
from nativenn.ops._selection import nonzero, repeat
from nativenn.ops._softmax import log_softmax, softmax
from nativenn.ops._sorting import argsort, sort, top_k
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
    "affine_grid",
    "arange",
    "argmax",
    "argsort",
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
    "cond",
    "conv",
    "conv_transpose",
    "cos",
    "cosh",
    "cross_entropy",
    "cumsum",
    "debug",
    "dft",
    "dropout",
    "einsum",
    "elu",
    "erf",
    "exp",
    "expand_dims",
    "expm1",
    "eye",
    "flip",
    "floor",
    "fold",
    "full",
    "gelu",
    "grid_sample",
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
    "max_pool_indices",
    "maximum",
    "mean",
    "min",
    "minimum",
    "nonzero",
    "norm",
    "one_hot",
    "ones",
    "ones_like",
    "pad",
    "prod",
    "random_normal",
    "random_uniform",
    "relu",
    "repeat",
    "reshape",
    "rms_norm",
    "roi_align",
    "roll",
    "rotary_embedding",
    "round",
    "scan",
    "scatter_add",
    "sigmoid",
    "sign",
    "silu",
    "sin",
    "sinh",
    "softmax",
    "softplus",
    "sort",
    "split",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "std",
    "stft",
    "stop_gradient",
    "sum",
    "swapaxes",
    "take",
    "take_along_axis",
    "tan",
    "tanh",
    "tile",
    "top_k",
    "transpose",
    "tril",
    "triu",
    "update_slice",
    "var",
    "where",
    "while_loop",
    "zeros",
    "zeros_like",
]
