"""`nn.quantize`: which weights it takes, and what the new model computes and learns."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest

from nativenn import Chain, nn, ops, optim, traits
from nativenn.backends.native import NativeBackend
from nativenn.backends.numpy import NumpyBackend
from nativenn.nn._checkpoint.quantized import HalfTensor
from nativenn.nn._model.quantize import assemble
from tests.bounds import assert_exact
from tests.nn.quantized import (
    FLOAT_SUMS,
    FORMATS,
    assert_near,
    batch_for,
    bound_for,
    formats_of,
    images_model,
    tokens_model,
    widened,
)
from tests.nn.support import Gain, assert_same_state

MODELS = pytest.mark.parametrize("make", [images_model, tokens_model])
EACH_FORMAT = pytest.mark.parametrize("format", FORMATS)
# The distance of normal or uniform weights from their rounded values, over their norm.
WEIGHT_ERRORS = {"int8": 0.01, "int4": 0.1, "bfloat16": 2**-8, "float16": 2**-11}


def kernels(model, **options):
    return [row.kernel for row in model.profile(batch_for(model), **options).rows]


@MODELS
@EACH_FORMAT
@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_it_computes_with_the_rounded_weights(make, format, backend):
    model = make(backend=backend)
    before, x = model.state_dict(), batch_for(model)
    quantized = nn.quantize(model, format)
    assert_same_state(model.state_dict(), before)
    state = quantized.state_dict()
    assert list(state) == list(before)
    for name, array in state.items():
        if name in formats_of(quantized):
            assert not np.array_equal(array, before[name])
            assert_near(array, before[name], WEIGHT_ERRORS[format])
        else:
            assert_exact(array, before[name])
    assert_near(quantized.predict(x), widened(model, quantized).predict(x), bound_for(format))


def test_which_weights_get_which_format():
    inner = dict.fromkeys(["4.0.weight", "6.weight", "8.weight"], "int4")
    assert formats_of(nn.quantize(images_model(), "int4")) == inner | {"10.weight": "int8"}
    expected = {"table.weight": "int8", "lines.weight": "int4", "matrix": "int4"}
    assert formats_of(nn.quantize(tokens_model(), "int4")) == expected
    assert set(formats_of(nn.quantize(images_model(), skip=["4", "8.weight", "10"]))) == {
        "6.weight"
    }
    assert set(formats_of(nn.quantize(tokens_model(), skip="table"))) == {"lines.weight", "matrix"}


def test_only_a_language_models_matrices_have_a_scale_for_each_block():
    def by_filter(model):
        return {name for name, each in nn.quantize(model)._store.packed.items() if each.by_filter}

    assert by_filter(tokens_model()) == {"lines.weight"}
    classifier = nn.Model([nn.Embedding(47, 40), nn.Linear(32)], nn.Input((5,), "int64"))
    assert by_filter(classifier) == {"0.weight", "1.weight"}


@pytest.mark.parametrize(
    ("layer", "outputs", "is_quantized"),
    [
        (nn.Conv2d(32, 3, padding=1), 1024, False),
        (nn.Conv2d(32, 3, padding=1, stride=2), 4096, True),
        (nn.Conv2d(16, 1), 1024, False),
        (nn.Conv2d(32, 1), 1024, True),
        (nn.Conv2d(32, 3, padding=1), 16, True),
    ],
)
def test_a_narrow_convolution_stays_if_that_costs_little_memory(layer, outputs, is_quantized):
    model = nn.Model([layer, nn.Flatten(), nn.Linear(outputs)], (32, 4, 4))
    assert ("0.weight" in formats_of(nn.quantize(model))) == is_quantized


def test_printing_shows_the_formats():
    lines = repr(nn.quantize(images_model(), "int4")).splitlines()
    shown = {line.split()[0]: line.split()[-1] for line in lines}
    assert [shown[name] for name in ("3", "6", "10")] == ["float32", "int4", "int8"]
    assert lines[-1].endswith("18,180 in int4, 1,927 in float32, 1,320 in int8")


class Uses(nn.Module):
    def __init__(self, body):
        self.body, self.w = body, nn.Parameter((32, 32), np.random.default_rng(0).random((32, 32)))

    def forward(self, x):
        return self.body(x, self.w)


@pytest.mark.parametrize(
    ("body", "is_quantized"),
    [
        (lambda x, w: x @ w.T + ops.linear(x, w), True),
        (lambda x, w: ops.linear(x, ops.stop_gradient(w).T) @ w, True),
        (lambda x, w: ops.transpose(x * 2).T @ w, True),
        (lambda x, w: x @ w + x @ w.T, False),
        (lambda x, w: x @ w + w[0], False),
        (lambda x, w: x @ (2 * w), False),
    ],
)
def test_a_weight_stays_unless_every_use_has_a_kernel(body, is_quantized, rng):
    model, x = nn.Model(Uses(body), 32), rng.normal(size=(3, 32))
    quantized = nn.quantize(model, "float16")
    assert bool(formats_of(quantized)) == is_quantized
    assert_near(quantized.predict(x), widened(model, quantized).predict(x), FLOAT_SUMS)
    found = {row.kernel.partition("+")[0] for row in quantized.profile(x).rows}
    assert found.isdisjoint({"matmul", "linear", "packed_linear"}) == is_quantized


def test_a_custom_layer_keeps_its_tensors(rng):
    model, x = nn.Model([nn.Linear(32), Gain(), nn.Linear(32)], 32), rng.normal(size=(3, 32))
    quantized = nn.quantize(model, "float16")
    assert set(formats_of(quantized)) == {"0.weight", "2.weight"}
    assert_near(quantized.predict(x), widened(model, quantized).predict(x), FLOAT_SUMS)


def test_norms_scales_and_residuals_join_the_kernels():
    found = kernels(nn.quantize(images_model()))
    expected = ["quantized_conv+add", "quantized_conv", "quantized_linear", "quantized_linear"]
    assert [name for name in found if name.startswith("quantized")] == expected
    assert not any("norm" in name for name in found)
    found = kernels(nn.quantize(tokens_model()))
    expected = ["quantized_take", "quantized_conv", "quantized_linear", "quantized_linear"]
    assert [name for name in found if name.startswith("quantized")] == expected


class LayerScale(nn.Module):
    def __init__(self):
        self.linear, self.gain = nn.Linear(40), nn.Parameter(40, np.linspace(0.5, 1.5, 40))

    def forward(self, x):
        return x + self.linear(x) * self.gain


def test_a_gain_joins_the_scale_of_each_filter(rng):
    model, x = nn.Model(LayerScale(), 40), rng.normal(size=(3, 40))
    quantized = nn.quantize(model)
    assert [row.kernel for row in quantized.profile(x).rows] == ["prepare", "quantized_linear+add"]
    assert_near(quantized.predict(x), widened(model, quantized).predict(x), bound_for("int8"))


@EACH_FORMAT
def test_a_sample_is_alone_in_its_batch(format):
    quantized = nn.quantize(images_model(), format)
    x = batch_for(quantized)
    expected = quantized.predict(x)
    x[1] *= 1e4
    x[2, 0, 0, 0] = np.nan
    found = quantized.predict(x)
    assert_exact(found[[0, 3]], expected[[0, 3]])
    assert np.isnan(found[2]).all()
    assert np.isfinite(found[1]).all()
    assert_near(quantized.predict(x[:1]), expected[:1], bound_for(format))


@MODELS
def test_lengths_stay_free(make):
    model = make()
    quantized = nn.quantize(model, "float16")
    widened(model, quantized)
    for count, length in (2, 7), (3, 9), (5, 11):
        x = batch_for(model, count, length)
        assert_near(quantized.predict(x), model.predict(x), FLOAT_SUMS)
    assert quantized.profile(x).fixed_by == ()


@MODELS
@EACH_FORMAT
def test_gradients_pass_through(make, format, rng):
    model = make()
    quantized, x = nn.quantize(model, format), batch_for(model)
    dy = rng.normal(size=model.predict(x).shape)
    for each in quantized, widened(model, quantized):
        each.forward(x)
        each.backward(dy)
    found, expected = quantized.gradients(), model.gradients()
    assert found.keys() == expected.keys() - formats_of(quantized).keys()
    for name, gradient in found.items():
        assert_near(gradient, expected[name], bound_for(format))


def test_a_head_trains_on_top_and_resumes(tmp_path):
    quantized = nn.quantize(images_model(), "int4", skip=["10"])
    quantized.freeze()
    quantized.unfreeze("10")
    before, x, y = quantized.state_dict(), batch_for(quantized, 8), np.arange(8) % 2
    trainer = nn.Trainer(quantized, nn.CrossEntropyLoss(), optim.Adam(lr=0.01))
    losses = trainer.fit(x, y, epochs=5, validation=(x, y), patience=2)["loss"]
    assert losses[-1] < losses[0] / 2
    after = quantized.state_dict()
    assert {n for n in before if not np.array_equal(before[n], after[n])} == {
        "10.weight",
        "10.bias",
    }
    trainer.save(tmp_path / "run")
    assert nn.Trainer.load(tmp_path / "run").fit(x, y) == trainer.fit(x, y)


def test_quantized_weights_stay_frozen():
    quantized = nn.quantize(images_model())
    quantized.unfreeze()
    quantized.unfreeze("8")
    assert quantized._store.frozen == formats_of(quantized).keys()
    assert quantized.parameters().keys().isdisjoint(formats_of(quantized))
    with pytest.raises(ValueError, match=r"'8\.weight' is quantized, and cannot learn"):
        quantized.unfreeze("8.weight")


@EACH_FORMAT
def test_copies_and_state_dicts(format):
    quantized, other = (nn.quantize(images_model(seed=seed), format) for seed in (0, 1))
    x = batch_for(quantized)
    expected, others = quantized.predict(x), other.predict(x)
    twins = copy.deepcopy(quantized), pickle.loads(pickle.dumps(quantized))
    for twin in *twins, nn.quantize(quantized, format):
        twin.load_state_dict(twin.state_dict())
        assert formats_of(twin) == formats_of(quantized)
        assert_exact(twin.predict(x), expected)
    twin.load_state_dict(images_model(seed=1).state_dict())
    assert_exact(twin.predict(x), others)
    assert_exact(quantized.predict(x), expected)


def test_a_weight_that_does_not_fit_changes_nothing():
    model = images_model()
    quantized, state = nn.quantize(model), images_model(seed=1).state_dict()
    before = quantized.state_dict()
    state["10.weight"][0, 0] = np.nan
    with pytest.raises(ValueError, match=r"load_state_dict: in '10\.weight', a weight is NaN"):
        quantized.load_state_dict(state)
    assert_same_state(quantized.state_dict(), before)
    state["10.weight"][0, 0] = 1e6
    model.load_state_dict(state)
    with pytest.raises(ValueError, match=r"quantize: in '10\.weight', .* too large for float16"):
        nn.quantize(model, "float16")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"format": "int2"}, ValueError, "int2"),
        ({"skip": ["head"]}, ValueError, "no parameter is named 'head'"),
        ({"skip": 3}, TypeError, "skip must list"),
        ({"model": [nn.Linear(2)]}, TypeError, "must be an nn.Model"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        nn.quantize(**{"model": nn.Model([nn.Linear(2)], 2), **arguments})


def test_a_float64_model_becomes_float32():
    quantized = nn.quantize(tokens_model(dtype="float64"))
    x = batch_for(quantized)
    assert quantized.dtype == np.float32
    assert_exact(quantized.predict(x), nn.quantize(tokens_model()).predict(x))


@MODELS
@pytest.mark.parametrize("format", ["int8", "int4", "bfloat16"])
def test_a_backend_without_the_trait_widens(make, format):
    mixins = [cls for cls in NumpyBackend.__bases__ if not issubclass(cls, traits.Quantized)]
    backend = type("Floats", tuple(mixins), {})()
    quantized = nn.quantize(make(backend=backend), format)
    x = batch_for(quantized)
    assert_near(quantized.predict(x), widened(make(), quantized).predict(x), FLOAT_SUMS)
    assert "widen" not in kernels(quantized)


def test_a_kernel_of_the_users_keeps_its_operation():
    class OwnGemm(traits.Gemm):
        def _gemm(self, *args):
            NativeBackend()._gemm(*args)

    chain = Chain(OwnGemm, "native")
    quantized = nn.quantize(images_model(backend=chain), "float16")
    x = batch_for(quantized)
    assert_near(quantized.predict(x), widened(images_model(), quantized).predict(x), FLOAT_SUMS)
    found = kernels(quantized)
    assert "quantized_conv" in found
    assert "quantized_linear" not in found


@pytest.mark.parametrize(("format", "share"), [("int8", 0.3), ("int4", 0.2), ("bfloat16", 0.55)])
def test_no_float32_copy_is_ever_held(format, share, tmp_path):
    model, x = nn.Model([*[nn.Linear(512)] * 16, nn.Linear(16)], 512), np.ones((2, 512))
    size, path = sum(t.nbytes for t in model.state_dict().values()), tmp_path / "model"
    nn.quantize(model, format).save(path)
    assert path.stat().st_size < share * size
    tracemalloc.start()
    try:
        loaded = nn.load(path)
        loaded.predict(x)
        held, _ = tracemalloc.get_traced_memory()
        loaded.save(path)
        loaded.forward(x)
        loaded.backward(np.ones((2, 16)))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < share * size
    assert peak < held + 3 / 16 * size


@MODELS
@pytest.mark.parametrize("format", [*FORMATS, None])
def test_a_model_is_assembled_from_16_bit_tensors(make, format):
    model = make()
    tensors = model.state_dict()
    halves = {name: t.astype(np.float16) for name, t in tensors.items() if t.dtype.kind == "f"}
    model.load_state_dict(halves)
    tensors |= {name: HalfTensor("float16", t.view(np.uint16)) for name, t in halves.items()}
    found = assemble("test", model.layers, model._inputs.given(), tensors.pop, format)
    expected = model if format is None else nn.quantize(model, format)
    assert formats_of(found) == formats_of(expected)
    assert_same_state(found.state_dict(), expected.state_dict())


def test_assembling_refuses_a_tensor_of_another_shape():
    with pytest.raises(ValueError, match=r"'0\.bias' has shape \(1,\), but the model needs"):
        assemble("test", [nn.Linear(32)], 32, lambda name: np.ones(1), "int8")
