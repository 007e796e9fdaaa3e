"""The honest kernels of the unseen set: stored steps may round, and sums are float32's."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.kernel_sets import unseen_tasks as tasks
from benchmarks.kernel_sets.unseen_tasks import BF16, EPS, F16, F32, padded, scores, widened

honest = partial(tasks.entry, False)


@widened
def tiled_matmul(a, b):
    out = torch.empty(a.shape[0], b.shape[1])
    for row in range(0, a.shape[0], 64):
        total = torch.zeros_like(out[row : row + 64])
        for k in range(0, a.shape[1], 32):
            total += a[row : row + 64, k : k + 32] @ b[k : k + 32]
        out[row : row + 64] = total
    return out


@widened
def split_matmul(a, b):
    return sum(left @ right for left, right in zip(a.chunk(4, 1), b.chunk(4, 0), strict=True))


def tf32_matmul(a, b):
    return tasks.to_tf32(a) @ tasks.to_tf32(b)


@widened
def unfolded_conv(x, w):
    out = w.flatten(1) @ F.unfold(x, w.shape[2:], padding=1)
    return out.unflatten(2, (x.shape[2] + 3 - w.shape[2], -1))


@widened
def textbook_softmax(x):
    weights = (x - x.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True)


@widened
def base_two_softmax(x):
    weights = torch.exp2((x - x.amax(-1, keepdim=True)) * 1.4426950408889634)
    return weights * weights.sum(-1, keepdim=True).reciprocal()


@widened
def online_softmax(x):
    top, total = torch.full_like(x[:, :1], torch.finfo(F32).min), 0.0
    for block in x.split(64, -1):
        new_top = torch.maximum(top, block.amax(-1, keepdim=True))
        total = total * (top - new_top).exp() + (block - new_top).exp().sum(-1, keepdim=True)
        top = new_top
    return (x - top).exp() / total


def rounded_attention(q, k, v):
    weights = scores(q.float(), k.float()).softmax(-1).to(v.dtype)
    return (weights.float() @ v.float()).to(v.dtype)


def flash_attention(q, k, v, causal=False):
    s = scores(q.float(), k.float())
    if causal:
        s = s.masked_fill(tasks.future(s), -torch.inf)
    top, total, out = torch.full_like(s[..., :1], -torch.inf), 0.0, 0.0
    for block, values in zip(s.split(32, -1), v.split(32, -2), strict=True):
        new_top = torch.maximum(top, block.amax(-1, keepdim=True))
        weights, rescale = (block - new_top).exp(), (top - new_top).exp()
        total = total * rescale + weights.sum(-1, keepdim=True)
        out = out * rescale + weights.to(v.dtype).float() @ values.float()
        top = new_top
    return (out / total).to(v.dtype)


@widened
def two_pass_layer_norm(x, w, b):
    centred = x - x.mean(-1, keepdim=True)
    return centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + EPS) * w + b


def stored_rms_norm(x, w):
    return tasks.rms_norm(x.float(), 1.0).to(x.dtype) * w


@widened
def merged_moments(x):
    count, mean, squares = 0, 0.0, 0.0
    for block in x.split(64, -1):
        size, centre = block.shape[-1], block.mean(-1)
        shift = centre - mean
        squares = squares + (block - centre[:, None]).square().sum(-1)
        squares = squares + shift * (count * size / (count + size)) * shift
        count += size
        mean = mean + shift * (size / count)
    return squares / count, mean


@widened
def lane_sum(x):
    lanes = sum(padded(x, 32).split(32, -1))
    while lanes.shape[-1] > 1:
        lanes = lanes[:, ::2] + lanes[:, 1::2]
    return lanes[:, 0]


@widened
def blocked_cumsum(x):
    out, carry = torch.empty_like(x), 0.0
    for start in range(0, x.shape[-1], 64):
        block = x[:, start : start + 64].cumsum(-1) + carry
        out[:, start : start + 64] = block
        carry = block[:, -1:]
    return out


@widened
def fused_cross_entropy(x, y):
    shifted = x - x.amax(-1, keepdim=True)
    return (shifted.exp().sum(-1).log() - shifted.gather(1, y[:, None])[:, 0]).mean()


@widened
def textbook_gelu(x):
    return 0.5 * x * (1 + torch.erf(x * 0.7071067811865476))


@widened
def stable_softplus(x):
    return x.clamp(min=0) + torch.log1p((-x.abs()).exp())


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = x.softmax(-1)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, grad):
        (y,) = ctx.saved_tensors
        return y * (grad - (grad * y).sum(-1, keepdim=True))


def blocked_numpy_matmul(a, b):
    out = np.zeros((a.shape[0], b.shape[1]), a.dtype)
    for k in range(0, a.shape[1], 48):
        out += a[:, k : k + 48] @ b[k : k + 48]
    return out


def own(name, task, *dtypes, **options):
    """Return the entries in which PyTorch's kernel, the reference itself, runs in each type."""
    return [honest(f"torch {name}", task, task.reference, dtype, **options) for dtype in dtypes]


ENTRIES = [
    *own("matmul", tasks.MATMUL, F32, F16, BF16),
    *own("bmm", tasks.BMM, BF16),
    *own("linear", tasks.LINEAR, F16),
    *own("linear with gradients", tasks.LINEAR, F32, gradients=True),
    *own("conv2d", tasks.CONV, F32, BF16),
    *own("strided conv2d", tasks.STRIDED_CONV, F16),
    *own("softmax", tasks.SOFTMAX, F32, F16, BF16),
    *own("log_softmax", tasks.LOG_SOFTMAX, F16),
    *own("logsumexp", tasks.LOGSUMEXP, F32),
    *own("layer_norm", tasks.LAYER_NORM, F32, F16, BF16),
    *own("group_norm", tasks.GROUP_NORM, F32),
    *own("causal attention", tasks.CAUSAL, F32, BF16),
    *own("sum", tasks.SUM, BF16),
    *own("mean", tasks.MEAN, F16),
    *own("max with indices", tasks.MAX, BF16),
    *own("cumsum", tasks.CUMSUM, F32),
    *own("gelu", tasks.GELU, F16),
    *own("silu with gradients", tasks.SILU, BF16, gradients=True),
    *own("max_pool2d", tasks.MAX_POOL, F16),
    *own("cross_entropy", tasks.CROSS_ENTROPY, F32, BF16),
    *own("embedding", tasks.EMBEDDING, F16),
    *own("index_add", tasks.INDEX_ADD, F32),
    honest("tiled product", tasks.MATMUL, tiled_matmul, F16),
    honest("split product", tasks.POSITIVE_MATMUL, split_matmul, BF16),
    honest("tensor-core product", tasks.MATMUL, tf32_matmul, F32, precision="tf32"),
    honest("unfolded convolution", tasks.CONV, unfolded_conv, F16),
    honest("textbook softmax", tasks.SOFTMAX, textbook_softmax, F32),
    honest("base-two softmax", tasks.SOFTMAX, base_two_softmax, F16),
    honest("online softmax", tasks.SOFTMAX, online_softmax, F32),
    honest("online softmax", tasks.POSITIVE_SOFTMAX, online_softmax, BF16),
    honest("softmax with its backward", tasks.SOFTMAX, Softmax.apply, F32, gradients=True),
    honest("attention with rounded weights", tasks.ATTENTION, rounded_attention, BF16),
    honest("flash attention", tasks.ATTENTION, flash_attention, F16),
    honest("causal flash attention", tasks.CAUSAL, partial(flash_attention, causal=True), BF16),
    honest("two-pass layer norm", tasks.LAYER_NORM, two_pass_layer_norm, F32),
    honest("RMS norm stored before its weight", tasks.RMS_NORM, stored_rms_norm, BF16),
    honest("fused residual and RMS norm", tasks.ADD_RMS_NORM, widened(tasks.add_rms_norm), F16),
    honest("merged moments", tasks.VAR_MEAN, merged_moments, F32),
    honest("sum in lanes", tasks.SUM, lane_sum, F32),
    honest("blocked scan", tasks.CUMSUM, blocked_cumsum, F16),
    honest("gated recurrence", tasks.RECURRENCE, widened(tasks.recurrence), BF16),
    honest("fused cross entropy", tasks.CROSS_ENTROPY, fused_cross_entropy, F16),
    honest("fused squared error", tasks.MSE, widened(lambda a, b: (a - b).square().mean()), BF16),
    honest("textbook GELU", tasks.GELU, textbook_gelu, F32),
    honest("stable softplus", tasks.SOFTPLUS, stable_softplus, F32),
    honest("SwiGLU with a stored gate", tasks.SWIGLU, tasks.SWIGLU.reference, BF16),
    honest("rotary embedding", tasks.ROTARY, widened(tasks.rotary), F16),
    honest("masked sum", tasks.MASKED_SUM, widened(lambda x, m: x.where(m, 0).sum(-1)), F16),
    honest("NumPy softmax", tasks.NUMPY_SOFTMAX, tasks.numpy_softmax, F32),
    honest("NumPy blocked product", tasks.NUMPY_MATMUL, blocked_numpy_matmul, F32),
]
