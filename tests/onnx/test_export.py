"""Exported models give our results in ONNX Runtime, at other sizes than they were built for."""

import inspect
import math

import numpy as np
import pytest

import nativenn
from nativenn import models, nn, ops
from nativenn.nn._layers.base import BUILT_IN
from nativenn.onnx import InferenceSession, export, load, load_module
from tests.bounds import assert_within
from tests.graph.convnets import RandomNet
from tests.graph.programs import Program
from tests.nn.modules import Decoding
from tests.nn.support import Gain, assert_same_state, every_layer
from tests.onnx.support import assert_exports, from_text, normal, onnx, ort


class Applying(nn.Module):
    def __init__(self, f, *layers):
        self.f, self.layers = f, layers

    def forward(self, *args, **kwargs):
        return self.f(*args, *self.layers, **kwargs)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def shaken(model):
    """Give norms other weights and statistics than 0 and 1."""
    rng, state = np.random.default_rng(0), model.state_dict()
    vectors = {n: v for n, v in state.items() if v.ndim == 1}
    model.load_state_dict(state | {n: v + rng.uniform(0, 0.5, v.shape) for n, v in vectors.items()})
    return model


def _step(h, x):
    h = ops.cond(x.sum() > 0, lambda: ops.tanh(ops.sin(h) * x), lambda: h + x / x.shape[-1])
    return h, h * h


# Each is applied to (N, 4, H, W), and all of N, H and W stay free.
W, V, TABLE = normal(6, 2, 3, 2), normal(4), normal(100, 1)
FUNCTIONS = {
    "unary": lambda x: [
        f(x)
        for f in (
            *(ops.abs, ops.cos, ops.elu, ops.erf, ops.exp, ops.gelu, ops.hard_sigmoid),
            *(ops.hard_swish, ops.leaky_relu, ops.relu, ops.sigmoid, ops.silu, ops.sin),
            *(ops.softplus, ops.square, ops.stop_gradient, ops.tanh, ops.dropout),
            *(ops.floor, ops.ceil, ops.round, ops.sign, ops.atan, ops.sinh, ops.cosh, ops.asinh),
        )
    ],
    "positive": lambda x: [ops.log(x * x + 1), ops.sqrt(abs(x)), ops.log1p(abs(x) * 1e-9)],
    "bounded": lambda x: [
        *(f(0.9 * ops.tanh(x)) for f in (ops.tan, ops.asin, ops.acos, ops.atanh)),
        *(ops.acosh(2 + x * x), ops.expm1(x), ops.expm1(x * 1e-9)),
    ],
    "fourier": lambda x: [
        *(ops.dft(x[..., None], 2), ops.dft(x[:, :2].transpose(0, 2, 3, 1), inverse=True)),
        ops.stft(x.reshape(x.shape[0], -1), V, 3),
    ],
    "control": lambda x: [
        *ops.cond(x.sum() > 0, lambda x: (x * x.shape[2], x), lambda x: (x[::-1], ops.sin(x)), x),
        *ops.scan(_step, x[:, :, 0], x.transpose(2, 0, 1, 3)),
        *ops.while_loop(lambda c: c[0] < x.shape[2], lambda c: (c[0] + 1, ops.sin(c[1])), (0, x)),
    ],
    "settings": lambda x: [ops.gelu(x, "tanh"), ops.elu(x, 0.3), ops.leaky_relu(x, 0.2)],
    "operators": lambda x: [-x + 1, 2 - x, x * V[:, None, None], 3 / (x * x + 1), x**3, 2**x],
    "choices": lambda x: [
        *(
            ops.maximum(x, 0.1),
            ops.minimum(x, x[:, :1]),
            ops.clip(x, -0.5, 0.5),
            ops.clip(x, max=0),
        ),
        *(ops.clip(x, V[:, None, None]), ops.where((x > 0) & ~(x >= 1) | (x <= -1), x, 2)),
        *(x == x[:, :1], x != x[:, :1], ops.where(x < 0, x > -1, x > 1)),
    ],
    "integers": lambda x: (lambda n: [n // 3, n % 3, n * n - 1, abs(n), n.sum(1), n.max(), n & 6])(
        (x * 9).astype("int32")
    ),
    "reductions": lambda x: [
        f(x, axis, keepdims=kept)
        for f in (ops.sum, ops.mean, ops.var, ops.max, ops.min, ops.logsumexp, ops.std, ops.prod)
        for axis, kept in [(None, False), (-1, True), ((1, 2), False), ((), False)]
    ],
    "along": lambda x: [
        *(ops.argmax(x, 2), ops.argmax(x, keepdims=True), ops.cumsum(x, -1), ops.cumsum(x)),
        *(ops.softmax(x, 2), ops.log_softmax(x), ops.var(x, (2, 3), ddof=1)),
    ],
    "shapes": lambda x: [
        *(ops.reshape(x, (x.shape[0], -1)), x.reshape(-1, x.shape[2] * x.shape[3]), x.T),
        x.reshape(x.shape[0] * 2, x.shape[3], 2 * x.shape[2]),
        *(ops.transpose(x, (0, 2, 3, 1)), ops.swapaxes(x, 1, -1), ops.squeeze(x[:, :1], 1)),
        *(ops.expand_dims(x, (0, 3)), ops.broadcast_to(x[:, :1, :1], (3, *x.shape))),
    ],
    "joining": lambda x: [
        *(ops.concat([x, ops.ones((x.shape[0], 1, *x.shape[2:]))], 1), ops.stack([x, -x], -1)),
        *ops.split(x, 2, 1),
        *ops.split(x, [1, -2], 2),
        *ops.split(x, [x.shape[3] // 2], 3),
    ],
    "subscripts": lambda x: [
        *(x[:, -1], x[..., 1:-1:2, None, ::-1], x[:, :, :100], x[:, :, x.shape[2] - 1]),
        *(
            x[:, [2, 0]],
            x[:, 0, :, np.array([0, -1])],
            ops.flip(x, (2, 3)),
            x[:, :, : x.shape[2] // 3],
        ),
    ],
    "gathers": lambda x: [
        *(ops.take(x, [3, -1], 1), ops.take(x, [[1], [5]])),
        ops.take_along_axis(x, ops.argmax(x[:, :1], 2, keepdims=True), 2),
    ],
    "orders": lambda x: [
        *(ops.sort(x, 2), ops.argsort(x, descending=True), *ops.top_k(x, 2, 1, largest=False)),
        *(ops.roll(x, (1, -2), (2, 3)), ops.tile(x, (2, 1, 1, 1, x.shape[2]))),
        *(ops.one_hot(ops.argmax(x, 1), 4), ops.scatter_add(x, ops.argsort(x[:, :1]) // 2, x)),
        *(ops.norm(x, p, 2) for p in (0, 1, 2, 3, math.inf)),
    ],
    "sampling": lambda x: [
        ops.grid_sample(x, ops.affine_grid(x[:, :2, 0, :3], x.shape), padding_mode="border"),
        ops.roi_align(x, 4 * ops.sort(abs(x[:, :, 0, 0])), ops.arange(x.shape[0]), (2, 3)),
        ops.fold(x.reshape(*x.shape[:2], -1), (x.shape[2] + 1, x.shape[3] - 1), 2, 1, (0, 1)),
        ops.max_pool_indices(x, 3, 2, 1),
        ops.rotary_embedding(x.transpose(0, 2, 3, 1), V[:2], V[2:], interleaved=True),
        ops.rotary_embedding(x.transpose(0, 2, 3, 1), V[:2], V[2:]),
        ops.rotary_embedding(x.transpose(0, 2, 3, 1), V[:1], V[3:]),
    ],
    "padding": lambda x: [
        ops.pad(x, 1, constant_values=2),
        ops.pad(x, [(0, 0), (0, 0), (0, x.shape[3]), (1, 0)]),
        *(
            ops.pad(x, [(0, 0), (0, 0), (2, 13), (0, 1)], m)
            for m in ("edge", "reflect", "symmetric", "wrap")
        ),
    ],
    "products": lambda x: [
        *(
            ops.matmul(x, x.mT),
            ops.einsum("nchw,nchv,c->nvw", x, x, V),
            x[:, :1] @ x.mT,
            x.transpose(0, 2, 3, 1) @ V,
        ),
        *(
            ops.linear(x.mean((2, 3)), normal(3, 4), V[:3]),
            ops.linear(ops.swapaxes(x, 1, 3), normal(3, 4)),
        ),
    ],
    "convolutions": lambda x: [
        ops.conv(x, W, normal(6), stride=(2, 1), padding=((1, 0), 2), dilation=(1, 2), groups=2),
        *(
            ops.conv(x, W, stride=s, padding="same", dilation=d, groups=2)
            for s in (1, 3)
            for d in (1, 2)
        ),
        ops.conv_transpose(x, W[:4], V[:2], stride=2, padding=1, output_padding=(1, 0)),
        *(ops.conv_transpose(x, W[:4], stride=s, padding="same", groups=2) for s in (1, 2, 4)),
    ],
    "pooling": lambda x: [
        *(ops.max_pool(x, 3, 2, 1, ceil_mode=True), ops.max_pool(x, 2, 1, 2, dilation=3)),
        *(ops.max_pool(x, 3, 2, "same"), ops.max_pool(x, 2, 2, "same", dilation=2)),
        *(
            ops.max_pool(x, x.shape[2:]),
            ops.avg_pool(x, x.shape[2:]),
            ops.avg_pool(x, 3, 2, "same"),
        ),
        *(ops.avg_pool(x, 3, 2, 1, ceil_mode=True, count_include_pad=c) for c in (False, True)),
    ],
    "interpolation": lambda x: [
        ops.interpolate(x, *target, mode=mode, align_corners=aligned)
        for target in [((7, 3),), (None, 2), (None, (1.7, 0.6)), (x.shape[:1:-1],)]
        for mode in ("nearest", "linear", "cubic")
        for aligned in (False, True)
    ],
    "norms": lambda x: [
        *(ops.layer_norm(x), ops.layer_norm(x.transpose(0, 2, 3, 1), V, -V, eps=0.1)),
        *(ops.rms_norm(x), ops.rms_norm(x.transpose(0, 2, 3, 1), V)),
        *(ops.group_norm(x, 2), ops.group_norm(x, 4, V, -V)),
    ],
    "attention": lambda x: [
        *(ops.attention(x, x, x), ops.attention(x, x[:, :2], -x[:, 2:], causal=True, scale=0.3)),
        *(ops.attention(x, x[:, :, 2:], x[:, :, :-2], causal=True, dropout=0.5),),
        *(ops.attention(x, x, x, mask=x[:, :1, :, :1] > 0), ops.attention(x, x, x, mask=x @ x.mT)),
    ],
    "a cache": lambda x: [
        ops.update_slice(x, -x[:, :, :2], ops.argmax(x[0, 0, 1:, 0]), 2),
        ops.update_slice(x > 0, x[..., :1] < 0, x.shape[3] - 1, -1),
        ops.attention(x, x, x, key_lengths=ops.argmax(x[:, 0, :, 0], 1)),
        ops.attention(x[:, :, -2:], x, x, causal=True, key_lengths=ops.argmax(x[:, 0, :, 0], 1)),
    ],
    "lengths from values": lambda x: [ops.nonzero(x > 1)[2], ops.repeat(x, 2, 3), x[x > 0]],
    "a loss": lambda x: ops.cross_entropy(x, ops.argmax(-x, 1)),
    "numbers of lengths": lambda x: [
        *(x / x.shape[2], x * x.shape[3] ** -0.5, x / x.shape[2] ** 0.5, x + x.size),
        *(x * f(x.shape[2] - x.shape[3]) for f in FORMULAS),
        ops.concat([x[0, 0, 0], [x.shape[2], 3, x.shape[3] / 4]]),
    ],
    "tensors of lengths": lambda x: [
        *(x + ops.arange(x.shape[3]), x * ops.arange(-1, 1, 2 / (x.shape[2] - 0.5))[:, None]),
        *(
            ops.arange(x.shape[2], x.shape[3], -3),
            ops.arange(0, 50, x.shape[2]),
            ops.arange(0.5, 3),
        ),
        *(ops.zeros(x.shape), ops.ones(x.shape[2], bool), ops.full((2, x.shape[3]), x.shape[2])),
        *(ops.zeros_like(x), ops.ones_like(x, "int32"), ops.eye(*x.shape[2:], 1)),
        *(ops.tril(x), ops.triu(x, x.shape[2] - 5), x + ops.take(TABLE, ops.arange(x.shape[2]), 0)),
    ],
}
# Each is applied to a number of either sign.
FORMULAS = [
    *(lambda n: n // 3, lambda n: n % 3, lambda n: n // -4, lambda n: 7 % (2 * n + 1), abs),
    *(lambda n: n // 0.1, lambda n: n % -2.5, lambda n: math.floor(n / 3), lambda n: n**2),
    *(lambda n: math.ceil(n * 0.3), lambda n: 1.1**n),
]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name, path):
    model = nn.Model(Applying(FUNCTIONS[name]), (4, 8, 6))
    batches = [normal(1, 4, 8, 6), normal(9, 4, 19, 5), normal(2, 4, 4, 23)]
    assert_exports(model, path, batches, {"input": [2, 3]})


def test_every_function_is_among_those():
    source = inspect.getsource(inspect.getmodule(Applying))
    assert [name for name in ops.__all__ if f"ops.{name}" not in source] == []


def test_debug_is_left_out(path):
    seen = []
    model = nn.Model(Applying(lambda x: [ops.debug(seen.append, x * 3) or x * 2]), 4)
    assert_exports(model, path, [normal(3, 4)])


def test_random_draws(path):
    draw = Applying(lambda x: [x + ops.random_normal(x.shape), x + ops.random_uniform(x.shape)])
    export(nn.Model(draw, 100), path)
    for session in (ort.InferenceSession(str(path)), InferenceSession(path)):
        first, again = (session.run(None, {"input": np.zeros((400, 100), "f4")}) for _ in range(2))
        moments = [(y.mean(), y.std()) for y in first]
        assert_within(moments, [(0, 1), (0.5, 12**-0.5)], 6 / np.sqrt(first[0].size))  # six sigmas
        assert (first[0] != again[0]).any()


IMAGE_LAYERS = [
    *(nn.ELU(0.5), nn.GELU(), nn.Hardsigmoid(), nn.Hardswish(), nn.LeakyReLU(), nn.ReLU6()),
    *(
        nn.SiLU(),
        nn.Softplus(2, 1),
        nn.Softmax(axis=-1),
        nn.GroupNorm(2),
        nn.BatchNorm(affine=False),
    ),
    *(nn.AdaptiveAvgPool2d(1), nn.AdaptiveAvgPool2d((3, None)), nn.AdaptiveAvgPool2d(2)),
    *(
        nn.Transpose((1, 2, 0)),
        nn.GlobalAvgPool(),
        nn.Flatten(),
        nn.ZeroPadding2d(((1, 0), (0, 2))),
    ),
]
SEQUENCE_LAYERS = [
    nn.Sequential([Decoding(nn.TransformerDecoderLayer(2, 8)), nn.Identity()]),
    *(nn.LayerNorm(), nn.RMSNorm(), nn.MultiheadAttention(2)),
    *(nn.TransformerEncoderLayer(2, 8, activation="gelu", norm_first=True),),
    *(nn.LSTM(3, num_layers=2, bidirectional=True), nn.GRU(3, bidirectional=True, last_only=True)),
    nn.Sequential([nn.Transpose((1, 0)), nn.ConvTranspose1d(2, 3, stride=2)]),
]


@pytest.mark.parametrize("layer", IMAGE_LAYERS, ids=repr)
def test_layers_of_images(layer, path):
    batches = [3 * normal(1, 4, 8, 6), 3 * normal(9, 4, 19, 5)]
    assert_exports(shaken(nn.Model([layer], (4, 8, 6))), path, batches, {"input": [2, 3]})


@pytest.mark.parametrize("layer", SEQUENCE_LAYERS, ids=repr)
def test_layers_of_sequences(layer, path):
    batches = [normal(1, 1, 4), normal(9, 40, 4)]
    assert_exports(shaken(nn.Model([layer], (5, 4))), path, batches, {"input": [1]})


def test_the_other_layers(path):
    assert_exports(
        shaken(nn.Model(every_layer(), (2, 6, 6))), path, [normal(1, 2, 6, 6), normal(9, 2, 6, 6)]
    )
    shown = repr([every_layer(), IMAGE_LAYERS, SEQUENCE_LAYERS])
    layers = {name for name in nn.__all__ if getattr(nn, name) is BUILT_IN.get(name)}
    assert {name for name in layers if f"{name}(" not in shown} == {"Embedding"}


@pytest.mark.parametrize("mode", ["cubic", "lanczos3"])
@pytest.mark.parametrize("shape", [(2, 5), (2, 5, 4), (2, 3, 4, 5)])
def test_interpolation_that_onnx_lacks(mode, shape, path):
    model = nn.Model([nn.Interpolate(scale_factor=1.5, mode=mode)], shape)
    assert_exports(model, path, [normal(3, *shape)])


def test_a_language_model(path, rng):
    model = shaken(models.gpt(50, width=8, depth=2, heads=2, length=16))
    batches = [rng.integers(50, size=shape) for shape in [(1, 1), (3, 11), (9, 16)]]
    assert_exports(model, path, batches, {"input": [1]})


def test_several_inputs_and_outputs_with_masks_and_lengths(path, rng):
    def forward(embed, encode, recur, *, ids, real, extra):
        x = encode(embed(ids), key_mask=real)
        y, (h, _) = recur(x, (ops.stack([extra]),) * 2, lengths=real.sum(1), return_state=True)
        return {"steps": y, "last": (h[0], ids)}

    layers = nn.Embedding(9, 4, padding_idx=0), nn.TransformerEncoderLayer(2, 8), nn.LSTM(3)
    inputs = {"ids": nn.Input(5, "int32"), "real": nn.Input(5, "bool"), "extra": 3}
    batch = {"ids": rng.integers(9, size=(3, 7), dtype="i4"), "extra": normal(3, 3)}
    batch["real"] = np.arange(7) < np.array([[7], [2], [0]])
    model = shaken(nn.Model(Applying(forward, *layers), inputs))
    assert_exports(model, path, [batch], {"ids": {1: "tokens"}, "real": [1]})
    session = ort.InferenceSession(str(path))
    assert [v.shape for v in session.get_inputs()] == [["batch", "tokens"]] * 2 + [["batch", 3]]
    assert [v.name for v in session.get_outputs()] == ["steps", "last_0", "last_1"]


def test_a_u_net_takes_only_multiples(path):
    inner = [nn.MaxPool2d(4), nn.Conv2d(3, 3, padding=1), nn.ConvTranspose2d(2, 4, stride=4)]
    model = nn.Model([nn.Concat([[], inner]), nn.Conv2d(1, 1)], (1, 8, 8))
    assert_exports(model, path, [normal(3, 1, 20, 12)], {"input": [-2, -1]})


@pytest.mark.parametrize("seed", range(8))
def test_random_convolutional_networks(seed, path):
    network = RandomNet(seed)
    model = shaken(nn.Model(network, network.shape))
    assert_exports(model, path, [normal(1, *network.shape), normal(9, *network.shape)])


@pytest.mark.parametrize("seed", [seed for seed in range(1, 30) if seed % 4])
def test_random_programs(seed, path):
    program = Program(seed)
    apply = Applying(lambda x: x + program.ours([x.mean() + given for given in program.inputs]))
    assert_exports(nn.Model(apply, 2), path, [normal(9, 2)])


def test_a_gradient_within_forward(path):
    def slope(x, network):
        return nativenn.grad(lambda x: ops.sum(ops.sin(network(x)) ** 2))(x)

    layers = [
        nn.Linear(4),
        nn.Tanh(),
        nn.Linear(4),
        nn.GELU(),
        nn.Sigmoid(),
        nn.Linear(2),
        nn.ReLU(),
    ]
    assert_exports(
        nn.Model(Applying(slope, nn.Sequential(layers)), 3, seed=3), path, [normal(9, 3)]
    )


def test_float64(path):
    model = nn.Model([nn.Linear(3), nn.Tanh()], 2, dtype="float64")
    assert_exports(model, path, [normal(5, 2).astype("float64")])
    assert load(path).dtype == np.float64


def test_parameters_keep_their_names_and_constants_stay_constants(path):
    class Scaled(nn.Module):
        def __init__(self):
            self.gain, self.norm, self.out = nn.Parameter((), 2), nn.BatchNorm(), nn.GRU(2)

        def forward(self, x):
            return self.out(self.norm(self.gain * x) @ normal(3, 3))

    export(model := shaken(nn.Model(Scaled(), (4, 3))), path)
    again, state = load(path), model.state_dict()
    del state["norm.num_batches_tracked"]
    assert again.parameters().keys() == model.parameters().keys()
    assert_same_state(dict(sorted(again.state_dict().items())), dict(sorted(state.items())))


def test_what_cannot_be_exported(path):
    with pytest.raises(TypeError, match=r"layer '1' \(Gain\) runs Python of its own"):
        export(nn.Model([nn.Linear(2), Gain()], 3), path)
    for axes, message in [({"x": [1]}, "the inputs are 'input'"), ({"input": [2]}, "at most 1")]:
        with pytest.raises(ValueError, match=message):
            export(nn.Model([nn.ReLU()], 3), path, dynamic_axes=axes)
    assert not path.exists()


def test_metadata_is_added_to_an_imported_graphs_own(path):
    export(nn.Model([nn.Linear(2)], 3), path, metadata={"classes": '["ant", "bée"]', "unit": "m"})
    export(load(path), path, metadata={"unit": "km"})
    found = ort.InferenceSession(str(path)).get_modelmeta().custom_metadata_map
    assert found == {"classes": '["ant", "bée"]', "unit": "km"}
    with pytest.raises(TypeError, match="only strings under names"):
        export(load(path), path, metadata={"classes": ["ant"]})


def test_a_file_of_weights_is_never_replaced(path, tmp_path):
    text = "(float[N, 3] x) => (float[N, 2] y) { y = MatMul(x, w) }"
    file = onnx.load_from_string(from_text(text, w=normal(3, 2)))
    onnx.save(file, path, save_as_external_data=True, location="data.onnx", size_threshold=0)
    (tmp_path / "link.onnx").symlink_to("data.onnx")
    load(path).save(tmp_path / "checkpoint")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for model in (load(path), nn.Model([load_module(path), nn.ReLU()], 3)):
        for name in ("data.onnx", "link.onnx", "checkpoint"):
            with pytest.raises(ValueError, match="which would be lost"):
                export(model, tmp_path / name)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
    # The model's own file may be replaced, since the new one holds all that it needs.
    export(load(path), path)
    (tmp_path / "data.onnx").unlink()
    assert_within(load(path).state_dict()["w"], normal(3, 2), 0)
