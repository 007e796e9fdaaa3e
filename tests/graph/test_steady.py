"""The passes around a prediction's weights, and their near misses, against the plain graph."""

import numpy as np
import pytest

import nativenn
from nativenn import nn, ops
from nativenn._graph import passes
from nativenn.backends.numpy import NumpyBackend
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
    steps = (node.options.get("chain", [(node.op.name,)]) for node in graph)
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
    found = [
        model_of(formula, backend).predict(X) for backend in ("native", nativenn.Chain("numpy"))
    ]
    for left_out in passes.fold_affine, passes.pack_weights, passes.fuse_epilogue:
        with monkeypatch.context() as patch:
            patch.setattr(passes, "PASSES", [p for p in passes.PASSES if p is not left_out])
            found.append(model_of(formula).predict(X))
    monkeypatch.setattr(passes, "PASSES", [passes.prune])
    plain = model_of(formula).predict(X)
    for each in found:
        assert_alike(*(list(y) if isinstance(y, tuple) else [y] for y in (each, plain)))


@pytest.mark.parametrize("hook", ["_gemm", "_linear"])
def test_a_backend_that_overrides_a_product_has_it_run(hook):
    def own(self, *args):
        getattr(NumpyBackend, hook)(self, *args)

    model = model_of(
        lambda p, x: ops.linear(x @ p.square + 1, p.rows), type("Own", (NumpyBackend,), {hook: own})
    )
    assert kernels(model) == "matmul add linear"
