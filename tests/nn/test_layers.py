"""Each layer's results and gradients, and the settings that it refuses."""

import dataclasses

import numpy as np
import pytest

from nativenn import nn
from tests.bounds import FINITE_DIFFERENCE, FINITE_STEP, assert_exact, assert_within
from tests.nn.support import SAME_FORMULA, assert_same_state, every_layer, to_torch, torch_state

# Our layer, a sample's shape, and its twin, made from torch.nn.
TWINS = [
    (nn.Linear(3), (5,), lambda t: t.Linear(5, 3)),
    (nn.Linear(3, bias=False), (2, 5), lambda t: t.Linear(5, 3, bias=False)),
    (nn.Conv1d(4, 3, stride=2, padding=1), (2, 9), lambda t: t.Conv1d(2, 4, 3, 2, 1)),
    (
        nn.Conv1d(2, (3,), padding="same", dilation=[2]),
        (2, 6),
        lambda t: t.Conv1d(2, 2, 3, 1, 2, 2),
    ),
    (
        nn.Conv2d(4, (2, 3), stride=(2, 1), padding=(0, 1), groups=2),
        (4, 5, 4),
        lambda t: t.Conv2d(4, 4, (2, 3), (2, 1), (0, 1), groups=2),
    ),
    (
        nn.Conv3d(2, 2, dilation=(1, 2, 1)),
        (2, 3, 4, 3),
        lambda t: t.Conv3d(2, 2, 2, 1, 0, (1, 2, 1)),
    ),
    (
        nn.ConvTranspose2d(6, 3, stride=2, padding=1, output_padding=(1, 0), groups=2, dilation=2),
        (4, 3, 2),
        lambda t: t.ConvTranspose2d(4, 6, 3, 2, 1, (1, 0), 2, dilation=2),
    ),
    (
        nn.ConvTranspose2d(2, 4, stride=2, padding="same"),
        (1, 3, 2),
        lambda t: t.ConvTranspose2d(1, 2, 4, 2, 1),
    ),
    (
        nn.ConvTranspose3d(2, 2, stride=3, output_padding=2),
        (3, 2, 1, 2),
        lambda t: t.ConvTranspose3d(3, 2, 2, 3, output_padding=2),
    ),
    (nn.MaxPool1d(3, 2, 1), (2, 8), lambda t: t.MaxPool1d(3, 2, 1)),
    (nn.MaxPool2d(2, ceil_mode=True), (2, 5, 5), lambda t: t.MaxPool2d(2, ceil_mode=True)),
    (nn.MaxPool3d(2, 1, dilation=2), (1, 4, 3, 4), lambda t: t.MaxPool3d(2, 1, dilation=2)),
    (nn.AvgPool1d(3, 2, 1, ceil_mode=True), (2, 6), lambda t: t.AvgPool1d(3, 2, 1, True)),
    (
        nn.AvgPool2d(3, 1, 1, count_include_pad=False),
        (2, 4, 3),
        lambda t: t.AvgPool2d(3, 1, 1, count_include_pad=False),
    ),
    (nn.AvgPool3d(2), (2, 4, 2, 5), lambda t: t.AvgPool3d(2)),
    (nn.GlobalAvgPool(), (3, 2, 3, 2), lambda t: t.Sequential(t.AdaptiveAvgPool3d(1), t.Flatten())),
    (nn.Interpolate(scale_factor=2), (2, 3), lambda t: t.Upsample(scale_factor=2)),
    (
        nn.Interpolate((5, 2), mode="linear"),
        (2, 3, 4),
        lambda t: t.Upsample((5, 2), mode="bilinear"),
    ),
    (
        nn.Interpolate(5, mode="cubic", align_corners=True),
        (1, 3, 4),
        lambda t: t.Upsample(5, mode="bicubic", align_corners=True),
    ),
    (nn.ZeroPadding2d(((1, 2), (3, 0))), (2, 2, 3), lambda t: t.ZeroPad2d((3, 0, 1, 2))),
    (nn.ReLU(), (7,), lambda t: t.ReLU()),
    (nn.Sigmoid(), (7,), lambda t: t.Sigmoid()),
    (nn.Tanh(), (7,), lambda t: t.Tanh()),
    (nn.Softmax(), (3, 4), lambda t: t.Softmax(1)),
    (nn.LogSoftmax(), (3, 4), lambda t: t.LogSoftmax(1)),
    (nn.BatchNorm(), (4,), lambda t: t.BatchNorm1d(4)),
    (nn.BatchNorm(eps=0.01, momentum=0.4), (2, 3, 3), lambda t: t.BatchNorm2d(2, 0.01, 0.4)),
    (nn.BatchNorm(affine=False), (2, 2, 2, 2), lambda t: t.BatchNorm3d(2, affine=False)),
    (nn.Flatten(), (2, 3), lambda t: t.Flatten()),
    (nn.Reshape((-1, 2)), (6,), lambda t: t.Unflatten(1, (3, 2))),
    (nn.GELU(), (7,), lambda t: t.GELU()),
    (nn.GELU("tanh"), (7,), lambda t: t.GELU("tanh")),
    (nn.SiLU(), (7,), lambda t: t.SiLU()),
    (nn.LeakyReLU(), (7,), lambda t: t.LeakyReLU()),
    (nn.LeakyReLU(-0.3), (7,), lambda t: t.LeakyReLU(-0.3)),
    (nn.ELU(), (7,), lambda t: t.ELU()),
    (nn.ELU(0.4), (7,), lambda t: t.ELU(0.4)),
    (nn.ReLU6(), (7,), lambda t: t.ReLU6()),
    (nn.Hardswish(), (7,), lambda t: t.Hardswish()),
    (nn.Softplus(), (7,), lambda t: t.Softplus()),
    (nn.Softplus(2, 1), (7,), lambda t: t.Softplus(2, 1)),
    (nn.Softmax(axis=-1), (3, 4), lambda t: t.Softmax(-1)),
    (nn.LogSoftmax(axis=2), (3, 4, 2), lambda t: t.LogSoftmax(2)),
    (nn.LayerNorm(), (2, 5), lambda t: t.LayerNorm(5)),
    (nn.LayerNorm(eps=0.1, affine=False), (5,), lambda t: t.LayerNorm(5, 0.1, False)),
    (nn.RMSNorm(), (2, 5), lambda t: t.RMSNorm(5, 1e-5)),
    (nn.RMSNorm(eps=0.1, affine=False), (5,), lambda t: t.RMSNorm(5, 0.1, False)),
    (nn.GroupNorm(2), (6, 2, 3), lambda t: t.GroupNorm(2, 6)),
    (nn.GroupNorm(2, eps=0.1, affine=False), (6,), lambda t: t.GroupNorm(2, 6, 0.1, False)),
    (
        nn.ConvTranspose1d(4, 3, stride=2, padding=1, output_padding=1, groups=2),
        (2, 5),
        lambda t: t.ConvTranspose1d(2, 4, 3, 2, 1, 1, 2),
    ),
    (nn.AdaptiveAvgPool2d(2), (2, 4, 6), lambda t: t.AdaptiveAvgPool2d(2)),
    (nn.AdaptiveAvgPool2d((3, 4)), (2, 7, 3), lambda t: t.AdaptiveAvgPool2d((3, 4))),
    (nn.AdaptiveAvgPool2d((2, 4)), (2, 4, 9), lambda t: t.AdaptiveAvgPool2d((2, 4))),
    (nn.AdaptiveAvgPool2d([None, 3]), (1, 4, 5), lambda t: t.AdaptiveAvgPool2d((None, 3))),
    (
        nn.Sequential([nn.Conv2d(3, 2), nn.ReLU(), nn.MaxPool2d(3, 1, 1), nn.ReLU()]),
        (2, 5, 5),
        lambda t: t.Sequential(t.Conv2d(2, 3, 2), t.ReLU(), t.MaxPool2d(3, 1, 1), t.ReLU()),
    ),
]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("layer", "shape", "make"), TWINS, ids=[type(t[0]).__name__ for t in TWINS]
)
def test_layer_matches_pytorch(backend, torch, rng, layer, shape, make, training):
    model = nn.Model([layer], shape, backend=backend, dtype="float64")
    for value in model.parameters().values():
        value += rng.normal(0, 0.2, value.shape)
    twin = to_torch(torch, model, torch.nn.Sequential(make(torch.nn))).train(training)
    for _ in range(2):
        x = torch.from_numpy(rng.normal(size=(3, *shape))).requires_grad_()
        y = twin(x)
        dy = rng.normal(size=y.shape)
        twin.zero_grad()
        y.backward(torch.from_numpy(dy))
        assert_within(model.forward(x.detach(), training=training), y.detach(), SAME_FORMULA)
        assert_within(model.backward(dy, input_grad=True), x.grad, SAME_FORMULA)
        grads = {name: param.grad.numpy() for name, param in twin.named_parameters()}
        assert_same_state(model.gradients(), grads, SAME_FORMULA)
        assert_same_state(model, torch_state(twin), SAME_FORMULA)


def test_gradients_of_every_layer(backend, rng):
    def fresh():
        return nn.Model(every_layer(), (2, 6, 6), backend=backend, dtype="float64")

    x, dy = rng.normal(size=(2, 2, 6, 6)), rng.normal(size=(2, 3))
    model = fresh()
    model.forward(x, training=True)
    grads = {"x": model.backward(dy, input_grad=True), **model.gradients()}
    for name, grad in grads.items():
        direction = rng.normal(size=grad.shape)
        sides = []
        for step in (FINITE_STEP, -FINITE_STEP):
            moved, inputs = fresh(), x.copy()
            {"x": inputs, **moved.parameters()}[name][...] += step * direction
            sides.append(np.vdot(moved.forward(inputs, training=True), dy))
        slope = (sides[0] - sides[1]) / (2 * FINITE_STEP)
        assert_within(np.vdot(grad, direction), slope, FINITE_DIFFERENCE)


def test_backends_start_alike_and_agree(backend, rng):
    ours, oracle = (
        nn.Model(every_layer(), (2, 6, 6), backend=b, dtype="float64") for b in (backend, "numpy")
    )
    assert_same_state(ours, oracle)
    x = rng.normal(size=(2, 2, 6, 6))
    assert_within(ours.forward(x, training=True), oracle.forward(x, training=True), SAME_FORMULA)
    assert_within(ours.predict(x), oracle.predict(x), SAME_FORMULA)


def test_initial_values_fill_pytorchs_range():
    layer = nn.Conv2d(64, 2)
    state = nn.Model([layer, layer, layer], (16, 4, 4), backend="numpy").state_dict()
    for name, fan_in in {"0.weight": 64, "0.bias": 64, "1.weight": 256}.items():
        scaled = state[name] * np.sqrt(fan_in)
        assert -1 <= scaled.min() < -0.8
        assert 0.8 < scaled.max() <= 1
    assert not np.array_equal(state["1.weight"], state["2.weight"])


def test_transposed_convolution_is_cropped_rightly(backend):
    for options, expected in [
        ({}, [1, 10, 102, 20, 200]),
        ({"padding": (0, 1), "output_padding": (0, 1)}, [10, 102, 20, 200]),
    ]:
        layer = nn.ConvTranspose2d(1, (1, 3), stride=(1, 2), bias=False, **options)
        model = nn.Model([layer], (1, 1, 2), backend=backend)
        model.load_state_dict({"0.weight": [[[[1, 10, 100]]]]})
        assert_exact(model.predict([[[[1, 2]]]]), [[[expected]]])


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_pooling_with_indices(backend, axes):
    lead = (1,) * (axes - 1)
    layer = getattr(nn, f"MaxPool{axes}d")((*lead, 2))
    x = np.array([1, 2, -np.inf, -np.inf]).reshape(1, 1, *lead, 4)
    y, indices = layer.forward_with_indices(backend, x)
    assert_exact(y, np.reshape([2, -np.inf], (1, 1, *lead, 2)))
    assert_exact(indices, np.reshape([1, 2], y.shape))


def test_dropout_draws_a_new_mask_for_each_layer_and_pass(backend):
    model = nn.Model([nn.Concat([nn.Dropout(), nn.Dropout()])], (200,), backend=backend)
    x = np.ones((1, 200))
    first, second = model.forward(x, training=True), model.forward(x, training=True)
    assert set(first.flat) == {0, 2}
    assert not np.array_equal(first, second)
    assert not np.array_equal(first[:, :200], first[:, 200:])
    dx = model.backward(np.ones((1, 400)), input_grad=True)
    assert_exact(dx, second[:, :200] + second[:, 200:])
    assert_exact(model.predict(x), np.ones((1, 400)))


def test_batch_norm_of_one_value_uses_the_running_statistics(backend):
    model = nn.Model([nn.BatchNorm()], (2,), backend=backend)
    before = model.state_dict()
    assert_exact(model.forward([[1, 2]], training=True), model.predict([[1, 2]]))
    assert_same_state(model, before)


def test_containers_share_an_input_without_spoiling_it(backend):
    twice = nn.Residual([])
    layers = [nn.Concat([nn.ReLU(), [], twice, nn.Residual(nn.ReLU(), twice)])]
    model = nn.Model(layers, (2,), backend=backend)
    expected = [[0, 3, -1, 3, -2, 6, -2, 9]]
    assert_exact(model.predict([[-1, 3]]), expected)
    assert_exact(model.forward([[-1, 3]]), expected)
    assert_exact(
        model.backward([[1, 1, 10, 10, 100, 100, 1000, 1000]], input_grad=True), [[2210, 3211]]
    )


def test_layers_are_frozen_values_with_a_one_line_repr():
    names = {name: getattr(nn, name) for name in nn.__all__}
    for node in nn.Model(every_layer(), (2, 6, 6), backend="numpy")._root.walk():
        layer = node.layer
        assert "\n" not in repr(layer)
        again = eval(repr(layer), names)
        assert again == layer
        assert hash(again) == hash(layer)
        for field in dataclasses.fields(layer):
            with pytest.raises(dataclasses.FrozenInstanceError):
                setattr(layer, field.name, 1)
    assert nn.Conv2d(np.int64(2), [3, np.int8(1)]) == nn.Conv2d(2, (3, 1)) != nn.Conv3d(2, 3)
    assert nn.ReLU() != nn.Tanh()


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: nn.Linear(784, 10), TypeError, "out_features.; the model infers input sizes"),
        (lambda: nn.Conv2d(1, 8, 3), TypeError, "^Conv2d got 3 positional"),
        (lambda: nn.ConvTranspose2d(1, 8, 3), TypeError, "positional"),
        (lambda: nn.BatchNorm(64), TypeError, "positional"),
        (lambda: nn.Linear(0), ValueError, "Linear: out_features is 0"),
        (lambda: nn.Linear(2.5), TypeError, "must be an integer"),
        (lambda: nn.Conv2d(3, 3, groups=2), ValueError, "must divide"),
        (lambda: nn.Conv2d(3, (1, 2, 3)), ValueError, "kernel_size has 3 entries"),
        (lambda: nn.Conv1d(3, 3, stride=0), ValueError, "stride is 0"),
        (lambda: nn.Conv3d(3, 3, padding="full"), ValueError, "padding is 'full'"),
        (lambda: nn.ConvTranspose2d(1, 3, output_padding=1), ValueError, "less than the stride"),
        (lambda: nn.MaxPool2d(2, dilation=0), ValueError, "dilation is 0"),
        (lambda: nn.Dropout(1.5), ValueError, "from 0 to 1"),
        (lambda: nn.BatchNorm(momentum=2), ValueError, "from 0 to 1"),
        (lambda: nn.Interpolate(), ValueError, "either size or scale_factor"),
        (lambda: nn.Interpolate(2, mode="bilinear"), ValueError, "'linear'"),
        (lambda: nn.Interpolate(scale_factor=0), ValueError, "positive"),
        (lambda: nn.ZeroPadding2d((1, 1, 2, 2)), ValueError, "4 entries"),
        (lambda: nn.ZeroPadding2d("same"), TypeError, "ints"),
        (lambda: nn.Reshape((-1, -1)), ValueError, "one may be -1"),
        (lambda: nn.Sequential([nn.ReLU]), TypeError, r"write ReLU\(\)"),
        (lambda: nn.Sequential([3]), TypeError, r"layers\[0\] must be a layer"),
        (lambda: nn.Sequential({"a.b": nn.ReLU()}), ValueError, "'a.b'"),
        (lambda: nn.Concat([]), ValueError, "at least one"),
        (lambda: nn.LayerNorm(64), TypeError, "positional"),
        (lambda: nn.LSTM(10, 20), TypeError, "hidden_size.; the model infers input sizes"),
        (lambda: nn.MultiheadAttention(64, 4), TypeError, "positional"),
        (lambda: nn.GRU(3, dropout=1.5), ValueError, "GRU: dropout is 1.5"),
        (lambda: nn.TransformerEncoderLayer(1, 1, activation="elu"), ValueError, "'gelu'"),
        (lambda: nn.Embedding(3, 2, padding_idx=3), ValueError, "padding_idx is 3"),
        (lambda: nn.GELU("fast"), ValueError, "'tanh'"),
        (lambda: nn.ELU(np.nan), ValueError, "must be finite"),
        (lambda: nn.Softplus(0), ValueError, "beta is 0"),
        (lambda: nn.GroupNorm(0), ValueError, "num_groups is 0"),
        (lambda: nn.Transpose((1, 1)), ValueError, "once"),
        (lambda: nn.AdaptiveAvgPool2d((1, 2, 3)), ValueError, "3 entries"),
        (lambda: nn.AdaptiveAvgPool2d(0), ValueError, "size is 0"),
    ],
)
def test_wrong_settings_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (nn.Reshape((5,)), (6,), "6 elements do not fill"),
        (nn.Reshape((4, -1)), (6,), "6 elements do not fill"),
        (nn.Conv2d(2, 3), (6,), r"\(C, H, W\)"),
        (nn.Conv2d(2, 3), (1, 2, 2), "spans 3"),
        (nn.Conv2d(2, 1, groups=2), (3, 2, 2), "3 channels"),
        (nn.ConvTranspose2d(2, 1, padding=1), (3, 2, 2), "leaves an output"),
        (nn.MaxPool1d(2, 1, 1, dilation=3), (1, 2), "only padding"),
        (nn.Interpolate(scale_factor=0.1), (1, 4), "new size is 0"),
        (nn.Interpolate(2**40), (1, 4, 4), "too large"),
        (nn.GlobalAvgPool(), (4,), "spatial"),
        (nn.Residual([nn.Linear(3)]), (4,), r"\(3,\) and its input has \(4,\)"),
        (nn.Concat([[], nn.MaxPool1d(2)]), (1, 4), "only in their channels"),
        (nn.Softmax(axis=0), (4,), "axis=0"),
        (nn.LogSoftmax(axis=-2), (4,), "axis=-2"),
        (nn.LayerNorm(), (), "axis of features"),
        (nn.GroupNorm(3), (4, 2), "must divide the 4 channels"),
        (nn.Transpose((1, 0, 2)), (4, 2), "a sample's 2 axes"),
        (nn.AdaptiveAvgPool2d(1), (4, 2), r"\(C, H, W\)"),
        (nn.LSTM(2), (4,), r"\(T, C\)"),
        (nn.TransformerEncoderLayer(3, 8), (2, 4), "must divide the width, 4"),
    ],
)
def test_a_misfit_is_reported_with_the_layers_name(layer, shape, message):
    with pytest.raises(ValueError, match=f"layer 'body.1' .{type(layer).__name__}.*{message}"):
        nn.Model({"body": [nn.ReLU(), layer]}, shape, backend="numpy")


def test_a_window_with_huge_gaps_is_judged_at_once():
    n = 2**30
    fits, misses = (nn.MaxPool1d(3, 1, ((n + 1, n + extra),), dilation=n + 1) for extra in (1, 2))
    assert nn.Model([fits], (1, n), backend="numpy").output_shape == (1, n)
    with pytest.raises(ValueError, match="only padding"):
        nn.Model([misses], (1, n), backend="numpy")
