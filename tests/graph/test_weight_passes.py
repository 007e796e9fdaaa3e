"""The passes around a prediction's weights, and their near misses, against the plain graph."""

import numpy as np
import pytest

from nativenn import nn, ops
from nativenn._graph import passes
from nativenn.backends.numpy import NumpyBackend
from nativenn.ops import _passes
from tests.bounds import assert_rounded
from tests.graph.backends import Checked
from tests.graph.test_random_graphs import assert_alike

SHAPES = {"w": (72, 80), "rows": (80, 72), "odd": (72, 75), "small": (72, 32)}
SHAPES |= {
    "square": (72, 72),
    "bias": (80,),
    "other": (80,),
    "column": (6, 1),
    "stack": (2, 72, 80),
}
SHAPES |= {"filters": (16, 2, 3, 3), "scale": (16, 1, 1), "shift": (16, 1, 1), "line": (70,)}
X = np.random.default_rng(0).normal(size=(2, 2, 6, 72))


class Net(nn.Module):
    def __init__(self, formula):
        self.formula = formula
        for name, shape in SHAPES.items():
            setattr(self, name, nn.Parameter(shape, 0.0))

    def forward(self, x):
        return self.formula(self, x)

    def conv(self, x):
        return ops.conv(x, self.filters)


def model_of(formula, backend="native"):
    model = nn.Model(Net(formula), X.shape[1:], backend=backend, dtype="float64")
    rng = np.random.default_rng(0)
    model.load_state_dict({name: rng.normal(size=shape) for name, shape in SHAPES.items()})
    return model


def kernels(model):
    graph = model._network.predicting((X.shape,)).memory.graph
    steps = (
        node.options.get("steps", ()) if node.op.name == "elementwise_chain" else [(node.op.name,)]
        for node in graph
    )
    plumbing = "input", "output", "constant", "reshape", "prepare", "transpose"
    return " ".join(name for chain in steps for name, *_ in chain if name not in plumbing)


def twice(y, f):
    return f(y), y


CASES = [
    (lambda p, x: x @ p.w, "packed_linear"),
    (lambda p, x: x @ p.odd, "packed_linear"),
    (lambda p, x: x @ p.rows.T + p.bias, "packed_linear"),
    (lambda p, x: ops.linear(x, p.rows, p.bias) + p.other + 2, "packed_linear"),
    (lambda p, x: ops.relu(p.bias + x @ p.w), "packed_linear"),
    (lambda p, x: ops.clip(x @ p.square + x, -1, 2), "packed_linear"),
    (lambda p, x: (x.reshape(-1, 72) @ p.square).reshape(x.shape) + x, "packed_linear"),
    (lambda p, x: (x.reshape(-1, 72) @ p.w).reshape(-1, 12, 80) + p.bias, "packed_linear"),
    (lambda p, x: x @ (p.w * p.bias), "packed_linear"),
    (lambda p, x: x[0, 0, 0] + (p.bias[None] @ p.rows).reshape(72), "slice add"),
    (lambda p, x: ops.relu(x @ p.square) + x, "packed_linear add"),
    (lambda p, x: x @ p.w + p.column, "packed_linear add"),
    (lambda p, x: twice(x @ p.w, lambda y: y + p.bias), "packed_linear add"),
    (lambda p, x: twice(x @ p.w + p.bias, lambda y: y + p.other), "packed_linear add"),
    (lambda p, x: twice(x @ p.square, lambda y: y + x), "packed_linear add"),
    (lambda p, x: twice(x @ p.w, lambda y: ops.relu(y.reshape(2, -1))), "packed_linear relu"),
    (lambda p, x: (x @ p.w).reshape(-1, 80, 12) + p.bias[:, None], "packed_linear add"),
    (lambda p, x: x @ p.small, "matmul"),
    (lambda p, x: x @ p.stack, "copy matmul"),
    (lambda p, x: x @ (p.w + x.sum()), "reduce_sum add matmul"),
    (lambda p, x: ops.linear(x[:, 0, 0], p.rows), "slice linear"),
    (lambda p, x: ops.relu(p.conv(x) * p.scale + p.shift), "conv_nhwc"),
    (lambda p, x: (2 * (p.shift + p.conv(x)) + 1) * p.scale, "conv_nhwc"),
    (lambda p, x: ops.relu(p.conv(x)) * p.scale, "conv_nhwc multiply"),
    (lambda p, x: p.conv(x) * p.line, "conv_nhwc multiply"),
    (lambda p, x: twice(p.conv(x), lambda y: y * p.scale), "conv_nhwc multiply"),
    (lambda p, x: twice(p.conv(x) * p.scale, lambda y: y + p.shift), "conv_nhwc add"),
    (lambda p, x: p.conv(x) * (p.scale * x.max()), "conv_nhwc reduce_max multiply multiply"),
]


@pytest.mark.parametrize(("formula", "expected"), CASES)
def test_a_formula_and_its_kernels(formula, expected, monkeypatch):
    assert kernels(model_of(formula)) == expected
    found = [model_of(formula, backend).predict(X) for backend in ("native", Checked())]
    for left_out in _passes.pack_matrices, _passes.pack_conv_filters, _passes.fuse_epilogue:
        with monkeypatch.context() as patch:
            patch.setattr(passes, "PASSES", [p for p in passes.PASSES if p is not left_out])
            found.append(model_of(formula).predict(X))
    monkeypatch.setattr(passes, "PASSES", [_passes.remove_dead_code])
    plain = model_of(formula).predict(X)
    for each in found:
        assert_alike(*(list(y) if isinstance(y, tuple) else [y] for y in (each, plain)))


@pytest.mark.parametrize(
    ("hook", "expected"),
    [("_gemm", "matmul add matmul"), ("_linear", "copy packed_linear linear")],
)
def test_a_backend_that_overrides_a_product_has_it_run(hook, expected):
    def own(self, *args):
        getattr(NumpyBackend, hook)(self, *args)

    model = model_of(
        lambda p, x: ops.linear(x @ p.square + 1, p.rows), type("Own", (NumpyBackend,), {hook: own})
    )
    assert kernels(model) == expected


ROUNDER = 12582912.0
"""Adding this to a float32 rounds it to a whole number."""

EXTREMES = {
    "a huge scale": (lambda p, x: p.conv(x) * 3e38, {}),
    "huge scales as weights": (lambda p, x: p.conv(x) * p.scale, {"scale": 3e38}),
    "an infinite scale": (lambda p, x: p.conv(x) * np.inf, {}),
    "rounding": (lambda p, x: x @ p.w + ROUNDER + -ROUNDER, {}),
    "rounding by weights": (
        lambda p, x: x @ p.w + p.bias + p.other,
        {"bias": ROUNDER, "other": -ROUNDER},
    ),
    "rounding after a convolution": (lambda p, x: p.conv(x) + ROUNDER - ROUNDER, {}),
}


@pytest.mark.parametrize("changed_later", [False, True])
@pytest.mark.parametrize(("formula", "extremes"), EXTREMES.values(), ids=EXTREMES)
def test_what_would_change_a_result_is_not_folded(formula, extremes, changed_later, monkeypatch):
    """Quarters make the sums exact, so any difference comes from folding."""
    rng = np.random.default_rng(0)
    x = rng.integers(-4, 5, X.shape) / 4
    weights = {name: rng.integers(-4, 5, shape) / 4 for name, shape in SHAPES.items()}

    def prediction():
        model = nn.Model(Net(formula), X.shape[1:], winograd=False)
        model.load_state_dict(weights)
        if changed_later:
            model.predict(x)
        for name, value in extremes.items():
            model.parameters()[name][...] = value
        return model.predict(x)

    folded = prediction()
    monkeypatch.setattr(passes, "PASSES", [_passes.remove_dead_code])
    np.testing.assert_array_equal(folded, prediction())


def test_a_norm_with_a_huge_weight_is_not_folded():
    model = nn.Model([nn.Conv2d(16, 1, bias=False), nn.BatchNorm()], (2, 1, 1))
    weight = np.tile([[[8.0]], [[-7.5]]], (16, 1, 1, 1))
    model.load_state_dict({"0.weight": weight, "1.weight": np.full(16, 1e38)}, strict=False)
    assert_rounded(
        model.predict(np.ones((1, 2, 1, 1))).ravel(), [0.5e38 / (1 + 1e-5) ** 0.5] * 16, units=4
    )
