"""Proving that a network keeps the rows of its inputs apart, so that it can run on them in pieces.

The proof compares traces for two numbers of rows. They must apply the same operations to the same
constants, so that nothing depends on that number. Each value that follows from the inputs must hold
its rows along one axis, which no operation reads across and no constant varies along.

Both numbers are free lengths, so all that the proof compares becomes a condition, and its verdict
serves every other number of rows and shape of a sample that meets those.

Whatever is not understood here counts as mixing the rows. That costs memory, and never a result.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import Shape
from nativenn._dispatch.registry import get_backend
from nativenn._graph.families import Shapes
from nativenn._graph.gradients import downstream
from nativenn._graph.node import CONSTANT, INPUT, READ, Graph, Node
from nativenn._graph.passes.constant_folding import known_value
from nativenn._graph.tensor import Tensor
from nativenn._lengths import larger, symbols_in
from nativenn.nn._model.findings import Findings
from nativenn.nn._model.row_axes import RowStep, step_of
from nativenn.nn._model.row_bodies import written_out

_MAX_INDICES = 2**26  # of one `take`, to be computed for a proof
_MOVEMENTS = ("reshape", "transpose", "copy", "slice", "take", "numpy")

PROVING = ContextVar("proving", default=False)
"""Whether the current trace serves a proof. It is never run, so it may hold `by_row` nodes."""


class Traced(NamedTuple):
    """A graph whose inputs have the same number of rows, on their first axes."""

    graph: Graph
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]


class Splitter:
    """Says whether a network may run in pieces. ``trace(shapes, key)`` traces it for a batch."""

    def __init__(self, trace: Callable[[Shapes, Any], Traced]) -> None:
        self._trace = trace
        self._verdicts = Findings[bool](always_free=1)

    def can_split(self, shapes: Shapes, size: int, key: Hashable = ()) -> bool:
        """Say whether inputs of these shapes give the same results ``size`` rows at a time."""
        question = (shapes[0][0], size), *(shape[1:] for shape in shapes)
        return self._verdicts.get(key, question, partial(self._prove, key))

    def _prove(self, key: Hashable, question: Shapes) -> bool:
        (count, size), *samples = question

        def traced(rows: int) -> Traced | None:
            token = PROVING.set(True)
            try:
                return self._trace(tuple((rows, *sample) for sample in samples), key)
            except (ValueError, IndexError):
                if symbols_in(question):
                    raise  # The lengths may be at fault, so plain numbers are tried next.
                return None
            finally:
                PROVING.reset(token)

        # All rows at once may pass a limit on sizes, which is a reason to split them.
        rows = larger(count, 3)
        whole = traced(rows)
        while whole is None and rows // 2 > max(size, 2):
            rows //= 2
            whole = traced(rows)
        if whole is None:
            return False
        for piece in (size, count % size) if count % size else (size,):
            # A single row has no axis to follow, so it is compared with a pair.
            part = traced(larger(piece, 2))
            if part is None or not keeps_rows_apart(whole, part):
                return False
            if piece == 1:
                single = traced(piece)
                if single is None or _outline(single) != _outline(part):
                    return False
        return True


def keeps_rows_apart(first: Traced, second: Traced) -> bool:
    """Say whether two traces, for different numbers of rows, apply one function to each row."""
    return _Proof(first, second, by_position=False).holds()


def reads_no_other_row(traced: Traced) -> bool:
    """Say whether each row's result is independent of the others. Its position may matter."""
    return _Proof(traced, traced, by_position=True).holds()


class _RowAxis(NamedTuple):
    """Where a value holds its rows: index ``i`` of ``axis`` belongs to row ``i // run % count``.

    An axis holds more than the rows once a reshape has merged it with its neighbours.
    """

    axis: int
    run: int


class _Mixed(Exception):
    """The rows may meet."""


def _require(condition: object) -> None:
    if not condition:
        raise _Mixed


class _Proof:
    """Walks two traces side by side. A value that has no `_RowAxis` is the same for all rows."""

    def __init__(self, first: Traced, second: Traced, by_position: bool) -> None:
        self._first, self._second, self._by_position = first, second, by_position
        self._counts = first.inputs[0].shape[0], second.inputs[0].shape[0]
        self._twins: dict[Tensor | None, Tensor | None] = {None: None}
        self._rows: dict[Tensor | None, _RowAxis] = dict.fromkeys(first.inputs, _RowAxis(0, 1))

    def holds(self) -> bool:
        if self._first.graph.has(READ):  # Any row may bear on a length that comes from values.
            return False
        steps, others = _needed_steps(self._first), _needed_steps(self._second)
        outputs = self._first.outputs
        try:
            _require(len(steps) == len(others))
            for step, other in zip(steps, others, strict=True):
                self._follow(step, other)
            _require(self._are_twins(outputs, self._second.outputs))
        except _Mixed:
            return False
        count = self._counts[0]
        return all(self._rows.get(t) == _RowAxis(0, 1) and t.shape[0] == count for t in outputs)

    def _are_twins(self, values: Sequence[Tensor | None], others: Sequence[Tensor | None]) -> bool:
        # `==` would trace a comparison of the tensors.
        return [id(self._twins[t]) for t in values] == [id(t) for t in others]

    def _follow(self, step: RowStep, other: RowStep) -> None:
        """Find the rows of a step's results, and require its twin to do the same."""
        node, twin = step.node, other.node
        _require(node.op is twin.op and len(node.outputs) == len(twin.outputs))
        _require(self._are_twins(step.inputs, other.inputs) and step.settings == other.settings)
        self._twins.update(zip(node.outputs, twin.outputs, strict=True))
        if node.op is CONSTANT:
            self._follow_constant(node, twin)
        elif any(t in self._rows for t in step.inputs):
            self._rows.update(self._rows_of_results(step, other))
        elif node.op is not INPUT:
            self._follow_shared(step, twin)
        for t, u in zip(node.outputs, twin.outputs, strict=True):
            rows = self._rows.get(t)
            _require(t.dtype == u.dtype)
            _require(_row_shape(t, rows, self._counts[0]) == _row_shape(u, rows, self._counts[1]))

    def _rows_of_results(self, step: RowStep, other: RowStep) -> dict[Tensor | None, _RowAxis]:
        given = [self._rows.get(t) for t in step.inputs]
        found, picked = self._moved(step, given, self._counts[0])
        other_found, other_picked = self._moved(other, given, self._counts[1])
        _require(found == other_found)
        if picked is not None and other_picked is not None:
            _require(_are_equal(picked, other_picked))
        return dict(zip(step.node.outputs, found, strict=False))

    def _moved(
        self, step: RowStep, given: list[_RowAxis | None], count: int
    ) -> tuple[list[_RowAxis], NDArray[Any] | None]:
        """Return the rows of each result, and the constant indices that each row is read at."""
        node, rows = step.node, given[0]
        if rows is not None and node.op.name == "reshape":
            return [_reshaped(rows, node.inputs[0].shape, node.outputs[0].shape, count)], None
        if rows is not None and step.indices is not None and rows.axis == step.settings["axis"]:
            axis, within = _own_rows(step.indices, rows.run, count)
            return [_RowAxis(rows.axis + axis, 1)], within
        return _carried(step, given, self._by_position), step.indices

    def _follow_constant(self, node: Node, twin: Node) -> None:
        """A constant may repeat once for each row, as a first state of zeros does."""
        array, other = node.options["array"], twin.options["array"]
        axis = self._grown_axis(node.outputs[0], twin.outputs[0])
        if axis is not None:
            array, other = _repeated_part(array, axis), _repeated_part(other, axis)
        _require(array is other or _are_equal(array, other))

    def _follow_shared(self, step: RowStep, twin: Node) -> None:
        """A value that no row decides may be broadcast to the rows, or be drawn for each."""
        if step.node.op.name == "random":
            # Pieces draw numbers of their own, so they cannot share a draw.
            axis = self._grown_axis(step.node.outputs[0], twin.outputs[0])
            _require(axis is not None or self._by_position)
        elif step.broadcasts:
            self._grown_axis(step.node.outputs[0], twin.outputs[0])

    def _grown_axis(self, t: Tensor, twin: Tensor) -> int | None:
        """Take the axis whose length differs between the traces, if any, for that of the rows."""
        _require(t.ndim == twin.ndim)
        for axis, length in enumerate(t.shape):
            if length != twin.shape[axis]:
                _require(length and twin.shape[axis])
                self._rows[t] = _RowAxis(axis, length // self._counts[0])
                return axis
        return None


def _needed_steps(traced: Traced) -> list[RowStep]:
    """Return the steps that the outputs depend on, in order."""
    graph = written_out(traced.graph)
    producers = graph.producers()
    sources = [node.outputs[0] for node in graph if node.op is INPUT]
    variable = downstream(graph, sources, through_integers=True)
    data = downstream(graph, traced.inputs, through_integers=True)
    count = traced.inputs[0].shape[0]
    needed, steps = set(traced.outputs), []
    for node in reversed(graph):
        if needed.isdisjoint(node.outputs):
            continue
        step = step_of(node, producers)
        if node.op.name == "take" and step.inputs[0] is node.inputs[0]:
            x, indices = node.inputs
            is_known = x in data and indices not in variable and indices.size <= _MAX_INDICES
            if is_known and not _follows_sample_alone(indices, count, producers):
                known = known_value(indices, producers, {}, get_backend("numpy"))
                step = step._replace(inputs=(x,), indices=known)
        steps.append(step)
        needed.update(t for t in step.inputs if t is not None)
    return steps[::-1]


def _follows_sample_alone(t: Tensor, count: int, producers: Mapping[Tensor, Node]) -> bool:
    """Say whether a value follows from free lengths other than ``count``.

    Computing it would fix those, and it cannot hold an index for each row.
    """
    symbols, waiting, seen = 0, [t], {t}
    while waiting:
        node = producers[waiting.pop()]
        symbols |= symbols_in((node.options, [output.shape for output in node.outputs]))
        waiting += set(node.reads()) - seen
        seen.update(node.reads())
    return bool(symbols) and not symbols & symbols_in(count)


def _outline(traced: Traced) -> list[Any]:
    """Return the operations, the numbers that they use, and a row's output shapes.

    Movements are left out, since an axis of length 1 turns many of them into reshapes.
    """
    outline: list[Any] = [t.shape[1:] for t in traced.outputs]
    for step in _needed_steps(traced):
        node = step.node
        if node.op is CONSTANT:
            # A constant may repeat once for each row.
            outline.append(np.unique(node.options["array"]).tobytes())
        elif not node.inputs:
            outline.append((node.op, step.settings))
        elif node.op.name not in _MOVEMENTS:
            outline.append((node.op, [n for n in step.settings.values() if type(n) is float]))
    return outline


def _carried(step: RowStep, given: list[_RowAxis | None], by_position: bool) -> list[_RowAxis]:
    """Return the rows of each result, given those of the inputs."""
    labels = step.input_labels
    found = []
    for i, rows in enumerate(given):
        if rows is not None:
            _require(i < len(labels) and rows.axis < len(labels[i]))
            found.append((labels[i][rows.axis], rows.run))
    _require(found.count(found[0]) == len(found))
    label, run = found[0]
    _require(label is not None and all(label in each for each in step.output_labels))
    for t, rows, own in zip(step.inputs, given, labels, strict=False):
        if t is not None and rows is None and label in own:
            _require(by_position or t.shape[own.index(label)] == 1)
    return [_RowAxis(each.index(label), run) for each in step.output_labels]


def _reshaped(rows: _RowAxis, old: Shape, new: Shape, count: int) -> _RowAxis:
    """Return the rows after a reshape, which must leave them within one axis."""
    _require(0 not in old)
    distance = rows.run * math.prod(old[rows.axis + 1 :])
    for axis, length in enumerate(new):
        stride = math.prod(new[axis + 1 :])
        if distance % stride == 0 and (length * stride) % (distance * count) == 0:
            return _RowAxis(axis, distance // stride)
    raise _Mixed


def _own_rows(indices: NDArray[Any], run: int, count: int) -> tuple[int, NDArray[Any]]:
    """Require indices into the rows' axis to pick the same from each row, as ``x[arange(n), 0]``.

    Return the axis of the indices that goes through the rows, and what they pick within a row.
    """
    owners = indices // run % count
    for axis, length in enumerate(indices.shape):
        if length == count and (np.moveaxis(owners, axis, -1) == np.arange(count)).all():
            within = indices // (run * count) * run + indices % run
            return axis, _repeated_part(within, axis)
    raise _Mixed


def _row_shape(t: Tensor, rows: _RowAxis | None, count: int) -> Shape:
    """Return the shape that a value has for one row."""
    if rows is None:
        return t.shape
    length = t.shape[rows.axis]
    _require(length % count == 0)
    return *t.shape[: rows.axis], length // count, *t.shape[rows.axis + 1 :]


def _repeated_part(array: NDArray[Any], axis: int) -> NDArray[Any]:
    """Return the slice that a constant repeats along an axis."""
    part = array[(slice(None),) * axis + (slice(1),)]
    _require(array.strides[axis] == 0 or _are_equal(array, np.broadcast_to(part, array.shape)))
    return part


def _are_equal(a: NDArray[Any], b: NDArray[Any]) -> bool:
    return np.array_equal(a, b, equal_nan=a.dtype.kind == "f")
