"""The model examples in docs/examples do what they say."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file

from tests.bounds import assert_within
from tests.nn.support import PRETRAINED_LOGITS

EXAMPLES = Path(__file__).parents[1] / "docs" / "examples"


def example(name):
    return runpy.run_path(str(EXAMPLES / name))


def test_the_unet_segments_larger_volumes_than_it_trained_on():
    found, scores = example("unet3d.py")["main"]()
    assert found.shape == (2, 24, 32, 40)
    assert scores["threshold"] < 0.5, "the task must need more than a voxel's own value"
    assert scores["U-Net"] > 0.85


def test_fine_tuning_learns_a_head_and_leaves_the_body_alone(download):
    download("timm/resnet18.a1_in1k", "model.safetensors")  # or skip; the script finds it cached
    script = example("finetune_resnet18.py")
    weights = script["download"]()
    model, accuracy = script["main"](weights)
    assert accuracy > 0.7  # Guessing gives 0.1.
    pretrained, tuned = load_file(weights), model.state_dict()
    assert tuned.keys() == pretrained.keys()
    for name in tuned.keys() - {"fc.weight", "fc.bias"}:
        assert_array_equal(tuned[name], pretrained[name], err_msg=name)


def bert(torch, weights, ids, mask):
    """Return the token vectors of a BERT with 12 heads, from PyTorch's functions."""
    f, w = torch.nn.functional, {name: torch.from_numpy(array) for name, array in weights.items()}

    def dense(x, name):
        return f.linear(x, w[f"{name}.weight"], w[f"{name}.bias"])

    def norm(x, name):
        scale, shift = (w[f"{name}.LayerNorm.{kind}"] for kind in ("weight", "bias"))
        return f.layer_norm(x, scale.shape, scale, shift, 1e-12)

    words, places, types = (
        w[f"embeddings.{kind}_embeddings.weight"] for kind in ("word", "position", "token_type")
    )
    x = norm(words[ids] + types[0] + places[: ids.shape[1]], "embeddings")
    for layer in (f"encoder.layer.{i}" for i in range(6)):
        q, k, v = (
            dense(x, f"{layer}.attention.self.{name}").unflatten(2, (12, -1)).transpose(1, 2)
            for name in ("query", "key", "value")
        )
        heads = f.scaled_dot_product_attention(q, k, v, torch.from_numpy(mask)[:, None, None])
        attended = dense(heads.transpose(1, 2).flatten(2), f"{layer}.attention.output.dense")
        x = norm(x + attended, f"{layer}.attention.output")
        hidden = f.gelu(dense(x, f"{layer}.intermediate.dense"))
        x = norm(x + dense(hidden, f"{layer}.output.dense"), f"{layer}.output")
    return x.numpy()


def test_the_sentence_encoder_matches_pytorch_with_ragged_padding(torch, download, rng):
    script = example("sentence_encoder.py")
    weights = download(script["NAME"], "model.safetensors")
    mask = np.arange(37) < np.array([[37], [3], [20]])
    ids = rng.integers(1000, 30000, mask.shape) * mask
    found = script["load"](weights).predict({"ids": ids, "mask": mask})
    tokens = bert(torch, load_file(weights), ids, mask)
    assert_within(found["tokens"], tokens, PRETRAINED_LOGITS)
    means = np.mean(tokens, 1, where=mask[:, :, None])
    unit = means / np.linalg.norm(means, axis=1, keepdims=True)
    assert_within(found["sentence"], unit, PRETRAINED_LOGITS)


VERSE = "Ein Café, zwei Cafés \N{EN DASH} und drei?\n"


def test_the_gpt_learns_a_file_and_writes_on(tmp_path):
    (file := tmp_path / "verse.txt").write_text(VERSE * 9, "utf-16", newline="\r\n")
    sizes = "--steps 250 --length 12 --width 32 --depth 1 --heads 2 --count 70 --temperature 0"
    losses, written = example("train_gpt.py")["main"](
        [str(file), *sizes.split(), "--prompt", "Ein"]
    )
    assert losses[-1] < losses[0] / 5
    assert written == (VERSE * 3)[:73]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding", "named"),
    [
        ("", "utf-8", None),
        ("\ufeff", "utf-8", None),
        ("\ufeff", "utf-16-le", None),
        ("\ufeff", "utf-16-be", None),
        ("\ufeff", "utf-32-le", "utf-32"),
        ("", "utf-16-le", "utf-16-le"),
        ("", "cp1252", "cp1252"),
    ],
)
def test_the_gpt_reads_text_as_people_save_it(tmp_path, mark, encoding, named, newline):
    (file := tmp_path / "verse.txt").write_text(mark + VERSE * 2, encoding, newline=newline)
    assert example("train_gpt.py")["read_text"](file, named) == VERSE * 2


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, [], "No such file"),
        (b"", [], "has 0 characters, but --length 64 needs at least 65"),
        (b"a" * 64, [], "has 64 characters"),
        (VERSE.encode("cp1252"), [], "is not utf-8 text .*--encoding cp1252"),
        ("plain".encode("utf-16-le"), [], "zero bytes.*--encoding utf-16-le"),
        (b"a" * 99, ["--encoding", "klingon"], "unknown encoding: klingon"),
        (b"a" * 99, ["--prompt", "abc"], "the prompt has 'bc'"),
        (b"a" * 99, ["--heads", "5"], "heads is 5, but must divide"),
        (b"a" * 99, ["--steps", "0"], "--steps: invalid positive value"),
    ],
)
def test_the_gpt_says_what_is_wrong_with_its_input(tmp_path, capsys, content, options, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match="2"):
        example("train_gpt.py")["main"]([str(tmp_path / "text"), *options])
    assert re.search(message, capsys.readouterr().err)
