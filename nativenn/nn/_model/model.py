"""`Model`: layers with their tensors, on one backend."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nativenn._arguments import FLOAT32, FLOATS, Shape, flag, integer, storage_type
from nativenn._dispatch.registry import get_backend
from nativenn._files import Path
from nativenn._graph.lower import allocate
from nativenn._graph.replay import Replay
from nativenn._graph.tensor import Spec
from nativenn._graph.trace import ACTIVE
from nativenn._graph.workspace import Workspaces
from nativenn.nn._checkpoint import file
from nativenn.nn._checkpoint.quantized import StoredWeight, describe_encodings
from nativenn.nn._checkpoint.settings import LayerEncoder
from nativenn.nn._layers.builtin import BuiltInLayer
from nativenn.nn._layers.containers import LayerLike, Sequential, as_layer
from nativenn.nn._layers.custom import Layer
from nativenn.nn._model.called import trace_call
from nativenn.nn._model.columns import Columns
from nativenn.nn._model.data import as_batch
from nativenn.nn._model.inputs import Input, Inputs
from nativenn.nn._model.network import ModelWorkspace, Network, Shapes
from nativenn.nn._model.prediction import predict, prediction_replay
from nativenn.nn._model.profile import Profile, profile
from nativenn.nn._model.store import Store
from nativenn.ops._quantized import Encoding


class _LastForward(NamedTuple):
    """The pass that `Model.backward` goes back through."""

    replay: Replay
    shapes: Shapes
    changes: int
    """The store's count of changes at that time."""


class Model:
    """A network: a `Module`, or ``layers`` in turn, given as a list or as a dict that names them.

    ``input_shape`` is one sample's shape without the batch axis, an `Input`, or a dict of those for
    several inputs. ``seed`` decides the initial parameters, dropout and shuffling, alike on every
    backend; ``None`` picks a fresh one. Inputs are real array-likes, converted without rescaling.
    ``winograd`` lets convolutions use Winograd's method, which is quicker and rounds a little more.
    """

    def __init__(
        self,
        layers: LayerLike,
        input_shape: int | Shape | Input | Mapping[str, int | Shape | Input],
        *,
        backend: Any = "native",
        dtype: DTypeLike = "float32",
        seed: int | None = 0,
        winograd: bool = True,
    ) -> None:
        self._build(layers, input_shape, backend, dtype, seed, winograd)
        self._store.allocate(self._root, None)

    def _build(
        self,
        layers: LayerLike,
        input_shape: Any,
        backend: Any,
        dtype: DTypeLike,
        seed: int | None,
        winograd: bool,
    ) -> None:
        """Set up everything but the tensors."""
        op = "Model"
        top = as_layer(op, "layers", layers)
        # A single layer is number 0 of a list. A module is the whole network, and adds no prefix.
        if isinstance(top, (BuiltInLayer, Layer)) and type(top) is not Sequential:
            top = Sequential([top])
        float_type = storage_type(op, dtype)
        if float_type not in FLOATS:
            raise TypeError(f"{op}: dtype is {float_type}, but must be float32 or float64")
        if seed is None:
            seed = int.from_bytes(os.urandom(8), "little")
        seed = integer(op, "seed", seed, 0, 2**64 - 1)
        declared = top._own_inputs() if input_shape is None else None
        self._inputs: Inputs = declared or Inputs(input_shape)
        self._store = Store(get_backend(backend), float_type, seed, flag(op, "winograd", winograd))
        self._network = Network(top, self._inputs, self._store)
        self._root, self._columns = self._network.root, Columns()
        self._training = ModelWorkspace(self._store)
        self._last_forward: _LastForward | None = None
        self._idle = Workspaces(self.backend, partial(ModelWorkspace, self._store))

    @property
    def backend(self) -> Any:
        """The backend that holds the tensors and runs the layers."""
        return self._store.backend

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the parameters and of every result."""
        return self._store.dtype

    @property
    def winograd(self) -> bool:
        """Whether convolutions may use Winograd's method."""
        return self._store.winograd

    @property
    def input_shape(self) -> Any:
        """The shape of one sample that the model was built for, or a dict of those."""
        return self._inputs.named(self._inputs.shapes)

    @property
    def output_shape(self) -> Any:
        """The shape of the result for one sample of `input_shape`, or a tuple or dict of those."""
        return self._root.output_shape

    @property
    def layers(self) -> Any:
        """The layers: a tuple, a dict if they are named, or the module."""
        top = self._root.layer
        layers = top.layers if isinstance(top, Sequential) else top
        return dict(layers) if isinstance(layers, dict) else layers

    def __repr__(self) -> str:
        from nativenn.nn._model.summary import summary  # It would load the layers.

        return summary(self._root, self._store, self.input_shape)

    def __call__(self, x: Any) -> Any:
        """Return what `predict` does, also within a module, a loss or a compiled function.

        There it reads the weights that the model has on each run. Gradients pass through it to
        ``x``, and the model itself does not change.
        """
        return self.predict(x) if ACTIVE.get() is None else trace_call(self._network, x)

    def predict(self, x: Any, batch_size: int | None = None) -> Any:
        """Return the outputs for the samples ``x``, without dropout and with running statistics.

        Several threads may call this at once. The default ``batch_size`` keeps memory small.
        """
        workspace = self._idle.take()
        try:
            # An array of a known shape skips the checks, which take longer than a small model.
            if type(x) is np.ndarray and batch_size is None and x.dtype.kind in "fiub":
                replay = workspace.get((), (x.shape,))
                if replay is not None and self._inputs.plain:
                    workspace.runtime.batch = 0
                    replay.feed("x", (x,))
                    replay.run()
                    return replay.interface.fetch(replay)
            x = self._columns.aligned("predict", x)
            return predict("predict", self._network, workspace, x, batch_size)
        finally:
            self._idle.append(workspace)

    def features(self, x: Any, *names: str) -> dict[str, Any]:
        """Return the outputs of the layers with these names, as `predict` would compute them.

        Later layers do not run. A layer that is called twice gives its last output.
        """
        if not names or not all(isinstance(name, str) for name in names):
            raise TypeError("features: give the name of each layer as a string, such as '0'")
        x = self._columns.aligned("features", x)
        workspace = self._idle.take()
        try:
            found: dict[str, Any] = predict("features", self._network, workspace, x, None, names)
        finally:
            self._idle.append(workspace)
        return found

    def _differentiating(self, shapes: Shapes, training: bool) -> Replay:
        workspace, network = self._training, self._network
        return workspace.get(training, shapes) or workspace.bind(
            training,
            shapes,
            partial(network.differentiating, training=training),
            network.frees_batch,
        )

    def _one_batch(self, op: str, x: Any) -> tuple[list[NDArray[Any]], Shapes]:
        """Return the arrays of a batch in the order of the inputs, with their shapes."""
        if self._inputs.has_samples(x):
            x, _ = as_batch(f"{op}: x", x)
        return self._inputs.arrange(op, x)

    def forward(self, x: Any, *, training: bool = False) -> Any:
        """Return the output for one batch, and keep what `backward` needs.

        With ``training``, dropout is on and batch normalisation updates its statistics.
        """
        self._last_forward = None
        arrays, shapes = self._one_batch("forward", self._columns.aligned("forward", x))
        replay = self._differentiating(shapes, flag("forward", "training", training))
        if training:
            self._store.begin_pass()
        replay.feed("x", arrays)
        try:
            replay.run()
        finally:
            if training:
                self._store.touch()
        self._last_forward = _LastForward(replay, shapes, self._store.changes)
        return replay.interface.fetch(replay)

    def backward(self, dy: Any, *, input_grad: bool = False) -> Any:
        """Overwrite the gradients, given that of the last `forward`'s output, in its structure.

        With ``input_grad``, return the gradient of its input, or a dict for those that are floats.
        """
        stage = 2 if flag("backward", "input_grad", input_grad) else 1
        if self._last_forward is None:
            raise ValueError("backward: there is no pass to go back through; call forward first")
        replay, shapes, changes = self._last_forward
        if changes != self._store.changes:
            raise ValueError(
                "backward: the model has taken a step or new weights since that forward pass, "
                "whose activations are now stale; call forward again"
            )
        floats = []
        if input_grad:
            floats = [i for i, dtype in enumerate(self._inputs.dtypes) if dtype is None]
            if not floats:
                raise ValueError(
                    "backward: the model has no input of floats, so none has a gradient"
                )
        replay.feed(f"dy{stage}", replay.interface.checked_gradients(replay, dy))
        dx = {("dx", i): allocate(self.backend, Spec(shapes[i], self.dtype)) for i in floats}
        try:
            replay.borrowed.update(dx)
            replay.run(stage)
        finally:
            replay.release()
        found = {i: replay.to_numpy(dx["dx", i]) for i in floats}
        if input_grad and self._inputs.names:
            return {self._inputs.names[i]: grad for i, grad in found.items()}
        return found.get(0)

    def profile(self, x: Any, *, training: bool = False) -> Profile:
        """Time each kernel of `predict` on the batch ``x``, or of both passes of training.

        The result prints as a table. The model stays as it is.
        """
        arrays, shapes = self._one_batch("profile", x)
        if not flag("profile", "training", training):
            workspace = self._idle.take()
            try:
                replay = prediction_replay(self._network, workspace, shapes)
                return profile(self.backend, replay, arrays)
            finally:
                self._idle.append(workspace)
        replay = self._copy()._differentiating(shapes, True)
        found = profile(self.backend, replay, arrays, backward=True)
        # The model's own plans also know the loss, and the axes that have varied in training.
        lines = dict.fromkeys([*found.fixed_by, *self._training.fixed_by()])
        return replace(found, fixed_by=tuple(lines))

    def parameters(self) -> dict[str, Any]:
        """Return the live backend tensors that training changes, frozen ones too, by name.

        While you hold a weight, or a view of one, each `predict` packs it anew. Quantized weights
        are not among them.
        """
        return self._store.aliased(self._store.params)

    def buffers(self) -> dict[str, Any]:
        """Return the live backend tensors that do not learn: `Buffer`s and running statistics."""
        return self._store.aliased(self._store.state)

    def gradients(self) -> dict[str, Any]:
        """Return the live gradient of each parameter. That of a frozen one is zero."""
        return {name: self._store.grad(name) for name in self._store.params}

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """Return copies of the parameters and running statistics, named as PyTorch names them.

        Quantized weights come in float32.
        """
        return {name: self._store.array(name).copy() for name in self._store.names}

    def load_state_dict(
        self, d: Mapping[str, Any] | Path, strict: bool = True
    ) -> tuple[list[str], list[str]]:
        """Copy in the arrays of ``d``, or change nothing if one does not fit.

        ``d`` is a dict, or the path of a safetensors file or of a checkpoint.
        Return the names that ``d`` lacks and those that the model lacks. ``strict`` refuses both.
        """
        values = file.read_weights(d) if isinstance(d, (str, os.PathLike)) else d
        return self._store.assign(values, flag("load_state_dict", "strict", strict))

    def freeze(self, *prefixes: str) -> None:
        """Stop training the layers or parameters with these names, or all if none is given.

        They get no update and no decay, their statistics stay fixed, and the backward pass stops
        at the lowest layer that still learns. ``"1"`` covers ``"1.weight"``, not ``"10.weight"``.
        A ``*`` stands for any characters, so ``"*.bias"`` covers every layer's bias.
        """
        self._set_frozen(self._store.frozen | self._store.matching("freeze", prefixes))

    def unfreeze(self, *prefixes: str) -> None:
        """Undo `freeze` for these names, or for all if none is given. Quantized weights stay so."""
        store = self._store
        for prefix in prefixes:
            if store.matching("unfreeze", (prefix,)) <= store.packed.keys():
                raise ValueError(
                    f"unfreeze: {prefix!r} is quantized, and cannot learn; list it in the skip of "
                    "nn.quantize"
                )
        self._set_frozen(store.frozen - store.matching("unfreeze", prefixes))

    def _set_frozen(self, names: Iterable[str]) -> None:
        self._store.set_frozen(names)
        self._training = ModelWorkspace(self._store)
        self._last_forward = None

    def save(self, path: Path, metadata: Mapping[str, Any] | None = None) -> None:
        """Write the architecture and tensors to one safetensors file, whole or not at all.

        ``metadata`` is a dict of JSON values, which `read_metadata` returns.
        """
        self._write(path, {}, {}, metadata)

    def _write(
        self,
        path: Path,
        sections: dict[str, Any],
        tensors: dict[str, NDArray[Any]],
        metadata: Mapping[str, Any] | None,
    ) -> None:
        """Save the model beside other sections and tensors."""
        encoder = LayerEncoder()
        saved = self._describe(encoder.encode(self._root.layer), self._inputs.encode())
        tensors = self._store.plain_arrays() | encoder.arrays | tensors
        file.save(path, {"model": saved, **sections}, tensors, metadata, self._store.packed.read)

    def _describe(self, layers: Any, inputs: Any) -> dict[str, Any]:
        """Return the model's section of a checkpoint, with its layers and inputs as given."""
        store = self._store
        section = {
            "layers": layers,
            "input_shape": inputs,
            "dtype": store.dtype.name,
            "seed": store.seed,
            "passes": store.passes,
            "frozen": sorted(store.frozen),
        }
        if not store.winograd:
            section["winograd"] = False
        if store.packed:
            section["quantized"] = describe_encodings(store.packed)
        adapters = self._root.adapters()
        if adapters:
            section["adapters"] = {name: adapter._asdict() for name, adapter in adapters.items()}
        if self._columns:
            section["columns"] = dict(self._columns)
        return section

    def _restore(
        self,
        saved: dict[str, Any],
        fill: Callable[[Any, str, Any], None],
        quantized: Mapping[str, Encoding],
        read_quantized: Callable[[str], StoredWeight],
    ) -> None:
        """Create the tensors and counters of a model that is built. Float64 widens all weights."""
        packed = quantized if self.dtype == FLOAT32 else {}

        def fill_plain(backend: Any, name: str, tensor: Any) -> None:
            if name in quantized:
                backend.load(tensor, read_quantized(name).widened())
            else:
                fill(backend, name, tensor)

        self._store.allocate(self._root, fill_plain, packed)
        in_order = {name: packed[name] for name in self._store.names if name in packed}
        self._store.packed.allocate(in_order)
        for name in in_order:
            self._store.packed.write(name, read_quantized(name))
        self._columns.restore(saved.get("columns", {}))
        self._store.passes = integer("model", "passes", saved["passes"])
        self._store.set_frozen(saved["frozen"])

    def _copy(self, **changes: Any) -> "Model":
        """Return a model like this one, but for another ``backend`` or ``dtype``."""
        twin = Model.__new__(Model)
        twin.__setstate__(self.__getstate__() | changes)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        saved = self._describe(self._root.layer, self._inputs.given())
        packed = self._store.packed
        saved["quantized"] = {name: packed.read(name) for name in packed}
        tensors = self._store.plain_arrays()
        return {**saved, "winograd": self.winograd, "backend": self.backend, "tensors": tensors}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        keys = "layers", "input_shape", "backend", "dtype", "seed", "winograd"
        self._build(*(saved[key] for key in keys))
        self._network.adapt(saved.get("adapters", {}))
        self._restore(
            saved,
            lambda backend, name, t: backend.load(t, saved["tensors"][name]),
            {name: weight.encoding for name, weight in saved["quantized"].items()},
            saved["quantized"].__getitem__,
        )
