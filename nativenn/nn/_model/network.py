"""A model's layers at their places, and the graphs of its passes."""

import math
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import Shape, describe, real_array
from nativenn._dispatch.kernel_call import Cell
from nativenn._graph.bodies import flattened
from nativenn._graph.gradients import downstream
from nativenn._graph.lower import Backend, check_supported
from nativenn._graph.plan import Plan
from nativenn._graph.plan_cache import PlanCache
from nativenn._graph.replay import Replay
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import Port, current, tracing
from nativenn._graph.trees import Structure, flatten, leaves_like, unflatten
from nativenn._graph.watching import watch, watching
from nativenn._graph.workspace import Workspace
from nativenn.nn._layers.adapter import Adapter, factor_names
from nativenn.nn._layers.base import Part, is_library_class
from nativenn.nn._layers.builtin import BuiltInLayer
from nativenn.nn._layers.context import Declared, GeneratorSource, seeded
from nativenn.nn._layers.custom import Layer
from nativenn.nn._layers.module import SEALED, Module
from nativenn.nn._layers.scope import Scope, Tracer
from nativenn.nn._layers.tree import LayerInfo, layer_tree
from nativenn.nn._model.findings import Findings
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

    def __init__(self, store: Store, plans: PlanCache | None = None) -> None:
        cell = Cell()
        self.runtime = cell.value = Runtime(store)
        finders = {
            "runtime": lambda _: cell,
            "tensor": store.pin,
            "grad": store.grad,
            "prepared": lambda find: find(),
        }
        super().__init__(store.backend, finders, plans)
        self._store = store

    def _save_state(self) -> Callable[[], None]:
        backend = self._backend
        saved = [(t, backend.to_numpy(t).copy()) for t in self._store.state.values()]

        def restore() -> None:
            for tensor, array in saved:
                backend.load(tensor, array)

        return restore

    def fixed_by(self) -> list[str]:
        """Return the lines that fixed a length in any plan that is bound here."""
        segmented = self._segment_arenas.bound if self._segment_arenas else ()
        return [line for cached in (*self._latest, *segmented) for line in cached.fixed_by]


@dataclass
class Outputs:
    """The outputs of a plan, which are numbered in the group ``y``."""

    tensors: list[Tensor]
    structure: Structure

    @classmethod
    def deliver(cls, tree: Any) -> "Outputs":
        """Make the tensors of ``tree`` outputs of the current trace."""
        outputs = cls(*flatten(tree))
        for i, t in enumerate(outputs.tensors):
            current().output(("y", i), t)
        return outputs

    def specs(self, replay: Replay) -> list[Spec]:
        """Return their shapes and types in a replay."""
        return [Spec(replay.evaluated(t.shape), t.dtype) for t in self.tensors]

    def fetch(self, replay: Replay) -> Any:
        """Return copies of their values, as the layers arranged them."""
        found = replay.ports["y"]
        if self.structure is None:
            return replay.to_numpy(found[0]).astype(self.tensors[0].dtype)
        arrays = (replay.to_numpy(found[i]).astype(t.dtype) for i, t in enumerate(self.tensors))
        return unflatten(self.structure, arrays)

    def checked_gradients(self, replay: Replay, dy: Any) -> list[NDArray[Any]]:
        """Return the gradients of the outputs in order. ``None`` stands for zeros among several."""
        arrays = []
        given = leaves_like("backward: dy", self.structure, dy)
        for t, leaf in zip(self.specs(replay), given, strict=True):
            if leaf is None and self.structure is not None:
                array = np.zeros(t.shape)
            else:
                array = real_array("backward: dy", leaf)
            if array.shape != t.shape:
                raise ValueError(
                    f"backward: dy has shape {array.shape}, but forward returned {t.shape}"
                )
            arrays.append(array)
        return arrays


@dataclass
class ForwardTrace:
    """A forward pass that has been traced."""

    scope: Scope
    inputs: list[Tensor]
    output: Any


class Network:
    """A model's tree of layers, which traces and plans its passes.

    Building it finds each layer's tensors, or says which layer fails. Nothing is allocated.
    """

    def __init__(self, top: Part, inputs: Inputs, store: Store) -> None:
        self.root, self.inputs, self.store = layer_tree(top), inputs, store
        self.growth: float | None = None
        """How many times larger than the inputs the largest activation is, once that is known."""
        self.frees_batch = not inputs.declared
        """Whether the first plan has a free batch. An imported graph often runs at one shape."""
        self._trial_output: Spec | None = None
        self._forget_traces()
        layers = list(self.root.walk())
        self._has_modules = any(_is_general_module(info.layer) for info in layers)
        self.has_users_modules = any(
            isinstance(info.layer, Module) and not is_library_class(type(info.layer))
            for info in layers
        )
        self._declare_tensors()
        custom = [info for info in layers if isinstance(info.layer, Layer)]
        _check_traits(store.backend, custom)
        # A custom layer gets its live tensors, and may write to them whenever it likes.
        self._volatile = {name for info in custom for name in info.tensors()}
        self.preparation = Preparation(store, self._volatile)
        for info in layers:
            if isinstance(info.layer, Module):
                vars(info.layer)[SEALED] = True

    def _forget_traces(self) -> None:
        """Drop what has been learned from traces, and watch the globals that new ones will read."""
        self._trial_samples: Shapes | None = None
        self._outputs = Findings[Spec | None]()
        # A circle of references would keep the tensors of a dropped model until a collection.
        self._splitter = Splitter(partial(Network._traced_for_proof, weakref.proxy(self)))
        with watching() as self._watchlist:
            for info in self.root.walk():
                if isinstance(info.layer, Module):
                    watch(info.layer.forward)

    def _declare_tensors(self) -> None:
        """Let each layer declare its tensors, by a trial trace unless the inputs are declared."""
        store, inputs, root = self.store, self.inputs, self.root
        rng = seeded(store.seed)
        if inputs.declared:
            assert isinstance(root.layer, Module)
            with tracing(store.dtype, store.backend):
                Scope(Tracer(rng=rng), root).declare()
            root.output_shape = root.layer.output_shape(inputs.named(inputs.shapes))
            return
        shapes = tuple((_TRIAL_BATCH, *shape) for shape in inputs.shapes)
        if self.has_users_modules:  # Such a module may use a layer in training alone.
            self.measure_growth(shapes, training=True, rng=rng)
        self.measure_growth(shapes, rng=rng)

    def measure_growth(
        self, shapes: Shapes, training: bool = False, rng: GeneratorSource | None = None
    ) -> float:
        """Trace a trial batch, and set and return `growth`."""
        with self.tracing(shapes, training=training, rng=rng) as traced:
            values = downstream(current().graph, traced.inputs, through_integers=True)
            if rng is not None:
                check_supported(flattened(current().graph), self.store.backend)
        if rng is not None:
            self._trial_samples = tuple(shape[1:] for shape in shapes)
            self._trial_output = spec_of(traced.output)
        self.growth = max(t.size for t in values) / max(sum(map(math.prod, shapes)), 1)
        return self.growth

    @contextmanager
    def tracing(
        self,
        shapes: Shapes,
        recorder: Any = None,
        *,
        training: bool = False,
        backward: bool = False,
        rng: GeneratorSource | None = None,
    ) -> Iterator[ForwardTrace]:
        """Trace the layers for a batch of these shapes, and leave the trace open for more.

        With ``rng``, the layers declare their tensors.
        """
        store = self.store
        most_nodes = sys.maxsize if rng is None else MAX_OPERATIONS
        with tracing(store.dtype, store.backend, most_nodes, winograd=store.winograd) as trace:
            trace.recorder = recorder
            if rng is None:
                trace.planner = self.preparation.plan
            tracer = Tracer(training=training, backward=backward, frozen=store.frozen, rng=rng)
            traced = self._trace_layers(Scope(tracer, self.root), shapes)
            tracer.store_updates()
            yield traced
            tracer.mutations.check()

    def _trace_layers(self, scope: Scope, shapes: Shapes) -> ForwardTrace:
        inputs = self.inputs
        try:
            given = inputs.trace(shapes)
            output = scope(**inputs.named(given)) if inputs.names else scope(*given)
        except ValueError as error:
            samples = [shape[1:] for shape in shapes]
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
        return ForwardTrace(scope, given, output)

    def can_split(self, shapes: Shapes, size: int, features: tuple[str, ...]) -> bool:
        """Say whether a batch of these shapes gives the same results ``size`` samples at a time."""
        if not self._has_modules:
            return True
        if self._watchlist.has_changed():
            self._forget_traces()
        return self._splitter.can_split(shapes, size, features)

    def _traced_for_proof(self, shapes: Shapes, features: Sequence[str]) -> Traced:
        with self.tracing(shapes) as traced:
            known = traced.scope.tracer.outputs
            outputs = [known[name] for name in features if name in known] or traced.output
            return Traced(current().graph, traced.inputs, flatten(outputs)[0])

    def output_for(self, shapes: Shapes) -> Spec | None:
        """Return `spec_of` the output for a few samples of these shapes, or say what fails."""
        if self._watchlist.has_changed():
            self._forget_traces()
        samples = tuple(shape[1:] for shape in shapes)
        if samples == self._trial_samples:
            return self._trial_output
        return self._outputs.get(None, samples, self._trace_output)

    def _trace_output(self, samples: Shapes) -> Spec | None:
        shapes = tuple((_TRIAL_BATCH, *sample) for sample in samples)
        with self.tracing(shapes, training=True) as traced:
            return spec_of(traced.output)

    def quantizable(self) -> dict[str, Shape]:
        """Return the shapes of the parameters that only traced operations read."""
        parameters = self.root.parameters()
        return {name: t.shape for name, t in parameters.items() if name not in self._volatile}

    def adapt(self, saved: Mapping[str, Any]) -> None:
        """Declare the adapters of these weights, before any tensor is allocated."""
        if not saved:
            return
        shapes, taken = self.quantizable(), self.root.tensors()
        owners = {info.qualify(n): (info, n) for info in self.root.walk() for n in info.params}
        for full_name, settings in dict(saved).items():
            op = f"the adapter of {full_name[:60]!r}"
            if len(shapes.get(full_name, ())) != 2:
                raise ValueError(f"{op} needs a matrix of that name, which the model lacks")
            if not taken.keys().isdisjoint(factor_names(full_name)):
                raise ValueError(f"{op} needs the names {listed(factor_names(full_name))}")
            info, name = owners[full_name]
            info.adapted[name] = Adapter.checked(op, settings)
            sizes = info.adapted[name].shapes(shapes[full_name])
            for factor, shape in zip(factor_names(name), sizes, strict=True):
                info.params[factor] = Declared(shape, self.store.dtype, 0.0)

    def learning(self, traced: ForwardTrace) -> dict[Port, Tensor]:
        """Return the parameters that are not frozen, by the ports of their gradients."""
        return {
            ("grad", name): traced.scope.tracer.tensor(name, declared)
            for name, declared in self.root.parameters().items()
            if name not in self.store.frozen
        }

    def predicting(self, shapes: Shapes, features: Sequence[str] = ()) -> Plan:
        """Plan a pass that gives the output, or else those of the layers named."""
        with self.tracing(shapes) as traced:
            known = traced.scope.tracer.outputs
            unknown = [name for name in features if name not in known]
            if unknown:
                raise ValueError(
                    f"features: no layer that runs is named {listed(unknown)}; those that do are "
                    f"{listed(filter(None, known), 20)}"
                )
            outputs = Outputs.deliver({name: known[name] for name in features} or traced.output)
            return self.preparation.plan(current().graph, outputs)

    def differentiating(self, shapes: Shapes, training: bool) -> Plan:
        """Plan a pass, then its parameters' gradients as stage 1, and as 2 its inputs' too."""
        with self.tracing(shapes, training=training, backward=True) as traced:
            trace, outputs = current(), Outputs.deliver(traced.output)
            params = self.learning(traced)
            inputs = {("dx", i): x for i, x in enumerate(traced.inputs) if x.dtype.kind == "f"}
            for sources in (params, params | inputs):
                trace.stage += 1
                floats = [(i, y) for i, y in enumerate(outputs.tensors) if y.dtype.kind == "f"]
                seeds = [(y, trace.input((f"dy{trace.stage}", i), y)) for i, y in floats]
                deliver_gradients(seeds, sources)
            graph = self.store.packed.widened_in(trace.graph)
            return Plan(graph, self.store.backend, outputs, repeatable=True)


def only_output(output: Any) -> Any:
    """Take a model's output out of a dict that holds nothing else, such as ``{"logits": y}``."""
    return next(iter(output.values())) if isinstance(output, dict) and len(output) == 1 else output


def spec_of(output: object) -> Spec | None:
    """Return the shape and the type of a model's output, unless it has several."""
    output = only_output(output)
    return Spec(output.shape, output.dtype) if isinstance(output, Tensor) else None


def _is_general_module(layer: Part) -> bool:
    """Say whether a layer is a module of unknown behaviour, which no built-in layer is."""
    if isinstance(layer, BuiltInLayer):
        return not is_library_class(type(layer))
    return isinstance(layer, Module)


def _check_traits(backend: Backend, custom: Sequence[LayerInfo]) -> None:
    """Require the traits that custom layers list."""
    missing: dict[str, str] = {}
    for info in custom:
        for trait in getattr(info.layer, "requires", ()):
            if not isinstance(backend, trait):
                missing.setdefault(trait.__name__, info.label)
    if missing:
        needs = "; ".join(f"{trait}, which {user} needs" for trait, user in missing.items())
        noun = "traits" if len(missing) > 1 else "trait"
        raise Unsupported(
            f"Model: the {backend.name} backend lacks the {noun} {needs}. nativenn.Chain completes "
            "a partial backend"
        )
