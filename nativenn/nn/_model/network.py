"""A model's layers at their places, and the graphs of its passes."""

import math
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import Shape, describe, real_array
from nativenn._graph.gradients import downstream
from nativenn._graph.lower import Cell
from nativenn._graph.replay import Plan, Replay
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import Port, current, tracing
from nativenn._graph.trees import Structure, flatten, leaves_like, unflatten
from nativenn._graph.workspace import Workspace
from nativenn.nn._layers.base import Layer, Part, is_traced
from nativenn.nn._layers.module import SEALED, Module
from nativenn.nn._layers.scope import Scope, Tracer
from nativenn.nn._layers.tree import lay_out
from nativenn.nn._model.inputs import Inputs
from nativenn.nn._model.preparation import Preparation
from nativenn.nn._model.rows import Splitter, Traced
from nativenn.nn._model.runtime import Runtime
from nativenn.nn._model.store import Store
from nativenn.nn._names import listed
from nativenn.ops._transforms import deliver_gradients
from nativenn.traits import Unsupported

MAX_OPERATIONS = 250_000

# A batch of one would hide the batch axis from broadcasting, and batch norm from training.
_TRIAL_BATCH = 2

Shapes = tuple[Shape, ...]


class ModelWorkspace(Workspace):
    """A workspace whose plans read and write a model's tensors."""

    def __init__(self, store: Store) -> None:
        cell = Cell()
        self.runtime = self.source = cell.value = Runtime(store)
        held = {"runtime": lambda _: cell, "tensor": store.pin, "grad": store.grad}
        super().__init__(store.backend, {**held, "prepared": lambda find: find()})


@dataclass
class Outputs:
    """The outputs of a plan, which are numbered in the group ``y``."""

    tensors: list[Tensor]
    structure: Structure

    @classmethod
    def deliver(cls, tree: Any) -> "Outputs":
        """Make the tensors of ``tree`` outputs of the current trace."""
        results = cls(*flatten(tree))
        for i, t in enumerate(results.tensors):
            current().output(("y", i), t)
        return results

    def fetch(self, replay: Replay) -> Any:
        """Return copies of their values, as the layers arranged them."""
        found = replay.ports["y"]
        if self.structure is None:
            return replay.to_numpy(found[0]).astype(self.tensors[0].dtype)
        arrays = (replay.to_numpy(found[i]).astype(t.dtype) for i, t in enumerate(self.tensors))
        return unflatten(self.structure, arrays)

    def matching(self, dy: Any) -> list[NDArray[Any]]:
        """Return the gradients of the outputs in order. ``None`` stands for zeros among several."""
        arrays = []
        for t, leaf in zip(
            self.tensors, leaves_like("backward: dy", self.structure, dy), strict=True
        ):
            zeros = leaf is None and self.structure is not None
            arrays.append(np.zeros(t.shape) if zeros else real_array("backward: dy", leaf))
            if arrays[-1].shape != t.shape:
                raise ValueError(
                    f"backward: dy has shape {arrays[-1].shape}, but forward returned {t.shape}"
                )
        return arrays


@dataclass
class ForwardTrace:
    """A forward pass that has been traced."""

    scope: Scope
    inputs: list[Tensor]
    output: Any


Space, Results, Pass = ModelWorkspace, Outputs, ForwardTrace


class Network:
    """Building it finds each layer's tensors, or says which layer fails. Nothing is allocated."""

    def __init__(self, top: Part, inputs: Inputs, store: Store) -> None:
        self.root, self.inputs, self.store = lay_out(top), inputs, store
        modules = [info.layer for info in self.root.walk() if isinstance(info.layer, Module)]
        self._may_mix_samples = bool(modules)
        # A circle of references would keep the tensors of a dropped model until a collection.
        self._splitter = Splitter(partial(Network._traced_for_proof, weakref.proxy(self)))
        self._trial: tuple[Shapes | None, Any] = None, None
        self.growth: float | None = None
        """How many times larger than the inputs the largest activation is, once that is known."""
        rng = np.random.default_rng(store.seed)
        if inputs.declared:
            with tracing(store.dtype, store.backend):
                Scope(Tracer(rng=rng), self.root).declare()
            self.root.output_shape = top.output_shape(inputs.named(inputs.shapes))
        else:
            shapes = tuple((_TRIAL_BATCH, *shape) for shape in inputs.shapes)
            # A module may use a layer in one mode only.
            for training in (True, False) if modules else (False,):
                self.measure(shapes, training=training, rng=rng)
        self._check_traits()
        # A custom layer gets its live tensors, and may write to them whenever it likes.
        layers = (info for info in self.root.walk() if isinstance(info.layer, Layer))
        volatile = {name for info in layers if not is_traced(info.layer) for name in info.tensors()}
        self.preparation = Preparation(store, volatile)
        for module in modules:
            vars(module)[SEALED] = True

    def measure(self, shapes: Shapes, **mode: Any) -> float:
        """Trace a trial batch, and return `growth`."""
        with self.tracing(shapes, **mode) as traced:
            values = downstream(current().graph, traced.inputs, through_integers=True)
        self._trial = shapes, traced.output
        self.growth = max(t.size for t in values) / max(sum(map(math.prod, shapes)), 1)
        return self.growth

    def _check_traits(self) -> None:
        backend, missing = self.store.backend, dict[str, str]()
        for info in self.root.walk():
            for trait in info.layer.requires:
                if not isinstance(backend, trait):
                    missing.setdefault(trait.__name__, info.label)
        if missing:
            needs = "; ".join(f"{trait}, which {user} needs" for trait, user in missing.items())
            raise Unsupported(
                f"Model: the {backend.name} backend lacks the trait{'s' * (len(missing) > 1)} "
                f"{needs}. nativenn.Chain completes a partial backend"
            )

    @contextmanager
    def tracing(self, shapes: Shapes, recorder: Any = None, **mode: Any) -> Iterator[ForwardTrace]:
        """Trace the layers for a batch of these shapes, and leave the trace open for more."""
        store, inputs = self.store, self.inputs
        samples = [shape[1:] for shape in shapes]
        most = MAX_OPERATIONS if "rng" in mode else 2**62
        with tracing(store.dtype, store.backend, most, winograd=store.winograd) as trace:
            scope = Scope(Tracer(frozen=store.frozen, **mode), self.root)
            trace.recorder = recorder
            try:
                given = inputs.trace(shapes)
                output = scope(**inputs.named(given)) if inputs.names else scope(*given)
            except ValueError as error:
                if inputs.declared or samples == inputs.shapes:
                    raise
                raise ValueError(
                    f"x has samples of shape {inputs.named(samples)} after its batch axis, but the "
                    f"model was built for {inputs.named(inputs.shapes)}: {error}"
                ) from error
            for leaf in flatten(output)[0] or [output]:
                if not isinstance(leaf, Tensor):
                    raise TypeError(
                        f"Model: forward returned {describe(leaf)}, but must return a tensor, or a "
                        "tuple or a dict of them"
                    )
            scope.tracer.store_updates()
            yield ForwardTrace(scope, given, output)

    def can_split(self, shapes: Shapes, size: int, features: tuple[str, ...]) -> bool:
        """Say whether a batch of these shapes gives the same results ``size`` samples at a time."""
        return not self._may_mix_samples or self._splitter.can_split(shapes, size, features)

    def _traced_for_proof(self, shapes: Shapes, features: Sequence[str]) -> Traced:
        with self.tracing(shapes) as traced:
            known = traced.scope.tracer.outputs
            outputs = [known[name] for name in features if name in known] or traced.output
            return Traced(current().graph, traced.inputs, flatten(outputs)[0])

    def output_for(self, shapes: Shapes) -> Any:
        """Return the output's tensors for a few samples of these shapes, or say what fails."""
        batches = tuple((_TRIAL_BATCH, *shape[1:]) for shape in shapes)
        if batches == self._trial[0]:
            return self._trial[1]
        with self.tracing(batches, training=True) as traced:
            return traced.output

    def learning(self, traced: ForwardTrace) -> dict[Port, Tensor]:
        """Return the parameters that are not frozen, by the ports of their gradients."""
        read, store = traced.scope.tracer.tensor, self.store
        return {("grad", n): read(n, p) for n, p in store.params.items() if n not in store.frozen}

    def predicting(self, shapes: Shapes, features: Sequence[str] = ()) -> Plan:
        """Plan a pass that gives the output, or else those of the layers named."""
        with self.tracing(shapes) as traced:
            known = traced.scope.tracer.outputs
            if unknown := [name for name in features if name not in known]:
                raise ValueError(
                    f"features: no layer that runs is named {listed(unknown)}; those that do are "
                    f"{listed(filter(None, known), 20)}"
                )
            results = Outputs.deliver({name: known[name] for name in features} or traced.output)
            return self.preparation.plan(current().graph, results)

    def differentiating(self, shapes: Shapes, training: bool) -> Plan:
        """Plan a pass, then its parameters' gradients as stage 1, and as 2 its inputs' too."""
        with self.tracing(shapes, training=training, backward=True) as traced:
            trace, results = current(), Outputs.deliver(traced.output)
            params = self.learning(traced)
            inputs = {("dx", i): x for i, x in enumerate(traced.inputs) if x.dtype.kind == "f"}
            for sources in (params, params | inputs):
                trace.stage += 1
                floats = [(i, y) for i, y in enumerate(results.tensors) if y.dtype.kind == "f"]
                seeds = [(y, trace.input((f"dy{trace.stage}", i), y)) for i, y in floats]
                deliver_gradients(seeds, sources)
            return Plan(trace.graph, self.store.backend, results, repeatable=True)
