"""Low-rank adapters, and `*` in prefixes."""

import pickle

import numpy as np
import pytest

import nativenn
from nativenn import models, nn, ops, optim
from nativenn.nn._names import covered
from tests.bounds import assert_exact, assert_within
from tests.nn.support import SAME_FORMULA, assert_same_state
from tests.text.folders import SAME_AS_TRANSFORMERS, tiny

X = np.random.default_rng(0).normal(size=(6, 5, 32))


class Readers(nn.Module):
    """Reads its weights in every way: in a layer, by columns, split, and element by element."""

    def __init__(self):
        self.fc, self.attend = nn.Linear(32), nn.MultiheadAttention(2)
        self.columns = nn.Parameter((32, 3), np.linspace(-1, 1, 96).reshape(32, 3))

    def forward(self, x):
        x = self.attend(x, ops.tanh(self.fc(x)))
        return x @ self.columns + self.fc.weight[0, :3]


def moved(model):
    rng = np.random.default_rng(1)
    names = [name for name in model.parameters() if name.endswith("lora_B")]
    state = model.state_dict()
    model.load_state_dict(state | {name: rng.normal(0, 0.1, state[name].shape) for name in names})
    return model


def test_an_adapter_starts_at_nothing_and_has_the_gradients_of_its_formula():
    base = nn.Model(Readers(), (5, 32), dtype="float64")
    adapted = nn.lora(base, rank=2, alpha=6)
    assert_exact(adapted.predict(X), base.predict(X))
    state, merged = moved(adapted).state_dict(), nn.merge_lora(adapted)
    assert merged.state_dict().keys() == base.state_dict().keys()
    dy = np.cos(merged.forward(X))
    assert_within(adapted.forward(X), merged.forward(X), SAME_FORMULA)
    assert_within(nativenn.compile(lambda x: adapted(x))(X), merged.predict(X), SAME_FORMULA)
    adapted.backward(dy)
    merged.backward(dy)
    stems = {"fc.weight": "fc.", "columns": "columns_", "attend.in_proj_weight": "attend.in_proj_"}
    for name, stem in stems.items():
        a, b, dw = state[f"{stem}lora_A"], state[f"{stem}lora_B"], merged.gradients()[name]
        change = merged.state_dict()[name] - state[name]
        if name == "columns":
            dw, change = dw.T, change.T
        assert_within(change, 3 * b @ a, SAME_FORMULA)
        assert_within(adapted.gradients()[f"{stem}lora_A"], 3 * b.T @ dw, SAME_FORMULA)
        assert_within(adapted.gradients()[f"{stem}lora_B"], 3 * dw @ a.T, SAME_FORMULA)
        assert not adapted.gradients()[name].any()


@pytest.mark.parametrize("format", [None, "int8"])
def test_adapters_are_saved_and_resume_exactly(tmp_path, format):
    base = nn.Model([nn.Linear(64), nn.Dropout(0.2), nn.Linear(32)], (5, 32))
    base = nn.quantize(base, format) if format else base
    trainer = nn.Trainer(nn.lora(base, "0"), nn.MseLoss(), optim.Adam(0.01))
    trainer.fit(X, X, batch_size=4)
    trainer.save(tmp_path / "run")
    resumed = nn.Trainer.load(tmp_path / "run")
    assert resumed.fit(X, X, batch_size=4) == trainer.fit(X, X, batch_size=4)
    assert_same_state(resumed.model, trainer.model)
    assert_same_state(pickle.loads(pickle.dumps(trainer.model)), trainer.model)
    state = trainer.model.state_dict()
    assert state.pop("0.lora_B").any()
    del state["0.lora_A"]
    assert_same_state(state, base.state_dict())
    assert ("0.weight" in trainer.model.parameters()) == (format is None)


def test_quantizing_keeps_the_adapters_and_their_weight_keeps_its_kernel():
    base = nn.Model([nn.Linear(64)], (5, 32))
    adapted = moved(nn.lora(base))
    small, state = nn.quantize(adapted), adapted.state_dict()
    assert small.parameters().keys() == {"0.bias", "0.lora_A", "0.lora_B"}
    wanted = nn.quantize(base).predict(X) + X @ (state["0.lora_B"] @ state["0.lora_A"]).T
    np.testing.assert_allclose(small.predict(X), wanted, **SAME_AS_TRANSFORMERS)
    assert "0.weight" in nn.merge_lora(small).parameters()


def test_an_adapted_model_exports(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    from nativenn import onnx

    model = moved(nn.lora(nn.Model(Readers(), (5, 32)), alpha=4))
    onnx.export(model, tmp_path / "model.onnx")
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    (found,) = session.run(None, {session.get_inputs()[0].name: np.float32(X)})
    np.testing.assert_allclose(found, model.predict(X), **SAME_AS_TRANSFORMERS)


@pytest.mark.parametrize("is_nested", [False, True])
def test_an_imported_graph_exports_with_its_adapters(tmp_path, is_nested):
    pytest.importorskip("onnx")
    from nativenn import onnx

    first, second = tmp_path / "first.onnx", tmp_path / "second.onnx"
    onnx.export(nn.Model([nn.Linear(8), nn.Tanh(), nn.Linear(3)], (5, 32)), first)
    base = nn.Model([onnx.load_module(first)], (5, 32)) if is_nested else onnx.load(first)
    model = moved(nn.lora(base, rank=2))
    onnx.export(model, second)
    np.testing.assert_allclose(
        onnx.load(second).predict(X), model.predict(X), **SAME_AS_TRANSFORMERS
    )
    assert np.abs(model.predict(X) - base.predict(X)).max() > 0.01


@pytest.mark.parametrize(("family", "weights"), [("gpt2", "float32"), ("llama", "int8")])
def test_a_published_family_learns_and_generates(tmp_path, family, weights):
    tiny(tmp_path, family, "ForCausalLM")
    model = nn.lora(models.from_pretrained(tmp_path, weights=weights), "*.mlp", "*attn")
    ids = np.random.default_rng(0).integers(0, 300, (2, 7))
    trainer = nn.Trainer(model, nn.CrossEntropyLoss(axis=-1), optim.Adam(0.02))
    losses = trainer.fit({"input_ids": ids[:, :-1]}, ids[:, 1:], epochs=40)["loss"]
    assert losses[-1] < losses[0] / 2
    for each in model, nn.merge_lora(model):
        found = models.Decoder(each).generate(ids[0, :3], max_tokens=4, temperature=0)
        assert found == ids[0, 3:].tolist()


def test_what_cannot_be_adapted_is_refused():
    model = nn.Model([nn.Embedding(9, 4), nn.LayerNorm(), nn.Linear(2)], nn.Input((3,), "int64"))
    for call, message in [
        (lambda: nn.lora(model, "0"), "'0' has no weight of a matrix product.*'2.weight'"),
        (lambda: nn.lora(model, "*.query"), "no parameter is named"),
        (lambda: nn.lora(model, rank=0), "rank is 0"),
        (lambda: nn.lora(model, alpha=0), "alpha is 0"),
        (lambda: nn.lora(nn.lora(model)), "has adapters already"),
        (lambda: nn.merge_lora(model), "has no adapters"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_star_stands_for_any_characters():
    names = ["a.1.weight", "a.1.bias", "a.10.bias", "b.biased", "c[0].w", "c0.w"]
    assert covered("*.bias", names) == {"a.1.bias", "a.10.bias"}
    assert covered("*.1", names) == {"a.1.weight", "a.1.bias"}
    assert covered("c[0]", names) == {"c[0].w"}
    assert not covered("c?", names)
    model = nn.Model([nn.Linear(2), nn.Linear(32)], (5, 32))
    before = model.state_dict()
    model.freeze("1.w*")
    nn.Trainer(model, nn.MseLoss(), optim.Sgd(0.1, groups={"*.bias": {"lr": 0}})).fit(X, X)
    assert [n for n, t in model.state_dict().items() if (t != before[n]).any()] == ["0.weight"]


def test_ignored_labels_do_not_count():
    logits, labels = X[:, :, 0], np.array([1, -100, 4, 0, -100, 2])
    kept = labels >= 0
    f = nativenn.value_and_grad(lambda x, y: ops.cross_entropy(x, y, ignore_index=-100))
    value, slopes = f(logits, labels)
    wanted = nativenn.value_and_grad(ops.cross_entropy)(logits[kept], labels[kept])
    assert_within(value, wanted[0], SAME_FORMULA)
    assert_within(slopes[kept], wanted[1], SAME_FORMULA)
    assert not slopes[~kept].any()
    value, slopes = f(logits, np.full(6, -100))
    assert np.isnan(value)
    assert not slopes.any()
    with pytest.raises((ValueError, IndexError), match="-1"):
        f(logits, np.full(6, -1))


def test_ignored_labels_export(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    from nativenn import onnx

    class Scored(nn.Module):
        def forward(self, x, y):
            return ops.cross_entropy(x, y, ignore_index=-100)[None]

    model = nn.Model(Scored(), {"x": 5, "y": nn.Input((), "int64")})
    inputs = {"x": np.float32(X[:3, :, 0]), "y": np.array([1, -100, 4])}
    onnx.export(model, tmp_path / "model.onnx")
    (found,) = runtime.InferenceSession(tmp_path / "model.onnx").run(None, inputs)
    np.testing.assert_allclose(found, model.forward(inputs), **SAME_AS_TRANSFORMERS)
