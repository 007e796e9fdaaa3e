"""Opening an ONNX file, or a checkpoint that was converted from one."""

import importlib
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from nativenn import nn
from nativenn._arguments import describe
from nativenn._dispatch.registry import get_backend
from nativenn._files import Path, expanded
from nativenn._graph.tensor import Spec
from nativenn._graph.trace import tracing
from nativenn.nn._checkpoint.quantized import StoredWeight
from nativenn.nn._names import listed
from nativenn.onnx._description import Description, ValueInfo, widened
from nativenn.onnx._errors import InvalidGraph, InvalidProtobuf, UnsupportedModel
from nativenn.onnx._inputs import trial_shape
from nativenn.onnx._interpreter import Program
from nativenn.onnx._module import OnnxGraph

MAX_FILE = 2**31 - 1  # bytes, which is protobuf's limit
_TRIAL_LENGTHS = (32, 64, 224, 448, 256, 512, 2, 1)


def load(path: Path, *, backend: Any = "native", outputs: Sequence[str] | None = None) -> nn.Model:
    """Return the model in an ONNX file, to predict with, train, freeze and save.

    ``outputs`` cuts the graph at any of its named values. One output comes as an array, and several
    as a dict. Weights are parameters under their own names.
    """
    model = model_in(path, get_backend(backend), outputs)
    _require_tensors(path, model.layers._graph.description)
    return model


def load_module(path: Path, *, outputs: Sequence[str] | None = None) -> nn.Module:
    """As `load`, but return a module whose parameters start at the file's values."""
    if not is_checkpoint(path):
        description, values = _read(path, outputs)
        _require_tensors(path, description)
        return OnnxGraph.of(description, {name: np.asarray(t).copy() for name, t in values.items()})
    model = model_in(path, get_backend("numpy"), outputs)
    return OnnxGraph.of(model.layers._graph.description, model._store.arrays())


def _require_tensors(path: Path, description: Description) -> None:
    if description.containers:
        raise UnsupportedModel(
            f"cannot load {os.fspath(path)!r}: a model takes and gives tensors, but it has a "
            f"sequence or an optional as {listed(description.containers)}; run it with "
            "InferenceSession"
        )


def model_in(source: Path | bytes, backend: Any, outputs: Sequence[str] | None = None) -> nn.Model:
    """Return the model of an ONNX file, of its contents, or of a converted checkpoint."""
    if not isinstance(source, bytes) and is_checkpoint(source):
        model = nn.load(source, backend=backend)
        if type(model.layers) is not OnnxGraph or not model._inputs.declared:
            raise ValueError(
                f"cannot load {os.fspath(source)!r}: this checkpoint was not converted from an "
                "ONNX file; open it with nn.load"
            )
        if outputs is not None:
            raise ValueError("load: outputs cuts an ONNX file, and not a converted checkpoint")
        return model
    return model_of(*_read(source, outputs), backend)


def model_of(description: Description, values: dict[str, Any], backend: Any) -> nn.Model:
    """Return the model of a graph, with copies of these weights and statistics."""
    module = OnnxGraph.of(description, None)
    model = nn.Model.__new__(nn.Model)
    model._build(module, None, backend, module._graph.dtype, 0, True)
    model._restore(
        {"passes": 0, "frozen": ()},
        lambda backend, name, tensor: backend.load(tensor, values[name]),
        {name: t.encoding for name, t in values.items() if isinstance(t, StoredWeight)},
        values.__getitem__,
    )
    return model


def referenced_files(path: Path) -> list[str]:
    """Return the real path of every file that a tensor in an ONNX file names, existing or not."""
    if is_checkpoint(path):
        return []
    path = expanded(path)
    with _naming_the_file(path):
        model, _ = needing_onnx("_parsing").parsed(_contents(path))
    found: list[str] = needing_onnx("_external").files_named_in(model, path)
    return found


def needing_onnx(name: str) -> Any:
    """Import one of our modules that imports `onnx`."""
    try:
        return importlib.import_module(f"nativenn.onnx.{name}")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"an .onnx file needs the 'onnx' extra: pip install 'nativenn[onnx]' ({error})",
            name=error.name,
        ) from error


def is_checkpoint(path: Path) -> bool:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"load: path must be a string or a path, not {describe(path)}")
    path = expanded(path)
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise ValueError(f"cannot load {path!r}: it is not a regular file")
    with open(path, "rb") as file:
        return file.read(9)[4:] == b"\0\0\0\0{"  # the length of a header, and its start


def _read(source: Path | bytes, outputs: Any) -> tuple[Description, dict[str, Any]]:
    """Return a file's graph and weights. A weight may be a view that keeps the file in memory."""
    names = [outputs] if isinstance(outputs, str) else outputs
    if names is not None:
        if not (
            isinstance(names, (list, tuple)) and names and all(isinstance(n, str) for n in names)
        ):
            raise TypeError(
                f"load: outputs must list names of values, and not be {describe(outputs)}"
            )
        names = list(dict.fromkeys(names))
    read = needing_onnx("_reading").read
    path = None if isinstance(source, bytes) else expanded(source)
    with _naming_the_file(path):
        description, values = read(_contents(path or source), path, names)
    if names:
        description = _with_outputs_described(description)
    return description, values


@contextmanager
def _naming_the_file(path: str | None) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, OverflowError) as error:
        is_specific = isinstance(error, (UnsupportedModel, InvalidProtobuf))
        kind = type(error) if is_specific else InvalidGraph
        raise kind(f"cannot load {repr(path) if path else 'the model'}: {error}") from error


def _contents(source: Path | bytes) -> memoryview:
    if isinstance(source, bytes):
        return memoryview(source)
    if os.path.getsize(source) > MAX_FILE:
        raise ValueError(f"it has more than {MAX_FILE:,} bytes, which no ONNX file can")
    # A mapped file that is overwritten meanwhile would kill the process.
    with open(source, "rb") as file:
        return memoryview(file.read())


def _with_outputs_described(description: Description) -> Description:
    """Find the types and shapes at a cut. A length that differs between trials is free."""
    if any(port.shape is None for port in description.inputs):
        return description
    program, trials = Program(description), list[dict[str, Any]]()
    for length in _TRIAL_LENGTHS:
        with suppress(ValueError):
            trials.append(_trial(program, length))
        if len(trials) == 2:
            break

    def described(port: ValueInfo) -> ValueInfo:
        if port.shape is not None or not trials:
            return port
        first, last = trials[0][port.name], trials[-1][port.name]
        pairs = zip(first.shape, last.shape, strict=False)
        lengths = (n if n == m and len(trials) == 2 else None for n, m in pairs)
        return ValueInfo(port.name, port.dtype or first.dtype.name, tuple(lengths))

    return replace(description, outputs=tuple(map(described, description.outputs)))


def _trial(program: Program, length: int) -> dict[str, Any]:
    description, given = program.description, {}
    with tracing(program.dtype, get_backend("numpy")) as trace:
        for port in description.given():
            shape = trial_shape(port, length)
            given[port.name] = trace.input(("x", port.name), Spec(shape, widened(port.dtype)))
        return program.trace(given)
