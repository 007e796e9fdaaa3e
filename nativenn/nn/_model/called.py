"""Calling a model within another trace, where its weights are inputs that do not learn."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nativenn._dispatch.kernel_call import Cell
from nativenn._graph.tensor import PYTHON, Shaped, Spec, Tensor
from nativenn._graph.trace import current
from nativenn.nn._layers.context import Declared
from nativenn.nn._layers.custom import Layer
from nativenn.nn._layers.scope import Scope, Tracer
from nativenn.nn._model.inputs import Inputs
from nativenn.nn._model.network import Network
from nativenn.nn._model.runtime import Runtime
from nativenn.nn._model.store import Store
from nativenn.nn._names import listed
from nativenn.ops._base import stop_gradient, tensor
from nativenn.ops._quantized import widen

_OP = "model(x)"


@dataclass(frozen=True)
class _Source:
    """Finds a tensor of a called model, or its `Runtime` if ``name`` is ``None``."""

    store: Store
    name: str | None

    def __call__(self) -> Any:
        return Cell(Runtime(self.store)) if self.name is None else self.store.pin(self.name)

    def traced(self, spec: Shaped) -> Tensor:
        """Add it to the current trace as an input."""
        return current().input(("called", self), spec, external=True)


class _CalledTracer(Tracer):
    """A prediction of a model, within the trace of ``caller`` or of a compiled function."""

    def __init__(self, network: Network, caller: Scope | None) -> None:
        self._store = store = network.store
        # A custom layer takes its tensors from the runtime, so it needs that of its own model.
        if caller is None or any(isinstance(info.layer, Layer) for info in network.root.walk()):
            runtime = _Source(store, None).traced(Spec((), PYTHON))
        else:
            runtime = caller.runtime
        super().__init__(frozen=store.names, runtime=runtime)
        self._own_pass: Tracer | None = None
        if caller is not None:
            self.key_prefix = caller.next_key()
            while caller.parent is not None:
                caller = caller.parent
            if caller.info is network.root:
                self._own_pass = caller.tracer

    def tensor(self, name: str, spec: Declared) -> Tensor:
        store = self._store
        if self._own_pass is not None:  # That pass may be about to overwrite the model's state.
            return stop_gradient(self._own_pass.tensor(name, spec))
        if name in store.packed:
            parts = [_Source(store, key).traced(t) for key, t in store.packed.parts(name).items()]
            return widen(*parts, encoding=store.packed[name])
        if name not in self._inputs:
            self._inputs[name] = _Source(store, name).traced(spec)
        return self._inputs[name]


def trace_call(network: Network, x: Any) -> Any:
    """Add a model's prediction for ``x`` to the current trace, and return its output."""
    trace, store, inputs = current(), network.store, network.inputs
    if type(store.backend.empty(0)) is not type(trace.backend.empty(0)):
        raise TypeError(
            f"{_OP}: the model's tensors belong to the {store.backend.name} backend, which its "
            f"caller's {trace.backend.name} backend cannot read; give both the same backend"
        )
    outer = trace.dtype, trace.winograd
    trace.dtype, trace.winograd = store.dtype, trace.winograd and store.winograd
    try:
        assert trace.scope is None or isinstance(trace.scope, Scope)
        tracer = _CalledTracer(network, trace.scope)
        scope, given = Scope(tracer, network.root), _arguments(inputs, x)
        output = scope(**inputs.named(given)) if inputs.names else scope(*given)
    finally:
        trace.dtype, trace.winograd = outer
    tracer.mutations.check()
    return output


def _arguments(inputs: Inputs, x: Any) -> list[Tensor]:
    """Return a model's inputs in their order and their types."""
    names = inputs.names
    if isinstance(x, Mapping) and names and x.keys() == set(names):
        values = [x[name] for name in names]
    elif not isinstance(x, Mapping) and len(names) <= 1:
        values = [x]
    else:
        wanted = f"a dict with the inputs {listed(names)}" if names else "one tensor"
        raise TypeError(f"{_OP}: x must be {wanted}")
    arguments = []
    for name, value, declared in zip(names or ["x"], values, inputs.dtypes, strict=True):
        t, dtype = tensor(_OP, value), np.dtype(declared or current().dtype)
        if t.dtype.kind == "f" and dtype.kind != "f":
            raise TypeError(f"{_OP}: {name} is {t.dtype}, but the model takes {dtype}")
        # A narrower integer type would wrap a value that it cannot hold.
        arguments.append(t if {t.dtype.kind, dtype.kind} <= set("iu") else t.astype(dtype))
    return arguments
