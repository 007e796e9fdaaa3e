"""A bad file gets a ValueError that names it and the cause."""

import gzip
import io
import re
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from nativenn import datasets
from tests.datasets.files import NAMES, arrays, idx_bytes, idx_header, write_folder, write_npz

DATA = arrays()
IMAGES = idx_bytes(DATA["x_train"])


def refusal(read, path):
    with pytest.raises(ValueError, match=re.escape(str(path))) as caught:
        read(path)
    return str(caught.value)


def with_label(value, dtype=None):
    return {"y_train": np.array([0, 1, value, *[0] * 9], dtype)}


def npz_claiming(folder, shape):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "|u1", "fortran_order": False, "shape": shape}
    )
    path = write_npz(folder, {key: a for key, a in DATA.items() if key != "x_train"})
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("x_train.npy", header.getvalue() + bytes(100))
    return path


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "cut off: it ends before its IDX header does"),
        (IMAGES[:10], "cut off: it ends before its IDX header does"),
        (IMAGES[:-1], "claims 420 bytes (uint8, shape (12, 5, 7)), but it holds at most 419"),
        (gzip.compress(IMAGES[:-1]), "but it holds 419"),
        (gzip.compress(IMAGES)[:-20], "cut off: its gzip data ends too early"),
        (gzip.compress(IMAGES)[:-8] + bytes(8), "CRC check failed"),
        (IMAGES + b"\n", "but it holds more"),
        (b"<!DOCTYPE html>", "not an IDX file: it starts with b'<!DO'"),
        (idx_header((1,) * 40) + b"\0", "40 axes"),
        (idx_header((0, 2**31, 2**31, 2**31)), "too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_idx(tmp_path, content, cause):
    (tmp_path / "a").write_bytes(content)
    assert cause in refusal(datasets.read_idx, tmp_path / "a")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"y_train": np.zeros(11)}, "has 11 labels"),
        ({"y_test": np.zeros(0)}, "has 0 labels"),
        (with_label(-1), "the label -1 at index 2"),
        (with_label(1.5), "the label 1.5 at index 2"),
        (with_label(np.nan), "the label nan at index 2"),
        (with_label(np.inf, np.float16), "the label inf at index 2"),
        (with_label(2**63, np.uint64), f"the label {2**63} at index 2"),
        (with_label("cat"), "must be a regular array of real numbers"),
        (with_label(None), "has type object"),
        ({"y_train": np.eye(12)}, "y.argmax(axis=1)"),
        ({"x_train": np.zeros(12)}, "images have a shape such as (N, H, W)"),
        ({"x_test": np.zeros((0, 5, 7), np.uint8)}, "is empty"),
        ({"x_test": np.zeros((6, 7, 5), np.uint8)}, "images of shape (1, 5, 7), but"),
        ({"x_test": DATA["x_test"].astype(float)}, "store both the same way"),
        ({"x_train": np.full((12, 5, 7), 4095)}, "integer pixels must be from 0 to 255"),
        ({"x_test": np.array([[0, 1], [2, np.nan]])}, "NaN or infinity, first in image 1"),
    ],
)
def test_bad_arrays(tmp_path, change, cause):
    assert cause in refusal(datasets.load, write_npz(tmp_path, DATA | change))


def test_missing_keys(tmp_path):
    path = write_npz(tmp_path, {"x_train": DATA["x_train"], "labels": DATA["y_train"]})
    expected = "lacks y_train, x_test, y_test; it holds 'x_train', 'labels'"
    assert expected in refusal(datasets.load, path)


def test_missing_files(tmp_path):
    (write_folder(tmp_path, DATA) / NAMES["y_test"]).unlink()
    assert "lacks t10k-labels-idx1-ubyte (" in refusal(datasets.load, tmp_path)
    with pytest.raises(FileNotFoundError, match="nowhere"):
        datasets.load(tmp_path / "nowhere")
    with pytest.raises(ValueError, match="is empty"):
        datasets.load("")


@pytest.mark.parametrize("name", ["table.csv", "table.TSV", "table.xlsx", "table.csv.gz"])
def test_a_table_is_sent_to_the_estimators(name, tmp_path):
    (tmp_path / name).write_bytes(b"PK" if name.endswith("xlsx") else b"a,b\n1,2\n")
    assert "nativenn.sklearn" in refusal(datasets.load, tmp_path / name)
    assert "nativenn.sklearn" in refusal(datasets.load, tmp_path)


def test_masked_pixels_are_refused():
    masked = np.ma.masked_equal(np.arange(8, dtype=np.uint8).reshape(2, 2, 2), 3)
    for pixels in (masked, list(masked)):
        with pytest.raises(ValueError, match="masked values"):
            datasets.ScaledImages(pixels)


def test_foreign_and_cut_off_archives(tmp_path):
    path = write_npz(tmp_path, DATA)
    path.write_bytes(path.read_bytes()[:500])
    assert "cut off or damaged" in refusal(datasets.load, path)
    path.write_text("label,pixel0\n1,255\n")
    assert "not an .npz archive" in refusal(datasets.load, path)
    assert "at least 0" in refusal(datasets.load, npz_claiming(tmp_path, (-1, 100)))


CAPPED = """
import resource, sys
from nativenn import datasets

with open("/proc/self/statm") as statm:
    cap = int(statm.read().split()[0]) * resource.getpagesize() + 50_000_000
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for path in sys.argv[1:]:
    try:
        (datasets.load if path.endswith(".npz") else datasets.read_idx)(path)
    except ValueError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
def test_a_huge_claim_allocates_nothing(tmp_path, rng):
    # A megabyte of gzip could hold a gigabyte, so only reading it shows the claim to be false.
    content = idx_header((1000, 1000, 1000)) + rng.bytes(1_000_000)
    files = {
        "plain": content,
        "plausible.gz": gzip.compress(content),
        "absurd.gz": gzip.compress(idx_header((2**32 - 1,) * 3, "f8")),
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    paths = [*(tmp_path / name for name in files), npz_claiming(tmp_path, (10**6, 1000, 1000))]
    done = subprocess.run([sys.executable, "-c", CAPPED, *paths], capture_output=True, text=True)
    assert done.stdout.count("its header claims") == len(paths), done.stderr


@st.composite
def damaged(draw, content):
    data = bytearray(content)
    for _ in range(draw(st.integers(1, 3))):
        # Headers sit at the start, and an archive's directory at the end.
        start = draw(st.integers(-250, 200) | st.integers(0, len(data))) % (len(data) + 1)
        patch = draw(st.binary(max_size=4) | st.just(b"\xff" * 4))
        data[start : start + draw(st.sampled_from([len(patch), 1, len(data)]))] = patch
    return bytes(data)


def outcome(read, path):
    """Return what was read, or None after a refusal that names the file."""
    try:
        return read(path)
    except ValueError as error:
        message = str(error)
    assert str(path) in message
    return None


@settings(max_examples=300)
@given(damaged(IMAGES))
def test_damaged_plain_idx_is_read_as_it_stands_or_refused(tmp_path, content):
    (tmp_path / "a").write_bytes(content)
    array = outcome(datasets.read_idx, tmp_path / "a")
    assert array is None or idx_bytes(array) == content


@settings(max_examples=300)
@given(damaged(gzip.compress(IMAGES, mtime=0)))
def test_damaged_gzip_gives_the_original_or_is_refused(tmp_path, content):
    (tmp_path / "a").write_bytes(content)
    array = outcome(datasets.read_idx, tmp_path / "a")
    assert array is None or idx_bytes(array) == IMAGES


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@settings(max_examples=300)
@given(data=st.data())
def test_damaged_npz_gives_the_original_or_is_refused(tmp_path, save, data):
    path = write_npz(tmp_path, DATA, save)
    original = datasets.load(path)
    path.write_bytes(data.draw(damaged(path.read_bytes())))
    if (dataset := outcome(datasets.load, path)) is not None:
        for found, expected in zip(dataset, original, strict=True):
            assert_array_equal(found[:], expected[:])
