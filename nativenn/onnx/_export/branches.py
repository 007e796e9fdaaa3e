"""Following each side of the user's comparisons of lengths, and joining the sides with `If`.

A side that only raises is left out, so an ``assert`` costs a short trace and adds no node.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from nativenn._frames import line_that_raised
from nativenn._graph.reading import reading_into
from nativenn._graph.trees import flatten
from nativenn._lengths import present
from nativenn.onnx._description import Branch, Description, OnnxNode, ValueInfo
from nativenn.onnx._export.axes import FreeAxes
from nativenn.onnx._export.builder import Builder, NoFormula, Symbol
from nativenn.onnx._export.graph import GraphWriter
from nativenn.onnx._export.lengths import Answers, Decision, ExportScope
from nativenn.onnx._export.recorder import Recorder

_MAX_PATHS = 16
_MAX_TRACES = 500

_FIXED = (
    "takes it for a plain number, as len, int, range, NumPy and f-strings do; write x.shape[0] for "
    "len(x), ops.arange, ops.ones and their kin for NumPy's, n ** 0.5 for a root, and "
    "ops.take(table, ops.arange(n), 0) for an array's table[:n]"
)


@dataclass
class _Path:
    """One trace. It has a graph unless it has raised, or has fixed a length."""

    lengths: ExportScope
    graph: Description | None = None
    error: Exception | None = None

    def only_raises(self) -> bool:
        """Say whether its decisions alone led to the error. Its message may quote lengths."""
        quoted = all(str(number) in str(self.error) for number in self.lengths.plain_numbers)
        return self.error is not None and self.lengths.has_just_decided and quoted


def described(axes: FreeAxes) -> Description:
    """Return the graph that gives the model's results at every length that it takes."""
    explorer = _Explorer(axes)
    first = explorer.traced(axes.lengths, {})
    if first.error is not None:
        line, cause = line_that_raised(first.error), first.error.__cause__ or first.error
        reason = f"{line} fails with a nativenn.Length in place of an int: {cause}"
        raise axes.refusal(range(len(axes.names)), reason) from first.error
    names = axes.shared_names(first.lengths) if first.graph else {}
    graph = explorer.joined_below(first, {})
    assert graph is not None

    def named(ports: Sequence[ValueInfo]) -> tuple[ValueInfo, ...]:
        return tuple(p._replace(shape=tuple(names.get(n, n) for n in p.shape)) for p in ports)

    return replace(graph, inputs=named(graph.inputs), outputs=named(graph.outputs))


class _Explorer:
    def __init__(self, axes: FreeAxes) -> None:
        self._axes = axes
        self._numbering: dict[Hashable, int] = {}
        self._paths = self._traces = 0

    def traced(self, values: Sequence[int], answers: Answers) -> _Path:
        """Trace the model at these lengths, and with these answers even if they are untrue."""
        self._traces += 1
        lengths, has_run = ExportScope(values, answers, self._numbering), False
        recorder, shapes = Recorder(lengths), self._axes.shapes(lengths.axes)
        try:
            network = self._axes.model._network
            with reading_into(lengths, None, {}), network.tracing(shapes, recorder) as traced:
                has_run = True
                steps = recorder.needed(flatten(traced.output)[0])
            if lengths.fixes:
                return _Path(lengths)
            writer = GraphWriter(self._axes, traced.inputs, recorder.aliases)
            for step in steps:
                writer.write(step, lengths)
            return _Path(lengths, writer.finished(traced.output))
        except Exception as error:
            if has_run:  # The export itself refuses.
                raise
            return _Path(lengths, error=error)
        finally:
            lengths.close()

    def joined_below(self, path: _Path, answers: Answers) -> Description | None:
        """Return the graph of all paths that start with these answers, unless they all raise."""
        if path.error is None:
            self._paths += 1
            path, answers = self._without_shortcuts(path, answers)
        graph = path.graph
        decisions = path.lengths.decisions
        keys = [key for key in decisions if decisions[key].is_users and key not in answers]
        while keys:
            key = keys.pop()
            decision = decisions[key]
            earlier = {k: decisions[k].answer for k in keys}
            changed = {**answers, **earlier, key: not decision.answer}
            other = self.joined_below(self._other_side(path, changed, decision), changed)
            if graph is None or other is None:
                graph = graph or other
            elif not _are_alike(graph, other):
                sides = (graph, other) if decision.answer else (other, graph)
                graph = self._joined(path.lengths, decision, *sides)
        return graph

    def _without_shortcuts(self, path: _Path, answers: Answers) -> tuple[_Path, Answers]:
        """Tell our own code that lengths differ, except where it requires them to be equal."""
        if path.graph is None:
            fix = path.lengths.fixes[0]
            raise self._axes.refusal(self._axes.within(fix.left), f"{fix.line} {_FIXED}")
        for key, decision in path.lengths.decisions.items():
            if not (decision.is_users or key in answers):
                changed = {**answers, key: False}
                general = self.traced(_values(path.lengths), changed)
                if general.error is None:
                    return self._without_shortcuts(general, changed)
                answers = {**answers, key: True}
        return path, answers

    def _other_side(self, path: _Path, answers: Answers, decision: Decision) -> _Path:
        """An untrue answer can make shapes clash, and then lengths are needed that make it true."""
        if self._paths > _MAX_PATHS or self._traces > _MAX_TRACES:
            raise self._refusal(decision, f"there are more than {_MAX_PATHS} paths")
        untrue = self.traced(_values(path.lengths), answers)
        if untrue.error is None or untrue.only_raises():
            return untrue
        for values in self._lengths_that_answer(path.lengths, answers, decision):
            true = self.traced(values, answers)
            if true.error is None:
                return true
        error = untrue.error.__cause__ or untrue.error
        raise self._refusal(decision, f"the other side could not be traced ({error})")

    def _lengths_that_answer(
        self, lengths: ExportScope, answers: Answers, decision: Decision
    ) -> Iterator[list[int]]:
        """Yield a few. Multiples suit a model's strides, and the nearest lengths its tables."""
        values, operands = _values(lengths), (decision.left, decision.right)
        for i in self._axes.within(operands):
            n = values[i]
            multiples = [m for k in range(1, 21) for m in (n << k, n >> k) if m > 1]
            centres = [n, *(int(present(number)) for number in operands)]
            near = {max(centre + offset, 0) for centre in centres for offset in range(-32, 33)}
            for candidates in multiples, sorted(near, key=lambda m: (m < 2, abs(m - n))):
                each = ([*values[:i], m, *values[i + 1 :]] for m in candidates)
                yield from islice((v for v in each if lengths.would_answer(v, answers)), 4)

    def _joined(
        self, lengths: ExportScope, decision: Decision, yes: Description, no: Description
    ) -> Description:
        """Return a graph that runs one of two. They share their inputs, weights and constants."""
        kinds = ([(p.name, p.dtype, len(p.shape)) for p in side.outputs] for side in (yes, no))
        if next(kinds) != next(kinds):
            raise self._refusal(decision, "the outputs of its sides differ in type or in rank")
        b = Builder(self._axes.model.dtype)
        b.names.update(port.name for port in (*yes.given(), *no.given(), *yes.outputs))
        for port, shape in zip(yes.inputs, self._axes.shapes(lengths.axes), strict=True):
            b.record_lengths(Symbol(port.name, np.dtype(port.dtype), shape))
        try:
            condition = b.comparison(decision.op, decision.left, decision.right)
        except NoFormula:
            raise ValueError(
                f"export: {decision.line} branches on a length that values or an imported graph "
                "decide, which a file cannot do; write ops.where or ops.cond"
            ) from None
        names = tuple(port.name for port in yes.outputs)
        sides = {"then_branch": _branch(b, yes), "else_branch": _branch(b, no)}
        return Description(
            yes.inputs,
            tuple(map(_either_output, yes.outputs, no.outputs)),
            (*b.nodes, OnnxNode("If", (condition,), names, sides)),
            b.constants,
            tuple(dict.fromkeys(yes.weights + no.weights)),
            tuple(dict.fromkeys(yes.statistics + no.statistics)),
            max(yes.opset, no.opset),
        )

    def _refusal(self, decision: Decision, reason: str) -> ValueError:
        numbers = self._axes.within((decision.left, decision.right))
        return self._axes.refusal(numbers, f"{decision.line} branches on it, and {reason}")


def _values(lengths: ExportScope) -> list[int]:
    return [axis.value for axis in lengths.axes]


def _are_alike(a: Description, b: Description) -> bool:
    if (a.nodes, a.outputs, list(a.constants)) != (b.nodes, b.outputs, list(b.constants)):
        return False
    pairs = zip(a.constants.values(), b.constants.values(), strict=True)
    return all((x.dtype, x.shape, x.tobytes()) == (y.dtype, y.shape, y.tobytes()) for x, y in pairs)


def _branch(b: Builder, side: Description) -> Branch:
    nodes, names = b.copied(side, {port.name: port.name for port in side.given()})
    return Branch(nodes, tuple(names[port.name] for port in side.outputs))


def _either_output(a: ValueInfo, b: ValueInfo) -> ValueInfo:
    pairs = enumerate(zip(a.shape, b.shape, strict=True))
    return a._replace(shape=tuple(n if n == m else f"{a.name}_{i}" for i, (n, m) in pairs))
