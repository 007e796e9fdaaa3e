"""The checkpoint file: safetensors, with a JSON description under one metadata key."""

import json
import warnings
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import Shape, describe
from nativenn._files import Path, expanded, replacing
from nativenn._graph.lower import can_cut
from nativenn.nn._checkpoint.container import PIECE, TYPES, Container, header, lay_out, opened
from nativenn.nn._names import mismatch

VERSION = 2
KEY = "nativenn"
MAX_DESCRIPTION = 2**24
_KINDS = ("F32", "F64", "I64")


def write(
    path: Path,
    version: int,
    sections: dict[str, Any],
    tensors: dict[str, NDArray[Any]],
    metadata: Mapping[str, Any] | None,
) -> None:
    """Replace ``path`` by a checkpoint, or leave it as it is."""
    if not (metadata is None or isinstance(metadata, Mapping)):
        raise TypeError(f"save: metadata must be a dict, not {describe(metadata)}")
    if expanded(path).lower().endswith(".onnx"):
        message = (
            f"save: {expanded(path)!r} will be a checkpoint; for ONNX, use nativenn.onnx.export"
        )
        warnings.warn(message, stacklevel=4)
    description = {"version": version, **sections, "metadata": dict(metadata or {})}
    try:
        description = json.loads(json.dumps(description, default=_json_value))
    except RecursionError:
        raise ValueError("save: metadata is nested too deeply") from None
    longest = json.dumps(description | {"crc32": 2**32 - 1})
    if len(longest) > MAX_DESCRIPTION:
        raise ValueError(
            f"save: the architecture, history and metadata take {len(longest):,} characters, "
            f"but at most {MAX_DESCRIPTION:,} fit"
        )
    entries, crc = lay_out(tensors), _checksum(description)
    start = len(header(entries, {KEY: longest}))
    with replacing(path) as file:
        for name in sorted(tensors):
            file.seek(start + entries[name].start)
            values = np.ascontiguousarray(tensors[name], TYPES[entries[name].kind])
            contents = values.reshape(-1).view(np.uint8)
            for at in range(0, contents.size, PIECE):
                # Both read one copy, since another thread may be training.
                file.write(piece := contents[at : at + PIECE].tobytes())
                crc = zlib.crc32(piece, crc)
        file.seek(0)
        file.write(header(entries, {KEY: json.dumps(description | {"crc32": crc})}, start))


def _json_value(value: object) -> object:
    if isinstance(value, (np.generic, np.ndarray)):
        return value.tolist()
    raise TypeError(f"save: metadata and history must hold JSON values, not {describe(value)}")


def _checksum(description: dict[str, Any]) -> int:
    """Start it. The tensors' bytes follow, in the order of their names."""
    return zlib.crc32(json.dumps({k: v for k, v in description.items() if k != "crc32"}).encode())


class Checkpoint:
    """An open file of a version that we read. Its contents are still to be distrusted."""

    def __init__(self, file: Container) -> None:
        self._file, self._entries, text = file, file.entries, file.metadata.get(KEY)
        self.names: list[str] = sorted(self._entries)
        if text is None:
            raise ValueError(
                "it is a safetensors file, but not a nativenn checkpoint; for plain weights, use "
                "model.load_state_dict(path)"
            )
        if len(text) > MAX_DESCRIPTION:
            raise ValueError(f"its description is longer than {MAX_DESCRIPTION:,} characters")
        try:
            self._description = json.loads(text)
        except ValueError as error:
            raise ValueError(f"its description is not valid JSON: {error}") from error
        if not isinstance(self._description, dict):
            raise ValueError("its description is not a JSON object")
        self._expected = set[str]()
        self._crc, self._unsummed = _checksum(self._description), self.names[::-1]
        self.version = version = self._description["version"]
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
            kind, stored, *_ = self._entries[name]
            if stored != shape or kind not in _KINDS or dtype.kind not in TYPES[kind]:
                raise ValueError(
                    f"its architecture disagrees with its tensors: {name!r} is {kind} of shape "
                    f"{stored}, but should be {dtype} of shape {shape}"
                )

    def tensor(self, name: str) -> NDArray[Any]:
        """Read a tensor."""
        if (entry := self._entries.get(name)) is None:
            raise ValueError(f"it has no tensor {name!r}")
        if entry.kind not in _KINDS:
            raise ValueError(f"tensor {name!r} has type {entry.kind}, which checkpoints do not use")
        return self._file.array(name)

    def load(self, backend: Any, name: str, dst: Any) -> None:
        """Read an expected tensor into a backend's. In the order of names, that is one pass."""
        if not can_cut(backend, dst):
            backend.load(dst, self.tensor(name))
            return
        flat, at = dst.reshape((-1,)), 0
        for piece in self._pieces(name):
            values = np.frombuffer(piece, TYPES[self._entries[name].kind])
            backend.load(flat[at : (at := at + values.size)], values)

    def _pieces(self, name: str) -> Iterator[memoryview]:
        """Yield a tensor's bytes, and bring the checksum up to its end if it is not there yet."""
        while self._unsummed and self._unsummed[-1] <= name:
            following = self._unsummed.pop()
            for piece in self._file.pieces(following):
                self._crc = zlib.crc32(piece, self._crc)
                if following == name:
                    yield piece
            if following == name:
                return
        yield from self._file.pieces(name)

    def verify(self) -> None:
        """Refuse a file that has changed since it was written."""
        for _ in self._pieces(self.names[-1]) if self._unsummed else ():
            pass
        if self._crc != self._description["crc32"]:
            raise ValueError("it is damaged: its checksum does not match its contents")


@contextmanager
def read(path: Path) -> Iterator[Checkpoint]:
    """Open a checkpoint. Its checksum comes last, since other faults have clearer messages."""
    with opened(path) as file:
        yield (checkpoint := Checkpoint(file))
        checkpoint.verify()


def read_weights(path: Path) -> dict[str, NDArray[Any]]:
    """Return the tensors of a plain safetensors file, or the model's in a checkpoint."""
    with opened(path) as file:
        if KEY in file.metadata:
            Checkpoint(file).verify()
        others = ("optimizer/", "gathered/", "best/", "loss/", "argument/") * (KEY in file.metadata)
        return {name: file.array(name) for name in file.entries if not name.startswith(others)}


def read_metadata(path: Path) -> dict[str, Any]:
    """Return the ``metadata`` that a checkpoint was saved with, or ``{}``."""
    with read(path) as file:
        return file.section("metadata")
