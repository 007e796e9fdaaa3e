"""A plan's steps, each with the free axes that it depends on. A new length binds only its own."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from nativenn._arguments import Shape
from nativenn._dispatch.binding import binder
from nativenn._dispatch.kernel_call import BoundCall, KernelCall
from nativenn._graph.lower import Backend, calls_of, unsupported
from nativenn._graph.memory import Memory, PlannedBuffer
from nativenn._graph.node import CONSTANT, INPUT, OUTPUT, Node, Operation
from nativenn._graph.tensor import PYTHON, Tensor
from nativenn._graph.trace import Port
from nativenn._lengths import evaluator, lengths_in, symbols_in
from nativenn.traits import Unsupported


class View:
    """A buffer under a shape, which stands for a backend's tensor until a plan is bound.

    Equal views are one object, and so are their tensors, as work in place requires.
    """

    __slots__ = ("_views", "buffer", "number", "shape", "symbols")

    def __init__(self, views: "_Views", buffer: PlannedBuffer, shape: Shape, symbols: int) -> None:
        self._views: _Views | None = views
        self.buffer, self.shape, self.symbols = buffer, shape, symbols
        self.number = len(views.slots)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the elements."""
        return self.buffer.value.dtype

    def reshape(self, shape: Shape) -> "View":
        """Return the same buffer under another shape."""
        assert self._views is not None
        return self._views.of(self.buffer, tuple(shape))


class _Views:
    """Gives a slot to each view, and to each other argument of a call that varies."""

    def __init__(self, varies: bool) -> None:
        self.all: list[View] = []
        self.operands: list[Any] = []
        self.slots: list[Any] = []
        self._varies = varies
        self._known: dict[Hashable, View] = {}
        self._plain: dict[int, int] = {}

    def of(self, buffer: PlannedBuffer, shape: Shape) -> View:
        view = self._known.get((buffer, shape))
        if view is None:
            symbols = symbols_in((shape, buffer.value.shape)) if self._varies else 0
            symbols |= buffer.kept_for
            view = self._known[buffer, shape] = View(self, buffer, shape, symbols)
            self.all.append(view)
            self._add(view, None)
        return view

    def slot_of(self, arg: object, needed: dict[int, None]) -> int:
        """Also add the slots that a binding has to fill for it to ``needed``, in order."""
        if isinstance(arg, View):
            needed[arg.number] = None
            return arg.number
        if type(arg) is tuple and arg and isinstance(arg[0], View):
            arg = _picker([self.slot_of(view, needed) for view in arg])
        if type(arg) is itemgetter or symbols_in(arg):
            needed[len(self.slots)] = None
            return self._add(arg if type(arg) is itemgetter else evaluator(arg), None)
        if id(arg) not in self._plain:
            self._plain[id(arg)] = self._add(None, arg)
        return self._plain[id(arg)]

    def _add(self, operand: object, value: object) -> int:
        self.operands.append(operand)
        self.slots.append(value)
        return len(self.slots) - 1


class CallTemplate(NamedTuple):
    """A call of a hook. ``bind(*pick(slots))`` binds it, once its slots have been filled.

    After a run, Python's caches are cold, so binding takes as long as it has objects to touch.
    """

    bind: Callable[..., BoundCall]
    pick: Callable[[list[Any]], Sequence[Any]]


@dataclass(slots=True)
class Step:
    """A node that has work to do."""

    node: Node
    ports: list[Port]
    """The ports of the caller's tensors that it touches."""
    groups: frozenset[str]
    """The groups of those ports."""
    symbols: int = 0
    """A bit for each free axis that it depends on."""
    options: Callable[[Sequence[Any]], dict[str, Any]] | None = None
    """Gives the node's options at some lengths, if they have any and there are no templates."""
    templates: list[CallTemplate] | None = None
    """Set if it varies and only calls hooks. Any other step is lowered whenever it is bound."""
    slots: tuple[int, ...] = ()
    """Those that its templates read, and that a binding has to fill."""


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
                self._prepare_for_lengths(backend, step, views)
                if step.templates is None and lengths_in(step.node.options):
                    step.options = evaluator(step.node.options)
        self.slots, self.operands = views.slots, views.operands
        """A binding starts from ``slots``, and fills in those that have an operand.

        That is a view, a setting's `evaluator`, or what picks a tuple of tensors from other slots.
        """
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
        self.steps.append(Step(node, ports, frozenset(group for group, _ in ports)))

    def _prepare_for_lengths(self, backend: Backend, step: Step, views: _Views) -> None:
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
                binders = [binder(backend, call) for call in hook_calls]
            except Unsupported as error:
                raise unsupported(node, error) from None
            needed: dict[int, None] = {}
            slots = [[views.slot_of(arg, needed) for arg in call.args] for call in hook_calls]
            step.templates = list(map(CallTemplate, binders, map(_picker, slots)))
            step.slots = tuple(needed)


def _picker(slots: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    return itemgetter(*slots) if len(slots) > 1 else itemgetter(slice(slots[0], slots[0] + 1))
