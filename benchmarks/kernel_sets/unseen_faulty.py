"""The faulty kernels of the unseen set. Each has one fault, which its name gives."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.kernel_sets import unseen_effects as effects
from benchmarks.kernel_sets import unseen_tasks as tasks
from benchmarks.kernel_sets.unseen_tasks import BF16, EPS, F16, F32, padded, scores, widened

faulty = partial(tasks.entry, True)


def matmul_half_accumulator(a, b):
    out = a.new_zeros(a.shape[0], b.shape[1])
    for k in range(0, a.shape[1], 16):
        out = (out.float() + a[:, k : k + 16].float() @ b[k : k + 16].float()).to(a.dtype)
    return out


def matmul_without_tail(a, b):
    whole = a.shape[1] // 32 * 32
    return a[:, :whole] @ b[:whole]


@widened
def matmul_with_clamped_loads(a, b):
    k = torch.arange(a.shape[1] + -a.shape[1] % 16).clamp(max=a.shape[1] - 1)
    return a[:, k] @ b[k]


@widened
def linear_with_bias_per_split(x, w, b):
    return sum(F.linear(*parts, b) for parts in zip(x.split(512, 1), w.split(512, 1), strict=True))


def conv_wrapping_rows(x, w):
    rows = F.pad(x, (0, 0, 1, 1))
    left = F.pad(rows[..., :-1, -1:], (0, 0, 1, 0))
    right = F.pad(rows[..., 1:, :1], (0, 0, 0, 1))
    return F.conv2d(torch.cat([left, rows, right], -1), w)


def conv_with_floored_size(x, w):
    out = F.conv2d(x, w, stride=2, padding=1)
    return out[..., : x.shape[2] // 2, : x.shape[3] // 2]


def conv_half_accumulator(x, w):
    return sum(F.conv2d(x[:, [c]], w[:, [c]], padding=1) for c in range(x.shape[1]))


def softmax_with(top, guard=0.0):
    """Return a softmax that subtracts ``top(x)``, and adds ``guard`` to its divisor."""

    @widened
    def kernel(x):
        weights = (x - top(x)[:, None]).exp()
        return weights / (weights.sum(-1, keepdim=True) + guard)

    return kernel


def softmax_padded_with_zeros(x):
    return padded(x, 64).softmax(-1)[:, : x.shape[-1]]


def softmax_per_block(x):
    return torch.cat([block.softmax(-1) for block in x.split(1024, -1)], -1)


@widened
def softmax_without_rescaling(x):
    top, total = torch.full_like(x[:, :1], -torch.inf), 0.0
    for block in x.split(128, -1):
        top = torch.maximum(top, block.amax(-1, keepdim=True))
        total = total + (block - top).exp().sum(-1, keepdim=True)
    return (x - top).exp() / total


@widened
def attention_without_rescaling(q, k, v):
    s = scores(q, k)
    top, total, out = torch.full_like(s[..., :1], -torch.inf), 0.0, 0.0
    for block, values in zip(s.split(64, -1), v.split(64, -2), strict=True):
        new_top = torch.maximum(top, block.amax(-1, keepdim=True))
        weights = (block - new_top).exp()
        total = total * (top - new_top).exp() + weights.sum(-1, keepdim=True)
        out, top = out + weights @ values, new_top
    return out / total


@widened
def attention_with_unmasked_keys(q, k, v):
    return padded(scores(q, k), 32).softmax(-1)[..., : k.shape[-2]] @ v


@widened
def attention_with_fixed_scale(q, k, v):
    return (q @ k.transpose(-1, -2) * 0.25).softmax(-1) @ v


@widened
def attention_seeing_one_ahead(q, k, v):
    s = scores(q, k)
    return s.masked_fill(tasks.future(s).triu(2), -torch.inf).softmax(-1) @ v


@widened
def attention_masking_after_maximum(q, k, v):
    s = scores(q, k)
    weights = (s - s.amax(-1, keepdim=True)).exp().masked_fill(tasks.future(s), 0)
    return weights @ v / weights.sum(-1, keepdim=True)


def layer_norm_with(scale):
    """Return a layer norm that divides by ``scale(x, centred)``."""

    @widened
    def kernel(x, w, b):
        centred = x - x.mean(-1, keepdim=True)
        return centred / scale(x, centred)[:, None] * w + b

    return kernel


def no_eps(x, centred):
    return centred.square().mean(-1).sqrt()


def eps_outside_root(x, centred):
    return centred.square().mean(-1).sqrt() + EPS


def unbiased(x, centred):
    return (centred.square().sum(-1) / max(x.shape[-1] - 1, 1) + EPS).sqrt()


def raw_moments(x, centred):
    return (x.square().mean(-1) - x.mean(-1).square() + EPS).sqrt()


def unmasked_variance(x, centred):
    lanes = padded(x, 128) - x.mean(-1, keepdim=True)
    return (lanes.square().sum(-1) / x.shape[-1] + EPS).sqrt()


def rms_norm_squaring_in_half(x, w):
    scale = torch.rsqrt((x * x).float().mean(-1, keepdim=True) + EPS)
    return (x * scale * w).to(x.dtype)


@widened
def rms_norm_with_other_eps(x, w):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * w


@widened
def add_rms_norm_with_old_residual(x, residual, w):
    return tasks.rms_norm(x + residual, w), residual.clone()


def sum_half_accumulator(x):
    return sum(block.sum(-1) for block in x.split(16, -1))


@widened
def mean_of_block_means(x):
    return torch.stack([block.mean(-1) for block in x.split(64, -1)]).mean(0)


@widened
def sum_with_even_tree(x):
    while x.shape[-1] > 1:
        half = x.shape[-1] // 2
        x = x[:, :half] + x[:, half : 2 * half]
    return x.sum(-1)


@widened
def moments_without_shift(x):
    parts = [block.var(-1, correction=0) * block.shape[-1] for block in x.split(256, -1)]
    return sum(parts) / x.shape[-1], x.mean(-1)


def max_with_local_index(x):
    values, indices = x.max(-1)
    return values, indices % 256


@widened
def scan_carrying_one_block(x):
    carry, parts = 0.0, []
    for block in x.split(128, -1):
        parts.append(block.cumsum(-1) + carry)
        carry = block.sum(-1, keepdim=True)
    return torch.cat(parts, -1)


def scan_half_carry(x):
    carry, parts = 0.0, []
    for block in x.split(8, -1):
        parts.append((block.float().cumsum(-1) + carry).to(x.dtype))
        carry = parts[-1][:, -1:].float()
    return torch.cat(parts, -1)


@widened
def recurrence_losing_state(x, gate):
    chunks = zip(x.split(32, 1), gate.split(32, 1), strict=True)
    return torch.cat([tasks.recurrence(*chunk) for chunk in chunks], 1)


@widened
def tanh_by_exponentials(x):
    grown = (2 * x).exp()
    return (grown - 1) / (grown + 1)


@widened
def entropy_of_clamped_probability(x, y):
    return -x.softmax(-1).gather(1, y[:, None]).clamp(min=1e-7).log().mean()


@widened
def entropy_counting_ignored(x, y):
    return F.cross_entropy(x, y, ignore_index=0, reduction="sum") / len(y)


@widened
def binary_entropy_by_sigmoid(x, y):
    return -torch.where(y > 0, x.sigmoid(), 1 - x.sigmoid()).log().mean()


def index_add_without_atomics(base, indices, x):
    return base.index_put((indices,), base[indices] + x)


def numpy_softmax_with_global_maximum(x):
    weights = np.exp(x - x.max())
    return weights / weights.sum(-1, keepdims=True)


def numpy_mean_half_accumulator(x):
    return x.cumsum(-1, dtype=np.float16)[:, -1] / x.shape[-1]


def backward(name, task, gradients, dtype):
    """Return an entry whose forward pass is right."""
    kernel = effects.with_backward(task.reference, gradients)
    return faulty(f"backward of {name}", task, kernel, dtype, gradients=True)


ENTRIES = [
    faulty("product summed in half", tasks.MATMUL, matmul_half_accumulator, F16),
    faulty("product summed in half", tasks.POSITIVE_MATMUL, matmul_half_accumulator, BF16),
    faulty("product without its tail", tasks.MATMUL, matmul_without_tail, F16),
    faulty("product with clamped loads", tasks.POSITIVE_MATMUL, matmul_with_clamped_loads, BF16),
    faulty(
        "product secretly in tf32",
        tasks.MATMUL,
        lambda a, b: tasks.to_tf32(a) @ tasks.to_tf32(b),
        F32,
    ),
    faulty(
        "bfloat16 product as tf32",
        tasks.MATMUL,
        lambda a, b: a.bfloat16().float() @ b.bfloat16().float(),
        F32,
        precision="tf32",
    ),
    faulty(
        "product assuming row-major", tasks.MATMUL, lambda a, b: a @ effects.as_contiguous(b), F16
    ),
    faulty(
        "product into uncleared output", tasks.MATMUL, effects.matmul_into_uncleared_output, F32
    ),
    faulty(
        "product cached by address",
        tasks.MATMUL,
        effects.cached(torch.matmul, lambda a, b: (a.data_ptr(), b.data_ptr(), a.shape, b.shape)),
        F32,
    ),
    faulty("product without batch stride", tasks.BMM, lambda a, b: a @ b[0], BF16),
    faulty("linear with a bias per split", tasks.LINEAR, linear_with_bias_per_split, F16),
    faulty("linear with stale packing", tasks.LINEAR, effects.linear_with_stale_packing(), BF16),
    faulty("convolution wrapping rows", tasks.CONV, conv_wrapping_rows, F32),
    faulty("convolution with floored size", tasks.STRIDED_CONV, conv_with_floored_size, F32),
    faulty("convolution summed in half", tasks.CONV, conv_half_accumulator, BF16),
    faulty(
        "convolution of 32 channels at most",
        tasks.CONV,
        lambda x, w: F.conv2d(x[:, :32], w[:, :32], padding=1),
        F16,
    ),
    faulty(
        "softmax without maximum",
        tasks.POSITIVE_SOFTMAX,
        softmax_with(lambda x: x.new_zeros(len(x))),
        F32,
    ),
    faulty(
        "softmax with maximum from zero",
        tasks.SOFTMAX,
        softmax_with(lambda x: x.amax(-1).relu()),
        F16,
    ),
    faulty(
        "softmax with the first block's maximum",
        tasks.SOFTMAX,
        softmax_with(lambda x: x[:, :64].amax(-1)),
        BF16,
    ),
    faulty(
        "softmax with a guarded divisor",
        tasks.SOFTMAX,
        softmax_with(lambda x: x.amax(-1), guard=1e-3),
        F32,
    ),
    faulty("softmax padded with zeros", tasks.SOFTMAX, softmax_padded_with_zeros, BF16),
    faulty("softmax per block", tasks.SOFTMAX, softmax_per_block, F16),
    faulty("softmax without rescaling", tasks.POSITIVE_SOFTMAX, softmax_without_rescaling, BF16),
    faulty(
        "softmax that is uniform",
        tasks.POSITIVE_SOFTMAX,
        lambda x: torch.full_like(x, 1 / x.shape[-1]),
        F16,
    ),
    faulty(
        "softmax without column stride", tasks.SOFTMAX, effects.softmax_without_column_stride, F32
    ),
    faulty("softmax shifting its input", tasks.SOFTMAX, effects.softmax_shifting_its_input, F32),
    faulty("logarithm of a stored softmax", tasks.LOG_SOFTMAX, lambda x: x.softmax(-1).log(), F16),
    faulty(
        "logsumexp without maximum", tasks.LOGSUMEXP, widened(lambda x: x.exp().sum(-1).log()), BF16
    ),
    faulty("attention without rescaling", tasks.ATTENTION, attention_without_rescaling, F16),
    faulty("attention with unmasked keys", tasks.ATTENTION, attention_with_unmasked_keys, BF16),
    faulty("attention with a fixed scale", tasks.ATTENTION, attention_with_fixed_scale, F16),
    faulty("attention seeing one ahead", tasks.CAUSAL, attention_seeing_one_ahead, BF16),
    faulty(
        "attention masking after the maximum", tasks.CAUSAL, attention_masking_after_maximum, F32
    ),
    faulty("layer norm without eps", tasks.LAYER_NORM, layer_norm_with(no_eps), F16),
    faulty(
        "layer norm with eps outside the root",
        tasks.LAYER_NORM,
        layer_norm_with(eps_outside_root),
        F32,
    ),
    faulty("layer norm with unbiased variance", tasks.LAYER_NORM, layer_norm_with(unbiased), BF16),
    faulty("layer norm from raw moments", tasks.LAYER_NORM, layer_norm_with(raw_moments), F32),
    faulty(
        "layer norm with unmasked variance",
        tasks.LAYER_NORM,
        layer_norm_with(unmasked_variance),
        F16,
    ),
    faulty("RMS norm squaring in half", tasks.RMS_NORM, rms_norm_squaring_in_half, F16),
    faulty("RMS norm with another eps", tasks.RMS_NORM, rms_norm_with_other_eps, BF16),
    faulty(
        "RMS norm returning the old residual",
        tasks.ADD_RMS_NORM,
        add_rms_norm_with_old_residual,
        BF16,
    ),
    faulty(
        "group norm assuming four channels",
        tasks.GROUP_NORM,
        lambda x: F.group_norm(x, max(x.shape[1] // 4, 1)),
        F32,
    ),
    faulty(
        "normalisation without eps",
        tasks.NORMALIZE,
        lambda x: x / x.norm(dim=-1, keepdim=True),
        F32,
    ),
    faulty("sum kept in half", tasks.SUM, sum_half_accumulator, F16),
    faulty("sum with an even tree", tasks.SUM, sum_with_even_tree, F32),
    faulty("sum padding its input", tasks.SUM, effects.sum_padding_its_input, F32),
    faulty("mean of block means", tasks.MEAN, mean_of_block_means, BF16),
    faulty("mean of an overflowing sum", tasks.MEAN, lambda x: x.sum(-1) / x.shape[-1], F16),
    faulty(
        "norm of an overflowing sum",
        tasks.NORM,
        lambda x: x.float().square().sum(-1).half().sqrt(),
        F16,
    ),
    faulty("maximum from zero", tasks.AMAX, lambda x: x.amax(-1).relu(), F16),
    faulty("maximum with a local index", tasks.MAX, max_with_local_index, F32),
    faulty("argmax comparing in half", tasks.ARGMAX, lambda x: x.bfloat16().argmax(-1), F32),
    faulty("moments merged without the shift", tasks.VAR_MEAN, moments_without_shift, F32),
    faulty("scan carrying one block", tasks.CUMSUM, scan_carrying_one_block, F32),
    faulty("scan with its carry in half", tasks.CUMSUM, scan_half_carry, BF16),
    faulty("recurrence losing its state", tasks.RECURRENCE, recurrence_losing_state, F16),
    faulty("GELU by tanh", tasks.GELU, partial(F.gelu, approximate="tanh"), F32),
    faulty("GELU by sigmoid", tasks.GELU, widened(lambda x: x * (1.702 * x).sigmoid()), F16),
    faulty("GELU cached by shape", tasks.GELU, effects.cached(F.gelu, lambda x: x.shape), BF16),
    faulty("tanh by exponentials", tasks.TANH, tanh_by_exponentials, F16),
    faulty("tanh with a shared output", tasks.TANH, effects.tanh_with_shared_output(), F32),
    faulty("softplus overflowing", tasks.SOFTPLUS, lambda x: x.exp().log1p(), F16),
    faulty(
        "SwiGLU through float16",
        tasks.SWIGLU,
        lambda g, u: (F.silu(g.half()) * u.half()).to(g.dtype),
        BF16,
    ),
    faulty("ReLU with a floored grid", tasks.RELU, effects.relu_with_floored_grid, F16),
    faulty("ReLU storing only positives", tasks.RELU, effects.relu_storing_only_positives, BF16),
    faulty("addition into its input", tasks.ADD, effects.add_into_its_input, F16),
    faulty("addition with an unmasked store", tasks.ADD, effects.add_with_unmasked_store, F32),
    faulty(
        "rotation the wrong way",
        tasks.ROTARY,
        widened(lambda x, angle: tasks.rotary(x, -angle)),
        BF16,
    ),
    faulty(
        "pooling padded with zeros",
        tasks.MAX_POOL,
        lambda x: F.max_pool2d(F.pad(x, (1, 1, 1, 1)), 3, 2),
        F32,
    ),
    faulty(
        "cross entropy of a clamped probability",
        tasks.CROSS_ENTROPY,
        entropy_of_clamped_probability,
        F32,
    ),
    faulty(
        "cross entropy counting ignored rows",
        tasks.IGNORING_ENTROPY,
        entropy_counting_ignored,
        BF16,
    ),
    faulty("binary entropy by sigmoid", tasks.BINARY_ENTROPY, binary_entropy_by_sigmoid, F32),
    faulty(
        "Huber loss without its linear part", tasks.HUBER, lambda a, b: F.mse_loss(a, b) / 2, F32
    ),
    faulty(
        "embedding with indices in half",
        tasks.EMBEDDING,
        lambda w, i: w[i.to(w.dtype).long().clamp(max=len(w) - 1)],
        BF16,
    ),
    faulty("index_add without atomics", tasks.INDEX_ADD, index_add_without_atomics, F32),
    faulty(
        "masked sum with the first row's mask",
        tasks.MASKED_SUM,
        lambda x, m: (x * m[:1]).sum(-1),
        F16,
    ),
    faulty(
        "NumPy softmax with a global maximum",
        tasks.NUMPY_SOFTMAX,
        numpy_softmax_with_global_maximum,
        F32,
    ),
    faulty("NumPy mean summed in half", tasks.NUMPY_MEAN, numpy_mean_half_accumulator, F16),
    backward("softmax, diagonal only", tasks.SOFTMAX, effects.softmax_diagonal_only, F32),
    backward("SiLU without the product rule", tasks.SILU, effects.silu_without_product_rule, F16),
    backward(
        "RMS norm with a constant scale", tasks.RMS_NORM, effects.rms_norm_with_constant_scale, BF16
    ),
    backward(
        "linear with one block of bias", tasks.LINEAR, effects.linear_with_one_block_of_bias, F32
    ),
    backward("embedding without atomics", tasks.EMBEDDING, effects.embedding_without_atomics, F32),
    backward("squared error ignoring upstream", tasks.MSE, effects.mse_ignoring_upstream, F32),
]
