"""``nativenn train --pretrained``."""

import os
import re
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

from nativenn import datasets, models, nn
from nativenn.cli._pixels import IMAGENET
from tests.bounds import assert_exact
from tests.cli.helpers import table
from tests.nn.support import assert_same_state

RESNET = "timm/resnet18.a1_in1k"
TROUSERS_SNEAKERS_BAGS = [1, 7, 8]


def test_a_hubs_resnet_learns_a_few_images_and_keeps_its_statistics(cli, download):
    published = load_file(download(RESNET, "model.safetensors"))
    x, y, x_test, y_test = datasets.load_sample()
    arrays = {}
    for split, images, labels, count in ("train", x, y, 96), ("test", x_test, y_test, 60):
        rows = np.flatnonzero(np.isin(labels, TROUSERS_SNEAKERS_BAGS))[:count]
        arrays[f"x_{split}"] = images.pixels[rows].repeat(2, 2).repeat(2, 3)
        arrays[f"y_{split}"] = np.searchsorted(TROUSERS_SNEAKERS_BAGS, labels[rows])
    np.savez("few.npz", **arrays)
    done = cli(f"train --data few.npz --pretrained {RESNET} --epochs 1 --save m")
    assert "resnet18, 11,178,051 parameters" in done.out, done.err
    assert float(re.search(r"test accuracy of (\S+)", done.out)[1]) >= 0.95
    assert table(done.out)[-1][3] >= 0.95
    assert nn.read_metadata("m")["pixels"]["std"] == list(IMAGENET.std)

    assert cli("train --data few.npz --resume m --epochs 1 --save m").status == 0
    tuned = nn.load("m").state_dict()
    for name in ("bn1.running_mean", "layer4.0.downsample.1.running_var"):
        assert_exact(tuned[name], published[name])
    # Adam moves a weight by about its rate in each of the four steps.
    moved = np.abs(tuned["layer4.1.conv2.weight"] - published["layer4.1.conv2.weight"]).max()
    assert 0 < moved < 1e-3


@pytest.mark.parametrize("name", ["mlp", "small_cnn", "convnet", "mobilenet_v2"])
def test_every_ready_made_network_gets_a_fitted_head(cli, name):
    getattr(models, name)(7, input_shape=(1, 12, 12)).save("start")
    done = cli("train --data tiny.npz --pretrained start --epochs 1 --lr 1e-9")
    assert f"{name}, " in done.out, done.err
    assert table(done.out)[0][1] < np.log(3) + 0.01  # A head of zeros has this loss.


def test_small_weights_change_by_a_small_share_of_their_size(cli):
    model = models.mlp(input_shape=(1, 12, 12))
    start = model.state_dict()
    start["1.weight"] /= 1000  # An exporter that folds in a batch norm can do this.
    model.load_state_dict(start)
    model.save("start")
    assert cli("train --data tiny.npz --pretrained start --epochs 1 --save m").status == 0
    change = nn.load("m").state_dict()["1.weight"] - start["1.weight"]
    assert 0 < np.abs(change).max() < start["1.weight"].std() / 1000


def test_fine_tuning_resumes_exactly_or_with_all_rates_scaled(cli):
    models.mlp(input_shape=(1, 12, 12)).save("start")
    for options in (
        "--pretrained start --lr 0.01 --epochs 2 --save whole",
        "--pretrained start --lr 0.01 --epochs 1 --save part",
        "--resume part --lr 0.005 --epochs 1 --save slower",
        "--resume part --lr 0.01 --epochs 1 --save part",
    ):
        assert cli(f"train --data tiny.npz {options}").status == 0
    assert_same_state(nn.load("part"), nn.load("whole"))
    usual, slower = (nn.Trainer.load(path).optimizer for path in ("part", "slower"))
    assert slower.lr == usual.lr / 2
    assert slower.groups == {name: {"lr": own["lr"] / 2} for name, own in usual.groups.items()}


@pytest.fixture
def hub(folder, monkeypatch):
    """Stand in for the hub's client, with a cache of one model."""
    client = pytest.importorskip("huggingface_hub")
    for part in ("blobs", "refs", "snapshots/1a"):
        (folder / "cache" / part).mkdir(parents=True)
    models.mlp(input_shape=(1, 12, 12)).save("cache/blobs/2b")
    (folder / "cache/refs/main").write_text("1a")
    os.symlink("../../blobs/2b", "cache/snapshots/1a/model.safetensors")

    def download(name, file):
        if name != "someone/net.v1":
            raise RuntimeError("404:\nno such model")
        return str(folder / "cache/snapshots/1a" / file)

    monkeypatch.setattr(client, "hf_hub_download", download)


def test_a_hubs_cache_is_an_input(cli, hub):
    command = "train --data tiny.npz --epochs 1 --pretrained"
    assert cli(f"{command} someone/net.v1").status == 0
    assert cli(f"{command} cache/snapshots/1a").status == 0
    for target in ("blobs/2b", "snapshots/1a/model.safetensors", "refs/main"):
        assert "would overwrite" in cli(f"{command} someone/net.v1 --save cache/{target}").err


def test_a_name_that_leads_nowhere(cli, hub, monkeypatch):
    assert "for that name: 404: no such model" in cli("train --pretrained someone/else").err
    assert "No such file" in cli("train --pretrained someone/net.safetensors").err
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    done = cli("train --pretrained someone/net.v1")
    assert (done.status, "pip install 'nativenn[hub]'" in done.err) == (2, True)
