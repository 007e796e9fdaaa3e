"""Single operations. In GEMM no side allocates its output; elsewhere every side does."""

import math
from functools import partial

import numpy as np
import torch
from torch.nn import functional

import nativenn
from benchmarks.peers import onnx, pytorch
from benchmarks.race import Workload

NATIVE = nativenn.get_backend("native")

GEMMS = [
    (64, 64, 64),
    (64, 784, 256),
    (1, 1024, 1024),
    (256, 256, 256),
    (64, 3136, 1024),
    (1024, 1024, 1024),
]

# input shape, filters, kernel, stride, padding, groups
CONVOLUTIONS = [
    ((64, 1, 28, 28), 8, 3, 1, 0, 1),
    ((64, 8, 13, 13), 8, 3, 1, 0, 1),
    ((64, 1, 28, 28), 32, 5, 1, 2, 1),
    ((64, 32, 14, 14), 64, 5, 1, 2, 1),
    ((8, 3, 224, 224), 64, 7, 2, 3, 1),
    ((8, 64, 56, 56), 64, 3, 1, 1, 1),
    ((8, 256, 14, 14), 256, 3, 1, 1, 1),
    ((8, 512, 7, 7), 512, 3, 1, 1, 1),
    ((8, 256, 56, 56), 64, 1, 1, 0, 1),
    ((8, 64, 56, 56), 128, 3, 2, 1, 1),
    ((8, 96, 56, 56), 96, 3, 1, 1, 96),
]
VOLUMES = [((2, 1, 32, 32, 32), 16, 3, 1, 1, 1), ((2, 32, 16, 16, 16), 32, 3, 1, 1, 1)]


def normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape, dtype)


def label(shape):
    return "x".join(map(str, shape))


def gemm(m, k, n, form, dtype="float32"):
    a = normal(*((k, m) if form[0] == "t" else (m, k)), dtype=dtype)
    b = normal(*((n, k) if form[1] == "t" else (k, n)), dtype=dtype)
    left, right = (t.T if letter == "t" else t for t, letter in zip((a, b), form, strict=True))
    # A clone keeps the strides, and has the alignment that PyTorch gives its own tensors.
    tensors = [torch.from_numpy(t).clone() for t in (left, right, np.empty((m, n), dtype))]
    method = NATIVE.matmul if form == "nn" else getattr(NATIVE, f"matmul_{form}")
    peers = {
        "NumPy": partial(np.matmul, left, right, out=np.empty((m, n), dtype)),
        "PyTorch": partial(torch.mm, *tensors[:2], out=tensors[2]),
    }
    ours = partial(method, a, b, out=NATIVE.empty((m, n), dtype))
    return Workload(f"{label((m, k, n))} {form}", ours, peers, 2 * m * k * n, dtype=dtype)


def convolution(shape, filters, kernel, stride, padding, groups, dtype="float32"):
    """Yield the three passes."""
    axes = len(shape) - 2
    x = normal(*shape, dtype=dtype)
    w = normal(filters, shape[1] // groups, *[kernel] * axes, dtype=dtype)
    geometry = {"stride": stride, "padding": padding, "groups": groups}
    forward, backward_input, backward_filter = (
        partial(getattr(NATIVE, f"conv{axes}d_{name}"), **geometry)
        for name in ("forward", "backward_input", "backward_filter")
    )
    dy = normal(*forward(x, w).shape, dtype=dtype)
    name = f"{label(shape)}, {filters} filters k{kernel} s{stride}"
    if groups > 1:
        name += " depthwise"
    workload = partial(Workload, flops=2 * dy.size * math.prod(w.shape[1:]), dtype=dtype)

    def gradient(wanted, dy, x, w):
        steps = [stride] * axes, [padding] * axes, [1] * axes
        mask = [wanted == 0, wanted == 1, False]
        backward = torch.ops.aten.convolution_backward.default
        return backward(dy, x, w, None, *steps, False, [0] * axes, groups, mask)[wanted]

    theirs = partial(getattr(functional, f"conv{axes}d"), **geometry)
    yield workload(f"{name}, forward", partial(forward, x, w), pytorch(theirs, x, w))
    yield workload(
        f"{name}, input",
        partial(backward_input, dy, w, x.shape),
        pytorch(partial(gradient, 0), dy, x, w),
    )
    yield workload(
        f"{name}, filter",
        partial(backward_filter, x, dy, w.shape),
        pytorch(partial(gradient, 1), dy, x, w),
    )


def streaming(name, shape, ours, theirs):
    """An operation on one tensor, which memory limits."""
    x = normal(*shape)
    peers = pytorch(theirs, x) | onnx(theirs, x)
    moved = x.nbytes + ours(x).nbytes
    return Workload(f"{name}, {label(shape)}", partial(ours, x), peers, moved=moved)


def gemms():
    return (gemm(*shape, form) for shape in GEMMS for form in ("nn", "nt", "tn"))


def convolutions():
    return (each for settings in CONVOLUTIONS for each in convolution(*settings))


def activations_and_windows():
    for name in ("relu", "sigmoid", "tanh"):
        for shape in [(64, 1024), (64, 32, 28, 28)]:
            yield streaming(name, shape, getattr(NATIVE, name), getattr(torch, name))
    for shape, axis in [((4096, 10), -1), ((256, 1000), -1), ((8, 21, 64, 64), 1)]:
        theirs = partial(torch.softmax, dim=axis)
        yield streaming(f"softmax axis {axis}", shape, partial(NATIVE.softmax, axis=axis), theirs)
    for name, shape, kernel, stride, padding in [
        ("max_pool2d", (64, 32, 28, 28), 2, 2, 0),
        ("max_pool2d", (8, 64, 112, 112), 3, 2, 1),
        ("avg_pool2d", (64, 32, 28, 28), 2, 2, 0),
        ("avg_pool2d", (8, 64, 56, 56), 3, 1, 1),
        ("max_pool3d", (2, 32, 32, 32, 32), 2, 2, 0),
        ("avg_pool3d", (2, 32, 32, 32, 32), 2, 2, 0),
    ]:
        window = {"kernel_size": kernel, "stride": stride, "padding": padding}
        sides = [partial(getattr(library, name), **window) for library in (NATIVE, functional)]
        yield streaming(f"{name} k{kernel} s{stride}", shape, *sides)
    for mode, their_mode, shape, size in [
        ("nearest", "nearest", (8, 32, 56, 56), (112, 112)),
        ("linear", "bilinear", (8, 32, 56, 56), (112, 112)),
        ("linear", "bilinear", (8, 3, 480, 640), (224, 224)),
        ("cubic", "bicubic", (8, 32, 56, 56), (112, 112)),
        ("linear", "trilinear", (2, 16, 16, 16, 16), (32, 32, 32)),
    ]:
        ours = partial(NATIVE.interpolate, size=size, mode=mode)
        theirs = partial(functional.interpolate, size=size, mode=their_mode)
        yield streaming(f"interpolate {mode} to {label(size)}", shape, ours, theirs)


def doubles():
    yield gemm(64, 784, 256, "nt", "float64")
    yield gemm(1024, 1024, 1024, "nn", "float64")
    yield from convolution(*CONVOLUTIONS[5], "float64")


def volumes():
    return (each for settings in VOLUMES for each in convolution(*settings))
