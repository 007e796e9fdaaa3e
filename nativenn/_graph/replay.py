"""Binding a plan to tensors and hooks at one shape, so that running it is a loop over calls."""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import itemgetter
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from nativenn._dispatch.kernel_call import BoundCall
from nativenn._graph.arena import ArenaLayout
from nativenn._graph.lower import Backend, BackendTensor, allocate, copier, lower
from nativenn._graph.memory import PlannedBuffer
from nativenn._graph.node import INPUT, OUTPUT, Node
from nativenn._graph.plan_cache import CachedPlan
from nativenn._graph.schedule import CallTemplate, Step, View
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import Port
from nativenn._lengths import evaluated, evaluated_shape

LARGE = 2**14
"""From this many elements, binding a node to the caller's tensor costs less than copying that."""

Finders = Mapping[str, Callable[[Any], BackendTensor]]
"""For each group of external ports whose tensors stay the same, the function that finds them."""

_Nested = TypeVar("_Nested")


@dataclass(eq=False)
class Placement:
    """A plan's memory in one workspace, which its replays at all shapes share."""

    cached: CachedPlan
    layout: ArenaLayout
    arena: Mapping[np.dtype[Any], Any]
    finders: Finders
    borrowed: dict[Port, BackendTensor] = field(default_factory=dict)
    """The caller's tensors for the external ports that have no finder, for the present run."""
    bound_to_borrowed: dict[Node, tuple[list[BackendTensor], list[BoundCall]]] = field(
        default_factory=dict
    )
    interruptions: int = 0
    """How often invariant work was interrupted. Replays share its results, so all redo it."""


class Binder:
    """Gives the backend's tensor for each view, and each step's calls, at one set of lengths."""

    def __init__(
        self, backend: Backend, placement: Placement, values: Sequence[float], slots: list[Any]
    ) -> None:
        self._backend, self.placement, self.values = backend, placement, values
        self._schedule = placement.cached.schedule
        self.slots = slots

    def find(self, view: View) -> Any:
        """Return the tensor for a view."""
        tensor = self.slots[view.number]
        if tensor is not None:
            return tensor
        buffer, placement, shape = view.buffer, self.placement, view.shape
        if view.symbols:
            shape = evaluated_shape(shape, self.values)
        if buffer.port is not None:
            whole = self._at(buffer.port)
            tensor = whole if whole.shape == shape else whole.reshape(shape)
            if buffer.port[0] not in placement.finders:
                return tensor
        elif buffer.constant is not None:
            tensor = placement.cached.constant(buffer).reshape(shape)
        elif buffer.in_arena:
            block, start = self._place_of(buffer)
            if block is not None:
                tensor = block[start : start + math.prod(shape)].reshape(shape)
        if tensor is None and self._schedule.whole.get(buffer, view) is view:
            tensor = allocate(self._backend, Spec(shape, view.dtype))
        elif tensor is None:
            tensor = self.find(self._schedule.whole[buffer]).reshape(shape)
        self.slots[view.number] = tensor
        return tensor

    def _place_of(self, buffer: PlannedBuffer) -> tuple[Any, int]:
        """Return a buffer's block of the arena, if the backend has one, and its offset there."""
        return self.placement.arena.get(buffer.value.dtype), self.placement.layout.offsets[buffer]

    def calls(self, step: Step) -> list[BoundCall]:
        """Bind a step. One that touches a borrowed tensor is bound when it runs."""
        finders = self.placement.finders
        if finders.keys() >= step.groups:
            return self._bind(step)
        ports = [port for port in step.ports if port[0] not in finders]
        return [partial(self._run_on_borrowed, step, ports)]

    def _at(self, port: Port) -> BackendTensor:
        finder = self.placement.finders.get(port[0])
        return self.placement.borrowed[port] if finder is None else finder(port[1])

    def tensor_of(self, t: Tensor) -> Any:
        """Return the tensor for a value of the trace."""
        return self.find(self._schedule.view_of[t])

    def _bind(self, step: Step) -> list[BoundCall]:
        if step.templates is not None:
            return self._bind_templates(step.templates, step.slots)
        node = step.node
        if node.op is OUTPUT:
            source = self.tensor_of(node.inputs[0])
            return [copier(self._backend, self._at(node.options["port"]), source)]
        if step.options is not None:
            node = replace(node, options=step.options(self.values))
        return lower(self._backend, node, self.tensor_of)

    def _bind_templates(
        self, templates: list[CallTemplate], needed: tuple[int, ...]
    ) -> list[BoundCall]:
        """Fill the ``needed`` slots, and bind calls to them. Only what `find` kept stays there."""
        slots, operands = self.slots, self._schedule.operands
        temporary = []
        try:
            for i in needed:
                if slots[i] is not None:
                    continue
                operand = operands[i]
                if type(operand) is View:
                    value = self.find(operand)
                elif type(operand) is itemgetter:
                    value = tuple(operand(slots))
                else:
                    value = operand(self.values)
                if slots[i] is None:
                    temporary.append(i)
                    slots[i] = value
            return [bind(*pick(slots)) for bind, pick in templates]
        finally:
            for i in temporary:
                slots[i] = None

    def _run_on_borrowed(self, step: Step, ports: Sequence[Port]) -> None:
        """Run a step, and bind it again first if one of these ports has a new tensor."""
        placement = self.placement
        tensors = [placement.borrowed[port] for port in ports]
        known = placement.bound_to_borrowed.get(step.node)
        if known is None or list(map(id, known[0])) != list(map(id, tensors)):
            known = placement.bound_to_borrowed[step.node] = tensors, self._bind(step)
        for call in known[1]:
            call()


class Replay:
    """A plan's calls at one shape, bound to an arena and to the caller's tensors.

    An external port without a finder takes whatever ``borrowed`` has for it when the plan runs.
    The calls of ``previous``, a replay of the same placement, serve again where no length changed.
    """

    def __init__(
        self,
        backend: Backend,
        placement: Placement,
        values: Sequence[float],
        previous: "Replay | None" = None,
    ) -> None:
        self.placement, self._values = placement, values
        self.plan, self.borrowed = placement.cached.plan, placement.borrowed
        self.interface = self.plan.interface
        self._backend, self._load = backend, backend._load
        self.to_numpy: Callable[[BackendTensor], NDArray[Any]] = backend._to_numpy

        schedule = placement.cached.schedule
        self._external = schedule.external
        self._calls: list[list[BoundCall]]
        if previous is None:
            self._binder = Binder(backend, placement, values, schedule.slots.copy())
            self._calls = [self._binder.calls(step) for step in schedule.steps]
            self.steps_bound = len(schedule.steps)
        else:
            self._bind_changes(backend, previous)
        self._stages = self._by_stage(skipped=())
        self._invariant = self.plan.invariant.nodes
        self._other_work: dict[int, list[BoundCall]] | None = None
        self._versions: dict[int, object] = {}
        """For each stage whose invariant work is done, the version of the weights that it read."""
        kept = (buffer.value for buffer in self.plan.memory.kept)
        self.kept_bytes = sum(evaluated(t.size, values) * t.dtype.itemsize for t in kept)
        self.ports: dict[str, dict[Any, Any]] = defaultdict(dict)
        """The plan's own tensors for its inputs and outputs, by group and name."""
        for group, name, view in schedule.own_ports:
            self.ports[group][name] = self._binder.find(view)

    def _by_stage(self, skipped: Container[Node]) -> dict[int, list[BoundCall]]:
        stages: dict[int, list[BoundCall]] = defaultdict(list)
        for step, calls in zip(self.placement.cached.schedule.steps, self._calls, strict=True):
            if step.node not in skipped:
                stages[step.node.stage] += calls
        return stages

    def _bind_changes(self, backend: Backend, previous: "Replay") -> None:
        cached = self.placement.cached
        axes = range(len(cached.lengths.axes))
        changed = sum(1 << i for i in axes if self._values[i] != previous._values[i])
        slots = previous._binder.slots.copy()
        for view in cached.schedule.varying_views:
            if view.symbols & changed:
                slots[view.number] = None
        self._binder = Binder(backend, self.placement, self._values, slots)
        self._calls, self.steps_bound = previous._calls.copy(), 0
        for i, step in enumerate(cached.schedule.steps):
            if step.symbols & changed:
                self._calls[i] = self._binder.calls(step)
                self.steps_bound += 1

    @property
    def kernels(self) -> list[tuple[Node, list[BoundCall]]]:
        """Each node that does work on every run, with its calls."""
        steps = zip(self.placement.cached.schedule.steps, self._calls, strict=True)
        skipped = self.plan.invariant.nodes
        return [(step.node, calls) for step, calls in steps if calls and step.node not in skipped]

    def evaluated(self, value: _Nested) -> _Nested:
        """Return a shape of the trace, or anything else with lengths, as it is in this replay."""
        return evaluated(value, self._values) if self._values else value

    def allocate(self, group: str) -> None:
        """Borrow new tensors for the external outputs of a group, which the caller then keeps."""
        for name, t in self._external.get((OUTPUT, group), {}).items():
            spec = Spec(self.evaluated(t.shape), t.dtype)
            self.borrowed[group, name] = allocate(self._backend, spec)

    def feed(self, group: str, arrays: Sequence[NDArray[np.generic]]) -> None:
        """Copy arrays, which have this replay's shapes, to the numbered inputs of a group.

        An external input borrows its array instead. An input that nothing reads is skipped.
        """
        for number, tensor in self.ports[group].items():
            self._load(tensor, arrays[number])
        for number in self._external.get((INPUT, group), ()):
            x = arrays[number]
            is_plain = x.flags.c_contiguous and x.flags.aligned
            self.borrowed[group, number] = self._backend.asarray(x if is_plain else x.copy())

    def complete(self) -> None:
        """Do nothing. A `ResumingReplay` runs here until its plan has an interface."""

    def release(self) -> None:
        """Let go of the borrowed tensors."""
        self.borrowed.clear()
        self.placement.bound_to_borrowed.clear()

    def run(self, stage: int = 0) -> None:
        """Make the calls of a stage."""
        if self._invariant:
            self._run_with_invariant_work(stage)
            return
        for call in self._stages[stage]:
            call()

    def _run_with_invariant_work(self, stage: int) -> None:
        version = self.plan.version(), self.placement.interruptions
        if self._versions.get(stage) == version:
            self._other_work = self._other_work or self._by_stage(skipped=self._invariant)
            for call in self._other_work[stage]:
                call()
            return
        try:
            for call in self._stages[stage]:
                call()
        except BaseException:
            self.placement.interruptions += 1
            raise
        self._versions[stage] = version
