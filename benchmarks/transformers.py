"""Attention, norms and GELU alone, in both passes. Every side allocates its results."""

from functools import partial

import numpy as np
import torch
from torch.nn import functional

import nativenn
from benchmarks.operations import NATIVE, label, normal
from benchmarks.race import Workload, assert_agree
from nativenn import ops

# q's shape, and the options
ATTENTION = [
    ((32, 4, 64, 32), ""),
    ((32, 4, 64, 32), "dropout"),
    ((8, 12, 128, 64), ""),
    ((8, 12, 128, 64), "mask"),
    ((4, 8, 512, 64), "causal"),
    ((1, 4, 2048, 64), ""),
]


def both_passes(name, forward, backward, theirs, inputs, checked=None):
    """``backward(dy)`` and ``theirs(*inputs)`` give the gradients, and the result.

    ``checked`` are the same three without random draws, if they make any.
    """
    leaves = [torch.from_numpy(a).clone().requires_grad_() for a in inputs]
    y = theirs(*leaves)
    dy = normal(*y.shape)[::-1].copy()
    upstream = torch.from_numpy(dy).clone()

    def verify():
        ours, gradients, peer = checked or (forward, backward, theirs)
        result = peer(*leaves)
        assert_agree(name, ours(), result.detach())
        wanted = torch.autograd.grad(result, leaves, upstream)
        for got, want in zip(gradients(dy), wanted, strict=True):
            assert_agree(name, got, want)

    peer = partial(theirs, *(t.detach() for t in leaves))
    yield Workload(f"{name}, forward", forward, {"PyTorch": peer}, verify=verify, gradients=True)
    peer = partial(torch.autograd.grad, y, leaves, upstream, retain_graph=True)
    ours = partial(backward, dy)
    yield Workload(f"{name}, backward", ours, {"PyTorch": peer}, verify=verify, gradients=True)


def attention_sides(q, k, v, mask=None, causal=False, dropout=0.0):
    options = {"mask": mask, "causal": causal, "dropout": dropout}
    results = NATIVE.attention(q, k, v, **options)
    theirs = partial(
        functional.scaled_dot_product_attention,
        attn_mask=None if mask is None else torch.from_numpy(mask),
        is_causal=causal,
        dropout_p=dropout,
    )
    return (
        lambda: NATIVE.attention(q, k, v, **options)[0],
        lambda dy: NATIVE.attention_backward(dy, q, k, v, *results, **options),
        theirs,
    )


def attention(shape, option):
    qkv = [t.copy() for t in normal(3, *shape)]
    hidden = normal(shape[0], 1, shape[2], shape[2]) > 1
    value = {"mask": np.where(hidden, -np.inf, 0).astype("float32"), "causal": True, "dropout": 0.1}
    sides = attention_sides(*qkv, **{option: value[option]} if option else {})
    checked = attention_sides(*qkv) if option == "dropout" else None
    return both_passes(f"attention {label(shape)} {option}".strip(), *sides, qkv, checked)


def norm(op, shape, *groups):
    x, size = normal(*shape), shape[1] if groups else shape[-1]
    vectors = [t.copy() for t in normal(1 if op == "rms_norm" else 2, size)]
    return both_passes(
        f"{op} {label(shape)}",
        partial(getattr(NATIVE, op), x, *vectors, *groups),
        lambda dy: getattr(NATIVE, f"{op}_backward")(dy, x, vectors[0], *groups),
        lambda x, *vectors: getattr(functional, op)(x, *groups or [(size,)], *vectors, eps=1e-5),
        [x, *vectors],
    )


def gelu(shape, approximate):
    x, function = normal(*shape), partial(ops.gelu, approximate=approximate)
    backward = nativenn.grad(lambda x, dy: ops.sum(function(x) * dy), (0,))
    theirs = partial(functional.gelu, approximate=approximate)
    name = f"gelu {label(shape)}" + " tanh" * (approximate == "tanh")
    return both_passes(
        name, partial(nativenn.compile(function), x), partial(backward, x), theirs, [x]
    )


def kernels():
    for shape, option in ATTENTION:
        yield from attention(shape, option)
    for shape in [(2048, 128), (1024, 768)]:
        yield from norm("layer_norm", shape)
    yield from norm("rms_norm", (1024, 768))
    yield from norm("group_norm", (8, 64, 56, 56), 8)
    yield from norm("group_norm", (32, 256, 7, 7), 32)
    for shape, approximate in [((2048, 512), "none"), ((128, 1536), "none"), ((2048, 512), "tanh")]:
        yield from gelu(shape, approximate)
