"""Files from PyTorch's two exporters, and published ones from it and from TensorFlow."""

import runpy
import warnings
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from nativenn import nn
from nativenn.onnx import InferenceSession, export, load
from tests.bounds import assert_within
from tests.nn.support import SAME_FORMULA
from tests.onnx.support import OF_LARGEST, assert_alike, normal, onnx, ort, theirs

ROOT = Path(__file__).parents[2]


def cnn(t):
    class Block(t.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = t.nn.Conv2d(8, 8, 3, padding=1, groups=4), t.nn.BatchNorm2d(8)
            self.gate, self.act = t.nn.Conv2d(8, 8, 1), t.nn.PReLU(8)

        def forward(self, x):
            y = self.act(self.norm(self.conv(x)))
            return x + y * self.gate(y.mean((2, 3), keepdim=True)).sigmoid()

    first = (
        t.nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"),
        t.nn.ReLU6(),
        t.nn.MaxPool2d(3, 2, 1),
    )
    up = (
        t.nn.Upsample(scale_factor=2, mode="bilinear"),
        t.nn.ConvTranspose2d(8, 4, 2, 2),
        t.nn.GroupNorm(2, 4),
    )
    head = t.nn.Hardswish(), t.nn.AdaptiveAvgPool2d(1), t.nn.Flatten(), t.nn.Linear(4, 3)
    return t.nn.Sequential(*first, Block(), *up, *head), [(2, 3, 10, 12), (3, 3, 17, 7)]


def transformer(t):
    class Block(t.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.qkv, self.out = t.nn.LayerNorm(8), t.nn.Linear(8, 24), t.nn.Linear(8, 8)

        def forward(self, x):
            q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)
            heads = t.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            return x + t.nn.functional.gelu(self.out(heads.transpose(1, 2).flatten(2)))

    return t.nn.Sequential(t.nn.Linear(5, 8), Block(), Block()), [(2, 6, 5), (3, 11, 5)]


def recurrent(t):
    class Both(t.nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = t.nn.LSTM(5, 4, 2, batch_first=True, bidirectional=True)
            self.gru = t.nn.GRU(8, 3, batch_first=True)

        def forward(self, x):
            return self.gru(self.lstm(x)[0])[0][:, -1]

    return Both(), [(2, 6, 5), (3, 11, 5)]


def exported(torch, make, path, dynamo, **options):
    torch.manual_seed(0)
    module, shapes = make(torch)
    for tensor in module.eval().state_dict().values():
        tensor += (torch.rand(tensor.shape) / 4).to(tensor.dtype)
    free = [axis for axis, (n, m) in enumerate(zip(*shapes, strict=True)) if n != m]
    if dynamo:
        pytest.importorskip("onnxscript")
        options["dynamic_shapes"] = [dict.fromkeys(free, torch.export.Dim.DYNAMIC)]
    else:
        options["dynamic_axes"] = {"x": free}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        given = (torch.ones(shapes[0]),)
        torch.onnx.export(
            module, given, path, input_names=["x"], dynamo=dynamo, verbose=False, **options
        )
    return module, shapes


@pytest.mark.parametrize(
    ("make", "opset"),
    [
        (cnn, 11),
        (cnn, 20),
        pytest.param(cnn, 0, marks=pytest.mark.slow),
        (transformer, 14),
        pytest.param(transformer, 0, marks=pytest.mark.slow),
        (recurrent, 9),
    ],
)
def test_results_at_any_length_and_the_inputs_gradient(torch, make, opset, tmp_path, traces):
    options = {"opset_version": opset} if opset else {}
    module, shapes = exported(torch, make, path := tmp_path / "m.onnx", not opset, **options)
    model = load(path)
    for shape in shapes:
        x = torch.from_numpy(normal(*shape)).requires_grad_()
        (y := module(x)).backward(torch.from_numpy(dy := normal(*y.shape)))
        assert_alike(model.predict(normal(*shape)), theirs(path, {"x": normal(*shape)}))
        assert_alike(model.forward(normal(*shape), training=True), y.detach().numpy())
        assert_alike(model.backward(dy, input_grad=True), x.grad.numpy())
    session, other = InferenceSession(path), ort.InferenceSession(path)
    free = np.not_equal(*shapes)
    for step in range(12):
        if step == 2:
            traces.clear()
        x = normal(*(shapes[0] + free * (3 + step * (1 + np.arange(free.size)) % 7)).tolist())
        assert_alike(session.run(None, {"x": x}), other.run(None, {"x": x}))
        assert_alike(model.predict(x), other.run(None, {"x": x}))
    assert len(traces) <= 2, "One choice of a kernel may follow a length, in each of the two."


@pytest.mark.parametrize("make", [cnn, transformer])
def test_each_parameters_gradient_is_pytorchs(torch, make, tmp_path):
    """Without folding, the file has PyTorch's tensors. Only its constants are rounded."""
    path = tmp_path / "m.onnx"
    module, shapes = exported(torch, make, path, False, do_constant_folding=False)
    model, x = load(path), normal(*shapes[1])
    (y := module(torch.from_numpy(x))).backward(torch.from_numpy(dy := normal(*y.shape)))
    model.forward(x, training=True)
    model.backward(dy)
    expected = {name: p.grad.numpy() for name, p in module.named_parameters()}
    assert model.gradients().keys() == expected.keys()
    largest = max(np.abs(grad).max() for grad in expected.values())
    for name, grad in model.gradients().items():
        assert_within(grad, expected[name], OF_LARGEST * largest)


def test_a_network_whose_batch_norm_was_folded_away_has_the_gradients_of_its_own_weights(
    torch, tmp_path
):
    _, shapes = exported(torch, cnn, path := tmp_path / "m.onnx", False)
    assert "BatchNormalization" not in {node.op_type for node in onnx.load(path).graph.node}
    load(path).save(tmp_path / "m.safetensors")
    model, x = nn.load(tmp_path / "m.safetensors", dtype="float64"), normal(*shapes[1])
    model.backward(np.ones(model.forward(x).shape))
    start, step = model.state_dict(), 1e-6
    direction = {name: normal(*value.shape) for name, value in start.items()}
    slope = sum((grad * direction[name]).sum() for name, grad in model.gradients().items())
    ends = []
    for sign in (1, -1):
        model.load_state_dict(
            {n: v + sign * step * direction[n].astype("f8") for n, v in start.items()}
        )
        ends.append(model.predict(x).sum())
    assert_within((ends[0] - ends[1]) / (2 * step), slope, SAME_FORMULA / step * abs(slope) / 100)


def tokens(rng, count, length):
    mask = (np.arange(length) < rng.integers(length + 1, size=(count, 1))).astype(np.int64)
    ids = rng.integers(1000, 30000, mask.shape)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}


def test_minilm(download, rng, traces):
    path = download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ours, other = InferenceSession(path), ort.InferenceSession(path)
    for shape in [(1, 32), (9, 5), (2, 100), (3, 17)]:
        feed = tokens(rng, *shape)
        assert_alike(ours.run(None, feed), other.run(None, feed))
    assert len(traces) == 2
    with pytest.raises(ValueError, match="index 31000 is out of range"):
        ours.run(None, feed | {"input_ids": np.full(shape, 31000)})


def test_the_example_fine_tunes_minilm_and_exports_it(download, rng, tmp_path):
    pytest.importorskip("tokenizers")
    script = runpy.run_path(str(ROOT / "docs/examples/finetune_onnx.py"))
    download(script["NAME"], "onnx/model.onnx")  # or skip; the script finds it cached
    model, accuracy = script["main"](path := tmp_path / "classifier.onnx")
    assert accuracy > 0.9  # Guessing gives a third.
    feed = {
        "input_ids": rng.integers(30000, size=(3, 70)),
        "attention_mask": np.ones((3, 70), "i8"),
    }
    assert_alike(theirs(path, feed), model.predict(feed))


def test_magika_names_files_with_our_session(monkeypatch):
    magika = pytest.importorskip("magika")
    files = [ROOT / name for name in ("setup.py", "README.md", "Makefile", "docs/performance.png")]
    expected = magika.Magika().identify_paths(files)
    monkeypatch.setattr(ort, "InferenceSession", InferenceSession)
    client = magika.Magika()
    assert any(isinstance(value, InferenceSession) for value in vars(client).values())
    found = client.identify_paths(files)
    assert [r.output.label for r in found] == ["python", "markdown", "makefile", "png"]
    assert_within([r.score for r in found], [r.score for r in expected], OF_LARGEST)


@pytest.mark.skipif(not find_spec("silero_vad"), reason="needs silero-vad")
def test_silero_vad_keeps_its_branches_through_a_checkpoint_and_an_export(tmp_path):
    path = Path(find_spec("silero_vad").origin).parent / "data/silero_vad.onnx"
    load(path).save(tmp_path / "vad.safetensors")
    export(nn.load(tmp_path / "vad.safetensors"), tmp_path / "vad.onnx")
    sessions = [InferenceSession(path), InferenceSession(tmp_path / "vad.safetensors")]
    sessions.append(ort.InferenceSession(str(tmp_path / "vad.onnx")))
    for count, length, rate in [(1, 576, 16000), (3, 288, 8000), (3, 576, 16000)]:
        feed = {"input": normal(count, length) / 9, "state": normal(2, count, 128) / 9}
        feed["sr"] = np.array(rate)
        expected = theirs(path, feed)
        for session in sessions:
            assert_alike(session.run(None, feed), expected)
