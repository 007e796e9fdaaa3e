"""`InferenceSession`: ONNX Runtime's interface."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import converted, describe, real_array
from nativenn._dispatch.registry import get_backend
from nativenn._files import Path
from nativenn._graph.lower import allocate
from nativenn._graph.replay import Plan, Replay
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import current
from nativenn.nn._model.network import Shapes
from nativenn.nn._names import listed
from nativenn.onnx._description import Port
from nativenn.onnx._inputs import check_names, check_shape
from nativenn.onnx._loading import model_in

_TYPE_NAMES = {"float32": "float", "float64": "double", None: "undefined"}
_LARGE = 2**18  # elements, whose copy costs more than binding a kernel to another array


@dataclass(frozen=True)
class NodeArg:
    """An input or an output. A free length is its name, or ``None``."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    """What a model's file says about it."""

    producer_name: str = ""
    graph_name: str = ""
    graph_description: str = ""
    domain: str = ""
    description: str = ""
    version: int = 0
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


class InferenceSession:
    """Runs an ONNX file, its bytes, or a converted checkpoint, in place of ONNX Runtime's class.

    ``sess_options`` and ``providers`` are ignored: `nativenn.set_num_threads` sets the threads, and
    ``backend`` where the model runs. Several threads may call `run` at once.
    """

    def __init__(
        self,
        path_or_bytes: Path | bytes,
        sess_options: Any = None,
        providers: Any = None,
        *,
        backend: Any = "native",
    ) -> None:
        given: Any = path_or_bytes
        source = bytes(given) if isinstance(given, (bytearray, memoryview)) else given
        self._model: Any = model_in(source, get_backend(backend))
        description = self._model.layers._graph.description
        self._inputs, self._about = description.inputs, description.about
        self._types = {port.name: np.dtype(port.dtype) for port in self._inputs}
        self._outputs = {port.name: port for port in description.outputs}
        self._all, self._calls = tuple(port.name for port in description.outputs), count()

    def get_inputs(self) -> list[NodeArg]:
        """List the inputs, each with its ``name``, ``type`` and ``shape``."""
        return list(map(_argument, self._inputs))

    def get_outputs(self) -> list[NodeArg]:
        """List the outputs, as `get_inputs` lists the inputs."""
        return [_argument(self._outputs[name]) for name in self._all]

    def get_modelmeta(self) -> ModelMetadata:
        """Return the file's ``producer_name``, ``custom_metadata_map`` and the like."""
        custom = dict(self._about.get("custom_metadata_map", {}))
        return ModelMetadata(**self._about | {"custom_metadata_map": custom})

    def get_providers(self) -> list[str]:
        """Name the CPU as ONNX Runtime does."""
        return ["CPUExecutionProvider"]

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[NDArray[Any]]:
        """Return those outputs, or for ``None`` all. Each input needs an array of its own type."""
        names = self._all if not output_names else self._known(output_names)
        if type(input_feed) is not dict and not isinstance(input_feed, Mapping):
            raise TypeError(f"run: the feed must be a dict of arrays, not {describe(input_feed)}")
        if input_feed.keys() != self._types.keys():
            check_names("run", input_feed, self._inputs)
        model, arrays = self._model, []
        for port, dtype in zip(self._inputs, self._types.values(), strict=True):
            x = input_feed[port.name]
            arrays.append(x if type(x) is np.ndarray and x.dtype == dtype else _array(port, x))
        key = tuple(map(model._inputs.shape_of, self._inputs, arrays)), names
        space = model._idle.take()
        try:
            replay = space.get(key) or space.bind(key, lambda: self._plan(*key))
            space.source.batch = next(self._calls)
            return _answer(model.backend, replay, arrays)
        finally:
            model._idle.append(space)

    def _known(self, names: Sequence[str]) -> tuple[str, ...]:
        if isinstance(names, str):
            raise TypeError(f"run: the names of outputs go in a list, as [{names!r}]")
        if unknown := [name for name in names if name not in self._outputs]:
            raise ValueError(
                f"run: there is no output {listed(unknown)}; the model gives {listed(self._all)}"
            )
        return tuple(names)

    def _plan(self, shapes: Shapes, names: tuple[str, ...]) -> Plan:
        for port, shape in zip(self._inputs, shapes, strict=True):
            check_shape("run", port, tuple(shape))
        network, results = self._model._network, list[_Result]()
        with network.tracing(shapes) as traced:
            outputs = traced.output if len(self._all) > 1 else {self._all[0]: traced.output}
            for i, name in enumerate(names):
                t = outputs[name]
                results.append(_Result(t, np.dtype(self._outputs[name].dtype or t.dtype)))
                current().output(("y", i), t, outside=t.size >= _LARGE)
            plan: Plan = network.preparation.plan(current().graph, results)
            return plan


class _Result(NamedTuple):
    value: Tensor
    declared: np.dtype[Any]


def _answer(backend: Any, replay: Replay, arrays: list[NDArray[Any]]) -> list[NDArray[Any]]:
    """Run a plan. A large result is computed in the array that the caller gets."""
    small, lent, results = replay.ports["y"], replay.lent, replay.notes
    try:
        for i, result in enumerate(results):
            if i not in small:
                lent["y", i] = allocate(backend, result.value)
        replay.feed("x", arrays)
        replay.run()
        return [
            replay.to_numpy(small[i] if i in small else lent["y", i]).astype(dtype, copy=i in small)
            for i, (_, dtype) in enumerate(results)
        ]
    finally:
        if lent:
            replay.give_back()


def _argument(port: Port) -> NodeArg:
    kind = _TYPE_NAMES.get(port.dtype, port.dtype)
    return NodeArg(port.name, f"tensor({kind})", list(port.shape or ()))


def _array(port: Port, given: Any) -> NDArray[Any]:
    array = real_array(what := f"run: {port.name!r}", given)
    if array.dtype != port.dtype:
        # Python's numbers have no type of their own.
        if hasattr(given, "dtype") and array.dtype.name != port.dtype:
            raise TypeError(f"{what} is {array.dtype}, but the model takes {port}")
        exact = port.dtype != "float16"
        array = converted(what, array, np.dtype(port.dtype)) if exact else array.astype(port.dtype)
    return array
