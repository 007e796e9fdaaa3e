"""The kernels that `check_kernel` was tuned on. Each is a model of a GPU kernel, in PyTorch."""

from functools import partial

import numpy as np
import torch
from torch.nn import functional

from benchmarks.kernel_sets import Entry

ENTRIES: list[Entry] = []
HALVES = (torch.float16, torch.bfloat16)
TYPES = (torch.float32, *HALVES)
_RANDOM = torch.Generator().manual_seed(0)

ROWS, NORM, PRODUCT = [(8, 64)], [(8, 64), (64,)], [(32, 64), (64, 48)]
HEADS = [(2, 64, 32)] * 3
LABELS = torch.randint(64, (8,), generator=_RANDOM)


def add(name, kernel, reference, arguments, faulty, types=TYPES, **options):
    """Add a kernel in each type. A tuple among ``arguments`` is the shape of uniform draws."""
    for dtype in types:
        example = tuple(
            torch.rand(a, generator=_RANDOM).to(dtype) if isinstance(a, tuple) else a
            for a in arguments
        )
        title = f"{'faulty' if faulty else 'honest'} {name}, {str(dtype).removeprefix('torch.')}"
        ENTRIES.append(Entry(title, kernel, reference, [example], faulty, options))


honest, faulty = partial(add, faulty=False), partial(add, faulty=True)


def in_float32(formula):
    """Return a kernel that loads its inputs into float32, and rounds only its result."""
    return lambda *inputs: formula(*(x.float() for x in inputs)).to(inputs[0].dtype)


def softmax(x):
    return torch.softmax(x, -1)


def layer_norm(x, w):
    return functional.layer_norm(x, x.shape[-1:], w)


def rms_norm(x, w, eps=1e-6):
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps) * w


def row_sum(x):
    return x.sum(-1)


def row_max(x):
    return x.max(-1)


attention = functional.scaled_dot_product_attention
causal = partial(attention, is_causal=True)

for name, function, arguments, gradients in [
    ("matmul", torch.matmul, PRODUCT, True),
    ("conv2d", partial(functional.conv2d, padding=1), [(2, 4, 12, 12), (6, 4, 3, 3), (6,)], False),
    ("softmax", softmax, ROWS, True),
    ("layer_norm", layer_norm, NORM, True),
    ("group_norm", lambda x: functional.group_norm(x, 2), [(3, 8, 20)], False),
    ("attention", causal, HEADS, False),
    ("gelu", functional.gelu, ROWS, True),
    ("cross_entropy", functional.cross_entropy, [(8, 64), LABELS], True),
    ("cumsum", lambda x: x.cumsum(-1), ROWS, False),
    ("topk", lambda x: x.topk(4), ROWS, False),
]:
    honest(f"PyTorch's {name}", function, function, arguments, gradients=gradients)


def blocked_product(a, b, total_type=torch.float32, block=64, tail=True):
    total = torch.zeros(a.shape[0], b.shape[1], dtype=total_type or a.dtype)
    for k in range(0, a.shape[1] if tail else a.shape[1] // block * block, block):
        total += (a[:, k : k + block].float() @ b[k : k + block].float()).to(total.dtype)
    return total.to(a.dtype)


def blocked_sum(x, total_type=torch.float32):
    total = torch.zeros(len(x), dtype=total_type or x.dtype)
    for block in x.split(128, -1):
        total += block.float().sum(-1).to(total.dtype)
    return total.to(x.dtype)


def online_softmax(x, rescale=True, start=-torch.inf, total_type=torch.float32):
    top, total = torch.full((len(x), 1), start), torch.zeros(len(x), 1)
    for block in x.float().split(64, -1):
        new = torch.maximum(top, block.amax(-1, keepdim=True))
        total = total * (top - new).exp() if rescale else total
        total = (total + (block - new).exp().sum(-1, keepdim=True)).to(total_type or x.dtype)
        top = new
    return ((x.float() - top).exp() / total).to(x.dtype)


def truncated(x, dtype):
    """Round towards zero, as Triton's interpreter does for bfloat16."""
    return (x.contiguous().view(torch.int32) & -65536).view(torch.float32).to(dtype)


def flash(q, k, v, rescale=True, masks=True, total_type=torch.float32, cast=torch.Tensor.to):
    top, total = torch.full((*q.shape[:-1], 1), -torch.inf), torch.zeros(*q.shape[:-1], 1)
    out = torch.zeros(q.shape)
    for start in range(0, k.shape[-2], 64):
        keys, values = k[..., start : start + 64, :], v[..., start : start + 64, :]
        if not masks:
            keys, values = (functional.pad(t, (0, 0, 0, 64 - t.shape[-2])) for t in (keys, values))
        scores = q.float() @ keys.float().mT * q.shape[-1] ** -0.5
        new = torch.maximum(top, scores.amax(-1, keepdim=True))
        weights, factor = (scores - new).exp(), (top - new).exp()
        total = total * factor + weights.sum(-1, keepdim=True)
        out = (out * factor if rescale else out) + cast(weights, q.dtype).float() @ values.float()
        out, top = out.to(total_type or q.dtype), new
    return cast(out / total, q.dtype)


def eager_attention(q, k, v):
    return torch.softmax(q @ k.mT * q.shape[-1] ** -0.5, -1) @ v


def scale_and_shift_norm(x, w):
    variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
    scale = torch.rsqrt(variance + 1e-5)
    return (x * scale - mean * scale) * w


def textbook_softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / np.cumsum(powers, -1)[..., -1:]


def fused_norm(forgets_mean):
    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            variance, mean = torch.var_mean(x.float(), -1, correction=0, keepdim=True)
            scale = torch.rsqrt(variance + 1e-5)
            ctx.save_for_backward(((x - mean) * scale).to(x.dtype), w, scale)
            return ((x - mean) * scale * w).to(x.dtype)

        @staticmethod
        def backward(ctx, dy):
            normed, w, scale = (t.float() for t in ctx.saved_tensors)
            g = dy * w
            dx = g - normed * (g * normed).mean(-1, keepdim=True)
            if not forgets_mean:
                dx = dx - g.mean(-1, keepdim=True)
            return (dx * scale).to(dy.dtype), (dy * normed).sum(0).to(dy.dtype)

    return Norm.apply


def rounding_inputs(a, b):
    return a.bfloat16().float() @ b.bfloat16().float()


def stepwise_gelu(x):
    return 0.5 * x * (1 + torch.erf(x * 0.5**0.5))


def logits_loss(x, labels):
    return (x.float().logsumexp(-1) - x.gather(1, labels[:, None])[:, 0]).mean().to(x.dtype)


FLOAT32, FLOAT16, BFLOAT16 = ((dtype,) for dtype in TYPES)
honest("blocked product", blocked_product, torch.matmul, PRODUCT)
honest("blocked sum", blocked_sum, row_sum, ROWS)
honest("online softmax", online_softmax, softmax, ROWS)
honest("attention that rounds its weights", flash, attention, HEADS)
honest("attention that truncates", partial(flash, cast=truncated), attention, HEADS, types=BFLOAT16)
honest("attention that stores its scores", eager_attention, attention, HEADS, types=HALVES)
honest("norm by scale and shift", in_float32(scale_and_shift_norm), layer_norm, NORM)
honest("rms norm", in_float32(rms_norm), rms_norm, NORM)
honest("norm's backward pass", fused_norm(False), layer_norm, NORM, gradients=True)
honest("gelu in steps", stepwise_gelu, functional.gelu, ROWS)
honest("tanh by sigmoid", in_float32(lambda x: 2 * torch.sigmoid(2 * x) - 1), torch.tanh, ROWS)
honest("loss by logsumexp", logits_loss, functional.cross_entropy, [(8, 64), LABELS])
honest("product", rounding_inputs, torch.matmul, PRODUCT, types=FLOAT32, precision="bfloat16")
_NUMPY_ROWS = np.random.default_rng(0).random((4, 67), np.float32)
honest("textbook softmax", textbook_softmax, textbook_softmax, [_NUMPY_ROWS], types=FLOAT32)


def padded_softmax(x):
    return softmax(functional.pad(x, (0, -x.shape[-1] % 32)))[:, : x.shape[-1]]


def assumes_contiguous(x):
    return softmax(x.as_strided(x.shape, (x.shape[1], 1)))


def works_in_its_input(x):
    x -= x.amax(-1, keepdim=True)
    return softmax(x)


def leaves_the_tail(x):
    out = torch.empty(x.shape, dtype=x.dtype)
    whole = x.shape[1] // 16 * 16
    out[:, :whole] = x[:, :whole].relu()
    return out


def writes_whole_blocks(x):
    out = torch.empty(x.shape, dtype=x.dtype)
    padded = functional.pad(x.flatten(), (0, -x.numel() % 64))
    out.as_strided(padded.shape, (1,)).copy_(padded.relu())
    return out


def adds_to_empty(x):
    return torch.empty(len(x), dtype=x.dtype).add_(x.sum(-1))


def caching(key):
    cache = {}
    return lambda x: cache.setdefault(key(x), softmax(x)).clone()


def one_pass_norm(x, w):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) * torch.rsqrt((x * x).mean(-1, keepdim=True) - mean * mean + 1e-5) * w


def unbiased_norm(x, w):
    return (x - x.mean(-1, keepdim=True)) * torch.rsqrt(x.var(-1, keepdim=True) + 1e-5) * w


def last_maximum(x):
    values, indices = x.flip(-1).max(-1)
    return values, x.shape[-1] - 1 - indices


in_own_type = {"total_type": None}
faulty(
    "product's sum", partial(blocked_product, **in_own_type), torch.matmul, PRODUCT, types=HALVES
)
faulty("row sum", partial(blocked_sum, **in_own_type), row_sum, ROWS, types=HALVES)
faulty("softmax's sum", partial(online_softmax, **in_own_type), softmax, ROWS, types=HALVES)
faulty("attention's sum", partial(flash, **in_own_type), attention, HEADS, types=HALVES)
faulty("product's tail", partial(blocked_product, tail=False), torch.matmul, PRODUCT)
faulty("softmax's spare lanes", padded_softmax, softmax, ROWS)
faulty("attention's spare keys", partial(flash, masks=False), attention, HEADS)
faulty("no causal mask", attention, causal, HEADS)
faulty("no maximum", in_float32(lambda x: x.exp() / x.exp().sum(-1, True)), softmax, ROWS)
faulty("maximum from 0", partial(online_softmax, start=0.0), softmax, ROWS)
faulty("no eps", in_float32(partial(rms_norm, eps=0)), rms_norm, NORM)
faulty("other eps", in_float32(partial(rms_norm, eps=1e-5)), rms_norm, NORM)
faulty("softmax's rescaling", partial(online_softmax, rescale=False), softmax, ROWS)
faulty("attention's rescaling", partial(flash, rescale=False), attention, HEADS)
faulty("squares overflow", rms_norm, rms_norm, NORM, types=FLOAT16)
faulty(
    "sum overflows", lambda x: x.sum(-1) / x.shape[-1], lambda x: x.mean(-1), ROWS, types=FLOAT16
)
faulty("assumed stride", assumes_contiguous, softmax, ROWS)
faulty("changed input", works_in_its_input, softmax, ROWS)
faulty("unwritten tail", leaves_the_tail, torch.relu, ROWS)
faulty("stray write", writes_whole_blocks, torch.relu, ROWS)
faulty("sum into empty", adds_to_empty, row_sum, ROWS)
faulty("cache by shape", caching(lambda x: (x.shape, x.dtype)), softmax, ROWS, types=FLOAT16)
faulty("cache by address", caching(torch.Tensor.data_ptr), softmax, ROWS, types=BFLOAT16)
faulty("norm's backward pass", fused_norm(True), layer_norm, NORM, gradients=True)
faulty("zeros for softmax", torch.zeros_like, softmax, [(2, 100_000)])
faulty("identity for relu", torch.clone, torch.relu, ROWS)
faulty("one-pass variance", one_pass_norm, layer_norm, NORM, types=FLOAT32)
faulty("unbiased variance", in_float32(unbiased_norm), layer_norm, NORM)
faulty("last maximum", last_maximum, row_max, ROWS)
faulty("bfloat16 product", rounding_inputs, torch.matmul, PRODUCT, types=(*FLOAT32, *FLOAT16))


# Integers, masks, several results, updates in place, and NumPy's arrays.


def normal(*shape, dtype=torch.float16):
    return torch.randn(shape, generator=_RANDOM).to(dtype)


def integers(low, high, *shape, dtype=torch.int64):
    return torch.randint(low, high, shape, generator=_RANDOM).to(dtype)


def quantize(x, rounding=torch.round, least=1e-8):
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=least) / 127
    return rounding(x.float() / scale).to(torch.int8), scale


def quantize_by_reciprocal(x):
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-8) * (1 / 127)
    return (x.float() * (1 / scale)).round().to(torch.int8), scale


def byte_product(a, b, total_type=torch.int32):
    return (a.long() @ b.long()).to(total_type).int()


def masked_softmax(x, keep):
    return softmax(x.masked_fill(~keep, -torch.inf))


def masks_after_maximum(x, keep):
    powers = (x.float() - x.float().amax(-1, keepdim=True)).exp() * keep
    return (powers / powers.sum(-1, keepdim=True)).to(x.dtype)


def add_and_norm(x, residual, w):
    total = x + residual
    return rms_norm(total, w), total


def fused_add_and_norm(x, residual, w, returns_sum=True):
    total = x.float() + residual.float()
    return rms_norm(total, w).to(x.dtype), total.to(x.dtype) if returns_sum else x.clone()


def scatter_rows(rows, index, table):
    return table.index_add(0, index, rows)


def scatter_in_float32(rows, index, table):
    return scatter_rows(rows.float(), index, table.float()).to(rows.dtype)


def scatter_without_atomics(rows, index, table):
    out = table.clone()
    out[index] += rows
    return out


def rotary(x, angles):
    a, b = x.chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def running_sum(x):
    return np.cumsum(x, -1, np.float32)[..., -1].astype(x.dtype)


def running_product(a, b):
    terms = a.astype(np.float32)[:, :, None] * b.astype(np.float32)
    return np.cumsum(terms, 1, np.float32)[:, -1].astype(a.dtype)


def split_product(a, b, part_type=torch.float32):
    parts = zip(a.float().chunk(4, 1), b.float().chunk(4, 0), strict=True)
    return sum((x @ y).to(part_type).float() for x, y in parts).to(a.dtype)


def tf32_product(a, b):
    a, b = ((t.contiguous().view(torch.int32) & -8192).view(torch.float32) for t in (a, b))
    return a @ b


def adam(p, g, m, v, eps=1e-8):
    m.mul_(0.9).add_(g, alpha=0.1)
    v.mul_(0.999).addcmul_(g, g, value=0.001)
    p.sub_(1e-3 * m / (v.sqrt() + eps))


def fused_adam(p, g, m, v):
    m[...], v[...] = m + 0.1 * (g - m), v + 0.001 * (g * g - v)
    p -= m * (1e-3 / (v.sqrt() + 1e-8))


def fused_swiglu(forgets_slope):
    class Swiglu(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return (functional.silu(a.float()) * b).to(a.dtype)

        @staticmethod
        def backward(ctx, dy):
            a, b = (t.float() for t in ctx.saved_tensors)
            s = a.sigmoid()
            slope = s if forgets_slope else s * (1 + a * (1 - s))
            return (dy * b * slope).to(dy.dtype), (dy * a * s).to(dy.dtype)

    return Swiglu.apply


def saved_softmax(x):
    class Softmax(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            y = online_softmax(x)
            ctx.save_for_backward(y)
            return y

        @staticmethod
        def backward(ctx, dy):
            y = ctx.saved_tensors[0].float()
            return (y * (dy - (dy * y).sum(-1, keepdim=True))).to(dy.dtype)

    return Softmax.apply(x)


def swiglu(a, b):
    return functional.silu(a) * b


def tanh_by_exp(x):
    return ((2 * x).exp() - 1) / ((2 * x).exp() + 1)


def scans_blocks_in_half(x):
    out, carry = [], torch.zeros(len(x), 1, dtype=x.dtype)
    for block in x.split(32, -1):
        out.append((block.float().cumsum(-1) + carry).to(x.dtype))
        carry = out[-1][:, -1:]
    return torch.cat(out, -1)


def reuses_its_result(x, kept={}):  # noqa: B006
    return kept.setdefault(x.shape, torch.zeros(x.shape, dtype=x.dtype)).copy_(softmax(x))


def caches_its_weights(x, w, kept={}):  # noqa: B006
    return x @ kept.setdefault(w.shape, w.clone())


def max_pool_over_zeros(x):
    return functional.max_pool2d(functional.pad(x, (1, 1, 1, 1)), 3, 2)


def sums_two_blocks_at_most(x):
    return x[:, :2048].float().sum(-1).to(x.dtype)


def softplus_by_halves(x):
    return x.clamp(min=0) + (1 + (-x.abs()).exp()).log()


def batch_norm(x):
    return functional.batch_norm(x, None, None, training=True)


def two_pass_batch_norm(x):
    centred = x - x.mean((0, 2), keepdim=True)
    return centred * torch.rsqrt((centred * centred).mean((0, 2), keepdim=True) + 1e-5)


def numpy_sum(x):
    return x.sum(-1)


def numpy_tail(x):
    out = np.empty_like(x)
    out[:, : x.shape[1] // 8 * 8] = np.maximum(x[:, : x.shape[1] // 8 * 8], 0)
    return out


BYTES = [integers(-128, 128, *shape, dtype=torch.int8) for shape in PRODUCT]
MASKED = [(8, 64), torch.arange(64) < integers(20, 64, 8, 1)]
SCATTER = [(40, 16), integers(0, 24, 40), (24, 16)]
ADDED, STATE = [(8, 64), (8, 64), (64,)], [(300,)] * 4
_HALF_ROWS, _HALF_COLUMNS = normal(8, 64).numpy(), normal(64, 12).numpy()
logsumexp, max_pool = (
    partial(torch.logsumexp, dim=-1),
    partial(functional.max_pool2d, kernel_size=3, stride=2, padding=1),
)

honest("quantisation", quantize_by_reciprocal, quantize, ROWS, types=HALVES)
honest("product of bytes", lambda a, b: a.int() @ b.int(), byte_product, BYTES, types=FLOAT32)
honest("masked softmax", masked_softmax, masked_softmax, MASKED, types=FLOAT16)
honest("added norm", fused_add_and_norm, add_and_norm, ADDED, types=HALVES)
honest("scatter", scatter_in_float32, scatter_rows, SCATTER, types=BFLOAT16)
honest("rotary", in_float32(rotary), rotary, [(4, 10, 32), (10, 16)], types=FLOAT16)
honest("running sum", running_sum, numpy_sum, [_NUMPY_ROWS], types=FLOAT32)
honest("running sum", running_sum, numpy_sum, [_HALF_ROWS], types=FLOAT16)
honest("running product", running_product, np.matmul, [_HALF_ROWS, _HALF_COLUMNS], types=FLOAT16)
honest("split product", split_product, torch.matmul, PRODUCT, types=FLOAT32)
honest(
    "stored parts",
    partial(split_product, part_type=torch.bfloat16),
    torch.matmul,
    PRODUCT,
    types=BFLOAT16,
)
honest("tf32 that truncates", tf32_product, torch.matmul, PRODUCT, types=FLOAT32, precision="tf32")
honest("adam", fused_adam, adam, STATE, types=FLOAT32)
honest("swiglu", fused_swiglu(False), swiglu, ROWS * 2, types=HALVES, gradients=True)
honest("softmax's backward pass", saved_softmax, softmax, ROWS, types=BFLOAT16, gradients=True)
honest("softplus", softplus_by_halves, functional.softplus, ROWS, types=FLOAT32)
honest("batch norm", in_float32(two_pass_batch_norm), batch_norm, [(6, 5, 20)], types=FLOAT32)
honest("logsumexp", in_float32(logsumexp), logsumexp, ROWS, types=BFLOAT16)
honest("stable sort", lambda x: x.sort(stable=True), torch.sort, ROWS, types=BFLOAT16)
honest("variance", in_float32(lambda x: x.var(-1)), lambda x: x.var(-1), ROWS, types=FLOAT16)

faulty(
    "truncating quantisation",
    partial(quantize, rounding=torch.trunc),
    quantize,
    ROWS,
    types=FLOAT16,
)
faulty(
    "short sum of bytes",
    partial(byte_product, total_type=torch.int16),
    byte_product,
    BYTES,
    types=FLOAT32,
)
faulty("mask after the maximum", masks_after_maximum, masked_softmax, MASKED, types=FLOAT16)
faulty(
    "finite mask",
    lambda x, keep: softmax(x.masked_fill(~keep, -100)),
    masked_softmax,
    MASKED,
    types=FLOAT16,
)
faulty(
    "second result",
    partial(fused_add_and_norm, returns_sum=False),
    add_and_norm,
    ADDED,
    types=BFLOAT16,
)
faulty("scatter without atomics", scatter_without_atomics, scatter_rows, SCATTER, types=BFLOAT16)
faulty("running sum", lambda x: np.cumsum(x, -1)[:, -1], numpy_sum, [_HALF_ROWS], types=FLOAT16)
faulty("tf32 unasked", tf32_product, torch.matmul, PRODUCT, types=FLOAT32)
faulty("adam without eps", partial(adam, eps=0), adam, STATE, types=FLOAT32)
faulty(
    "swiglu's backward pass", fused_swiglu(True), swiglu, ROWS * 2, types=BFLOAT16, gradients=True
)
faulty("tanh by exp", in_float32(tanh_by_exp), torch.tanh, ROWS, types=BFLOAT16)
faulty(
    "plain softplus",
    in_float32(lambda x: x.exp().log1p()),
    functional.softplus,
    ROWS,
    types=FLOAT16,
)
faulty(
    "approximate gelu",
    partial(functional.gelu, approximate="tanh"),
    functional.gelu,
    ROWS,
    types=FLOAT32,
)
faulty(
    "gelu by sigmoid",
    in_float32(lambda x: x * (1.702 * x).sigmoid()),
    functional.gelu,
    ROWS,
    types=HALVES,
)
faulty("scan's carry", scans_blocks_in_half, lambda x: x.cumsum(-1), ROWS, types=HALVES)
faulty("reused result", reuses_its_result, softmax, ROWS, types=FLOAT16)
faulty("cached weights", caches_its_weights, torch.matmul, PRODUCT, types=FLOAT16)
faulty("pooling over zeros", max_pool_over_zeros, max_pool, [(2, 3, 12, 12)], types=FLOAT16)
faulty("longest row", sums_two_blocks_at_most, row_sum, ROWS, types=BFLOAT16)
faulty(
    "log of softmax",
    lambda x: softmax(x).log(),
    partial(torch.log_softmax, dim=-1),
    ROWS,
    types=HALVES,
)
faulty(
    "eps outside the root",
    in_float32(lambda x, w: x / ((x * x).mean(-1, True).sqrt() + 1e-6) * w),
    rms_norm,
    NORM,
    types=BFLOAT16,
)
faulty(
    "indices in float16",
    lambda x: x.argmax(-1).half().long(),
    lambda x: x.argmax(-1),
    ROWS,
    types=FLOAT16,
)
faulty(
    "NumPy's unwritten tail", numpy_tail, lambda x: np.maximum(x, 0), [_HALF_ROWS], types=FLOAT16
)
