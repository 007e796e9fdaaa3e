"""Faults in norms, attention, embeddings and recurrent layers. `LAYER_FAULTS` has the method."""

import numpy as np

from nativenn.backends.numpy import NumpyBackend
from tests.check.faults import base, rounded, running_sum

LAYER_FAULTS = {}


def layer_fault(op):
    """Register a function as the hook of ``op`` in a subclass."""

    def register(function):
        backend = type(function.__name__, (NumpyBackend,), {f"_{op}": staticmethod(function)})
        LAYER_FAULTS[function.__name__] = backend, op

    return register


@layer_fault("take_backward")
def repeated_ids_overwrite(out, dy, indices, axis):
    out.fill(0)
    out[(*[slice(None)] * axis, indices)] = dy


@layer_fault("layer_norm")
def variance_takes_one_pass(out, x, weight, bias, eps):
    mean, square = (t.mean(-1, np.float64, keepdims=True) for t in (x, x * x))
    out[...] = (x - mean) / np.sqrt(square - mean * mean + eps) * weight + bias


@layer_fault("layer_norm")
def mean_is_rounded(out, x, weight, bias, eps):
    base._rms_norm(out, x - x.mean(-1, np.float64, keepdims=True).astype(x.dtype), weight, eps)
    out += bias


@layer_fault("layer_norm_backward")
def bias_gradient_drifts_over_rows(dx, dweight, dbias, dy, *rest):
    total = running_sum(dy.reshape(-1, dy.shape[-1])) if dy.size else 0
    base._layer_norm_backward(dx, dweight, dbias, dy, *rest)
    dbias[...] = total


@layer_fault("layer_norm_backward")
def sums_read_dy_after_dx_is_written(dx, dweight, dbias, dy, *rest):
    base._layer_norm_backward(dx, dweight, dbias, dy, *rest)
    base._bias_grad(dbias, dy, dy.ndim - 1)


@layer_fault("rms_norm")
def eps_is_outside_the_root_of_the_mean_square(out, x, weight, eps):
    out[...] = x / (np.sqrt((x * x).mean(-1, np.float64, keepdims=True)) + eps) * weight


@layer_fault("rms_norm_backward")
def gradient_has_the_default_eps(dx, dweight, dy, x, weight, eps):
    base._rms_norm_backward(dx, dweight, dy, x, weight, 1e-5)


@layer_fault("group_norm")
def each_group_has_one_weight(out, x, weight, bias, groups, eps):
    if len(weight):
        weight = weight[:: len(weight) // groups].repeat(len(weight) // groups)
    base._group_norm(out, x, weight, bias, groups, eps)


@layer_fault("group_norm_backward")
def weight_gradient_misses_late_samples(dx, dweight, dbias, dy, x, *rest):
    base._group_norm_backward(dx[:512].copy(), dweight, dbias, dy[:512], x[:512], *rest)
    base._group_norm_backward(dx, dweight.copy(), dbias, dy, x, *rest)


def in_order(heads, *tensors):
    return [t.swapaxes(1, 2) if heads.interleaved else t for t in tensors]


@layer_fault("attention")
def hidden_row_gets_the_mean(y, stats, q, k, v, mask, heads, seed):
    base._attention(y, stats, q, k, v, mask, heads, seed)
    if mask is not None:
        base._attention(y, stats.copy(), q, k, v, np.maximum(mask, -1e30), heads, seed)


@layer_fault("attention")
def causal_mask_is_aligned_at_the_start(y, stats, q, k, v, mask, heads, seed):
    if heads.causal:
        future = np.where(np.tri(heads.queries, heads.keys), 0, -np.inf)[None, None]
        mask = future if mask is None else mask + future
    base._attention(y, stats, q, k, v, mask, heads._replace(causal=False), seed)


@layer_fault("attention")
def grouped_heads_are_tiled(y, stats, q, k, v, mask, heads, seed):
    users = np.arange(heads.heads) % max(heads.key_heads, 1)
    k, v = (t.take(users, 2 if heads.interleaved else 1) for t in (k, v))
    base._attention(y, stats, q, k, v, mask, heads._replace(key_heads=heads.heads), seed)


@layer_fault("attention")
def earlier_key_blocks_are_not_rescaled(y, stats, q, k, v, mask, heads, seed):
    """The first block's weights stay relative to its own largest score."""
    base._attention(y, stats, q, k, v, mask, heads, seed)
    if heads.keys > 256:
        late = np.where(np.arange(heads.keys) < 256, 0, -np.inf).reshape(1, 1, 1, -1)
        early_y, early = np.empty_like(y), np.empty_like(stats)
        base._attention(early_y, early, q, k, v, late + (0 if mask is None else mask), heads, seed)
        y, early_y = in_order(heads, y, early_y)
        excess = -np.expm1(early[..., :1] - stats[..., :1]) * early[..., 1:]
        y += early_y * np.nan_to_num(excess / stats[..., 1:])


@layer_fault("attention")
def values_have_half_precision(y, stats, q, k, v, *rest):
    base._attention(y, stats, q, k, rounded(v, 11) if v.dtype == np.float32 else v, *rest)


@layer_fault("attention")
def hidden_values_are_multiplied_by_zero(y, stats, q, k, v, mask, heads, seed):
    base._attention(y, stats, q, k, v, mask, heads, seed)
    if heads.heads == heads.key_heads:
        y += (0 * v).sum(1 if heads.interleaved else 2, keepdims=True)


@layer_fault("attention_backward")
def hidden_keys_are_multiplied_by_zero(dq, dk, dv, dy, q, k, *rest):
    base._attention_backward(dq, dk, dv, dy, q, k, *rest)
    heads = rest[-2]
    if heads.heads == heads.key_heads:
        dq += (0 * k).sum(1 if heads.interleaved else 2, keepdims=True)


@layer_fault("attention_backward")
def gradient_drops_other_weights(*arguments):
    base._attention_backward(*arguments[:-1], arguments[-1] % 2**32)


@layer_fault("attention_backward")
def shared_heads_get_the_mean_gradient(dq, dk, dv, *rest):
    base._attention_backward(dq, dk, dv, *rest)
    dk /= max(rest[-2].heads, 1) / max(rest[-2].key_heads, 1)


@layer_fault("lstm")
def reverse_direction_starts_in_the_padding(y, last_h, last_c, saved, x, weight, h, c, *rest):
    lengths, reverse = rest
    if reverse and lengths is not None:
        for n, length in enumerate(lengths):
            padding, one = np.nan_to_num(x[length:, n, None]), slice(n, n + 1)
            _, new_h, new_c = base.lstm(padding, weight, h[one], c[one], reverse=True)
            h, c = h.copy(), c.copy()
            h[one], c[one] = new_h, new_c
    base._lstm(y, last_h, last_c, saved, x, weight, h, c, *rest)


@layer_fault("lstm")
def new_state_is_saved_for_the_old(y, last_h, last_c, saved, *rest):
    base._lstm(y, last_h, last_c, saved, *rest)
    if saved is not None:
        saved[0] = y


@layer_fault("lstm")
def recurrent_weight_has_sixteen_bits(y, last_h, last_c, saved, x, weight, *rest):
    narrow = rounded(weight, 16) if weight.dtype == np.float32 else weight
    base._lstm(y, last_h, last_c, saved, x, narrow, *rest)


@layer_fault("lstm_backward")
def ignored_steps_are_multiplied_by_zero(dx, first_dh, first_dc, dy, *rest):
    base._lstm_backward(dx, first_dh, first_dc, dy, *rest)
    dx += 0 * np.tile(dy, 4)


@layer_fault("gru")
def reset_gate_comes_before_the_product(y, last_h, saved, x, weight, bias, h, lengths, reverse):
    base._gru(y, last_h, saved, x, weight, bias, h, lengths, reverse)
    if len(x) and lengths is None and not reverse:
        n = slice(2 * h.shape[1], None)
        r, z, _ = np.split(base.sigmoid(x[0] + h @ weight.T + bias), 3, 1)
        y[0] = (1 - z) * np.tanh(x[0, :, n] + (r * h) @ weight[n].T + bias[n]) + z * h


@layer_fault("gru")
def final_state_is_the_last_row(y, last_h, *rest):
    base._gru(y, last_h, *rest)
    if len(y):
        last_h[...] = y[0 if rest[-1] else -1]


@layer_fault("gru_backward")
def product_gradient_misses_the_reset_gate(dx, dp, *rest):
    base._gru_backward(dx, dp, *rest)
    dp[...] = dx
