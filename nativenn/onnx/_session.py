"""`InferenceSession`: ONNX Runtime's interface."""

import copy
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from numpy.typing import NDArray

from nativenn._arguments import describe, integer
from nativenn._dispatch.registry import get_backend
from nativenn._files import Path
from nativenn._threads import MAX_THREADS, scoped_count
from nativenn.nn._names import listed
from nativenn.onnx._containers import run_with_containers
from nativenn.onnx._description import ValueInfo
from nativenn.onnx._errors import Fail, InvalidArgument
from nativenn.onnx._loading import model_in, model_of
from nativenn.onnx._operators.learning import zipped_labels
from nativenn.onnx._options import RunOptions, SessionOptions
from nativenn.onnx._runner import SessionRunner
from nativenn.onnx._runtime import CPU_PROVIDER, Providers, check_providers
from nativenn.onnx._support import check_support
from nativenn.onnx._values import IOBinding, OrtValue, tensor_type

# Each set of initializers that is fed needs a graph of its own, with a copy of the other weights.
_MAX_VARIANTS = 4


@dataclass(frozen=True)
class NodeArg:
    """An input or an output. A free length in its ``shape`` is a name, or ``None``."""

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
    version: int = 2**63 - 1  # which ONNX Runtime gives for a file that has none
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


class InferenceSession:
    """Runs an ONNX file, its bytes, or a converted checkpoint, in place of ONNX Runtime's class.

    ``backend`` says where the model runs, whatever the ``providers``. As in ONNX Runtime, further
    keywords are ignored. Several threads may call `run` at once.
    """

    def __init__(
        self,
        path_or_bytes: Path | bytes | bytearray | memoryview,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, object]] | None = None,
        *,
        backend: Any = "native",
        **kwargs: object,
    ) -> None:
        check_providers(providers)
        # Clients such as insightface read these two, although they are private.
        self._providers = [CPU_PROVIDER]
        self._provider_options: dict[str, dict[str, str]] = {CPU_PROVIDER: {}}
        self._sess_options = _own_options(sess_options)
        # ONNX Runtime takes a negative count for the default too.
        threads = min(max(self._sess_options.intra_op_num_threads, 0), MAX_THREADS)
        self._threads = integer("InferenceSession", "intra_op_num_threads", threads)
        if isinstance(path_or_bytes, (bytearray, memoryview)):
            path_or_bytes = bytes(path_or_bytes)
        model = model_in(path_or_bytes, get_backend(backend))
        self._runner = SessionRunner(model, self._sess_options._lengths)
        self._description = self._runner.description
        self._zipped = zipped_labels(self._description.nodes)
        self._all_outputs = tuple(argument.name for argument in self.get_outputs())
        self._variants: dict[tuple[ValueInfo, ...], SessionRunner] = {}

    def get_inputs(self) -> list[NodeArg]:
        """List the inputs that must be fed."""
        return self._arguments(self._description.inputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """List the inputs that may be fed, and that otherwise have the value in the file."""
        return self._arguments(self._description.overridable)

    def get_outputs(self) -> list[NodeArg]:
        """List the outputs."""
        return self._arguments(self._description.outputs)

    def get_modelmeta(self) -> ModelMetadata:
        """Return the file's ``producer_name``, ``custom_metadata_map`` and the like."""
        return ModelMetadata(**copy.deepcopy(self._description.about))

    def get_session_options(self) -> SessionOptions:
        """Return the options, as they were when the session was made."""
        return self._sess_options

    def get_providers(self) -> list[str]:
        """Name the CPU as ONNX Runtime does."""
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """Return each provider's options. The CPU's has none."""
        return copy.deepcopy(self._provider_options)

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, object]] | None = None,
    ) -> None:
        """Stay on the CPU, with a warning if another provider is asked for."""
        check_providers(providers)

    def disable_fallback(self) -> None:
        """Do nothing, since there is only one provider."""

    def enable_fallback(self) -> None:
        """Do nothing, since there is only one provider."""

    def end_profiling(self) -> str:
        """Return an empty path, since a session writes no profile. `nn.Model.profile` gives one."""
        return ""

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, object],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """Return those outputs, or for ``None`` all. Each input needs an array of its own type."""
        names = self._known_outputs(output_names) if output_names else self._all_outputs
        if type(input_feed) is not dict and not isinstance(input_feed, Mapping):
            raise TypeError(f"run: the feed must be a dict of arrays, not {describe(input_feed)}")
        if run_options is not None and run_options.terminate:
            raise Fail("run: it was cancelled, since terminate is set in its options")
        # A context manager would add a twentieth to the run of a small model.
        token = scoped_count.set(self._threads)
        try:
            if self._description.containers:
                results = run_with_containers(self._description, self._run, names, input_feed)
            else:
                results = self._run(names, input_feed)
        finally:
            scoped_count.reset(token)
        return list(map(self._as_declared, names, results)) if self._zipped else results

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """As `run`, but return `OrtValue`s."""
        return [OrtValue(y) for y in self.run(output_names, input_dict_ort_values, run_options)]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, object],
        callback: Callable[[list[NDArray[Any]], Any, str], object],
        user_data: object,
        run_options: RunOptions | None = None,
    ) -> None:
        """Call `run` in a new thread, and then ``callback(outputs, user_data, error)``.

        ``error`` is the message of a failure, or empty.
        """
        feed = dict(input_feed)

        def run_and_report() -> None:
            try:
                outputs = self.run(output_names, feed, run_options)
            except Exception as error:
                callback([], user_data, f"{type(error).__name__}: {error}")
            else:
                callback(outputs, user_data, "")

        threading.Thread(target=run_and_report).start()

    def io_binding(self) -> IOBinding:
        """Return an empty binding for `run_with_iobinding`."""
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        """Compute the outputs that are bound from the inputs that are bound."""
        if not iobinding._outputs:
            raise Fail("run_with_iobinding: no output is bound; call bind_output first")
        iobinding._deliver(self.run(list(iobinding._outputs), iobinding._inputs, run_options))

    def _run(self, names: tuple[str, ...], feed: Mapping[str, object]) -> list[NDArray[Any]]:
        if feed.keys() == self._runner.input_types.keys():
            return self._runner.run(names, feed)
        feed = {name: value for name, value in feed.items() if value is not None}
        fed = tuple(port for port in self._description.overridable if port.name in feed)
        runner = self._variant(fed) if fed else self._runner
        return runner.run(names, feed)

    def _as_declared(self, name: str, y: NDArray[Any]) -> Any:
        """Return the result of a `ZipMap` as a dict for each row, and any other as it is."""
        if name not in self._zipped:
            return y
        return [dict(zip(self._zipped[name], row, strict=True)) for row in y.tolist()]

    def _variant(self, fed: tuple[ValueInfo, ...]) -> SessionRunner:
        runner = self._variants.get(fed)
        if runner is None:
            if len(self._variants) >= _MAX_VARIANTS:
                self._variants.clear()
            runner = self._variants[fed] = _with_initializers_fed(self._runner, fed)
        return runner

    def _arguments(self, ports: Sequence[ValueInfo]) -> list[NodeArg]:
        containers = self._description.containers
        layouts = {container.layout for container in containers.values()}
        return [self._argument(port) for port in ports if port.name not in layouts]

    def _argument(self, port: ValueInfo) -> NodeArg:
        if port.name in self._zipped:
            return NodeArg(port.name, "seq(map(int64,tensor(float)))", [])
        kind, container = tensor_type(port.dtype), self._description.containers.get(port.name)
        if container is not None:
            port = container.element
            if container.is_sequence:
                kind, port = f"seq({kind})", port._replace(shape=None)
            if container.is_optional:
                kind = f"optional({kind})"
        return NodeArg(port.name, kind, list(self._runner.with_lengths(port).shape or ()))

    def _known_outputs(self, names: Sequence[str]) -> tuple[str, ...]:
        if isinstance(names, str):
            raise TypeError(f"run: the names of outputs go in a list, as [{names!r}]")
        unknown = [name for name in names if name not in self._runner.outputs]
        if unknown:
            raise InvalidArgument(
                f"run: there is no output {listed(unknown)}; the model gives "
                f"{listed(self._all_outputs)}"
            )
        return tuple(names)


def _own_options(given: object) -> SessionOptions:
    """Return a copy of a session's options. They may also be of ONNX Runtime's own class."""
    options = SessionOptions()
    if isinstance(given, SessionOptions):
        options = copy.deepcopy(given)
    elif hasattr(given, "intra_op_num_threads"):
        options.intra_op_num_threads = given.intra_op_num_threads
    elif given is not None:
        raise TypeError(
            f"InferenceSession: sess_options must be a SessionOptions, not {describe(given)}"
        )
    for name in ("optimized_model_filepath", "enable_profiling"):
        if getattr(given, name, False):
            warnings.warn(f"InferenceSession: {name} is set, but no file is written", stacklevel=3)
    return options


def _with_initializers_fed(runner: SessionRunner, fed: tuple[ValueInfo, ...]) -> SessionRunner:
    """Return a runner of the same graph, in which these initializers are inputs."""
    whole, names = runner.description, {port.name for port in fed}
    description = replace(
        whole,
        inputs=(*whole.inputs, *fed),
        constants={name: array for name, array in whole.constants.items() if name not in names},
        weights=tuple(port for port in whole.weights if port.name not in names),
        statistics=tuple(port for port in whole.statistics if port.name not in names),
    )
    check_support(description)
    model = model_of(description, runner.model._store.arrays(), runner.model.backend)
    return SessionRunner(model, runner.lengths)
