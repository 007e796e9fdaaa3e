"""Cut the Fashion-MNIST sample that ships in nativenn/datasets/sample.

It keeps the first images of each class, in their original order, so every run gives the same
sample. The source comes from `apt-get install dataset-fashion-mnist`.
"""

import argparse
import gzip
import struct
from pathlib import Path

import numpy as np

from nativenn.datasets import read_idx

SOURCE = Path("/usr/share/datasets/fashion-mnist")
TARGET = Path(__file__).parents[1] / "nativenn" / "datasets" / "sample"
PER_CLASS = {"train": 200, "t10k": 50}


def write_idx(path, array):
    header = struct.pack(f">HBB{array.ndim}I", 0, 0x08, array.ndim, *array.shape)
    path.write_bytes(gzip.compress(header + array.tobytes(), mtime=0))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default=SOURCE, help="the full data set's folder")
    parser.add_argument("--target", type=Path, default=TARGET, help="where to write the sample")
    args = parser.parse_args()
    args.target.mkdir(parents=True, exist_ok=True)
    for split, count in PER_CLASS.items():
        names = f"{split}-images-idx3-ubyte.gz", f"{split}-labels-idx1-ubyte.gz"
        images, labels = (read_idx(args.source / name) for name in names)
        firsts = [np.flatnonzero(labels == label)[:count] for label in np.unique(labels)]
        kept = np.sort(np.concatenate(firsts))
        for name, array in zip(names, (images, labels), strict=True):
            write_idx(args.target / name, array[kept])


if __name__ == "__main__":
    main()
