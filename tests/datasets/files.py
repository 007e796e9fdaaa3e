"""Small data sets, written as people's files are."""

import gzip
import struct

import numpy as np

CODES = {"u1": 0x08, "i1": 0x09, "i2": 0x0B, "i4": 0x0C, "f4": 0x0D, "f8": 0x0E}
NAMES = {
    "x_train": "train-images-idx3-ubyte",
    "y_train": "train-labels-idx1-ubyte",
    "x_test": "t10k-images-idx3-ubyte",
    "y_test": "t10k-labels-idx1-ubyte",
}


def arrays(train=12, test=6, size=(5, 7), classes=3, seed=0):
    rng = np.random.default_rng(seed)
    return {
        "x_train": rng.integers(0, 256, (train, *size), np.uint8),
        "y_train": (np.arange(train) % classes).astype(np.uint8),
        "x_test": rng.integers(0, 256, (test, *size), np.uint8),
        "y_test": (np.arange(test) % classes).astype(np.uint8),
    }


def idx_header(shape, kind="u1"):
    return struct.pack(f">HBB{len(shape)}I", 0, CODES[kind], len(shape), *shape)


def idx_bytes(array):
    kind = array.dtype.str[1:]
    return idx_header(array.shape, kind) + array.astype(f">{kind}").tobytes()


def write_folder(folder, data, rename=str, zipped=False):
    for key, array in data.items():
        content = idx_bytes(array)
        (folder / rename(NAMES[key])).write_bytes(gzip.compress(content) if zipped else content)
    return folder


def write_npz(folder, data, save=np.savez):
    save(folder / "data.npz", **data)
    return folder / "data.npz"


def write_classes(folder, names=("red", "blue"), count=5, size=(12, 12)):
    """Write noisy images, of which the first class's are reddish and the second's bluish."""
    from PIL import Image

    rng = np.random.default_rng(0)
    for channel, name in zip((0, 2), names, strict=False):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for i in range(count):
            pixels = rng.integers(0, 100, (*size, 3), np.uint8)
            pixels[..., channel] += 150
            Image.fromarray(pixels).save(folder / name / f"{i}.png")
    return folder
