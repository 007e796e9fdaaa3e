"""NumPy's ``.npy`` and ``.npz`` files. `numpy.load` would allocate whatever a header claims."""

import io
import os
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from numpy.lib import format as npy
from numpy.typing import NDArray

from nativenn._files import expanded
from nativenn.datasets._stream import Stream, read_array

_MAX_HEADER = 1 << 14
_MEDMNIST = {
    f"{letter}_{split}": f"{split}_{word}"
    for letter, word in (("x", "images"), ("y", "labels"))
    for split in ("train", "test")
}


def read_npz(path: Path, keys: Sequence[str]) -> list[NDArray[Any]]:
    """Return the arrays of real numbers that ``keys`` name, in upper or lower case."""
    with open(path, "rb") as file:
        if not file.peek().startswith(b"PK"):
            raise ValueError(
                f"{path} is not an .npz archive; give one with {', '.join(keys)}, a folder of "
                "class folders of images, or one of IDX files named like train-images-idx3-ubyte"
            )
        with _decoding(str(path)):
            archive = zipfile.ZipFile(file)
        exact = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
        members = {name.lower(): info for name, info in exact.items()} | exact
        members = {key: members[old] for key, old in _MEDMNIST.items() if old in members} | members
        if missing := [key for key in keys if key not in members]:
            contents = ", ".join(map(repr, list(exact)[:8])) or "nothing"
            message = f"{path} lacks {', '.join(missing)}; it holds {contents}"
            if path.suffix.lower() == ".zip":
                message += ". Unpack an archive of images, and give its folder"
            raise ValueError(message)
        return [_member(f"{key} in {path}", archive, members[key]) for key in keys]


def read_arrays(path: str) -> dict[str, NDArray[Any]]:
    """Return all the arrays of an ``.npz`` file by name, or that of an ``.npy`` file as ``""``."""
    with open(expanded(path), "rb") as file:
        if file.peek().startswith(npy.MAGIC_PREFIX):
            return {"": _array(path, file, os.fstat(file.fileno()).st_size)}
        if not file.peek().startswith(b"PK"):
            raise ValueError(f"{path} is no .npy or .npz file")
        with _decoding(path):
            archive = zipfile.ZipFile(file)
        members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
        return {key: _member(f"{key} in {path}", archive, info) for key, info in members.items()}


def _member(source: str, archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> NDArray[Any]:
    with _decoding(source, keep=ValueError), archive.open(info) as stream:
        return _array(source, stream, info.file_size)


def _array(source: str, stream: Stream, size: int) -> NDArray[Any]:
    with _decoding(source):
        head = io.BytesIO(stream.read(_MAX_HEADER))
        short = npy.read_magic(head) == (1, 0)
        read_header = npy.read_array_header_1_0 if short else npy.read_array_header_2_0
        shape, fortran, dtype = read_header(head)
    if dtype.kind not in "biuf":
        raise ValueError(f"{source} has type {dtype}, but must be a regular array of real numbers")
    stream.seek(0)
    stream.read(head.tell())
    array = read_array(source, stream, shape[::-1] if fortran else shape, dtype, size - head.tell())
    return array.T if fortran else array


@contextmanager
def _decoding(source: str, keep: type[Exception] = MemoryError) -> Iterator[None]:
    """Name ``source`` in whichever of a dozen exceptions zipfile and NumPy raise for bad bytes."""
    try:
        yield
    except (keep, MemoryError):
        raise
    except Exception as error:
        reason = str(error)[:200] or "its data ends too early"
        raise ValueError(f"{source} is cut off or damaged: {reason}") from None
