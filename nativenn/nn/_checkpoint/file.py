"""The checkpoint file: safetensors, with a JSON description under one metadata key."""

import json
import mmap
import os
import stat
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import Shape, describe
from nativenn._files import Path, replace
from nativenn.nn._names import mismatch

VERSION = 2
KEY = "nativenn"
MAX_DESCRIPTION = 2**24
_PIECE = 2**22  # bytes that are checked at a time
_TYPES = {"F32": "<f4", "F64": "<f8", "I64": "<i8"}


def write(
    path: Path,
    version: int,
    sections: dict[str, Any],
    tensors: dict[str, NDArray[Any]],
    metadata: Mapping[str, Any] | None,
) -> None:
    """Replace ``path`` by a checkpoint, or leave it as it is."""
    from safetensors.numpy import save

    if not (metadata is None or isinstance(metadata, Mapping)):
        raise TypeError(f"save: metadata must be a dict, not {describe(metadata)}")
    # The library saves memory order, which would scramble an array that is not in C order.
    tensors = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    description = {"version": version, **sections, "metadata": dict(metadata or {})}
    try:
        description = json.loads(json.dumps(description, default=_json_value))
    except RecursionError:
        raise ValueError("save: metadata is nested too deeply") from None
    description["crc32"] = _checksum(description, map(tensors.get, sorted(tensors)))
    text = json.dumps(description)
    if len(text) > MAX_DESCRIPTION:
        raise ValueError(
            f"save: the architecture, history and metadata take {len(text):,} characters, "
            f"but at most {MAX_DESCRIPTION:,} fit"
        )
    replace(path, save(tensors, {KEY: text}))


def _json_value(value: object) -> object:
    if isinstance(value, (np.generic, np.ndarray)):
        return value.tolist()
    raise TypeError(f"save: metadata and history must hold JSON values, not {describe(value)}")


def _checksum(description: dict[str, Any], contents: Iterable[Any]) -> int:
    """``contents`` has the tensors' bytes, in the order of their names."""
    crc = zlib.crc32(json.dumps(description).encode())
    for piece in contents:
        crc = zlib.crc32(piece, crc)
    return crc


class Checkpoint:
    """An open file of a version that we read. Its contents are still to be distrusted."""

    def __init__(self, file: BinaryIO) -> None:
        size = int.from_bytes(file.read(8), "little")
        self._file, self._start, self._entries = file, 8 + size, json.loads(file.read(size))
        text = (self._entries.pop("__metadata__", None) or {}).get(KEY)
        self.names: list[str] = sorted(self._entries)
        if text is None:
            raise ValueError(
                "it is a safetensors file, but not a nativenn checkpoint; for plain weights, use "
                "model.load_state_dict(safetensors.numpy.load_file(path))"
            )
        if len(text) > MAX_DESCRIPTION:
            raise ValueError(f"its description is longer than {MAX_DESCRIPTION:,} characters")
        try:
            self._description = json.loads(text)
        except ValueError as error:
            raise ValueError(f"its description is not valid JSON: {error}") from error
        if not isinstance(self._description, dict):
            raise ValueError("its description is not a JSON object")
        self._verified, self._expected = False, set[str]()
        version = self._description["version"]
        if type(version) is not int or version < 1:
            raise ValueError(f"its format version, {str(version)[:20]}, is not valid")
        if version > VERSION:
            raise ValueError(
                f"it has format version {version}, which is newer than the version {VERSION} "
                "that this release reads; upgrade nativenn"
            )

    def has(self, section: str) -> bool:
        """Say whether the description has a section."""
        return section in self._description

    def section(self, name: str) -> dict[str, Any]:
        """Return a section of the description."""
        section = self._description[name]
        if not isinstance(section, dict):
            raise ValueError(f"its {name!r} section is not a JSON object")
        return section

    def expect(self, group: str, wanted: dict[str, tuple[Shape, np.dtype[Any]]]) -> None:
        """Require exactly these tensors among those named ``group/...``; ``""`` is the model's."""
        # The names of an imported graph's tensors may hold a slash too.
        left = set(self.names) - self._expected
        found = {name for name in left if name in wanted or group == name[: max(name.find("/"), 0)]}
        self._expected |= found
        problem = mismatch(sorted(wanted.keys() - found), sorted(found - wanted.keys()))
        if problem:
            raise ValueError(f"its description disagrees with its tensors: {problem}")
        for name, (shape, dtype) in wanted.items():
            kind, stored = self._entries[name]["dtype"], tuple(self._entries[name]["shape"])
            if stored != shape or dtype.kind not in _TYPES.get(kind, ""):
                raise ValueError(
                    f"its architecture disagrees with its tensors: {name!r} is {kind} of shape "
                    f"{stored}, but should be {dtype} of shape {shape}"
                )

    def tensor(self, name: str) -> NDArray[Any]:
        """Read a tensor."""
        return self.view(name).copy()

    def view(self, name: str) -> NDArray[Any]:
        """Return a tensor to read at once. It keeps the file mapped, and its pages in memory."""
        if (entry := self._entries.get(name)) is None:
            raise ValueError(f"it has no tensor {name!r}")
        if (kind := entry["dtype"]) not in _TYPES:
            raise ValueError(f"tensor {name!r} has type {kind}, which checkpoints do not use")
        contents = self._mapped(*entry["data_offsets"])
        return np.frombuffer(contents, _TYPES[kind]).reshape(entry["shape"])

    def _mapped(self, start: int, end: int) -> memoryview:
        whole = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        return memoryview(whole)[self._start + start : self._start + end]

    def _pieces(self) -> Iterator[memoryview]:
        for name in self.names:
            start, end = self._entries[name]["data_offsets"]
            for at in range(start, end, _PIECE):
                yield self._mapped(at, min(at + _PIECE, end))

    def verify(self) -> None:
        """Refuse a file that has changed since it was written."""
        description = dict(self._description)
        crc = description.pop("crc32")
        if not self._verified and crc != _checksum(description, self._pieces()):
            raise ValueError("it is damaged: its checksum does not match its contents")
        self._verified = True


@contextmanager
def read(path: Path) -> Iterator[Checkpoint]:
    """Open a checkpoint. Whatever is wrong with its contents becomes a `ValueError`.

    The checksum is tested last, since any other fault has a more telling message.
    """
    from safetensors import SafetensorError, safe_open

    path = os.fspath(path)
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise ValueError(f"cannot load {path!r}: it is not a regular file")
    try:
        # The library checks the header. It would copy each tensor, and keep the whole file mapped.
        with open(path, "rb") as file, safe_open(path, framework="np"):
            checkpoint = Checkpoint(file)
            yield checkpoint
            checkpoint.verify()
    except SafetensorError as error:
        raise ValueError(
            f"cannot load {path!r}: it is truncated, damaged or not a safetensors file ({error})"
        ) from error
    except KeyError as error:
        raise ValueError(f"cannot load {path!r}: its description lacks {error}") from error
    except RecursionError:
        raise ValueError(f"cannot load {path!r}: its description is nested too deeply") from None
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"cannot load {path!r}: {error}") from error


def read_metadata(path: Path) -> dict[str, Any]:
    """Return the ``metadata`` that a checkpoint was saved with, or ``{}``."""
    with read(path) as file:
        return file.section("metadata")
