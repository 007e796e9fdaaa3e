"""Every usual way to store a data set gives the same images and labels."""

import gzip
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nativenn import datasets
from tests.datasets.files import CODES, NAMES, arrays, idx_bytes, write_folder, write_npz

DATA = arrays()
FULL = Path("/usr/share/datasets/fashion-mnist")


def scaled(pixels):
    return pixels.astype(np.float32) / np.float32(255)


def assert_holds(dataset, data=DATA):
    for split in ("train", "test"):
        images, labels = getattr(dataset, f"x_{split}"), getattr(dataset, f"y_{split}")
        assert_array_equal(images[:], scaled(data[f"x_{split}"][:, None]))
        assert_array_equal(labels, data[f"y_{split}"].astype(np.int64), strict=True)
    assert (dataset.input_shape, dataset.num_classes) == ((1, 5, 7), 3)


def changed(letter, change):
    return {key: change(a) if key.startswith(letter) else a for key, a in DATA.items()}


def test_idx_is_big_endian(tmp_path):
    (tmp_path / "a").write_bytes(bytes.fromhex("00000b02 00000001 00000002 0102 ffff"))
    assert_array_equal(datasets.read_idx(tmp_path / "a"), np.int16([[258, -1]]), strict=True)


@pytest.mark.parametrize("kind", CODES)
@pytest.mark.parametrize("shape", [(), (0, 3), (4,), (2, 3, 4), (700, 1000)])
@pytest.mark.parametrize("pack", [bytes, lambda data: gzip.compress(data, 1)])
def test_idx_of_every_type(tmp_path, rng, kind, shape, pack):
    array = np.asarray(rng.integers(0, 100, shape), kind)
    (tmp_path / "a").write_bytes(pack(idx_bytes(array)))
    assert_array_equal(datasets.read_idx(tmp_path / "a"), array, strict=True)


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize(
    "rename",
    [
        str,
        str.upper,
        lambda name: name + ".gz",
        lambda name: name.replace("-idx", ".idx"),
        lambda name: name.replace("-idx", ".idx") + ".gz",
        lambda name: "emnist-digits-" + name.replace("t10k", "test"),
    ],
)
def test_idx_names(tmp_path, rename, zipped):
    assert_holds(datasets.load(write_folder(tmp_path, DATA, rename, zipped)))


def test_clutter_in_a_folder_is_ignored(tmp_path):
    write_folder(tmp_path, DATA, lambda name: name.replace("-idx", ".idx"))
    write_folder(tmp_path, DATA, lambda name: name + ".gz", zipped=True)
    for name in NAMES.values():
        (tmp_path / name).mkdir()
        (tmp_path / f"._{name}").write_bytes(b"left by macOS")
    assert_holds(datasets.load(str(tmp_path)))


def test_a_file_picks_one_of_several_sets(tmp_path):
    other = arrays(seed=1)
    write_folder(tmp_path, DATA, lambda name: "a-" + name)
    write_folder(tmp_path, other, lambda name: "b-" + name)
    with pytest.raises(ValueError, match="several data sets, whose names start with 'a-', 'b-'"):
        datasets.load(tmp_path)
    assert_holds(datasets.load(tmp_path / "b-t10k-labels-idx1-ubyte"), other)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "change",
    [
        lambda x: x,
        lambda x: x[:, None],
        lambda x: x[..., None],
        lambda x: x.astype(np.int64),
        lambda x: x.astype(">u2"),
        np.asfortranarray,
        scaled,
        lambda x: scaled(x).astype(">f8")[..., None],
    ],
)
def test_npz_images(tmp_path, change, save):
    assert_holds(datasets.load(write_npz(tmp_path, changed("x", change), save)))


@pytest.mark.parametrize("column", [False, True])
@pytest.mark.parametrize("kind", ["i1", "u1", ">i2", "u4", "i8", "u8", "f2", "f4", "f8"])
def test_npz_labels(tmp_path, kind, column):
    data = changed("y", lambda y: (y[:, None] if column else y).astype(kind))
    assert_holds(datasets.load(write_npz(tmp_path, data)))


def test_npz_keys_in_capitals_and_extra_keys(tmp_path):
    data = {key.replace("x", "X"): array for key, array in DATA.items()}
    assert_holds(datasets.load(write_npz(tmp_path, {**data, "names": np.array([{}])})))


@pytest.mark.parametrize(
    ("size", "order"),
    [((6, 5, 3), (0, 3, 1, 2)), ((3, 6, 5), (0, 1, 2, 3)), ((3, 4, 4), (0, 1, 2, 3)), ((9,), None)],
)
def test_channels_come_first(tmp_path, size, order):
    data = arrays(size=size)
    expected = data["x_train"].transpose(order) if order else data["x_train"]
    assert_array_equal(datasets.load(write_npz(tmp_path, data)).x_train[:], scaled(expected))


@pytest.mark.parametrize("index", [3, slice(2, 9, 2), [5, 0, 5], (0, 1, 2), np.arange(12) > 7])
def test_scaled_images_index_like_an_array(index):
    images = datasets.ScaledImages(DATA["x_train"])
    assert_array_equal(images[index], scaled(DATA["x_train"])[index], strict=True)


def test_scaled_images_describe_and_convert_themselves():
    images = datasets.ScaledImages([[0, 51, 255]])
    assert (len(images), images.shape, images.ndim, images.dtype) == (1, (1, 3), 2, np.float32)
    assert_array_equal(np.asarray(images), np.float32([[0, 0.2, 1]]), strict=True)
    with pytest.raises(TypeError, match="must be integers, not float64"):
        datasets.ScaledImages([0.5])


@pytest.mark.parametrize("write", [write_folder, write_npz])
def test_loading_never_holds_a_second_copy(tmp_path, write):
    data = arrays(train=10_000, size=(28, 28))
    path = write(tmp_path, data)
    tracemalloc.start()
    try:
        datasets.load(path).x_train[np.arange(64)]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert data["x_train"].nbytes < peak < 1.5 * data["x_train"].nbytes


def test_the_sample_is_balanced_and_carries_its_licence():
    sample = datasets.load_sample()
    assert (sample.x_train.shape, sample.x_test.shape) == ((2000, 1, 28, 28), (500, 1, 28, 28))
    assert np.bincount(sample.y_train).tolist() == [200] * 10
    assert np.bincount(sample.y_test).tolist() == [50] * 10
    licence = Path(datasets.__file__).with_name("sample") / "LICENSE"
    assert "Zalando SE" in licence.read_text(encoding="utf-8")


@pytest.mark.skipif(not FULL.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_the_script_cuts_the_sample_that_ships(tmp_path):
    script = Path(__file__).parents[2] / "scripts" / "make_sample.py"
    subprocess.run([sys.executable, script, "--target", tmp_path], check=True)
    for cut, shipped in zip(datasets.load(tmp_path), datasets.load_sample(), strict=True):
        assert_array_equal(cut[:], shipped[:])
