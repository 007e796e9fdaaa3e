"""Faults in the channels-last operations. `CHANNELS_LAST_FAULTS` has the method that shows each."""

from dataclasses import replace

import numpy as np

from nativenn.traits import Window
from nativenn.traits._epilogue import NO_CLIP
from tests.check.faults import base, rounded, running_sum
from tests.check.winograd import Tiled

CHANNELS_LAST_FAULTS = {}
WINOGRAD = ("winograd_conv2d", "winograd_conv2d_backward_input", "winograd_conv2d_backward_filter")
POINTWISE = Window((1, 1), (1, 1), ((0, 0), (0, 0)), (1, 1))
honest = Tiled()


def fault(*ops, method=None):
    """Register a function as a ``method`` of `Tiled`, by default the hook of the first op."""

    def register(function):
        members = {method or f"_{ops[0]}": staticmethod(function)}
        for op in ops:
            backend = type(function.__name__, (Tiled,), members)
            CHANNELS_LAST_FAULTS[f"{function.__name__} in {op}"] = backend, op

    return register


@fault("pack_filters")
def spare_lanes_repeat_the_last_filter(out, w):
    base._pack_filters(out, np.concatenate([w, w[-1:].repeat(-len(w) % 16, 0)]))


@fault("packed_linear")
def a_product_multiplies_spare_lanes_by_zero(out, x, w, *rest):
    base._packed_linear(out, x, w + 0 * w[..., -1:], *rest)


@fault("packed_linear")
def a_product_clips_before_the_residual(out, x, w, bias, residual, clip):
    residual = 0 if residual is None else residual.copy()
    base._packed_linear(out, x, w, bias, None, clip)
    out += residual


@fault("conv2d_nhwc")
def spare_lanes_are_multiplied_by_zero(out, x, w, *rest):
    base._conv2d_nhwc(out, x, w + 0 * w[..., -1:] if w.ndim == 5 else w, *rest)


@fault("conv2d_nhwc")
def clip_comes_before_the_residual(out, x, w, bias, residual, *rest):
    residual = 0 if residual is None else residual.copy()
    base._conv2d_nhwc(out, x, w, bias, None, *rest)
    out += residual


@fault("conv2d_nhwc")
def clip_drops_nan(out, x, w, bias, residual, clip, *rest):
    base._conv2d_nhwc(out, x, w, bias, residual, clip, *rest)
    if clip != NO_CLIP:
        np.fmax(out, clip[0], out=out)


@fault("conv2d_nhwc")
def each_block_of_channels_is_clipped(out, x, w, bias, residual, clip, window, groups):
    if groups == 1 and x.shape[3] > 256:
        base._conv2d_nhwc(out, x[..., :256], w[:, :256], bias, residual, clip, window, 1)
        x, w, bias, residual = x[..., 256:], w[:, 256:], None, out
    base._conv2d_nhwc(out, x, w, bias, residual, clip, window, groups)


@fault("conv2d_nhwc")
def packed_groups_start_on_a_block(out, x, w, bias, residual, clip, window, groups):
    if w.ndim == 5 and groups > 1 and w.shape[1] > 1 and (spill := out.shape[3] // groups % 16):
        w = np.concatenate([w[:1], np.roll(w[1:], spill, 4)])
    base._conv2d_nhwc(out, x, w, bias, residual, clip, window, groups)


@fault("conv2d_nhwc_backward_input")
def out_is_cleared_before_the_residual_is_read(out, *rest):
    out.fill(0)
    base._conv2d_nhwc_backward_input(out, *rest)


@fault("conv2d_nhwc_backward_input")
def pixels_between_the_strides_lose_their_residual(out, dy, w, residual, window, groups):
    base._conv2d_nhwc_backward_input(out, dy, w, residual, window, groups)
    if window == replace(POINTWISE, stride=(2, 2)):
        out[:, 1::2] = 0


@fault("conv2d_nhwc_backward_filter")
def pointwise_gradient_is_one_running_sum(out, x, dy, window, groups):
    base._conv2d_nhwc_backward_filter(out, x, dy, window, groups)
    if (window, groups) == (POINTWISE, 1) and 0 < out.size <= 4:
        out[..., 0, 0] = running_sum(dy.reshape(-1, len(out), 1) * x.reshape(-1, 1, x.shape[3]))


@fault("batch_norm_nhwc")
def mean_is_folded_into_the_bias(out, x, mean, var, weight, bias, residual, clip, eps):
    gain = weight / np.sqrt(var + eps)
    np.clip(x * gain + (bias - mean * gain) + (0 if residual is None else residual), *clip, out=out)


@fault("batch_norm_nhwc")
def residual_is_added_in_a_second_pass(out, x, mean, var, weight, bias, residual, clip, eps):
    base._batch_norm_nhwc(out, x, mean, var, weight, bias, None, NO_CLIP, eps)
    np.clip(out if residual is None else out + residual, *clip, out=out)


@fault("batch_norm_nhwc_backward")
def gradient_passes_the_upper_limit(*arguments):
    *tensors, clip, eps, training = arguments
    base._batch_norm_nhwc_backward(*tensors, (clip[0], np.inf), eps, training)


@fault("batch_norm_nhwc_backward")
def sums_are_taken_after_dx_is_written(dx, dweight, dbias, *rest):
    base._batch_norm_nhwc_backward(dx, dweight, dbias, *rest)
    base._batch_norm_nhwc_backward(np.empty_like(dx), dweight, dbias, *rest)


@fault(*WINOGRAD, method="tiles")
def padding_repeats_the_edge(x, starts, lengths, span):
    widths = [(0, 0), *((max(-start, 0), 0) for start in starts), (0, 0)]
    return honest.tiles(np.pad(x, widths, "edge"), np.maximum(starts, 0), lengths, span)


@fault(*WINOGRAD, method="tiles")
def ragged_last_tile_is_skipped(x, starts, lengths, span):
    tiles = honest.tiles(x, starts, lengths, span).copy()
    if lengths[1] > 4 and lengths[1] % 4 == 1:
        tiles[..., -1, :] = 0
    return tiles


@fault(*WINOGRAD, method="distrusts")
def no_tile_goes_the_direct_way(result, peak, own):
    return False


@fault(*WINOGRAD, method="distrusts")
def only_nan_and_infinity_go_the_direct_way(result, peak, own):
    return ~np.isfinite(result)


@fault(*WINOGRAD[:2], method="distrusts")
def outliers_of_four_digits_pass(result, peak, own):
    return ~np.isfinite(result) | ~(peak <= 1e5 * own)


@fault(*WINOGRAD[:2], method="distrusts")
def windows_of_zeros_get_their_neighbours_rounding(result, peak, own):
    return ~np.isfinite(result) | honest.distrusts(result, peak, own) & (own != 0)


@fault(*WINOGRAD, method="distrusts")
def infinity_becomes_nan(result, peak, own):
    return honest.distrusts(result, peak, own) & ~np.isinf(own)


@fault("winograd_conv2d")
def nan_is_read_as_zero(out, x, *rest):
    honest._winograd_conv2d(out, np.where(np.isnan(x), 0, x), *rest)


@fault(*WINOGRAD, method="product")
def wide_layers_keep_their_transforms_in_float16(a, b):
    if a.dtype == np.float32 and min(a.shape[-1], b.shape[-1]) >= 16:
        b = rounded(b, 11)
    return honest.product(a, b)


@fault(*WINOGRAD, method="product")
def sum_stops_after_one_block(a, b):
    return a[..., :256] @ b[..., :256, :]


@fault(*WINOGRAD, method="matrices")
def one_coefficient_has_four_digits(kernel):
    a, g, b = honest.matrices(kernel)
    return a, g, np.where(b == -2.640625, -2.641, b)


@fault("winograd_conv2d")
def bias_is_lost_beside_a_residual(out, x, w, bias, residual, *rest):
    honest._winograd_conv2d(out, x, w, bias if residual is None else None, residual, *rest)


@fault("winograd_conv2d")
def clip_drops_the_nan_of_a_tile(out, x, w, bias, residual, clip, window):
    honest._winograd_conv2d(out, x, w, bias, residual, clip, window)
    if clip != NO_CLIP and np.isnan(x).any():
        np.fmax(out, clip[0], out=out)


@fault("winograd_conv2d_backward_input")
def large_filters_are_flipped_along_one_axis(out, dy, w, *rest):
    honest._winograd_conv2d_backward_input(out, dy, w[..., ::-1] if w.shape[2] == 5 else w, *rest)


@fault("winograd_conv2d_backward_input")
def wide_padding_is_not_cropped(out, dy, w, residual, window):
    pairs = zip(window.padding, w.shape[2:], strict=True)
    padding = tuple((min(a, k - 1), b + a - min(a, k - 1)) for (a, b), k in pairs)
    honest._winograd_conv2d_backward_input(out, dy, w, residual, replace(window, padding=padding))
