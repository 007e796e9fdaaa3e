"""Built-in layers are modules, and are subclassed as in PyTorch."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest

from nativenn import nn, ops, optim
from nativenn.check import check_gradients
from tests.bounds import assert_exact
from tests.nn.support import assert_same_state, every_layer
from tests.nn.test_format_2_layers import IDS, LAYERS


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Adapted(nn.Linear):
    def __init__(self, out_features, rank, scale=0.5):
        super().__init__(out_features, bias=False)
        self.scale = scale
        self.adapter = nn.Sequential([nn.Linear(rank), nn.Linear(out_features)])
        self.gain = nn.Parameter(out_features, 1.0)

    def forward(self, x):
        return self.gain * super().forward(x) + self.scale * self.adapter(x)


@dataclasses.dataclass(frozen=True)
class Tempered(nn.Softmax):
    temperature: float = 1.0

    def forward(self, x):
        return super().forward(x / self.temperature)


def test_a_subclass_gets_its_gradients_and_is_fused_like_any_module(backend):
    class Negated(nn.ReLU):
        def forward(self, x):
            return -super().forward(x)

    model = nn.Model([Doubled(1), Negated()], 1, backend=backend)
    model.load_state_dict({"0.weight": [[3]], "0.bias": [1]})
    for x in (1, 2):
        assert_exact(model.forward([[x], [-1]]), [[-6 * x - 2], [0]])
        assert_exact(model.backward([[1], [1]], input_grad=True), [[-6], [0]])
        assert_same_state(model.gradients(), {"0.weight": [[-2 * x]], "0.bias": [-2]})
    assert "forward" not in {row.kernel for row in model.profile([[1]]).rows}


def subclassed(layer):
    """Return the layer as an instance of a subclass that only calls the inherited forward."""
    if isinstance(layer, list):
        return [subclassed(each) for each in layer]

    class Mine(type(layer)):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    return Mine(**{field.name: getattr(layer, field.name) for field in dataclasses.fields(layer)})


@pytest.mark.parametrize(
    ("layers", "inputs", "x"),
    [
        (every_layer(), (2, 6, 6), np.sin(np.arange(144)).reshape(2, 2, 6, 6)),
        (LAYERS, nn.Input(3, "int64"), IDS),
    ],
)
def test_every_layer_can_be_subclassed(layers, inputs, x):
    mine = {name: subclassed(layer) for name, layer in layers.items()}
    pair = [nn.Model(each, inputs) for each in (mine, layers)]
    for model in pair:
        nn.Trainer(model, nn.MseLoss(), optim.Sgd(0.1)).step(x, np.ones((2, 3)))
    assert_same_state(*pair)
    assert_exact(*(model.predict(x) for model in pair))


@pytest.mark.parametrize(("bias", "expected"), [(True, -9 + 5), (False, -9)])
def test_a_subclass_may_use_the_tensors_without_the_inherited_forward(bias, expected):
    class Signs(nn.Linear):
        def forward(self, x):
            return ops.linear(x, self.weight / abs(self.weight), self.bias)

    model = nn.Model([Signs(1, bias=bias)], 2)
    model.load_state_dict({"0.weight": [[0.5, -3]], "0.bias": [5]}, strict=False)
    assert_exact(model.predict([[1, 10]]), [[expected]])


def test_the_tensors_suit_what_the_inherited_forward_is_given():
    class WithOnes(nn.Conv1d):
        def forward(self, x):
            assert not hasattr(self, "absent")
            return super().forward(ops.concat([x, 0 * x + 1], axis=1)) * self.weight.sum()

    assert nn.Model([WithOnes(4, 1)], (3, 5)).state_dict()["0.weight"].shape == (4, 6, 1)


def test_a_parameter_named_as_a_tensor_gives_its_first_values():
    class Zero(nn.Linear):
        weight = nn.Parameter((2, 3))
        bias = nn.Parameter(2, 5.0)

    assert_exact(nn.Model([Zero(2)], 3).predict([[1, 2, 3]]), [[5, 5]])
    with pytest.raises(ValueError, match=r"'0\.weight' would need shape \(2, 4\)"):
        nn.Model([Zero(2)], 4)


def test_a_subclass_may_add_settings_layers_and_parameters(rng, tmp_path):
    layer, x = Adapted(3, 2, scale=2.0), rng.normal(size=(5, 4))
    model = nn.Model([layer, Tempered(3.0, axis=-1)], 4)
    adapter = [f"0.adapter.{i}.{name}" for i in (0, 1) for name in ("weight", "bias")]
    assert set(model.parameters()) == {"0.weight", "0.gain", *adapter}
    assert check_gradients(model, x).ok
    assert repr(layer) == "Adapted(3, 2, scale=2.0)"
    assert layer != Adapted(3, 1)
    model.save(tmp_path / "model")
    loaded = nn.load(tmp_path / "model", custom=[Adapted, Tempered])
    for twin in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_exact(twin.predict(x), model.predict(x))


def test_subclasses_of_containers_reach_their_layers():
    class Summing(nn.Sequential):
        def forward(self, x):
            return sum(layer(x) for layer in self) + self.layers["a"](x) * self[0].weight

    class Gated(nn.Residual):
        def forward(self, x):
            return self.body(x) * (x if self.shortcut is None else self.shortcut(x))

    dense = nn.Linear(1, bias=False)
    model = nn.Model([Summing({"a": dense, "b": nn.ReLU()}), Gated(dense)], 1)
    model.load_state_dict({"0.a.weight": [[2]], "1.weight": [[10]]})
    assert_exact(model.predict([[1]]), [[10 * (2 + 1 + 4) ** 2]])


def test_a_subclass_of_the_encoder_may_rearrange_its_layers(rng):
    class Parallel(nn.TransformerEncoderLayer):
        def forward(self, x):
            h = self.norm1(x)
            return x + self.self_attn(h, causal=True) + self.linear2(ops.relu(self.linear1(h)))

    model = nn.Model([Parallel(2, 7)], (3, 4))
    assert model.state_dict()["0.linear2.weight"].shape == (4, 7)
    assert check_gradients(model, rng.normal(size=(2, 3, 4))).ok


def test_a_frozen_subclass_of_batch_norm_keeps_its_statistics():
    model = nn.Model([subclassed(nn.BatchNorm(momentum=1))], 1)
    model.forward([[1], [3]], training=True)
    model.freeze()
    model.forward([[10], [30]], training=True)
    assert_exact(model.state_dict()["0.running_mean"], [2])


def test_forward_may_be_called_by_name():
    class Direct(nn.Module):
        dense = Doubled(1, bias=False)

        def forward(self, x):
            return nn.Sequential([nn.ReLU()]).forward(nn.ReLU().forward(self.dense.forward(x)))

    model = nn.Model(Direct(), 1)
    model.load_state_dict({"dense.weight": [[3]]})
    assert_exact(model.predict([[1], [-1]]), [[6], [0]])


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("forward", lambda self, ctx, x: x),
        ("init", lambda self, ctx, input_shape: None),
        ("output_shape", lambda self, input_shape: input_shape),
        ("backward_input", lambda self, ctx, dy: dy),
        ("backward_params", lambda self, ctx, dy: None),
    ],
)
@pytest.mark.parametrize("base", [nn.Linear, nn.Sequential, nn.LSTM, Doubled])
def test_the_methods_of_a_layer_are_refused_with_the_upgrade_step(base, name, method):
    mixin = type("Mixin", (), {name: method})
    for bases, methods in [((base,), {name: method}), ((mixin, base), {})]:
        with pytest.raises(TypeError, match=rf"Old defines {name}.*super\(\)\.forward\(x\)"):
            type("Old", bases, methods)


def test_a_context_under_another_name_is_refused_when_the_model_is_built():
    class Old(nn.ReLU):
        def forward(self, context, x):
            return x

    with pytest.raises(TypeError, match=r"called as \(context, x\).*super\(\)\.forward\(x\)"):
        nn.Model([Old()], 1)


def test_a_custom_layer_that_runs_a_built_in_one_is_sent_to_module():
    class Wrapper(nn.Layer):
        def forward(self, ctx, x):
            return nn.ReLU().forward(ctx, x)

    with pytest.raises(TypeError, match=r"subclass nn\.Module"):
        nn.Model([Wrapper()], 2).predict([[1, 2]])
