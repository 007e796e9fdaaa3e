"""The IDX format of MNIST and its relatives."""

import gzip
import math
import os
import re
import stat
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._files import expanded
from nativenn.datasets._stream import Stream, read_array

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"
_MAX_DEFLATE_RATIO = 1032

FILE_NAME = re.compile(
    r"(?P<prefix>[^.].*[-_.]|)(?P<split>train|t10k|test)[-_](?P<kind>images|labels)"
    r"[-.]idx\d-[a-z]+(\.gz)?",
    re.IGNORECASE,
)
_USUAL_NAMES = {
    ("train", "images"): "train-images-idx3-ubyte",
    ("train", "labels"): "train-labels-idx1-ubyte",
    ("test", "images"): "t10k-images-idx3-ubyte",
    ("test", "labels"): "t10k-labels-idx1-ubyte",
}


def read_idx(path: str | os.PathLike[str]) -> NDArray[Any]:
    """Return the array in an IDX file, with the file's shape and type.

    The content, not the name, says whether it is gzipped. A damaged file raises `ValueError`.
    """
    source = expanded(path)
    with open(source, "rb") as file:
        status = os.fstat(file.fileno())
        size = status.st_size if stat.S_ISREG(status.st_mode) else math.inf
        if not file.peek().startswith(_GZIP_MAGIC):
            shape, dtype = _header(source, file)
            return read_array(source, file, shape, dtype, size - 4 - 4 * len(shape))
        try:
            with gzip.GzipFile(fileobj=file) as stream:
                shape, dtype = _header(source, stream)
                return read_array(source, stream, shape, dtype, size * _MAX_DEFLATE_RATIO)
        except EOFError:
            raise ValueError(f"{source} is cut off: its gzip data ends too early") from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{source} is damaged: cannot gunzip it: {error}") from None


def _header(source: str, stream: Stream) -> tuple[tuple[int, ...], np.dtype[Any]]:
    def take(count: int) -> bytes:
        data = stream.read(count)
        if len(data) < count:
            raise ValueError(f"{source} is cut off: it ends before its IDX header does")
        return data

    magic = take(4)
    zero, code, axes = struct.unpack(">HBB", magic)
    if zero or code not in _TYPES:
        raise ValueError(
            f"{source} is not an IDX file: it starts with {magic!r}, not with two zero bytes "
            "and a type code"
        )
    return struct.unpack(f">{axes}I", take(4 * axes)), np.dtype(_TYPES[code])


def named_like_idx(folder: Path) -> list[Path]:
    """List the files in a folder that may belong to a data set."""
    return sorted(f for f in folder.iterdir() if FILE_NAME.fullmatch(f.name) and f.is_file())


def find_files(path: Path) -> list[Path]:
    """Return the training images, their labels, the test images and their labels.

    ``path`` is their folder, or one of them, which tells apart data sets that share a folder.
    """
    folder = path if path.is_dir() else path.parent
    sets: dict[str, dict[tuple[str, str], Path]] = {}
    # Of a file and its gzipped twin the plain one, which is quicker to read, sorts first.
    for file in [path, *named_like_idx(folder)]:
        if (match := FILE_NAME.fullmatch(file.name)) and file.is_file():
            prefix, split, kind = map(str.lower, match.group("prefix", "split", "kind"))
            sets.setdefault(prefix, {}).setdefault((split.replace("t10k", "test"), kind), file)
    if len(sets) > 1 and path.is_dir():
        raise ValueError(
            f"{folder} holds several data sets, whose names start with "
            f"{', '.join(map(repr, sets))}; give the path of one file of the set that you want"
        )
    prefix, files = next(iter(sets.items()), ("", {}))
    if missing := [prefix + name for part, name in _USUAL_NAMES.items() if part not in files]:
        raise ValueError(
            f"{folder} lacks {', '.join(missing)} (a name may end in .gz, and have '.idx' for "
            "'-idx'); give a folder of these IDX files, one of class folders of images, or an "
            ".npz file"
        )
    return [files[part] for part in _USUAL_NAMES]
