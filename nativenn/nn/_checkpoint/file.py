"""The checkpoint file: safetensors, with a JSON description under one metadata key."""

import json
import math
import os
import re
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import Shape, describe
from nativenn._files import Path, expanded, replacing_by_name
from nativenn._graph.lower import can_cut
from nativenn.nn._checkpoint.quantized import (
    HalfTensor,
    StoredWeight,
    read_encodings,
    scales_name,
    stored_tensors,
)
from nativenn.nn._checkpoint.reader import DTYPES, TensorFile, opened
from nativenn.nn._names import mismatch
from nativenn.ops._quantized import Encoding

VERSION = 3
# A model without quantized weights or adapters needs no more, and opens in earlier releases too.
_PLAIN_VERSION = 2
KEY = "nativenn"
MAX_DESCRIPTION = 2**24
_KINDS = ("F32", "F64", "I64")
_HALVES = {"F16": "float16", "BF16": "bfloat16"}
# The tensors in these groups belong to a trainer or a module's arguments, not to the state dict.
_OTHER_GROUPS = ("optimizer/", "gathered/", "best/", "loss/", "argument/")
_WIDEST_CHECKSUM = str(2**32 - 1)


def save(
    path: Path,
    sections: dict[str, Any],
    tensors: dict[str, NDArray[Any]],
    metadata: Mapping[str, Any] | None,
    read_quantized: Callable[[str], StoredWeight],
) -> None:
    """Replace ``path`` by a checkpoint, or leave it as it is.

    ``read_quantized`` gives each weight that the model's section lists as quantized.
    """
    if not (metadata is None or isinstance(metadata, Mapping)):
        raise TypeError(f"save: metadata must be a dict, not {describe(metadata)}")
    if expanded(path).lower().endswith(".onnx"):
        message = (
            f"save: {expanded(path)!r} will be a checkpoint; for ONNX, use nativenn.onnx.export"
        )
        warnings.warn(message, stacklevel=4)
    encodings = read_encodings(sections["model"].get("quantized", {}))
    version = VERSION if encodings or "adapters" in sections["model"] else _PLAIN_VERSION
    description = {"version": version, **sections, "metadata": dict(metadata or {})}
    try:
        description = json.loads(json.dumps(description, default=_json_value))
    except RecursionError:
        raise ValueError("save: metadata is nested too deeply") from None
    text = json.dumps(description | {"crc32": int(_WIDEST_CHECKSUM)})
    if len(text) > MAX_DESCRIPTION:
        raise ValueError(
            f"save: the architecture, history and metadata take {len(text):,} characters, "
            f"but at most {MAX_DESCRIPTION:,} fit"
        )
    with replacing_by_name(path) as new:
        _save_file(new, tensors | _placeholders(encodings), {KEY: text})
        if encodings:
            _fill_in_quantized(new, encodings, read_quantized)
        _fill_in_checksum(new)


def _placeholders(encodings: Mapping[str, Encoding]) -> dict[str, NDArray[Any]]:
    """Return zeros for the quantized tensors. Those must be unpacked, which is done one by one."""
    specs = [spec for item in encodings.items() for spec in stored_tensors(*item).items()]
    sizes = [math.prod(shape) * dtype.itemsize for _, (shape, dtype) in specs]
    zeros = np.zeros(max(sizes, default=0), np.uint8)
    return {name: np.ndarray(shape, dtype, zeros) for name, (shape, dtype) in specs}


def _fill_in_quantized(
    path: str, names: Iterable[str], read_quantized: Callable[[str], StoredWeight]
) -> None:
    with opened(path) as written:
        entries = written.entries
    with open(path, "r+b") as file:
        for name in names:
            weight = read_quantized(name)
            for key, array in (name, weight.values), (scales_name(name), weight.scales):
                if array is not None:
                    file.seek(entries[key].start)
                    file.write(np.ascontiguousarray(array).data)


def _save_file(path: str, tensors: dict[str, NDArray[Any]], metadata: dict[str, str]) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    try:
        save_file({name: np.asarray(t, order="C") for name, t in tensors.items()}, path, metadata)
    except SafetensorError as error:
        # The package gives the system's error, such as a full disk, only as text.
        system_error = re.search(r"\(os error (\d+)\)", str(error))
        if system_error is None:
            raise ValueError(f"save: {error}") from error
        code = int(system_error[1])
        raise OSError(code, os.strerror(code)) from error


def _fill_in_checksum(path: str) -> None:
    """Replace the placeholder that ends a new file's description by the checksum.

    The sum is taken of the file, since another thread may be training the tensors in memory.
    """
    with opened(path) as written:
        checksum = Checkpoint(written).checksum()
    with open(path, "r+b") as file:
        header = file.read(int.from_bytes(file.read(8), "little"))
        # A quote can follow the brace only where the description, a JSON string, ends.
        file.seek(8 + header.index(_WIDEST_CHECKSUM.encode() + b'}"'))
        file.write(str(checksum).rjust(len(_WIDEST_CHECKSUM)).encode())


def _json_value(value: object) -> object:
    if isinstance(value, (np.generic, np.ndarray)):
        return value.tolist()
    raise TypeError(f"save: metadata and history must hold JSON values, not {describe(value)}")


class Checkpoint:
    """An open file of a version that we read. Its contents are still to be distrusted."""

    def __init__(self, file: TensorFile) -> None:
        self._file, self._entries = file, file.entries
        self.names: list[str] = sorted(self._entries)
        text = file.metadata.get(KEY)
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
        # The checksum covers the description, and then the tensors in the order of their names.
        summed = {key: value for key, value in self._description.items() if key != "crc32"}
        self._crc = zlib.crc32(json.dumps(summed).encode())
        self._unsummed = self.names[::-1]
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

    def encodings(self) -> dict[str, Encoding]:
        """Return those of the model's quantized weights, whose tensors are required to fit."""
        encodings = read_encodings(self.section("model").get("quantized", {}))
        for item in encodings.items():
            for name, (shape, dtype) in stored_tensors(*item).items():
                entry = self._entries.get(name)
                kind = f"{dtype.kind.upper()}{8 * dtype.itemsize}"
                if entry is None or (entry.kind, entry.shape) != (kind, shape):
                    raise ValueError(
                        f"its description disagrees with its tensors: {name!r} should be {kind} of "
                        f"shape {shape}"
                    )
                self._expected.add(name)
        return encodings

    def quantized(self, name: str, encoding: Encoding) -> StoredWeight:
        """Read a weight that `encodings` has listed."""
        return StoredWeight(encoding, *map(self._file.array, stored_tensors(name, encoding)))

    def expect(self, group: str, wanted: dict[str, tuple[Shape, np.dtype[Any]]]) -> None:
        """Require exactly these tensors among those named ``group/...``; ``""`` is the model's."""
        # The names of an imported graph's tensors may hold a slash too.
        left = set(self.names) - self._expected
        found = {name for name in left if name in wanted or _group_of(name) == group}
        self._expected |= found
        problem = mismatch(sorted(wanted.keys() - found), sorted(found - wanted.keys()))
        if problem:
            raise ValueError(f"its description disagrees with its tensors: {problem}")
        for name, (shape, dtype) in wanted.items():
            kind, stored, *_ = self._entries[name]
            if stored != shape or kind not in _KINDS or dtype.kind not in DTYPES[kind]:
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
        flat, start = dst.reshape((-1,)), 0
        for piece in self._pieces(name):
            values = np.frombuffer(piece, DTYPES[self._entries[name].kind])
            backend.load(flat[start : start + values.size], values)
            start += values.size

    def _pieces(self, name: str) -> Iterator[memoryview]:
        """Yield a tensor's bytes, and bring the checksum up to its end if it is not there yet."""
        while self._unsummed and self._unsummed[-1] < name:
            self._sum_next_tensor()
        is_next = self._unsummed[-1:] == [name]
        if is_next:
            self._unsummed.pop()
        for piece in self._file.pieces(name):
            if is_next:
                self._crc = zlib.crc32(piece, self._crc)
            yield piece

    def _sum_next_tensor(self) -> None:
        for piece in self._file.pieces(self._unsummed.pop()):
            self._crc = zlib.crc32(piece, self._crc)

    def checksum(self) -> int:
        """Return the checksum of what the file holds."""
        while self._unsummed:
            self._sum_next_tensor()
        return self._crc

    def verify(self) -> None:
        """Refuse a file that has changed since it was written."""
        if self.checksum() != self._description["crc32"]:
            raise ValueError("it is damaged: its checksum does not match its contents")


def _group_of(name: str) -> str:
    group, slash, _ = name.partition("/")
    return group if slash else ""


@contextmanager
def read(path: Path) -> Iterator[Checkpoint]:
    """Open a checkpoint. Its checksum comes last, since other faults have clearer messages."""
    with opened(path) as file:
        checkpoint = Checkpoint(file)
        yield checkpoint
        checkpoint.verify()


@dataclass
class UnreadableTensor:
    """Stands for a tensor of a type that no model takes. It is an error only if it is used."""

    name: str
    kind: str
    shape: Shape

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise ValueError(
            f"tensor {self.name!r} has type {self.kind[:20]}, but only {', '.join(DTYPES)} can be "
            "loaded"
        )


def read_weights(path: Path) -> dict[str, Any]:
    """Return the tensors of a plain safetensors file, or the model's in a checkpoint."""
    with opened(path) as file:
        names = list(file.entries)
        quantized = {}
        if KEY in file.metadata:
            checkpoint = Checkpoint(file)
            checkpoint.verify()
            encodings = checkpoint.encodings()
            quantized = {name: checkpoint.quantized(name, encodings[name]) for name in encodings}
            scales = set(map(scales_name, encodings))
            names = [n for n in names if not n.startswith(_OTHER_GROUPS) and n not in scales]
        return {name: quantized.get(name) or read_weight(file, name) for name in names}


def read_weight(file: TensorFile, name: str) -> NDArray[Any] | HalfTensor | UnreadableTensor:
    """Read one tensor of a plain safetensors file. One of 16 bits is not widened."""
    kind, shape, _, _ = file.entries[name]
    if kind in _HALVES:
        return HalfTensor(_HALVES[kind], file.array(name).view(np.uint16))
    return file.array(name) if kind in DTYPES else UnreadableTensor(name, kind, shape)


def read_metadata(path: Path) -> dict[str, Any]:
    """Return the ``metadata`` that a checkpoint was saved with, or ``{}``."""
    with read(path) as file:
        return file.section("metadata")
