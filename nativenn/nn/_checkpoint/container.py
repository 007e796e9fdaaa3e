"""The safetensors container, read and written a piece at a time.

The `safetensors` package maps a file, which kills the process if that is overwritten meanwhile. It
also holds a whole file in memory, aborts where that fails, and gives NumPy no bfloat16.
"""

import json
import math
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import Shape, shape_of
from nativenn._files import Path, expanded

PIECE = 2**18  # bytes, which stay in the L2 cache between a copy and a checksum
TYPES = {f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "fiu" for size in (1, 2, 4, 8)}
TYPES |= {"BOOL": "?", "BF16": "<u2"}
del TYPES["F8"]

_MAX_HEADER = 100_000_000  # the format's own limit
_METADATA = "__metadata__"
_OVERWRITTEN = "it was truncated or overwritten while it was being read"


class Entry(NamedTuple):
    """A tensor's type, as the format names it, its shape, and where its bytes lie in the file."""

    kind: str
    shape: Shape
    start: int
    end: int


class Container:
    """An open file whose header agrees with its size."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, size = file, os.fstat(file.fileno()).st_size
        start = 8 + int.from_bytes(file.read(8), "little")
        try:
            if start > min(size, _MAX_HEADER):
                raise ValueError("it has no whole header")
            header = dict(json.loads(file.read(start - 8)))
            self.metadata: dict[str, str] = dict(header.pop(_METADATA, None) or {})
            self.entries = {name: _entry(name, given, start) for name, given in header.items()}
            for begin, end in sorted(entry[2:] for entry in self.entries.values()):
                start = end if begin == start else -1
            if start != size or not all(type(text) is str for text in self.metadata.values()):
                raise ValueError("its header does not describe its contents")
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            cause = error if type(error) is ValueError else "its header is not valid"
            raise ValueError(
                f"it is truncated, damaged or not a safetensors file: {cause}"
            ) from None

    def pieces(self, name: str) -> Iterator[memoryview]:
        """Yield a tensor's bytes. Each piece is overwritten by the next."""
        _, _, start, end = self.entries[name]
        room = memoryview(bytearray(min(PIECE, end - start)))
        for at in range(start, end, PIECE):
            yield self._read(room[: end - at], at)

    def array(self, name: str) -> NDArray[Any]:
        """Read a tensor. One of bfloat16 comes as float32."""
        kind, shape, start, end = self.entries[name]
        if kind not in TYPES:
            raise ValueError(f"tensor {name!r} has type {kind[:20]}, which NumPy cannot hold")
        raw = np.empty(end - start, np.uint8)
        self._read(raw.data, start)
        array = raw.view(TYPES[kind])
        return ((array.astype("u4") << 16).view("f4") if kind == "BF16" else array).reshape(shape)

    def _read(self, room: memoryview, at: int) -> memoryview:
        self._file.seek(at)
        if self._file.readinto(room) != len(room):  # type: ignore[attr-defined]
            raise ValueError(_OVERWRITTEN)
        return room


def _entry(name: str, given: Any, offset: int) -> Entry:
    kind, (start, end) = str(given["dtype"]), given["data_offsets"]
    shape = shape_of(f"tensor {name[:60]!r}", "its shape", list(given["shape"]))
    size = math.prod(shape) * np.dtype(TYPES[kind]).itemsize if kind in TYPES else end - start
    if not (type(start) is type(end) is int and start >= 0 and end - start == size >= 0):
        raise ValueError(f"tensor {name[:60]!r} has shape {shape}, but not that many bytes")
    return Entry(kind, shape, offset + start, offset + end)


@contextmanager
def opened(path: Path) -> Iterator[Container]:
    """Open a file. Whatever is wrong with its contents becomes a `ValueError` that names it."""
    path = expanded(path)
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise ValueError(f"cannot load {path!r}: it is not a regular file")
    try:
        with open(path, "rb") as file:
            before = os.fstat(file.fileno())
            yield Container(file)
            after = os.fstat(file.fileno())
            if (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
                raise ValueError(_OVERWRITTEN)
    except KeyError as error:
        raise ValueError(f"cannot load {path!r}: its description lacks {error}") from error
    except RecursionError:
        raise ValueError(f"cannot load {path!r}: its description is nested too deeply") from None
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"cannot load {path!r}: {error}") from error


def lay_out(tensors: Mapping[str, NDArray[Any]]) -> dict[str, Entry]:
    """Place tensors one after another, counting from 0. The widest come first, and stay aligned."""
    entries, at = {}, 0
    for name in sorted(tensors, key=lambda name: (-tensors[name].itemsize, name)):
        array = tensors[name]
        kind = f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        entries[name] = Entry(kind, array.shape, at, at := at + array.nbytes)
    return entries


def header(entries: Mapping[str, Entry], metadata: Mapping[str, str], length: int = 0) -> bytes:
    """Return all that precedes the tensors, padded to at least ``length`` bytes."""
    described = {
        name: {"dtype": kind, "shape": shape, "data_offsets": span}
        for name, (kind, shape, *span) in entries.items()
    }
    text = json.dumps({_METADATA: metadata, **described}, separators=(",", ":")).encode()
    if len(text) > _MAX_HEADER - 16:
        raise ValueError(f"save: the tensors' names and shapes take over {_MAX_HEADER:,} bytes")
    text = text.ljust(max(len(text) + -len(text) % 8, length - 8))
    return len(text).to_bytes(8, "little") + text
