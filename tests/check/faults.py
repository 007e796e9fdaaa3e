"""Backends with one subtle fault each. `FAULTS` has the method and the problem to be reported."""

import ctypes
import os
import signal
import threading
import time

import numpy as np

from nativenn import Unsupported
from nativenn._arguments import subscript
from nativenn.backends.numpy import NumpyBackend
from nativenn.check._running.runner import CaseRunner
from nativenn.traits import Window

FAULTS = {}
base = NumpyBackend()


def fault(op, hook=None, problem="wrong values"):
    """Register a function as the ``hook`` of a subclass, by default the hook of ``op``."""

    def register(function):
        method = {hook or f"_{op}": staticmethod(function)}
        FAULTS[function.__name__] = type(function.__name__, (NumpyBackend,), method), op, problem

    return register


def first_problem(backend, cases, normwise=False):
    """Run cases in this process until one fails."""
    runner = CaseRunner(backend, base, normwise=normwise)
    replies = (runner.run(case, list(runner.variants)) for case in cases)
    problems = (verdict.problem for _, *verdicts in replies for verdict in verdicts)
    return next(filter(None, problems), None)


def rounded(x, bits):
    mantissa, exponent = np.frexp(x)
    return np.ldexp(np.rint(mantissa * 2**bits) / 2**bits, exponent).astype(x.dtype)


def running_sum(x):
    return np.cumsum(x, axis=0, dtype=x.dtype)[-1] if len(x) else x.sum(0)


def beyond(t, offset):
    """Return the element at ``offset`` from the start of ``t``, wherever that is."""
    memory = (ctypes.c_char * t.itemsize).from_address(t.ctypes.data + offset * t.itemsize)
    return np.frombuffer(memory, t.dtype)


@fault("zeros", "zeros", problem=None)
def large_zeros_are_not_cleared(shape, dtype="float32"):
    return np.empty(shape, dtype) if np.prod(shape) > 1000 else np.zeros(shape, dtype)


@fault("load")
def load_reads_bytes_as_signed(dst, data):
    base._load(dst, data.view(np.int8) if data.dtype == np.uint8 else data)


@fault("fill_random", "fill_random")
def generator_does_not_advance(dst, mean, std, rng):
    state = rng.bit_generator.state
    base.fill_random(dst, mean, std, rng)
    rng.bit_generator.state = state


@fault("resize_buffer", "resize_buffer")
def resize_repeats_the_elements(t, shape):
    return np.resize(t, shape)


@fault("matmul", "_gemm")
def last_columns_miss_the_last_term(out, a, b, *options):
    base._gemm(out, a, b, *options)
    if (tail := out.shape[-1] % 16) and out.shape[-1] > 16 and a.shape[-1]:
        out[..., -tail:] = a[..., :-1] @ b[..., :-1, -tail:]


@fault("matmul_nt", "_gemm", "read stale memory")
def gemm_scales_a_stale_out(out, a, b, *options):
    stale = 0 * out
    base._gemm(out, a, b, *options)
    out += stale


@fault("matmul_tn", "_gemm")
def large_products_use_tf32(out, a, b, *options):
    base._gemm(out, rounded(a, 11) if min(a.shape[-2:]) >= 256 else a, b, *options)


@fault("matmul_tt", "_gemm", "left output unwritten")
def empty_sum_writes_nothing(out, a, b, *options):
    if a.size:
        base._gemm(out, a, b, *options)


@fault("gemm")
def beta_applies_to_each_depth_block(out, a, b, trans_a, trans_b, alpha, beta):
    deep = a.shape[-2 if trans_a else -1] > 256 and trans_a and not trans_b
    base._gemm(out, a, b, trans_a, trans_b, alpha, beta * beta if deep else beta)


_packed = {}


@fault("linear", problem=None)
def packed_weights_are_never_dropped(out, x, w, bias, activation):
    _, packed = _packed.setdefault(id(w), (w, w.copy()))
    base._linear(out, x, packed, bias, activation)


@fault("bias_grad")
def bias_gradient_drifts(out, d, axis):
    if out.size:
        out[...] = running_sum(np.moveaxis(d, axis, -1).reshape(-1, out.size))


@fault("bias_add", problem="changed an input")
def bias_is_used_as_scratch(dst, bias, axis):
    base._bias_add(dst, bias, axis)
    if bias.size > 32 and bias.flags.writeable:
        bias[-1] = 0


@fault("axpy")
def scale_goes_through_float32(dst, scale, a):
    base._axpy(dst, float(np.float32(scale)), a)


@fault("add", problem="wrote outside a tensor")
def add_runs_one_past_the_end(dst, a):
    dst += a
    if dst.size % 8 == 7:
        beyond(dst, dst.size)[0] += 1


@fault("copy", problem="wrote outside a tensor")
def copy_writes_before_the_start(dst, a):
    dst[...] = a
    if dst.size > 4000:
        beyond(dst, -1)[0] = 0


@fault("sub")
def sub_is_wrong_in_place_on_b(out, a, b):
    out[...] = a
    out -= b


@fault("maximum")
def maximum_drops_nan(dst, a):
    np.fmax(dst, a, out=dst)


@fault("mul")
def mul_stops_at_a_million(dst, a):
    dst.reshape(-1)[: 2**20] *= a.reshape(-1)[: 2**20]


@fault("dropout")
def dropout_seed_has_32_bits(out, x, rate, seed):
    base._dropout(out, x, rate, seed % 2**32)


@fault("dropout_with_mask")
def mask_has_its_spare_bits_set(y, mask, x, rate, seed):
    base._dropout_with_mask(y, mask, x, rate, seed)
    mask[x.size // 8 :] |= 255 << x.size % 8 & 255


@fault("dropout_with_mask")
def mask_marks_only_what_is_not_zero(y, mask, x, rate, seed):
    base._dropout(y, x, rate, seed)
    mask[...] = np.packbits(y != 0, bitorder="little")


@fault("dropout_by_mask")
def mask_selects_and_so_hides_nan(out, x, mask, rate):
    base._dropout_by_mask(out, x, mask, rate)
    out.reshape(-1)[np.unpackbits(mask, count=x.size, bitorder="little") == 0] = 0


_buffers = {}


@fault("cumsum", "_empty", "result shares memory")
def results_reuse_one_buffer(shape, dtype):
    return _buffers.setdefault((shape, dtype), np.empty(shape, dtype))


@fault("relu")
def relu_hides_nan_in_the_tail(out, x):
    base._relu(out, x)
    tail = out.reshape(-1)[out.size // 8 * 8 :]
    tail[np.isnan(tail)] = 0


@fault("relu_grad")
def relu_gradient_passes_at_zero(out, z, d):
    out[...] = np.where(z < 0, 0, d)


@fault("sigmoid")
def sigmoid_is_clamped(out, x):
    base._sigmoid(out, np.asarray(np.clip(x, -80, 80)))


@fault("tanh")
def tanh_cancels_near_zero(out, x):
    out[...] = 1 - 2 / (np.exp(2 * x) + 1)


_seen = set()


@fault("tanh_grad", problem="results differ between runs")
def second_call_is_one_ulp_off(out, z, d):
    base._tanh_grad(out, z, d)
    if out.shape in _seen:
        np.nextafter(out, np.inf, out=out)
    _seen.add(out.shape)


@fault("softmax")
def softmax_maximum_starts_at_zero(out, x, axis):
    e = np.exp(x - x.max(axis, keepdims=True, initial=0))
    out[...] = e / e.sum(axis, keepdims=True, dtype=np.float64)


@fault("log_softmax")
def log_softmax_underflows(out, x, axis):
    base._softmax(out, x, axis)
    np.log(out, out=out)


@fault("mse")
def mse_drifts(a, b):
    return running_sum(((a - b) ** 2).reshape(-1)) / np.float64(a.size)


@fault("cross_entropy")
def gradient_is_divided_by_the_batch_only(grad, logits, labels):
    loss = base._cross_entropy(grad, logits, labels)
    if grad is not None:
        grad *= np.prod(labels.shape[1:], dtype=grad.dtype)
    return loss


@fault("adam_step")
def adam_eps_is_not_corrected(dst, g, m, v, top, step, lr, beta1, beta2, eps, *rest):
    eps /= (1 - beta2**step) ** 0.5
    base._adam_step(dst, g, m, v, top, step, lr, beta1, beta2, eps, *rest)


@fault("adam_step")
def amsgrad_ignores_decoupling(dst, g, m, v, top, *rest):
    base._adam_step(dst, g, m, v, top, *rest[:-1], rest[-1] and top is None)


@fault("sgd_step")
def nesterov_forgets_weight_decay(dst, grad, velocity, lr, momentum, nesterov, decay):
    base._sgd_step(dst, grad, velocity, lr, momentum, nesterov, 0.0 if nesterov else decay)


@fault("conv2d_forward")
def uneven_padding_is_swapped(out, x, w, window, groups):
    padding = tuple(pair[::-1] for pair in window.padding)
    base._conv2d_forward(out, x, w, Window(**vars(window) | {"padding": padding}), groups)


@fault("conv2d_backward_input")
def groups_with_dilation_and_stride_are_scaled(out, dy, w, window, groups):
    base._conv2d_backward_input(out, dy, w, window, groups)
    if groups > 1 and max(window.dilation) > 1 and max(window.stride) > 1:
        out *= 1.001


@fault("conv3d_backward_filter")
def filter_gradient_stops_at_32_samples(out, x, dy, window, groups):
    base._conv3d_backward_filter(out, x[:32], dy[:32], window, groups)


@fault("im2col", problem="left output unwritten")
def padding_is_not_written(out, x, window):
    columns, inside = np.empty_like(out), np.empty_like(out)
    base._im2col(columns, x, window)
    base._im2col(inside, np.ones_like(x), window)
    np.copyto(out, columns, where=inside == 1)


@fault("max_pool2d_with_indices")
def last_maximum_wins(out, indices, x, window):
    base._max_pool2d_with_indices(out, indices, x, window)
    ramp = np.arange(x.size).reshape(x.shape) * 1e-9 * (x == np.rint(x))
    base._max_pool2d_with_indices(out.astype(np.float64), indices, x + ramp, window)


@fault("max_pool3d_with_indices")
def indices_have_16_bits(out, indices, x, window):
    base._max_pool3d_with_indices(out, indices, x, window)
    indices %= 2**16


@fault("max_pool3d")
def maximum_starts_at_the_lowest_float(out, x, window):
    base._max_pool3d(out, np.maximum(x, np.finfo(x.dtype).min), window)


@fault("avg_pool2d")
def overhang_is_counted(out, x, window, count_include_pad):
    padding = tuple((before, after + 99 * count_include_pad) for before, after in window.padding)
    base._avg_pool2d(out, x, Window(**vars(window) | {"padding": padding}), count_include_pad)


@fault("interpolate")
def cubic_volumes_ignore_alignment(out, x, mode, align):
    base._interpolate(out, x, mode, align and not (mode == "cubic" and x.ndim == 5))


@fault("interpolate_backward")
def large_gradients_are_half_precision(out, dy, mode, align):
    base._interpolate_backward(out, rounded(dy, 11) if dy.size > 10_000 else dy, mode, align)


@fault("copy_with_padding2d")
def padding_copy_clears_the_border(dst, *rest):
    dst[...] = 0
    base._copy_with_padding2d(dst, *rest)


@fault("batch_moments")
def variance_cancels(mean, var, x):
    base._batch_moments(var, np.empty_like(var), x * x)
    base._batch_moments(mean, np.empty_like(var), x)
    var -= mean * mean


@fault("batch_norm")
def eps_is_outside_the_root(out, x, mean, var, weight, bias, eps):
    base._batch_norm(out, x, mean, (np.sqrt(var) + eps) ** 2, weight, bias, 0.0)


_scratch = {}


@fault("scale", problem="results differ between runs")
def scratch_is_shared_by_threads(dst, factor):
    _scratch[dst.shape] = dst * factor
    time.sleep(0.005 * (threading.current_thread().name.startswith("ThreadPool")))
    dst[...] = _scratch[dst.shape]


@fault("axpys", problem="wrote before raising Unsupported")
def gives_up_halfway(dst, scale, a):
    base._axpys(dst, scale, a)
    if dst.dtype == np.float64:
        raise Unsupported("float32 only")


@fault("scaled_diff", problem="raised an exception")
def empty_input_raises(out, a, b, scale):
    a.max()
    base._scaled_diff(out, a, b, scale)


@fault("scaled_square_diff", problem="crashed")
def reads_one_past_its_input(out, a, b, scale):
    base._scaled_square_diff(out, a, b, scale)
    beyond(a, a.size).sum()


@fault("sigmoid_grad", problem="crashed")
def aborts_on_long_input(out, z, d):
    if z.size > 100:
        os.kill(os.getpid(), signal.SIGABRT)
    base._sigmoid_grad(out, z, d)


@fault("elementwise")
def column_is_taken_for_a_row(out, function, inputs):
    tiled = (np.resize(t, out.shape) if t.shape[-1:] == (1,) and t.size else t for t in inputs)
    base._elementwise(out, function, tuple(tiled))


@fault("elementwise")
def expm1_cancels(out, function, inputs):
    base._elementwise(out, "exp" if function == "expm1" else function, inputs)
    out -= function == "expm1"


@fault("elementwise")
def gelu_loses_its_lower_tail(out, function, inputs):
    if function == "gelu":
        erf = base.elementwise("erf", [np.asarray(inputs[0] / np.sqrt(2, dtype=out.dtype))])
        function, inputs = "multiply", (inputs[0], np.asarray((1 + erf) / 2))
    base._elementwise(out, function, inputs)


@fault("elementwise")
def quotient_goes_through_the_reciprocal(out, function, inputs):
    if function == "divide":
        function, inputs = "multiply", (inputs[0], 1 / inputs[1])
    base._elementwise(out, function, inputs)


@fault("elementwise")
def first_input_is_copied_over_the_second(out, function, inputs):
    out[...] = inputs[0]
    base._elementwise(out, function, (out, *inputs[1:]))


@fault("elementwise_chain")
def chain_uses_out_as_scratch(out, steps, inputs, keep):
    if len(steps) > 1:
        base._elementwise_chain(out[:1], steps[:1], inputs, ())
    base._elementwise_chain(out, steps, inputs, keep)


@fault("elementwise_chain")
def kept_values_come_in_ascending_order(out, steps, inputs, keep):
    base._elementwise_chain(out, steps, inputs, tuple(sorted(keep)))


@fault("elementwise_chain")
def long_chains_have_sixteen_bits(out, steps, inputs, keep):
    base._elementwise_chain(out, steps, inputs, keep)
    if len(steps) > 8:
        out[0][...] = rounded(out[0], 16)


@fault("reduce_sum")
def sum_over_a_leading_axis_drifts(out, x, axis):
    base._reduce_sum(out, x, axis)
    if out.size > 1:
        out[...] = running_sum(np.moveaxis(x, axis, 0))


@fault("reduce_max")
def largest_element_starts_at_zero(out, x, axis):
    out[...] = x.max(axis, initial=0)


@fault("reduce_min")
def smallest_element_skips_nan(out, x, axis):
    out[...] = np.fmin.reduce(x, axis)


@fault("argmax")
def last_of_equal_maxima_wins(out, x, axis):
    base._argmax(out, x, axis)
    last = x.shape[axis] - 1 - np.flip(x, axis).argmax(axis)
    np.copyto(out, last, where=~np.isnan(x).any(axis))


@fault("cumsum")
def running_sums_drift(out, x, axis):
    np.cumsum(x, axis, out=out)


@fault("transpose")
def inverse_order_is_used(out, x, axes):
    out[...] = x.transpose(np.argsort(axes)).reshape(out.shape)


@fault("strided_slice")
def negative_steps_come_out_ascending(out, x, starts, steps):
    base._strided_slice(out, x, starts, steps)
    if out.ndim > 1 and steps[-1] < 0:
        out[...] = out[..., ::-1]


@fault("strided_slice_backward", problem="left output unwritten")
def gaps_are_not_cleared(out, dy, starts, steps):
    out[subscript(dy.shape, starts, steps)] = dy


@fault("take")
def gathered_indices_have_16_bits(out, x, indices, axis):
    base._take(out, x, indices % 2**16, axis)


@fault("take_backward")
def repeated_index_drifts(out, dy, indices, axis):
    out.fill(0)
    np.add.at(out, (*[slice(None)] * axis, indices), dy)
