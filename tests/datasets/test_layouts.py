"""Published data sets, as they come."""

import numpy as np
import pytest

from nativenn import datasets
from tests.bounds import assert_exact
from tests.datasets.files import arrays, write_folder, write_npz


def test_qmnist_has_its_class_in_the_first_of_eight_columns(tmp_path, rng):
    data = arrays()
    for key in ("y_train", "y_test"):
        data[key] = np.c_[data[key], rng.integers(9999, size=(len(data[key]), 7))].astype("i4")

    def rename(name):
        return f"qmnist-{name}".replace("t10k", "test").replace("idx1-ubyte", "idx2-int") + ".gz"

    loaded = datasets.load(write_folder(tmp_path, data, rename, zipped=True))
    assert_exact(loaded.y_train, arrays()["y_train"])


def test_only_one_hot_rows_get_the_advice_to_take_their_argmax(tmp_path):
    one_hot = np.eye(8, dtype=int)[np.arange(12) % 8]
    for labels, advised in (one_hot, True), (1 - one_hot, False):
        with pytest.raises(ValueError, match=r"shape \(12, 8\)") as caught:
            datasets.load(write_npz(tmp_path, arrays() | {"y_train": labels}))
        assert ("argmax" in str(caught.value)) == advised


def test_medmnist(tmp_path):
    data, renamed = arrays(), {}
    for split, source in {"train": "train", "val": "train", "test": "test"}.items():
        renamed[f"{split}_images"] = data[f"x_{source}"]
        renamed[f"{split}_labels"] = data[f"y_{source}"][:, None]
    loaded = datasets.load(write_npz(tmp_path, renamed))
    assert_exact(loaded.x_test.pixels[:, 0], data["x_test"])
    assert_exact(loaded.y_train, data["y_train"])
    assert loaded.class_names == ["0", "1", "2"]


def test_torchvisions_root(tmp_path):
    (raw := tmp_path / "MNIST/raw").mkdir(parents=True)
    write_folder(raw, arrays())
    assert len(datasets.load(tmp_path).y_train) == len(datasets.load(raw.parent).y_train) == 12
    (other := tmp_path / "KMNIST/raw").mkdir(parents=True)
    write_folder(other, arrays())
    with pytest.raises(ValueError, match=r"several data sets.*KMNIST/raw, .*/MNIST/raw"):
        datasets.load(tmp_path)
