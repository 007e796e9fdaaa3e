"""A plan's steps, each with the free axes that it depends on. A new length binds only its own."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nativenn._arguments import Shape
from nativenn._dispatch.binding import binder
from nativenn._dispatch.kernel_call import BoundCall, KernelCall
from nativenn._graph.lower import Backend, calls_of, unsupported
from nativenn._graph.memory import Buffer, Memory
from nativenn._graph.node import CONSTANT, INPUT, OUTPUT, Node, Operation
from nativenn._graph.tensor import PYTHON, Tensor
from nativenn._graph.trace import Port
from nativenn._lengths import evaluated, symbols_in
from nativenn.traits import Unsupported


class View:
    """A buffer under a shape, which stands for a backend's tensor until a plan is bound.

    Equal views are one object, and so are their tensors, as work in place requires.
    """

    __slots__ = ("_views", "buffer", "number", "shape", "symbols")

    def __init__(self, views: "_Views", buffer: Buffer, shape: Shape, symbols: int) -> None:
        self._views: _Views | None = views
        self.buffer, self.shape, self.symbols = buffer, shape, symbols
        self.number = len(views.all)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the elements."""
        return self.buffer.value.dtype

    def reshape(self, shape: Shape) -> "View":
        """Return the same buffer under another shape."""
        assert self._views is not None
        return self._views.of(self.buffer, tuple(shape))


class _Views:
    def __init__(self, varies: bool) -> None:
        self.all: list[View] = []
        self._varies = varies
        self._known: dict[Hashable, View] = {}

    def of(self, buffer: Buffer, shape: Shape) -> View:
        view = self._known.get((buffer, shape))
        if view is None:
            symbols = symbols_in((shape, buffer.value.shape)) if self._varies else 0
            symbols |= buffer.kept_for
            view = self._known[buffer, shape] = View(self, buffer, shape, symbols)
            self.all.append(view)
        return view


class CallTemplate:
    """A call of a hook whose tensors are views, and whose other arguments may hold lengths."""

    def __init__(self, backend: Backend, call: KernelCall) -> None:
        self._bind, self._args = binder(backend, call), call.args
        self._views = [(i, arg) for i, arg in enumerate(call.args) if isinstance(arg, View)]
        self._groups = [(i, arg) for i, arg in enumerate(call.args) if _is_group_of_views(arg)]
        self._settings = [(i, arg) for i, arg in enumerate(call.args) if symbols_in(arg)]

    def bound(self, find: Callable[[View], Any], values: Sequence[Any]) -> BoundCall:
        """Return the call for these values of the lengths, on the tensors that ``find`` gives."""
        args = list(self._args)
        for i, view in self._views:
            args[i] = find(view)
        for i, group in self._groups:
            args[i] = tuple(map(find, group))
        for i, setting in self._settings:
            args[i] = evaluated(setting, values)
        return self._bind(*args)


def _is_group_of_views(arg: object) -> bool:
    return type(arg) is tuple and bool(arg) and isinstance(arg[0], View)


@dataclass(slots=True)
class Step:
    """A node that has work to do."""

    node: Node
    ports: list[Port]
    """The ports of the caller's tensors that it touches."""
    symbols: int = 0
    """A bit for each free axis that it depends on."""
    templates: list[CallTemplate] | None = None
    """Set if it varies and only calls hooks. Any other step is lowered whenever it is bound."""


class OwnPort(NamedTuple):
    """An input or an output whose memory is the plan's."""

    group: str
    name: Hashable
    view: View


class Schedule:
    """What binding a plan needs to know. ``varies`` says whether its trace had free axes.

    It is made while the trace's lengths are open, since a lowering may compare them.
    """

    def __init__(self, backend: Backend, memory: Memory, varies: bool) -> None:
        views = _Views(varies)
        self.view_of = {t: views.of(buffer, t.shape) for t, buffer in memory.buffers.items()}
        own = *memory.scratch, *memory.kept
        self.whole = {buffer: views.of(buffer, buffer.value.shape) for buffer in own}
        self.scratch_sizes = [buffer.value.size for buffer in memory.scratch]
        self.own_ports: list[OwnPort] = []
        self.external: dict[tuple[Operation, str], dict[Any, Tensor]] = {}
        """The inputs and the outputs whose memory is the caller's, by group and name."""
        self.steps: list[Step] = []
        for node in memory.graph:
            self._enter(node)
        if varies:
            for step in self.steps:
                self._prepare_for_lengths(backend, step)
        self.view_count = len(views.all)
        self.varying_views = [view for view in views.all if view.symbols]
        for view in views.all:
            view._views = None  # A circle of references would keep constants until a collection.

    def _enter(self, node: Node) -> None:
        if node.op.view or node.op is CONSTANT:
            return
        views = [self.view_of[t] for t in (*node.reads(), *node.outputs)]
        ports = [view.buffer.port for view in views if view.buffer.port is not None]
        if node.op in (INPUT, OUTPUT):
            port = node.options["port"]
            if not node.options["external"]:
                self.own_ports.append(OwnPort(port[0], port[1], views[0]))
                return
            (value,) = node.inputs or node.outputs
            self.external.setdefault((node.op, port[0]), {})[port[1]] = value
            if port in ports:
                return
            ports.append(port)
        self.steps.append(Step(node, ports))

    def _prepare_for_lengths(self, backend: Backend, step: Step) -> None:
        node = step.node
        values: list[Tensor] = [*node.reads(), *node.outputs]
        step.symbols = symbols_in(node.options)
        for t in values:
            step.symbols |= self.view_of[t].symbols
        has_cells = any(t.dtype == PYTHON for t in values)
        if not step.symbols or node.op.effect or node.op.lowering_rule is None or has_cells:
            return
        calls = list(calls_of(backend, node, self.view_of.__getitem__))
        hook_calls = [call for call in calls if isinstance(call, KernelCall)]
        if len(hook_calls) == len(calls):
            try:
                step.templates = [CallTemplate(backend, call) for call in hook_calls]
            except Unsupported as error:
                raise unsupported(node, error) from None
