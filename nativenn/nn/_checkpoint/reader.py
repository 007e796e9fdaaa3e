"""Reading a safetensors file that may be damaged, or be overwritten meanwhile.

The `safetensors` package writes our files, but its reader cannot keep a load's promises. Even with
``backend="pread"`` it maps the file to parse the header, so a file that is cut at that moment kills
the process. It also reads a whole tensor for any slice of it, which is a second copy in memory.
"""

import json
import math
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import Shape, shape_of
from nativenn._files import Path, expanded

# The NumPy type that each of the format's real types is read as.
DTYPES = {
    "F16": "<f2",
    "F32": "<f4",
    "F64": "<f8",
    "BF16": "<u2",
    "BOOL": "?",
    **{f"I{8 * size}": f"<i{size}" for size in (1, 2, 4, 8)},
    **{f"U{8 * size}": f"<u{size}" for size in (1, 2, 4, 8)},
}

_PIECE = 2**18  # bytes, which stay in the L2 cache between a checksum and a copy
_MAX_HEADER = 100_000_000  # the format's own limit
_OVERWRITTEN = "it was truncated or overwritten while it was being read"


class Entry(NamedTuple):
    """A tensor's type, as the format names it, its shape, and where its bytes lie in the file."""

    kind: str
    shape: Shape
    start: int
    end: int


class TensorFile:
    """An open safetensors file whose header agrees with its size."""

    def __init__(self, file: BufferedReader) -> None:
        self._file = file
        try:
            self.metadata, self.entries = _read_header(file)
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            cause = error if type(error) is ValueError else "its header is not valid"
            raise ValueError(
                f"it is truncated, damaged or not a safetensors file: {cause}"
            ) from None

    def pieces(self, name: str) -> Iterator[memoryview]:
        """Yield a tensor's bytes. Each piece is overwritten by the next."""
        _, _, start, end = self.entries[name]
        buffer = memoryview(bytearray(min(_PIECE, end - start)))
        for offset in range(start, end, _PIECE):
            piece = buffer[: end - offset]
            self._read_into(piece, offset)
            yield piece

    def array(self, name: str) -> NDArray[Any]:
        """Read a tensor of one of `DTYPES`. One of bfloat16 comes as its bits."""
        kind, shape, start, end = self.entries[name]
        raw = np.empty(end - start, np.uint8)
        self._read_into(raw.data, start)
        return raw.view(DTYPES[kind]).reshape(shape)

    def _read_into(self, buffer: memoryview, offset: int) -> None:
        self._file.seek(offset)
        if self._file.readinto(buffer) != len(buffer):
            raise ValueError(_OVERWRITTEN)


def _read_header(file: BufferedReader) -> tuple[dict[str, str], dict[str, Entry]]:
    size = os.fstat(file.fileno()).st_size
    length = int.from_bytes(file.read(8), "little")
    if 8 + length > min(size, _MAX_HEADER):
        raise ValueError("it has no whole header")
    header = dict(json.loads(file.read(length)))
    metadata = dict(header.pop("__metadata__", None) or {})
    if not all(type(text) is str for text in metadata.values()):
        raise ValueError("its metadata is not text")
    entries = {name: _entry(name, fields, 8 + length) for name, fields in header.items()}
    # Each tensor starts where the one before it ends, and the last one ends with the file.
    starts = sorted(entry.start for entry in entries.values())
    ends = sorted(entry.end for entry in entries.values())
    if [*starts, size] != [8 + length, *ends]:
        raise ValueError("its header does not describe its contents")
    return metadata, entries


def _entry(name: str, fields: dict[str, Any], offset: int) -> Entry:
    kind = str(fields["dtype"])
    start, end = fields["data_offsets"]
    shape = shape_of(f"tensor {name[:60]!r}", "its shape", list(fields["shape"]))
    size = math.prod(shape) * np.dtype(DTYPES[kind]).itemsize if kind in DTYPES else end - start
    if not (type(start) is type(end) is int and start >= 0 and end - start == size >= 0):
        raise ValueError(f"tensor {name[:60]!r} has shape {shape}, but not that many bytes")
    return Entry(kind, shape, offset + start, offset + end)


@contextmanager
def opened(path: Path) -> Iterator[TensorFile]:
    """Open a file. Whatever is wrong with its contents becomes a `ValueError` that names it."""
    path = expanded(path)
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise ValueError(f"cannot load {path!r}: it is not a regular file")
    try:
        with open(path, "rb") as file:
            before = os.fstat(file.fileno())
            yield TensorFile(file)
            after = os.fstat(file.fileno())
            if (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
                raise ValueError(_OVERWRITTEN)
    except KeyError as error:
        raise ValueError(f"cannot load {path!r}: its description lacks {error}") from error
    except RecursionError:
        raise ValueError(f"cannot load {path!r}: its description is nested too deeply") from None
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"cannot load {path!r}: {error}") from error
