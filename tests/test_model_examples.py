"""The model examples in docs/examples do what they say."""

import re
import runpy
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file

EXAMPLES = Path(__file__).parents[1] / "docs" / "examples"


def example(name):
    return runpy.run_path(str(EXAMPLES / name))


def test_the_unet_segments_larger_volumes_than_it_trained_on():
    found, scores = example("unet3d.py")["main"]()
    assert found.shape == (2, 24, 32, 40)
    assert scores["threshold"] < 0.5, "the task must need more than a voxel's own value"
    assert scores["U-Net"] > 0.85


def test_the_gan_learns_the_mean_image():
    made, real = example("gan.py")["main"](steps=150)
    assert abs(made.mean(0) - real.mean(0)).mean() < 0.08  # It starts at 0.24.


def test_the_siamese_network_tells_pairs_of_one_class():
    assert example("siamese.py")["main"]() > 0.8


def test_the_oscillator_finds_the_sine():
    assert example("oscillator.py")["main"]() < 0.01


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


def test_adapters_over_int8_weights_learn_what_holds_for_new_words(download):
    pytest.importorskip("transformers")
    script = example("finetune_lora.py")
    download(script["NAME"], "model.safetensors")
    model, accuracy = script["main"]()
    assert accuracy > 0.9  # Guessing gives 0.5.
    layer, live = "bert.encoder.layer.0.attention.self.query", model.parameters()
    assert f"{layer}.weight" not in live
    assert live[f"{layer}.lora_B"].any()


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
