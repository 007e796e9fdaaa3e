"""`Model`: layers with their tensors, on one backend."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nativenn._files import Path
from nativenn._registry import get_backend
from nativenn.nn import _checkpoint, _settings
from nativenn.nn._containers import LayerLike, Sequential, as_layer
from nativenn.nn._data import Rows, batch_array, real_array
from nativenn.nn._graph import Node, build, sample_shape
from nativenn.nn._plan import Plan, Plans, Purpose
from nativenn.nn._store import Store
from nativenn.nn._summary import summary
from nativenn.traits._values import FLOATS, Shape, flag, integer, storage_type

# `predict` takes as many samples at a time as keep its widest activation within this many elements.
_BATCH_ELEMENTS = 2**22
_MAX_BATCH = 256


class Model:
    """A network: ``layers`` in turn, given as a list, or as a dict that names them.

    ``input_shape`` is one sample's shape, without the batch axis. ``seed`` decides the initial
    parameters, dropout and shuffling, alike on every backend; ``None`` picks a fresh one.
    Inputs are real array-likes, converted to ``dtype`` without rescaling.
    """

    def __init__(
        self,
        layers: LayerLike,
        input_shape: int | Shape,
        *,
        backend: Any = "native",
        dtype: DTypeLike = "float32",
        seed: int | None = 0,
    ) -> None:
        self._build(layers, input_shape, backend, dtype, seed)
        self._store.allocate(self._root, None)

    def _build(self, layers: Any, input_shape: Any, backend: Any, dtype: Any, seed: Any) -> None:
        """Set up everything but the tensors."""
        op = "Model"
        top = as_layer(op, "layers", layers)
        top = top if type(top) is Sequential else Sequential([top])
        dtype = storage_type(op, dtype)
        if dtype not in FLOATS:
            raise TypeError(f"{op}: dtype is {dtype}, but must be float32 or float64")
        if seed is None:
            seed = int.from_bytes(os.urandom(8), "little")
        seed = integer(op, "seed", seed, 0, 2**64 - 1)
        self._input_shape = sample_shape(op, "input_shape", input_shape)
        self._store = Store(get_backend(backend), dtype, seed)
        self._root = build(top, self._input_shape, self.backend, dtype, seed)
        shapes = [self._input_shape, *(node.output_shape for node in self._root.walk())]
        self._growth = max(map(math.prod, shapes)) / math.prod(self._input_shape)
        self._plans = Plans()
        self._pending: Plan | None = None
        # Each call of `predict` takes a set of plans from here, so no two threads share buffers.
        self._idle: list[Plans] = []

    @property
    def backend(self) -> Any:
        """The backend that holds the tensors and runs the layers."""
        return self._store.backend

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the parameters and of every result."""
        return self._store.dtype

    @property
    def input_shape(self) -> Shape:
        """The shape of one sample that the model was built for."""
        return self._input_shape

    @property
    def output_shape(self) -> Shape:
        """The shape of the result for one sample of `input_shape`."""
        return self._root.output_shape

    @property
    def layers(self) -> Any:
        """The layers: a tuple, or a dict if they are named."""
        layers = vars(self._root.layer)["layers"]
        return dict(layers) if isinstance(layers, dict) else layers

    def __repr__(self) -> str:
        return summary(self._root, self._store, self._input_shape)

    def predict(self, x: Any, batch_size: int | None = None) -> NDArray[Any]:
        """Return the outputs for the samples ``x``, without dropout and with running statistics.

        Several threads may call this at once. The default ``batch_size`` keeps memory small.
        """
        try:
            plans = self._idle.pop()
        except IndexError:
            plans = Plans()
        try:
            if type(x) is np.ndarray and batch_size is None and x.dtype.kind in "fiub":
                plan = plans.get(x.shape)
                if plan is not None:
                    result: NDArray[Any] = plan.to_numpy(plan.forward(x)).copy()
                    return result
            return self._predict_rows(plans, Rows("predict: x", x), batch_size)
        finally:
            self._idle.append(plans)

    def _predict_rows(self, plans: Plans, rows: Rows, batch_size: int | None) -> NDArray[Any]:
        if not rows.count:
            shape = tuple(getattr(rows.data, "shape", ()))[1:] or self._input_shape
            return np.empty((0, *self._fitted(shape).output_shape), self.dtype)
        size = self._batch_size("predict", rows, batch_size)
        for i, batch in enumerate(rows.chunks(size)):
            plan = self._inference_plan(plans, batch.shape)
            y = plan.to_numpy(plan.forward(batch))
            if i == 0:
                result, sample = np.empty((rows.count, *y.shape[1:]), self.dtype), batch.shape[1:]
            elif batch.shape[1:] != sample:
                raise ValueError(f"predict: x has samples of shapes {sample} and {batch.shape[1:]}")
            result[i * size : (i + 1) * size] = y
        return result

    def _batch_size(self, op: str, rows: Rows, given: int | None) -> int:
        if given is not None:
            return integer(op, "batch_size", given, 1)
        widest = max(rows.between(0, 1).size * self._growth, 1)
        return 1 << int(math.log2(min(max(_BATCH_ELEMENTS / widest, 1), _MAX_BATCH)))

    def _inference_plan(self, plans: Plans, shape: Shape) -> Plan:
        return plans.get(shape) or plans.add(shape, lambda: self._make(shape, "predict", False))

    def _infer(self, batches: Iterable[tuple[NDArray[Any], Any]]) -> Iterator[tuple[Plan, Any]]:
        """Predict each ``(x, extra)``, and yield the plan that holds the output with ``extra``."""
        try:
            plans = self._idle.pop()
        except IndexError:
            plans = Plans()
        try:
            for x, extra in batches:
                plan = self._inference_plan(plans, x.shape)
                plan.forward(x)
                yield plan, extra
        finally:
            self._idle.append(plans)

    def forward(self, x: Any, *, training: bool = False) -> NDArray[Any]:
        """Return the output for one batch, and keep what `backward` needs.

        With ``training``, dropout is on and batch normalisation updates its statistics.
        """
        self._pending = None
        x, training = batch_array("forward: x", x), flag("forward", "training", training)
        plan = self._plan(x.shape, "forward", training)
        if training:
            self._store.begin_pass()
        result: NDArray[Any] = plan.to_numpy(plan.forward(x)).copy()
        self._pending = plan
        return result

    def backward(self, dy: Any, *, input_grad: bool = False) -> NDArray[Any] | None:
        """Overwrite the gradients, given that of the last `forward`'s output.

        Return the gradient of its input if ``input_grad``.
        """
        plan, input_grad = self._pending, flag("backward", "input_grad", input_grad)
        if plan is None:
            raise ValueError("backward: there is no pass to go back through; call forward first")
        dy = real_array("backward: dy", dy)
        if dy.shape != plan.output.shape:
            raise ValueError(
                f"backward: dy has shape {dy.shape}, but forward returned {plan.output.shape}"
            )
        plan.load(plan.output_grad, dy)
        plan.backward(input_grad)
        return plan.to_numpy(plan.input_grad).copy() if input_grad else None

    def _plan(self, shape: Shape, purpose: Purpose, training: bool) -> Plan:
        key = (shape, purpose, training)
        return self._plans.get(key) or self._plans.add(key, lambda: self._make(*key))

    def _make(self, shape: Shape, purpose: Purpose, training: bool) -> Plan:
        return Plan(self._fitted(shape[1:]), self._store, shape, purpose, training)

    def _fitted(self, sample: Shape) -> Node:
        """Return the layers' tree for samples of a shape, which must keep every tensor's."""
        if sample == self._input_shape:
            return self._root
        try:
            sample_shape("x", "a sample's shape", sample)
            root = build(self._root.layer, sample, self.backend, self.dtype, self._store.seed)
            for name, declared in root.tensors().items():
                has = getattr(self._store.tensors.get(name), "shape", None)
                if declared.shape != has:
                    raise ValueError(f"{name!r} would need shape {declared.shape}, but has {has}")
        except ValueError as error:
            raise ValueError(
                f"x has samples of shape {sample} after its batch axis, but the model was built "
                f"for {self._input_shape}: {error}"
            ) from error
        return root

    def parameters(self) -> dict[str, Any]:
        """Return the live backend tensors that training changes, frozen ones too, by name."""
        return dict(self._store.params)

    def gradients(self) -> dict[str, Any]:
        """Return the live gradient of each parameter. That of a frozen one is zero."""
        return {name: self._store.grad(name) for name in self._store.params}

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """Return copies of the parameters and running statistics, named as PyTorch names them."""
        return {name: array.copy() for name, array in self._store.arrays().items()}

    def load_state_dict(
        self, d: Mapping[str, Any], strict: bool = True
    ) -> tuple[list[str], list[str]]:
        """Copy in the arrays of ``d``, or change nothing if one does not fit.

        Return the names that ``d`` lacks and those that the model lacks. ``strict`` refuses both.
        """
        return self._store.assign(d, flag("load_state_dict", "strict", strict))

    def freeze(self, *prefixes: str) -> None:
        """Stop training the layers or parameters with these names, or all if none is given.

        They get no update and no decay, their statistics stay fixed, and the backward pass stops
        at the lowest layer that still learns. ``"1"`` covers ``"1.weight"``, not ``"10.weight"``.
        """
        self._set_frozen(self._store.frozen | self._store.matching("freeze", prefixes))

    def unfreeze(self, *prefixes: str) -> None:
        """Undo `freeze` for these names, or for all if none is given."""
        self._set_frozen(self._store.frozen - self._store.matching("unfreeze", prefixes))

    def _set_frozen(self, names: Iterable[str]) -> None:
        self._store.set_frozen(names)
        self._plans.clear()
        self._pending = None

    def save(self, path: Path, metadata: Mapping[str, Any] | None = None) -> None:
        """Write the architecture and tensors to one safetensors file, whole or not at all.

        ``metadata`` is a dict of JSON values, which `read_metadata` returns.
        """
        _checkpoint.write(path, {"model": self._describe()}, self._store.arrays(), metadata)

    def _describe(self, encode: Callable[[Any], Any] = _settings.encode) -> dict[str, Any]:
        store = self._store
        return {
            "layers": encode(self._root.layer),
            "input_shape": list(self._input_shape),
            "dtype": store.dtype.name,
            "seed": store.seed,
            "passes": store.passes,
            "frozen": sorted(store.frozen),
        }

    def _restore(self, saved: dict[str, Any], read: Callable[[str], NDArray[Any]]) -> None:
        """Create the tensors and counters of a model that is built."""
        self._store.allocate(self._root, read)
        self._store.passes = integer("model", "passes", saved["passes"])
        self._store.set_frozen(saved["frozen"])

    def __getstate__(self) -> dict[str, Any]:
        saved = self._describe(lambda layer: layer)
        return {**saved, "backend": self.backend, "tensors": self._store.arrays()}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self._build(*(saved[key] for key in ("layers", "input_shape", "backend", "dtype", "seed")))
        self._restore(saved, saved["tensors"].__getitem__)
