"""The unseen set's faults of memory, of state between calls, and of backward passes."""

import torch

from benchmarks.kernel_sets.unseen_tasks import EPS


def memory(x):
    """Return the elements from a tensor's pointer to the end of its storage.

    A simulated pointer stops there, so a stray access cannot corrupt the process.
    """
    length = x.untyped_storage().nbytes() // x.element_size() - x.storage_offset()
    return x.as_strided((length,), (1,))


def as_contiguous(x):
    """Read a tensor as a kernel does that is given its pointer and no strides."""
    return memory(x)[: x.numel()].view(x.shape)


def softmax_without_column_stride(x):
    return x.as_strided(x.shape, (x.stride(0), 1)).softmax(-1)


def softmax_shifting_its_input(x):
    x -= x.amax(-1, keepdim=True)
    return x.softmax(-1)


def add_into_its_input(a, b):
    return a.add_(b)


def relu_with_floored_grid(x):
    out = torch.empty(x.shape, dtype=x.dtype)
    covered = x.numel() // 128 * 128
    out.view(-1)[:covered] = x.flatten()[:covered].relu()
    return out


def relu_storing_only_positives(x):
    out = torch.empty_like(x)
    out[x > 0] = x[x > 0]
    return out


def matmul_into_uncleared_output(a, b):
    return torch.empty(a.shape[0], b.shape[1], dtype=a.dtype).add_(a @ b)


def add_with_unmasked_store(a, b):
    out = torch.empty(a.shape, dtype=a.dtype)
    memory(out)[: a.numel() + -a.numel() % 256] = 0
    return out.copy_(a + b)


def sum_padding_its_input(x):
    if x.is_contiguous():
        memory(x)[x.numel() : x.numel() + -x.numel() % 64] = 0
    return x.sum(-1)


def cached(compute, key):
    """Return a kernel that repeats its last result while the key stays the same."""
    last = {}

    def kernel(*arguments):
        if last.get("key") != key(*arguments):
            last.update(result=compute(*arguments), key=key(*arguments))
        return last["result"].clone()

    return kernel


def linear_with_stale_packing():
    pack = cached(lambda w: w.t().clone(), lambda w: (w.shape, w.dtype))
    return lambda x, w, b: torch.addmm(b, x, pack(w))


def tanh_with_shared_output():
    buffers = {}

    def kernel(x):
        if (x.shape, x.dtype) not in buffers:
            buffers[x.shape, x.dtype] = torch.zeros_like(x)
        return buffers[x.shape, x.dtype].copy_(x.tanh())

    return kernel


def with_backward(forward, backward):
    """Return a kernel whose gradients are ``backward(grad, *arguments)``."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *arguments):
            ctx.save_for_backward(*arguments)
            return forward(*arguments)

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors)

    return Function.apply


def softmax_diagonal_only(grad, x):
    y = x.softmax(-1)
    return grad * y * (1 - y)


def silu_without_product_rule(grad, x):
    return grad * x.sigmoid()


def rms_norm_with_constant_scale(grad, x, w):
    scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + EPS)
    return grad * w * scale, (grad * x * scale).sum(0)


def linear_with_one_block_of_bias(grad, x, w, b):
    return grad @ w, grad.t() @ x, grad[:16].sum(0)


def embedding_without_atomics(grad, w, indices):
    return torch.zeros_like(w).index_put_((indices,), grad), None


def mse_ignoring_upstream(grad, a, b):
    slope = 2 * (a - b) / a.numel()
    return slope, -slope
