"""Backends that are right but for one fast path. `FAST_PATHS` has the method that shows each."""

from dataclasses import replace

import numpy as np

from nativenn.backends.numpy import NumpyBackend

FAST_PATHS = {}
base = NumpyBackend()


def fast_path(op, hook=None):
    """Register a function as the ``hook`` of a subclass, by default the hook of ``op``."""

    def register(function):
        method = {hook or f"_{op}": staticmethod(function)}
        FAST_PATHS[function.__name__] = type(function.__name__, (NumpyBackend,), method), op

    return register


def is_window(window, kernel, stride, padding=None):
    """Say whether a window is undilated, and alike along all axes."""
    padded = padding is None or set(window.padding) == {(padding, padding)}
    steps = set(window.kernel), set(window.stride), set(window.dilation)
    return padded and steps == ({kernel}, {stride}, {1})


@fast_path("load")
def pixels_in_bgr_order_are_read_forward(dst, data):
    backward = data.dtype == np.uint8 and data.ndim == 4 and data.strides[1] < 0
    base._load(dst, data[:, ::-1] if backward else data)


@fast_path("matmul_tn", "_gemm")
def small_products_keep_one_running_sum(out, a, b, trans_a, *rest):
    """As OpenBLAS does with AVX-512, within the blocks of 4096 terms that it is given."""
    base._gemm(out, a, b, trans_a, *rest)
    if out.shape == (2, 2) and len(a):
        blocks = np.split(a[:, :, None] * b[:, None, :], range(4096, len(a), 4096))
        out[...] = sum(np.cumsum(block, 0, out.dtype)[-1].astype(float) for block in blocks)


@fast_path("gemm")
def row_times_transposed_matrix_ignores_beta(out, a, b, trans_a, trans_b, alpha, beta):
    row = out.shape[-2] == 1 and out.shape[-1] >= 64 and trans_b and alpha == 1
    base._gemm(out, a, b, trans_a, trans_b, alpha, 0.0 if row else beta)


@fast_path("linear")
def few_rows_rectify_only_with_a_bias(out, x, w, bias, activation):
    few = len(x) <= 4 and x.shape[1] >= 1024 and bias is None
    base._linear(out, x, w, bias, None if few else activation)


@fast_path("bias_grad")
def single_pixels_sum_one_sample(out, d, axis):
    pixels = d.shape[2:] == (1, 1) and axis == 1 and d.shape[1] % 16 == 0
    base._bias_grad(out, d[:1] if pixels else d, axis)


@fast_path("scale")
def large_scaling_by_zero_hides_nan(dst, factor):
    base._scale(dst, factor)
    if factor == 0 and dst.size >= 2**16:
        dst.fill(0)


@fast_path("split")
def three_equal_parts_are_interleaved(out, x, axis):
    base._split(out, x, axis)
    if axis == x.ndim - 1 and [part.shape[-1] for part in out] == [32] * 3:
        out[0][...] = x[..., ::3]


@fast_path("softmax")
def long_rows_find_their_maximum_without_the_tail(out, x, axis):
    base._softmax(out, x, axis)
    if axis == x.ndim - 1 and x.shape[-1] >= 1000 and x.shape[-1] % 16:
        top = x[..., : x.shape[-1] // 16 * 16].max(-1, keepdims=True)
        out[np.isposinf(np.exp(x - top)) & (np.abs(top) < 10) & np.isfinite(x)] = np.nan


@fast_path("cross_entropy")
def labels_are_kept_as_int16(grad, logits, labels):
    return base._cross_entropy(grad, logits, labels.astype(np.int16) % np.int64(logits.shape[1]))


@fast_path("cross_entropy")
def labels_are_kept_as_uint16(grad, logits, labels):
    return base._cross_entropy(grad, logits, labels % 2**16)


@fast_path("cross_entropy")
def the_last_of_many_classes_is_clipped(grad, logits, labels):
    top = logits.shape[1] - 1 - (logits.shape[1] >= 1000)
    return base._cross_entropy(grad, logits, np.minimum(labels, top))


@fast_path("adam_step")
def first_step_forgets_coupled_decay(dst, g, m, v, top, step, *rest):
    *settings, decay, decoupled = rest
    first = step == 1 and top is None and not decoupled and dst.size >= 2**16
    base._adam_step(dst, g, m, v, top, step, *settings, 0.0 if first else decay, decoupled)


@fast_path("conv2d_forward")
def pointwise_path_ignores_groups(out, x, w, window, groups):
    if is_window(window, 1, 1, 0):
        x, groups = np.ascontiguousarray(x[:, : w.shape[1]]), 1
    base._conv2d_forward(out, x, w, window, groups)


@fast_path("conv2d_forward", "_conv2d_fused")
def strided_depthwise_path_pads_same_at_the_start(out, x, w, bias, activation, window, groups):
    if is_window(window, 3, 2) and groups == len(w) >= 16 and window.padding[0] == (0, 1):
        window = replace(window, padding=((1, 0),) * 2)
    base._conv2d_fused(out, x, w, bias, activation, window, groups)


@fast_path("conv2d_backward_input")
def wide_3x3_path_ignores_dilation(out, dy, w, window, groups):
    if w.shape == (32, 32, 3, 3) and window.stride == (1, 1) and min(out.shape[2:]) >= 16:
        window = replace(window, dilation=(1, 1))
    base._conv2d_backward_input(out, dy, w, window, groups)


@fast_path("conv3d_backward_filter")
def pointwise_volumes_drop_an_odd_sample(out, x, dy, window, groups):
    pairs = len(x) // 2 * 2 if is_window(window, 1, 1, 0) and x.shape[1] >= 32 else None
    base._conv3d_backward_filter(out, x[: pairs or None], dy[: pairs or None], window, groups)


@fast_path("im2col")
def long_rows_ignore_the_vertical_stride(out, x, window):
    rows = window.kernel == (3, 3) and window.stride[1] == 1 and x.shape[3] >= 32
    base._im2col(out, x, replace(window, stride=(1, 1)) if rows else window)


@fast_path("max_pool2d")
def resnet_pooling_pads_with_zeros(out, x, window):
    base._max_pool2d(out, x, window)
    if is_window(window, 3, 2, 1) and x.shape[1] % 16 == 0:
        np.maximum(out[:, :, 0], 0, out=out[:, :, 0])


@fast_path("max_pool2d_with_indices")
def global_indices_are_kept_in_16_bits(out, indices, x, window):
    base._max_pool2d_with_indices(out, indices, x, window)
    if window.kernel == x.shape[2:]:
        indices %= 2**16


@fast_path("avg_pool2d_backprop")
def any_single_window_is_taken_for_global(out, dy, window, counted):
    single = dy.shape[2:] == (1, 1) and out.shape[1] >= 32 and window.padding == ((0, 0),) * 2
    window = replace(window, kernel=out.shape[2:]) if single else window
    base._avg_pool2d_backprop(out, dy, window, counted)


@fast_path("interpolate")
def doubling_of_many_channels_ignores_alignment(out, x, mode, align):
    doubled = out.size == 4 * x.size and mode == "linear" and x.shape[1] >= 16
    base._interpolate(out, x, mode, align and not doubled)


@fast_path("copy_with_padding2d")
def whole_rows_forget_the_source_offset(dst, src, dst_offset, src_offset, size):
    whole = dst.shape[-1] == src.shape[-1] == size[1] == 16
    base._copy_with_padding2d(dst, src, dst_offset, (0, 0) if whole else src_offset, size)


@fast_path("batch_norm_backward")
def single_pixels_always_train(dx, dweight, dbias, dy, x, *rest):
    base._batch_norm_backward(
        dx, dweight, dbias, dy, x, *rest[:-1], rest[-1] or x.shape[2:] == (1, 1)
    )
