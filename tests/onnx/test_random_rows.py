"""Whatever a random program does with its rows, its results do not depend on how they are cut."""

import copy

import numpy as np
import pytest

from nativenn import nn, ops
from tests.nn.support import every_layer
from tests.onnx.support import assert_alike, normal
from tests.onnx.test_export import IMAGE_LAYERS, SEQUENCE_LAYERS, Applying

ROWS = 260


def merged(x, axis):
    return x.reshape(*x.shape[:axis], -1, *x.shape[axis + 2 :])


def along(x, axis):
    return np.linspace(0, 1, x.shape[axis]).reshape(-1, *[1] * (x.ndim - 1 - axis))


# Each keeps the shape of a tensor of three axes.
STEPS = [
    ops.softmax,
    ops.cumsum,
    ops.flip,
    lambda x, axis: x - x.mean(axis, keepdims=True),
    lambda x, axis: x + along(x, axis),
    lambda x, axis: x * (x.shape[axis] % 7 + 1),
    lambda x, axis: x + np.ones(x.shape),
    lambda x, axis: ops.concat(ops.split(x, [1], axis)[::-1], axis),
    lambda x, axis: ops.take(x, np.arange(x.shape[axis]), axis),
    lambda x, axis: ops.take(x, np.arange(x.shape[axis]) // 2, axis),
    lambda x, axis: x + ops.take_along_axis(x, ops.argmax(x, axis, keepdims=True), axis),
    lambda x, axis: ops.softmax(merged(x, axis // 2), axis % 2).reshape(x.shape),
    lambda x, axis: ops.tanh(x.T.reshape(x.shape)).reshape(x.shape[::-1]).T,
    lambda x, axis: x.T.reshape(x.shape),
    lambda x, axis: ops.tanh(x @ x.mT) @ x,
    lambda x, axis: ops.attention(*[ops.expand_dims(x, axis % 2)] * 3).reshape(x.shape),
    lambda x, axis: ops.layer_norm(x),
    lambda x, axis: ops.max_pool(x, 3, 1, 1),
    lambda x, axis: x + ops.arange(x.shape[axis]).reshape(-1, *[1] * (2 - axis)) / 100,
    lambda x, axis: ops.take(x, ops.arange(x.shape[axis]), axis),
    lambda x, axis: ops.take(x, ops.arange(x.shape[axis] - 1, -1, -1), axis),
    lambda x, axis: x + ops.full(x.shape, x.shape[axis]),
    lambda x, axis: x + ops.ones(x.shape) + ops.zeros_like(x),
    lambda x, axis: ops.tril(x, axis),
    lambda x, axis: x @ ops.eye(x.shape[2], k=axis),
    lambda x, axis: ops.pad(x, [(0, 0), (0, 0), (2, 0)], "reflect")[..., :-2],
]


class Program(nn.Module):
    def __init__(self, seed):
        self.seed = seed

    def forward(self, x):
        rng = np.random.default_rng(self.seed)
        for _ in range(2):
            order, step = rng.permutation(3), STEPS[rng.integers(len(STEPS))]
            moved = step(x.transpose(order.tolist()), int(rng.integers(3)))
            x = moved.transpose(np.argsort(order).tolist())
        return x


def test_a_random_program_gives_the_results_of_one_pass():
    x, split = normal(ROWS, 2, 4), 0
    # The second has other lengths, which are then free, and the third may share its verdict.
    others = normal(ROWS + 5, 3, 5), normal(ROWS + 9, 4, 3)
    for seed in range(100):
        model = nn.Model(Program(seed), x.shape[1:])
        for batch in (x, *others) if seed % 3 == 0 else (x,):
            assert_alike(model.predict(batch), model.predict(batch, batch_size=len(batch)))
        split += model._network.can_split((x.shape,), 256, ())
    assert 15 < split < 85  # Both verdicts are well represented.


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        (IMAGE_LAYERS, (4, 9, 8)),
        (SEQUENCE_LAYERS, (6, 4)),
        ([nn.Sequential(every_layer())], (2, 6, 6)),
    ],
)
def test_a_module_of_built_in_layers_is_cut(layers, shape):
    for layer in layers:
        model = nn.Model(Applying(lambda x, inner: inner(x), copy.deepcopy(layer)), shape)
        for count in (257, ROWS):
            assert model._network.can_split(((count, *shape),), 256, ()), layer
