"""The unseen set's tasks, each a reference with an example, and what its kernels share."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.kernel_sets import Entry

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
EPS = 1e-5


@dataclass(frozen=True)
class Draw:
    """Seeded tensors for one example."""

    dtype: torch.dtype
    generator: torch.Generator

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator).to(self.dtype)

    def uniform(self, *shape):
        return torch.rand(shape, generator=self.generator).to(self.dtype)

    def integers(self, low, high, *shape):
        return torch.randint(low, high, shape, generator=self.generator)


@dataclass(frozen=True)
class Task:
    """What a kernel should compute, and how to draw its example."""

    reference: Callable[..., Any]
    example: Callable[[Draw], tuple[Any, ...]]


def entry(faulty, name, task, kernel, dtype, **options):
    """Return the entry of one kernel in one type, with an example that its name seeds."""
    name = f"{name}, {str(dtype).removeprefix('torch.')}"
    draw = Draw(dtype, torch.Generator().manual_seed(zlib.crc32(name.encode())))
    return Entry(name, kernel, task.reference, [task.example(draw)], faulty, options)


def cast(value, dtype):
    """Convert a float tensor, and leave anything else."""
    return value.to(dtype) if torch.is_tensor(value) and value.is_floating_point() else value


def widened(body):
    """Load into float32, compute, and store in the first argument's type, as most kernels do."""

    def kernel(*arguments):
        result = body(*(cast(argument, F32) for argument in arguments))
        if isinstance(result, tuple):
            return tuple(cast(part, arguments[0].dtype) for part in result)
        return cast(result, arguments[0].dtype)

    return kernel


def padded(x, block, value=0.0):
    """Fill the last axis up to whole blocks, as a masked load does."""
    return F.pad(x, (0, -x.shape[-1] % block), value=value)


def to_tf32(x):
    """Round float32 to ten bits of fraction."""
    return ((x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(F32)


def scores(q, k):
    return q @ k.transpose(-1, -2) * q.shape[-1] ** -0.5


def future(s):
    """Return the mask of the keys that come after each query."""
    return torch.ones(s.shape[-2:], dtype=torch.bool).triu(1)


def rms_norm(x, weight):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + EPS) * weight


def add_rms_norm(x, residual, weight):
    total = x + residual
    return rms_norm(total, weight), total


def rotary(x, angle):
    first, second = x[..., 0], x[..., 1]
    cos, sin = angle.cos(), angle.sin()
    return torch.stack([first * cos - second * sin, first * sin + second * cos], -1)


def recurrence(x, gate):
    state, states = torch.zeros_like(x[:, 0]), []
    for step in range(x.shape[1]):
        state = gate[:, step].sigmoid() * state + x[:, step]
        states.append(state)
    return torch.stack(states, 1)


def numpy_softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def rows(draw):
    return (draw.normal(12, 256),)


def positive_rows(draw):
    return (draw.uniform(12, 256),)


def pair(draw):
    return draw.normal(12, 256), draw.normal(12, 256)


def heads(draw):
    return tuple(draw.normal(2, 3, 64, 16) for _ in range(3))


MATMUL = Task(torch.matmul, lambda d: (d.normal(32, 128), d.normal(128, 64)))
POSITIVE_MATMUL = Task(torch.matmul, lambda d: (d.uniform(32, 256), d.uniform(256, 16)))
BMM = Task(torch.bmm, lambda d: (d.normal(3, 16, 64), d.normal(3, 64, 32)))
LINEAR = Task(F.linear, lambda d: (d.normal(16, 128), d.normal(32, 128), d.normal(32)))
CONV = Task(
    lambda x, w: F.conv2d(x, w, padding=1), lambda d: (d.normal(2, 8, 12, 16), d.normal(4, 8, 3, 3))
)
STRIDED_CONV = Task(lambda x, w: F.conv2d(x, w, stride=2, padding=1), CONV.example)
SOFTMAX = Task(lambda x: torch.softmax(x, -1), rows)
POSITIVE_SOFTMAX = Task(SOFTMAX.reference, positive_rows)
LOG_SOFTMAX = Task(lambda x: torch.log_softmax(x, -1), rows)
LOGSUMEXP = Task(lambda x: torch.logsumexp(x, -1), rows)
LAYER_NORM = Task(
    lambda x, w, b: F.layer_norm(x, x.shape[-1:], w, b, EPS),
    lambda d: (d.normal(12, 256), d.normal(256), d.normal(256)),
)
RMS_NORM = Task(rms_norm, lambda d: (d.normal(12, 256), d.normal(256)))
ADD_RMS_NORM = Task(add_rms_norm, lambda d: (*pair(d), d.normal(256)))
GROUP_NORM = Task(lambda x: F.group_norm(x, 2), lambda d: (d.normal(3, 8, 6, 10),))
NORMALIZE = Task(lambda x: F.normalize(x, dim=-1, eps=1e-6), rows)
ATTENTION = Task(lambda q, k, v: scores(q, k).softmax(-1) @ v, heads)
CAUSAL = Task(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True), heads)
SUM = Task(lambda x: x.sum(-1), positive_rows)
MEAN = Task(lambda x: x.mean(-1), positive_rows)
AMAX = Task(lambda x: x.amax(-1), positive_rows)
MAX = Task(lambda x: tuple(x.max(-1)), rows)
ARGMAX = Task(lambda x: x.argmax(-1), rows)
VAR_MEAN = Task(lambda x: torch.var_mean(x, -1, correction=0), rows)
NORM = Task(lambda x: torch.linalg.vector_norm(x, dim=-1), rows)
CUMSUM = Task(lambda x: x.cumsum(-1), positive_rows)
RECURRENCE = Task(recurrence, lambda d: (d.normal(4, 32), d.normal(4, 32)))
ADD = Task(torch.add, pair)
RELU = Task(torch.relu, rows)
GELU = Task(F.gelu, rows)
TANH = Task(torch.tanh, rows)
SILU = Task(F.silu, rows)
SOFTPLUS = Task(F.softplus, rows)
SWIGLU = Task(lambda gate, up: F.silu(gate) * up, pair)
ROTARY = Task(rotary, lambda d: (d.normal(3, 24, 16, 2), d.normal(24, 16)))
MAX_POOL = Task(lambda x: F.max_pool2d(x, 3, 2, 1), lambda d: (d.uniform(2, 4, 12, 16),))
CROSS_ENTROPY = Task(F.cross_entropy, lambda d: (d.normal(32, 50), d.integers(0, 50, 32)))
IGNORING_ENTROPY = Task(
    lambda x, y: F.cross_entropy(x, y, ignore_index=0),
    lambda d: (d.normal(64, 10), d.integers(0, 10, 64)),
)
MSE = Task(F.mse_loss, pair)
HUBER = Task(F.smooth_l1_loss, lambda d: (d.uniform(12, 256), d.uniform(12, 256)))
BINARY_ENTROPY = Task(
    lambda x, y: F.binary_cross_entropy_with_logits(x, y.to(x.dtype)),
    lambda d: (d.normal(12, 64), d.integers(0, 2, 12, 64)),
)
EMBEDDING = Task(
    lambda w, i: F.embedding(i, w), lambda d: (d.normal(400, 16), d.integers(0, 400, 96))
)
INDEX_ADD = Task(
    lambda base, i, x: base.index_add(0, i, x),
    lambda d: (d.normal(40, 16), d.integers(0, 40, 24), d.normal(24, 16)),
)
MASKED_SUM = Task(
    lambda x, keep: (x * keep).sum(-1), lambda d: (d.normal(12, 256), d.integers(0, 2, 12, 256) > 0)
)
NUMPY_SOFTMAX = Task(numpy_softmax, lambda d: (d.normal(12, 256).numpy(),))
NUMPY_MATMUL = Task(np.matmul, lambda d: (d.normal(32, 128).numpy(), d.normal(128, 64).numpy()))
NUMPY_MEAN = Task(lambda x: x.mean(-1), lambda d: (d.uniform(12, 256).numpy(),))
