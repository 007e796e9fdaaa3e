"""The passes for convolutional networks: what they make of one, and that its results stay."""

from collections import Counter
from functools import cache

import numpy as np
import pytest

import nativenn
from nativenn import models, nn, ops
from nativenn._graph import passes
from nativenn.backends.numpy import NumpyBackend
from nativenn.ops import _passes
from tests.bounds import assert_exact
from tests.graph.backends import Checked
from tests.graph.convnets import RandomNet
from tests.graph.test_random_graphs import assert_alike

REWRITES = (
    _passes.fold_batch_norm,
    _passes.channels_last,
    _passes.fuse_epilogue,
    _passes.pack_conv_filters,
)


def with_statistics(model, rng):
    """Move every vector off its first value, at which many mistakes would not show."""
    vectors = {k: v for k, v in model.state_dict().items() if v.ndim == 1}
    model.load_state_dict(
        {k: v + rng.uniform(0.1, 0.5, v.shape) for k, v in vectors.items()}, False
    )
    return model


def results(seed, backend):
    """Return a prediction, then outputs and gradients in both modes, and the new statistics."""
    net, rng = RandomNet(seed, axes=1 if seed % 4 == 3 else 2), np.random.default_rng(seed)
    model = with_statistics(nn.Model(net, net.shape, backend=backend, dtype="float64"), rng)
    x = rng.normal(size=(3, *net.shape))
    found = [*model.predict(x)]
    for training in (False, True):
        found += (ys := model.forward(x, training=training))
        dys = tuple(rng.normal(size=y.shape) for y in ys)
        # Either backward stage must run without the other.
        found += [model.backward(dys, input_grad=True)] if training else model.backward(dys) or []
        found += [np.array(g) for g in model.gradients().values()]
    return found + list(model.state_dict().values())


@pytest.mark.parametrize("seed", range(24))
def test_random_networks_give_what_they_do_as_traced(seed, monkeypatch):
    every, found = passes.PASSES, [results(seed, ("native", "numpy")[seed % 3 == 1])]
    monkeypatch.setattr(passes, "PASSES", [p for p in every if p is not REWRITES[seed // 4 % 4]])
    found.append(results(seed, Checked()))
    monkeypatch.setattr(passes, "PASSES", [_passes.remove_dead_code])
    expected = results(seed, "native")
    for each in found:
        assert_alike(each, expected)


def unet(**options):
    def block(width):
        return [nn.Conv2d(width, 3, padding=1), nn.BatchNorm(), nn.ReLU()]

    def level(width, inner, up):
        return [*block(width), nn.Concat([[], [nn.MaxPool2d(2), *inner, up]]), *block(width)]

    inner = level(32, block(32), nn.Interpolate(scale_factor=2))
    layers = [*level(16, inner, nn.ConvTranspose2d(16, 2, stride=2)), nn.Conv2d(8, 1)]
    return nn.Model(layers, (3, 8, 8), **options)


NETWORKS = {
    "resnet18": lambda **options: models.resnet18(4, input_shape=(3, 64, 64), **options),
    "mobilenet_v2": lambda **options: models.mobilenet_v2(4, input_shape=(3, 64, 64), **options),
    "convnet": lambda **options: models.convnet(input_shape=(1, 8, 8), **options),
    "unet": unet,
}


@cache
def network(name):
    return NETWORKS[name](backend="numpy")


def planned(model, training=False):
    shapes = ((2, *model.input_shape),)
    plan = (
        model._network.differentiating(shapes, True)
        if training
        else model._network.predicting(shapes)
    )
    return plan.memory.graph


def counts(graph, stage=0):
    """Count the kernels that work on more than the weights."""
    return Counter(
        node.op.name
        for node in graph
        if node.stage == stage
        and node.op.name not in ("input", "output", "constant", "reshape", "pack_filters")
        and any(t.ndim > 1 for t in node.reads())
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("resnet18", {"transpose": 1, "conv_nhwc": 20, "max_pool": 1, "avg_pool": 1, "linear": 1}),
        ("mobilenet_v2", {"transpose": 1, "conv_nhwc": 52, "avg_pool": 1, "linear": 1}),
        ("convnet", {"conv_nhwc": 2, "max_pool": 2, "transpose": 1, "linear": 2}),
        (
            "unet",
            {"transpose": 2, "conv_nhwc": 6, "max_pool": 2, "concat": 2, "interpolate": 1}
            | {"conv_transpose_nhwc": 1, "bias_add": 1},
        ),
    ],
)
def test_a_prediction_is_little_but_convolutions_with_packed_filters(name, expected):
    graph = planned(network(name))
    assert counts(graph) == expected
    assert all(node.inputs[2].ndim == 5 for node in graph if node.op.name == "conv_nhwc")


@pytest.mark.parametrize(
    ("name", "transposes", "others"),
    [
        ("resnet18", (1, 0, 1), {"relu_grad": 9}),
        ("mobilenet_v2", (1, 0, 1), {}),
        ("convnet", (1, 2, 2), {"relu_grad": 3}),
        ("unet", (2, 1, 2), {"add": 2}),
    ],
)
def test_training_transposes_only_at_the_ends(name, transposes, others):
    graph = planned(network(name), training=True)
    stages = [counts(graph, stage) for stage in range(3)]
    assert tuple(stage["transpose"] for stage in stages) == transposes
    loose = ("relu", "relu_grad", "add", "where", "elementwise_chain", "conv", "batch_norm")
    assert {k: n for k, n in (stages[0] + stages[1]).items() if k in loose} == others
    assert all(node.op.name != "pack_filters" for node in graph)


def test_the_backward_pass_keeps_one_layout_of_a_value():
    layers = [nn.Conv2d(16, 1), nn.ReLU(), nn.GroupNorm(2), nn.Tanh(), nn.Conv2d(16, 1)]
    graph = planned(nn.Model(layers, (3, 4, 4), backend="numpy"), training=True)
    kept = {t for node in graph if node.stage for t in node.reads()}
    copies = [node for node in graph if node.op.name == "transpose" and not node.stage]
    assert len(copies) == 4
    assert not any(kept.issuperset((*node.inputs, *node.outputs)) for node in copies)


def test_a_residual_is_overwritten():
    model = nn.Model(
        [nn.Conv2d(16, 1), nn.Residual([nn.Conv2d(16, 1)] * 2)], (3, 4, 4), backend="numpy"
    )
    memory = model._network.predicting(((2, 3, 4, 4),)).memory
    *_, last = (node for node in memory.graph if node.op.name == "conv_nhwc")
    assert memory.buffers[last.inputs[0]] is memory.buffers[last.outputs[0]]


def calls(f, *arrays):
    backend = nativenn.Chain("numpy")
    nativenn.compile(f, backend=backend)(*arrays)
    return Counter({op: count for (op, _), count in backend.calls.items()})


def test_a_functions_own_transposes_cancel_and_its_arguments_are_not_packed(rng):
    def f(x, w):
        return ops.clip(ops.conv(x.transpose(0, 3, 1, 2), w), -1, 1).transpose(0, 2, 3, 1)

    found = calls(f, rng.normal(size=(2, 5, 5, 3)), rng.normal(size=(8, 3, 3, 3)))
    assert (found["conv2d_nhwc"], found["transpose"], found["pack_filters"]) == (1, 0, 0)
    assert not any(op.startswith("elementwise") for op in found)


@pytest.mark.parametrize("name", ["sin", "cos", "atan", "tanh", "floor"])
def test_any_element_wise_function_keeps_channels_last(name, rng):
    def f(x, w):
        y = getattr(ops, name)(ops.conv(x.transpose(0, 2, 1), w))
        return ops.conv(y, w).transpose(0, 2, 1)

    assert calls(f, rng.normal(size=(2, 9, 16)), rng.normal(size=(16, 16, 3)))["transpose"] == 0


def test_few_filters_stay_as_they_are():
    assert counts(planned(models.small_cnn(backend="numpy")))["conv"] == 2


@pytest.mark.parametrize(
    ("options", "dtype", "expected"),
    [
        ({}, "float32", True),
        ({"kernel_size": 5}, "float32", True),
        ({}, "float64", False),
        ({"kernel_size": (3, 5)}, "float32", False),
        ({"stride": 2}, "float32", False),
        ({"dilation": 2}, "float32", False),
        ({"groups": 2}, "float32", False),
    ],
)
def test_winograd_is_used_where_it_applies(options, dtype, expected):
    layer = nn.Conv2d(32, **{"kernel_size": 3} | options)
    model = nn.Model([layer], (4, 6, 6), backend="numpy", dtype=dtype, winograd=True)
    graph = planned(model, training=True)
    assert [n.options["winograd"] for n in graph if n.op.name.endswith("nhwc")] == [expected] * 4


def test_a_norm_without_eps_is_not_folded():
    model = nn.Model([nn.Conv2d(16, 1), nn.BatchNorm(eps=0)], (2, 1, 2), backend="numpy")
    weight = np.tile([[[2.0]], [[-1.0]]], (16, 1, 1, 1))
    given = {"0.weight": weight, "0.bias": np.zeros(16), "1.running_var": np.zeros(16)}
    model.load_state_dict(given, strict=False)
    assert_exact(model.predict(np.ones((1, 2, 1, 2))), np.full((1, 16, 1, 2), np.inf))


@pytest.mark.parametrize(
    "name", ["_conv2d_fused", "_conv2d_forward", "_batch_norm", "_relu", "_add", "_max_pool2d"]
)
def test_a_subclass_has_its_own_kernel_called(name):
    def own(self, *args, **kwargs):
        called.append(name)
        return getattr(NumpyBackend, name)(self, *args, **kwargs)

    called, backend = [], type("Own", (NumpyBackend,), {name: own})()
    layers = [nn.Conv2d(16, 1), nn.Residual([nn.Conv2d(16, 1), nn.BatchNorm()]), nn.ReLU()]
    for runs in (backend, nativenn.Chain(backend, "numpy")):
        called.clear()
        nn.Model([*layers, nn.MaxPool2d(2)], (3, 4, 4), backend=runs).predict(np.ones((1, 3, 4, 4)))
        assert called


def test_a_profile_names_the_layer_and_counts_its_products():
    layers = {"conv": nn.Conv2d(20, 3), "norm": nn.BatchNorm(), "relu": nn.ReLU6()}
    rows = nn.Model(layers, (3, 4, 4), backend="numpy").profile(np.ones((2, 3, 4, 4))).rows
    (row,) = (row for row in rows if row.flops)
    assert (row.kernel, row.flops) == ("conv_nhwc+clip", 2 * (2 * 20 * 2 * 2) * 27)
    assert row.layer.startswith("conv")
