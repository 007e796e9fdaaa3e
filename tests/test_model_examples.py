"""The model examples in docs/examples do what they say."""

import runpy
from pathlib import Path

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
