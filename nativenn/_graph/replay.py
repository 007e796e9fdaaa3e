"""Binding a plan to tensors and hooks at one shape, so that running it is a loop over calls."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from nativenn._dispatch.kernel_call import BoundCall
from nativenn._graph.arena import ArenaLayout
from nativenn._graph.lower import Backend, allocate, copier, lower
from nativenn._graph.node import OUTPUT, Node
from nativenn._graph.plan_cache import CachedPlan
from nativenn._graph.schedule import Step, View
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import Port
from nativenn._lengths import evaluated

LARGE = 2**14
"""From this many elements, binding a node to the caller's tensor costs less than copying that."""

Finders = Mapping[str, Callable[[Any], Any]]
"""For each group of external ports whose tensors stay the same, the function that finds them."""

_Nested = TypeVar("_Nested")


@dataclass(eq=False)
class Placement:
    """A plan's memory in one workspace, which its replays at all shapes share."""

    cached: CachedPlan
    layout: ArenaLayout
    arena: Mapping[np.dtype[Any], Any]
    finders: Finders
    borrowed: dict[Port, Any] = field(default_factory=dict)
    """The caller's tensors for the external ports that have no finder, for the present run."""
    bound_to_borrowed: dict[Node, tuple[list[Any], list[BoundCall]]] = field(default_factory=dict)


class _Binder:
    """Gives the backend's tensor for each view, and each step's calls, at one set of lengths."""

    def __init__(
        self, backend: Backend, placement: Placement, values: Sequence[Any], tensors: list[Any]
    ) -> None:
        self._backend, self._placement, self._values = backend, placement, values
        self._schedule = placement.cached.schedule
        self.tensors = tensors

    def find(self, view: View) -> Any:
        tensor = self.tensors[view.number]
        if tensor is not None:
            return tensor
        buffer, placement, shape = view.buffer, self._placement, view.shape
        if view.symbols:
            values = self._values
            shape = tuple([n if type(n) is int else evaluated(n, values) for n in shape])
        if buffer.port is not None:
            whole = self._at(buffer.port)
            tensor = whole if whole.shape == shape else whole.reshape(shape)
            if buffer.port[0] not in placement.finders:
                return tensor
        elif buffer.constant is not None:
            tensor = placement.cached.constant(buffer).reshape(shape)
        elif buffer.in_arena and view.dtype in placement.arena:
            start = placement.layout.offsets[buffer]
            tensor = placement.arena[view.dtype][start : start + math.prod(shape)].reshape(shape)
        elif self._schedule.whole.get(buffer, view) is view:
            tensor = allocate(self._backend, Spec(shape, view.dtype))
        else:
            tensor = self.find(self._schedule.whole[buffer]).reshape(shape)
        self.tensors[view.number] = tensor
        return tensor

    def calls(self, step: Step) -> list[BoundCall]:
        """Bind a step. One that touches a borrowed tensor is bound when it runs."""
        finders = self._placement.finders
        ports = [port for port in step.ports if port[0] not in finders] if step.ports else ()
        return [partial(self._run_on_borrowed, step, ports)] if ports else self._bind(step)

    def _at(self, port: Port) -> Any:
        finder = self._placement.finders.get(port[0])
        return self._placement.borrowed[port] if finder is None else finder(port[1])

    def _tensor_of(self, t: Tensor) -> Any:
        return self.find(self._schedule.view_of[t])

    def _bind(self, step: Step) -> list[BoundCall]:
        if step.templates is not None:
            return [template.bound(self.find, self._values) for template in step.templates]
        node = step.node
        if node.op is OUTPUT:
            source = self._tensor_of(node.inputs[0])
            return [copier(self._backend, self._at(node.options["port"]), source)]
        if step.symbols:
            node = replace(node, options=evaluated(node.options, self._values))
        return lower(self._backend, node, self._tensor_of)

    def _run_on_borrowed(self, step: Step, ports: Sequence[Port]) -> None:
        """The step is bound anew if one of these ports has another tensor than last time."""
        placement = self._placement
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
        values: Sequence[Any],
        previous: "Replay | None" = None,
    ) -> None:
        self.placement, self._values = placement, values
        self.plan, self.borrowed = placement.cached.plan, placement.borrowed
        self.interface = self.plan.interface
        self._load = backend._load
        self.to_numpy: Callable[[Any], NDArray[Any]] = backend._to_numpy

        schedule = placement.cached.schedule
        self._calls: list[list[BoundCall]]
        if previous is None:
            self._binder = _Binder(backend, placement, values, [None] * schedule.view_count)
            self._calls = [self._binder.calls(step) for step in schedule.steps]
            self.steps_bound = len(schedule.steps)
        else:
            self._bind_changes(backend, previous)
        self._stages: dict[int, list[BoundCall]] = defaultdict(list)
        for step, calls in zip(schedule.steps, self._calls, strict=True):
            self._stages[step.node.stage] += calls
        self.ports: dict[str, dict[Any, Any]] = defaultdict(dict)
        """The plan's own tensors for its inputs and outputs, by group and name."""
        for group, name, view in schedule.own_ports:
            self.ports[group][name] = self._binder.find(view)

    def _bind_changes(self, backend: Backend, previous: "Replay") -> None:
        cached = self.placement.cached
        axes = range(len(cached.lengths.axes))
        changed = sum(1 << i for i in axes if self._values[i] != previous._values[i])
        tensors = previous._binder.tensors.copy()
        for view in cached.schedule.varying_views:
            if view.symbols & changed:
                tensors[view.number] = None
        self._binder = _Binder(backend, self.placement, self._values, tensors)
        self._calls, self.steps_bound = previous._calls.copy(), 0
        for i, step in enumerate(cached.schedule.steps):
            if step.symbols & changed:
                self._calls[i] = self._binder.calls(step)
                self.steps_bound += 1

    @property
    def kernels(self) -> list[tuple[Node, list[BoundCall]]]:
        """Each node that does work, with its calls."""
        steps = zip(self.placement.cached.schedule.steps, self._calls, strict=True)
        return [(step.node, calls) for step, calls in steps if calls]

    def evaluated(self, value: _Nested) -> _Nested:
        """Return a shape of the trace, or anything else with lengths, as it is in this replay."""
        return evaluated(value, self._values) if self._values else value

    def allocate(self, backend: Backend, t: Tensor) -> Any:
        """Return memory of its own for a value of the trace, to be borrowed."""
        return allocate(backend, Spec(self.evaluated(t.shape), t.dtype))

    def feed(self, group: str, arrays: Sequence[NDArray[np.generic]]) -> None:
        """Copy arrays of this replay's shapes to the numbered inputs of a group that are read."""
        for number, tensor in self.ports[group].items():
            self._load(tensor, arrays[number])

    def release(self) -> None:
        """Let go of the borrowed tensors."""
        self.borrowed.clear()
        self.placement.bound_to_borrowed.clear()

    def run(self, stage: int = 0) -> None:
        """Make the calls of a stage."""
        for call in self._stages[stage]:
            call()
