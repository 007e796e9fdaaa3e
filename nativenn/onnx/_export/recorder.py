"""Recording the steps of a trace that have an ONNX form."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, reduce
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from nativenn._arguments import Shape
from nativenn._graph.bodies import Body, bodies_of
from nativenn._graph.node import INPUT, READ, Node
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import current
from nativenn._graph.trees import flatten, mapped
from nativenn._lengths import Length, fixed, larger, present, smaller, symbols_in
from nativenn._lengths.sameness import same
from nativenn.onnx._description import Description
from nativenn.onnx._export.builder import shape_of_operand
from nativenn.onnx._export.lengths import ExportScope
from nativenn.onnx._export.rules import BROADCASTS, RULES
from nativenn.onnx._export.rules.control import WITH_BODIES
from nativenn.ops._base import passing


@dataclass(eq=False)
class RecordedCall:
    """A call that has a rule, or else a node of the trace."""

    name: str
    args: Any
    kwargs: Any
    results: list[Tensor]
    layer: str
    bodies: list[tuple[Body, list["RecordedCall"]]] = field(default_factory=list)
    """The steps within a loop, or within each branch."""


class _Place(NamedTuple):
    """Where a node stands: in the trace, or else in a body."""

    node: Node
    number: int
    body: Body | None


def _places(nodes: Sequence[Node], home: Body | None = None) -> Iterator[tuple[Tensor, _Place]]:
    for number, node in enumerate(nodes):
        yield from ((t, _Place(node, number, home)) for t in node.outputs)
        for body in bodies_of(node):
            yield from _places(body.nodes, body)


_signature = cache(inspect.signature)


class Recorder:
    """Records each outermost call that has a rule. The nodes stay too, as gradients read them."""

    def __init__(self, lengths: ExportScope) -> None:
        self._lengths = lengths
        self._steps: dict[Tensor, RecordedCall] = {}
        self._measured: list[Tensor] = []
        self.aliases: dict[Tensor, Tensor] = {}
        """The result of a step that stands for each value of its last nodes."""

    def __call__(self, f: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        name, lengths, trace = f.__name__.strip("_"), self._lengths, current()
        lengths.has_just_decided = False
        if name == "squeeze" and _arguments(f, args, kwargs)[1] is None:
            with lengths.asked_by("user"):  # It drops a free axis whenever that has length 1.
                return f(*args, **kwargs)
        if name not in RULES or name in WITH_BODIES:
            return f(*args, **kwargs)
        start, fixes, trace.recorder = len(trace.graph), len(lengths.fixes), None
        with lengths.asked_by("rule"):
            try:
                result = f(*args, **kwargs)
            finally:
                trace.recorder = self
            made = {t for node in trace.graph[start:] for t in node.outputs}
            # A function may return its argument, so each result gets a value of its own.
            own = mapped(lambda t: passing(t, backward=lambda dy: [dy]), result)
            given, results = _arguments(f, args, kwargs), flatten(own)[0]
            if name in BROADCASTS:
                own.shape = _broadcast_shape(own.shape, BROADCASTS[name](*given))
                if own.dtype != bool:
                    fixed(_lengths_that_decide_the_type(name, given))
            elif name == "onnx_graph":
                program, tensors = given
                reads = any(node.op is READ for node in trace.graph[start:])
                branches = any(node.branches() for node in program.description.nodes)
                if lengths.fixes[fixes:] or reads or branches:
                    del lengths.fixes[fixes:]
                    self._measure(results, program.description, tensors)
        step = RecordedCall(name, given, {}, results, trace.origin.layer)
        self._steps |= dict.fromkeys(results, step)
        pairs = zip(flatten(result)[0], results, strict=True)
        self.aliases |= {inner: outer for inner, outer in pairs if inner in made}
        return own

    def _measure(self, results: list[Tensor], graph: Description, given: dict[str, Any]) -> None:
        """Let an imported graph's results keep only the lengths that it declares.

        Its nodes hold at every length, but the formulas of its trace may not.
        """
        named = {
            name: n
            for port in graph.inputs
            for name, n in zip(port.shape or (), given[port.name].shape, strict=False)
            if type(name) is str
        }
        for t, port in zip(results, graph.outputs, strict=True):
            shape = list(t.shape)
            for axis, (n, name) in enumerate(zip_longest(t.shape, (port.shape or ())[: t.ndim])):
                if not same(n, named.get(name, name)):
                    shape[axis] = self._lengths.measured(present(n))
            t.shape = tuple(shape)
        self._measured += results

    def needed(self, outputs: list[Tensor]) -> list[RecordedCall]:
        """Return the steps that the outputs depend on."""
        places = dict(_places(current().graph))
        found: set[RecordedCall] = set()
        waiting = [*outputs, *self._measured]
        while waiting:
            t = waiting.pop()
            t = self.aliases.get(t, t)
            if t not in places:  # A loop gives it to its body.
                continue
            if t not in self._steps:
                node = places[t].node
                self._steps |= dict.fromkeys(node.outputs, _step_of(node))
            step = self._steps[t]
            if step not in found:
                found.add(step)
                waiting += (leaf for leaf in flatten(step.args)[0] if isinstance(leaf, Tensor))
                waiting += (t for body, _ in step.bodies for t in body.results())
        within: dict[Body | None, list[RecordedCall]] = {None: []}
        within.update(pair for step in found for pair in step.bodies)
        for step in sorted(found, key=lambda step: places[step.results[-1]].number):
            within[places[step.results[-1]].body].append(step)
        return within[None]


def _arguments(f: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Return all the arguments of a call, in order."""
    bound = _signature(f).bind(*args, **kwargs)
    bound.apply_defaults()
    return mapped(_plain, (*bound.args, *bound.kwargs.values()))


def _plain(value: Any) -> Any:
    """Return an argument as a plain number or array, if it is like one."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, (Tensor, Length, type)):
        return value
    return np.asarray(value) if isinstance(value, range) or hasattr(value, "__array__") else value


def _lengths_that_decide_the_type(name: str, operands: Sequence[Any]) -> list[Any]:
    """A number widens integers that cannot hold it, and a negative power of them has floats."""
    types = [x.dtype for x in operands if isinstance(x, Tensor) and x.dtype != bool]
    if not types or any(dtype.kind == "f" for dtype in types):
        return []
    whole = [n for n in operands if symbols_in(n) and type(present(n)) is int]
    if not any(dtype in (np.int32, np.int64) for dtype in types):
        return whole
    return [n for n in whole if name == "power" and n is operands[1] and larger(n, 0) is not n]


def _broadcast_shape(traced: Shape, operands: Sequence[Any]) -> Shape:
    """Return a result's shape in formulas that hold whichever of the operands' lengths is 1."""
    backwards = (shape_of_operand(x)[::-1] for x in operands)
    columns = zip_longest(*backwards, fillvalue=1)
    lengths = [reduce(_broadcast_length, column) for column in columns][::-1]
    return (*lengths, *traced[len(lengths) :])


def _broadcast_length(a: Any, b: Any) -> Any:
    for one, other in (a, b), (b, a):
        if same(one, other) or same(other, 1) or _is_start_of(other, one):
            return one
    if symbols_in(a) and symbols_in(b):
        return larger(a, b) * smaller(smaller(a, b), 1)
    return b if symbols_in(a) else a


def _is_start_of(part: Any, whole: Any) -> bool:
    """Say whether ``part`` is ``min(whole, limit)``, which is 1 whenever ``whole`` is."""
    op, *operands = part.formula if isinstance(part, Length) else ("",)
    limits = [n for n in operands if n is not whole]
    return op == "min" and len(limits) == 1 and type(limits[0]) is int and limits[0] > 0


def _step_of(node: Node) -> RecordedCall:
    name, layer = node.op.name, node.origin.layer
    if node.op.effect:
        raise TypeError(
            f"export: {layer} runs Python of its own, which an ONNX file cannot hold; write it as "
            "an nn.Module with nativenn.ops"
        )
    if node.op is INPUT and node.options["port"][0] == "called":
        raise TypeError(
            f"export: {layer} belongs to another model, which this one calls; make its layers "
            "attributes of this model, and load their weights"
        )
    if name not in RULES and node.op is not INPUT:
        raise ValueError(f"export: the operation {name}, in {layer}, has no ONNX form")
    inputs, options = node.inputs, dict(node.options)
    if name == "passing":  # The rest serves its gradient.
        inputs, options = inputs[:1], {}
    bodies = bodies_of(node)
    if bodies:  # An inner graph sees the values around it.
        inputs, options = inputs[: len(inputs) - len(bodies[0].free)], {}
    return RecordedCall(
        name, inputs, options, list(node.outputs), layer, [(body, []) for body in bodies]
    )
