"""One small valid call of every operation, for the tests of rules that hold for them all."""

from functools import cache

import numpy as np
import pytest

import nativenn
from nativenn.check import Case, list_cases
from nativenn.traits._formats import pack_integers, pack_weight
from nativenn.traits._kernel import KERNELS
from nativenn.traits.recurrent import GRU_SAVED, LSTM_SAVED

REFERENCE = nativenn.get_backend("reference")
NAMES = sorted(name for name, kernel in KERNELS.items() if not kernel.storage)
CLIP = {"clip": (-0.75, 0.875)}

_STALE = {"f": np.nan, "i": -7, "u": 0xA5}


def example(op, dtype="float64", n=2, c=3):
    """Return the arguments of ``op`` by name, for ``n`` samples of ``c`` channels.

    Every call with the same arguments returns new tensors with the same values.
    """
    return mapped(_example(op, np.dtype(dtype), n, c), np.copy)


@cache
def _example(op, dtype, n, c):
    rng = np.random.default_rng(NAMES.index(op))

    def t(*shape):
        return rng.uniform(-1, 1, shape).astype(dtype)

    def positive(*shape):
        return rng.uniform(0.5, 1, shape).astype(dtype)

    def like(*names):
        return {name: t(n, c, 5) for name in names}

    if op.startswith(("quantized", "integer")):
        return _fewer_bits(op, rng, dtype, n, c)
    if op.startswith(("conv2d_nhwc", "winograd")):
        return _channels_last(op, t, n, c)
    if op.startswith(("conv", "max_pool", "avg_pool")):
        return _windowed(op, t, rng, n, c)
    if "attention" in op:
        return _attention(op, t, n, c)
    if op.startswith(("lstm", "gru")):
        return _recurrent(op, t, n, c)
    unfold = {"kernel_size": (2, 3), "padding": (1, 0)}
    # No output falls on an input, so no weight is zero.
    cubic = {"mode": "cubic", "align_corners": False}
    stats = {"mean": t(c), "var": positive(c), "weight": t(c)}
    grouped = {"weight": t(c), "groups": c or 1, "eps": 0.1}
    state = {**like("dst", "moms"), "vels": positive(n, c, 5)}
    spacing = {"starts": (0, 0, 4), "steps": (1, 1, -2)}
    picks = {"indices": np.array([[4, 0], [2, 4]]), "axis": 2}
    marks = np.resize(np.uint8([0b10110110, 0b01011101]), (n * c * 5 + 7) // 8)
    examples = {
        "matmul": {"a": t(n, c), "b": t(c, 4)},
        "matmul_nt": {"a": t(n, c), "b": t(4, c)},
        "matmul_tn": {"a": t(c, n), "b": t(c, 4)},
        "matmul_tt": {"a": t(c, n), "b": t(4, c)},
        "gemm": {"a": t(n, c, 5), "b": t(n, c, 4), "trans_a": True, "alpha": 0.5},
        "bias_add": {**like("dst"), "bias": t(c), "axis": 1},
        "bias_grad": {**like("d"), "axis": 1},
        "linear": {"x": t(n, c), "w": t(4, c), "bias": t(4), "activation": "relu"},
        **{f: like("x") for f in ("sigmoid", "relu", "tanh", "batch_moments")},
        **{f"{f}_grad": like("z", "d") for f in ("sigmoid", "relu", "tanh")},
        **{f: {**like("x"), "axis": 1} for f in ("softmax", "log_softmax")},
        **{f"{f}_grad": {**like("z", "d"), "axis": 1} for f in ("softmax", "log_softmax")},
        **{f: {**like("a", "b"), "scale": 0.3} for f in ("scaled_diff", "scaled_square_diff")},
        **{f: like("a", "b") for f in ("mse", "sub")},
        **{f: {**like("dst", "a"), "scale": 0.3} for f in ("axpy", "axpys")},
        **{f: like("dst", "a") for f in ("add", "mul", "maximum", "copy")},
        "scale": {**like("dst"), "factor": 0.3},
        "cross_entropy": {**like("logits", "grad"), "labels": rng.integers(c or 1, size=(n, 5))},
        "concat": {"tensors": [t(n, c, 5), t(n, 2, 5)]},
        "split": {"x": t(n, c + 2, 5), "sizes": (c, 2)},
        **{f: {**like("x"), "rate": 0.3, "seed": 7} for f in ("dropout", "dropout_with_mask")},
        "dropout_by_mask": {**like("x"), "mask": marks, "rate": 0.3},
        "adam_p": {**state, "lr": 0.1, "eps": 1e-8},
        "adam_step": {
            **state,
            **like("grad"),
            "max_vels": positive(n, c, 5),
            "step": 3,
            "lr": 0.1,
            "weight_decay": 0.2,
        },
        "sgd_step": {**like("dst", "grad", "velocity"), "lr": 0.1, "momentum": 0.9},
        "im2col": {"x": t(n, c, 3, 4), **unfold},
        "col2im": {"cols": t(n, c * 6, 8), "input_shape": (n, c, 3, 4), **unfold},
        "interpolate": {"x": t(n, c, 3, 5), "size": (6, 4), **cubic},
        "interpolate_backward": {"dy": t(n, c, 6, 4), "input_shape": (n, c, 3, 5), **cubic},
        "copy_with_padding2d": {"dst": t(n, c, 5, 6), "src": t(n, c, 3, 4), "dst_offset": (1, 2)},
        "batch_norm": {**like("x"), **stats, "bias": t(c)},
        "batch_norm_backward": {**like("dy", "x"), **stats},
        "layer_norm": {"x": t(n, 4, c), "weight": t(c), "bias": t(c), "eps": 0.1},
        "rms_norm": {"x": t(n, 4, c), "weight": t(c), "eps": 0.1},
        **{
            f"{f}_backward": {"dy": t(n, 4, c), "x": t(n, 4, c), "weight": t(c), "eps": 0.1}
            for f in ("layer_norm", "rms_norm")
        },
        "group_norm": {**like("x"), **grouped, "bias": t(c)},
        "group_norm_backward": {**like("dy", "x"), **grouped},
        "elementwise": {"function": "subtract", "inputs": [t(n, c, 5), t(c, 1)]},
        "elementwise_chain": {
            "steps": (("multiply", 0, 1), ("tanh", 3), ("subtract", 4, 2)),
            "inputs": [t(n, c, 5), t(5), t(n, c, 5)],
            "keep": (3,),
        },
        **{f: {**like("x"), "axis": 2} for f in ("reduce_max", "reduce_min", "argmax")},
        **{f: {**like("x"), "axis": 1} for f in ("reduce_sum", "cumsum")},
        "transpose": {**like("x"), "axes": (2, 0, 1)},
        "strided_slice": {**like("x"), "shape": (n, c, 3), **spacing},
        "strided_slice_backward": {"dy": t(n, c, 3), "input_shape": (n, c, 5), **spacing},
        "update_slice": {**like("x"), "values": t(n, c, 2), "start": np.array(1), "axis": 2},
        "take": {**like("x"), **picks},
        "take_backward": {"dy": t(n, c, 2, 2), "input_shape": (n, c, 5), **picks},
        "batch_norm_nhwc": {"x": t(n, 5, c), **stats, "bias": t(c), "residual": t(n, 5, c), **CLIP},
        "batch_norm_nhwc_backward": {**{f: t(n, 5, c) for f in ("dy", "x", "y")}, **stats, **CLIP},
        "dynamic_quantizer": like("x"),
        "requantize": {**like("x", "other"), **CLIP},
        "packed_linear": {"x": t(n, c), "w": t(1, c, 1, 1, 16), "filters": 4, "residual": t(n, 4)},
        "pack_filters": {"w": t(9 * n, c, 2, 3)},
    }
    if op in examples:
        return examples[op]
    if not (n and c):
        pytest.skip(f"{op} has no example of its own, and the checker tries empty tensors")
    return from_the_checker(op, dtype)


def from_the_checker(op, dtype):
    """Return a small case of the checker's, which serves an operation with no example above."""
    for case in list_cases(op):
        args = Case(op, case.params, np.dtype(dtype).name).arguments()
        found = tensors(args).values()
        if all(t.size >= 4 and min(t.shape) > 1 and t.dtype in (dtype, "int64") for t in found):
            return args
    raise LookupError(f"{op} needs an example in tests/ops/examples.py")


def _windowed(op, t, rng, n, c):
    family, rest = op.replace("3d", "2d").split("2d")
    last = slice(-3 if "3d" in op else -2, None)
    x, kernel, windows = (n, c, *(3, 4, 5)[last]), (2, 2, 3)[last], (2, 3, 3)[last]
    geometry = {"stride": 2, "padding": 1}
    if family == "conv":
        w, dy = (4, c, *kernel), (n, 4, *windows)
        return (
            geometry
            | {
                "_forward": {"x": t(*x), "w": t(*w), "bias": t(4), "activation": "relu"},
                "_backward_input": {"dy": t(*dy), "w": t(*w), "input_shape": x},
                "_backward_filter": {"x": t(*x), "dy": t(*dy), "filter_shape": w},
            }[rest]
        )
    geometry["kernel_size"], dy = kernel, (n, c, *windows)
    if rest != "_backprop":
        return {"x": t(*x), **geometry}
    if family == "avg_pool":
        return {"dy": t(*dy), "input_shape": x, **geometry}
    return {"dy": t(*dy), "x": t(*x), "indices": rng.integers(20, size=dy), **geometry}


def _channels_last(op, t, n, c):
    x, w = (n, 4, 5, c), (4, c, 3, 3)
    geometry = {"padding": 1} | ({} if op.startswith("winograd") else {"stride": 2})
    y = (n, 2, 3, 4) if "stride" in geometry else (n, 4, 5, 4)
    if op.endswith("input"):
        return {"dy": t(*y), "w": t(*w), "input_shape": x, "residual": t(*x), **geometry}
    if op.endswith("filter"):
        return {"x": t(*x), "dy": t(*y), "filter_shape": w, **geometry}
    epilogue = {"bias": t(4), "residual": t(*y), **CLIP}
    return {"x": t(*x), "w": t(*w), "filters": 4, **epilogue, **geometry}


def _fewer_bits(op, rng, dtype, n, c):
    """These work in float32 in both types, so their examples have values that never round."""

    def t(*shape):
        return (rng.integers(-127, 128, shape) / 128).astype(dtype)

    is_conv = "conv" in op
    x, y = (t(n, 4, 5, c), (n, 2, 3, 20)) if is_conv else (t(n, 5, c), (n, 5, 20))
    values = rng.integers(1, 8, (20, 3, 3, c) if is_conv else (20, c)).astype("int8")
    scales = np.float32(2.0 ** rng.integers(-5, -2, 20))
    options = {"bias": t(20), "residual": t(*y), **CLIP}
    options |= {"stride": 2, "padding": 1} if is_conv else {}
    if op.startswith("integer"):
        w, offsets = pack_integers(values, 2, bias=5)
        weight = {"w": w, "offsets": offsets, "scales": scales.astype(dtype), "signed": False}
        options |= {"kernel_size": 3} if is_conv else {}
        return {"x": x, "quantizer": np.array([1 / 64, 100], dtype), **weight, **options}
    # With 126 / 128 as the peak of all terms and pairs of terms, the inputs' scale is 1 / 128.
    x = np.trunc(x * 64) / 128
    x[..., :1], x[..., 1:2] = 126 / 128, 0
    w, scales = pack_weight(values, scales[:, None], "int8")
    weight = {"w": w, "scales": scales.astype(dtype), "format": "int8"}
    if op == "quantized_take":
        return {**weight, "indices": rng.integers(20, size=(n, 5)), "shape": (20, c)}
    return {"x": x, **weight, "filters": 20, "by_row": False, **options}


def _attention(op, t, n, c):
    args = {"q": t(n, 2, c, 4), "k": t(n, 3, c, 4), "v": t(n, 3, c, 5), "mask": t(n, 1, 2, 3)}
    args |= {"causal": False, "scale": 0.5, "dropout": 0.0, "seed": 7, "interleaved": True}
    if op == "ragged_attention":
        del args["dropout"], args["seed"]
        return args | {"key_lengths": 3 - np.arange(n) % 2}
    if op == "attention":
        return args
    y, stats = REFERENCE.attention(**args)
    return {"dy": t(*y.shape), **args, "y": y, "stats": stats}


def _recurrent(op, t, n, c):
    layer = op.removesuffix("_backward")
    gates, parts, states = (4, LSTM_SAVED, "hc") if layer == "lstm" else (3, GRU_SAVED, "h")
    shared = {"weight": t(gates * c, c), "saved": t(parts, 3, n, c)}
    shared |= {"lengths": np.resize(np.int64([2, 3]), n), "reverse": True}
    args = {"x": t(3, n, gates * c), **{name: t(n, c) for name in states}, **shared}
    args |= {"bias": t(gates * c)} if layer == "gru" else {}
    if op == layer:
        return args
    getattr(REFERENCE, layer)(**args)
    return {"dy": t(3, n, c), **{f"d{name}": t(n, c) for name in states}, **shared}


def parameters(op):
    """Return the names of all the parameters of ``op``."""
    return tuple(KERNELS[op].signature.parameters)


def with_out(op, dtype="float64", **sizes):
    """Return the example with an ``out`` of stale values, if the operation takes one."""
    args = example(op, dtype, **sizes)
    if "out" in parameters(op):
        result = _result(op, dtype, **sizes)
        args["out"] = mapped(result, lambda t: np.full_like(t, _STALE[t.dtype.kind]))
    return args


@cache
def _result(op, dtype, **sizes):
    return getattr(REFERENCE, op)(**example(op, dtype, **sizes))


def mapped(value, change, kind=np.ndarray):
    """Return an argument, or a dict of them, with ``change`` applied to each tensor in it."""
    if isinstance(value, dict):
        return {name: mapped(v, change, kind) for name, v in value.items()}
    if type(value) in (tuple, list):
        return type(value)(mapped(v, change, kind) for v in value)
    return change(value) if isinstance(value, kind) else value


def tensors(args):
    """Return the tensors among ``args``, named as error messages name them: ``x``, ``out[1]``."""
    found = {}
    for name, value in args.items():
        if isinstance(value, np.ndarray):
            found[name] = value
        elif isinstance(value, (tuple, list)):
            found |= tensors({f"{name}[{i}]": v for i, v in enumerate(value)})
    return found


def replaced(args, name, value):
    """Return ``args`` with the tensor that `tensors` calls ``name`` replaced."""
    name, _, index = name.partition("[")
    if index:
        i = int(index[:-1])
        value = (*args[name][:i], value, *args[name][i + 1 :])
    return {**args, name: value}


def outputs(op, args):
    """Return the tensors that the call writes."""
    return tensors({name: args[name] for name in KERNELS[op].writes if name in args})


def inputs(op, args):
    """Return the tensors that the call only reads."""
    return {name: t for name, t in tensors(args).items() if name not in outputs(op, args)}


def operations(applies=lambda op, args: True):
    """Run a test for each ``op`` that it ``applies`` to, judging by the example with its out."""
    return pytest.mark.parametrize("op", [op for op in NAMES if applies(op, with_out(op))])


def run(backend, op, args):
    """Make the call, and return all that it produced: results first, then updated tensors."""
    return results_of(op, args, getattr(backend, op)(**args))


def results_of(op, args, result):
    results = result if isinstance(result, tuple) else () if result is None else (result,)
    return [*results, *outputs(op, {**args, "out": None}).values()]
