"""Branches and loops.

Each becomes `ops.cond`, `ops.scan` or `ops.while_loop` if it can. It cannot if shapes differ
between branches or steps, or if a body holds a sequence or reads a length from values. The trace
then reads the condition, and has the nodes of the branch taken, or of every step.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from nativenn import ops
from nativenn._arguments import INT64, axis_of
from nativenn._graph.bodies import parameter
from nativenn._graph.loops import TooManySteps
from nativenn._graph.reading import Measured, read
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import current
from nativenn._lengths import larger, present
from nativenn.onnx._description import Branch
from nativenn.onnx._operators.context import RUN
from nativenn.onnx._operators.length_arrays import entries_of
from nativenn.onnx._operators.sequences import TensorSequence, tensors_in
from nativenn.onnx._operators.table import Ints, Unconverted, operator
from nativenn.ops._base import BOOL
from nativenn.ops._control.functions import branch, repeat_over, repeat_while
from nativenn.ops._control.nodes import body_trace

MAX_READ_STEPS = 256
"""How many steps a loop may take if it is traced step by step, and data decides when it ends."""

# What shows that a graph cannot be one body. If it is simply wrong, the other way says so again.
_NO_BODY = (ValueError, TypeError)
_TRUE = np.array(True)
_NO_END = 2**62  # Exporters write the largest integer for a loop without a count.


class Subgraph:
    """A graph within a node. Calling it with its inputs traces it, and gives its outputs."""

    def __init__(self, graph: Branch, trace: Callable[[dict[str, Any]], list[Any]]) -> None:
        self._trace = trace
        self.ports, self.results = graph.inputs, len(graph.outputs)
        self.size = 1 + len(graph.nodes)

    def __call__(self, *inputs: Any) -> list[Any]:
        if len(inputs) != len(self.ports):
            raise ValueError(f"its graph takes {len(self.ports)} inputs, but gets {len(inputs)}")
        RUN.get().count_nodes(self.size)
        return self._trace({port.name: x for port, x in zip(self.ports, inputs, strict=True)})

    def as_body(self, *inputs: Any) -> list[Tensor]:
        """As a call, within the body of a branch or a loop."""
        run = RUN.get()
        with run.within_body():
            return list(map(run.tensor, self(*inputs)))


def _require_alike(first: Sequence[Tensor], second: Sequence[Tensor]) -> None:
    pairs = zip(first, second, strict=True)
    if any(a.dtype != b.dtype or a.shape != b.shape for a, b in pairs):
        raise ValueError("their shapes differ")


def _scalar(value: Any, dtype: np.dtype[Any]) -> Tensor:
    return RUN.get().tensor(value).reshape(()).astype(dtype)


def _is_true(condition: Any) -> bool:
    decided = RUN.get().decided(condition)
    return _read_truth("a condition", condition, True) if decided is None else bool(decided.item())


def _read_truth(name: str, condition: Any, guess: bool) -> bool:
    """Return the value of a condition that data decides. The plan serves only that answer."""
    (answer,), _ = read(name, _as_number, [_scalar(condition, BOOL)], [int(guess)])
    return bool(answer != 0)


def _as_number(condition: Any) -> Measured:
    return Measured([int(condition)])


@operator(results=math.inf)
def If(condition: Unconverted, *, then_branch: Any, else_branch: Any) -> Any:
    results: list[Tensor] = []

    def if_true() -> list[Tensor]:
        results.extend(then_branch.as_body())
        return results

    def if_false() -> list[Tensor]:
        others: list[Tensor] = else_branch.as_body()
        _require_alike(results, others)
        return others

    if RUN.get().decided(condition) is None:
        with suppress(*_NO_BODY):
            return branch("If", _scalar(condition, BOOL), [if_true, if_false])
    return then_branch() if _is_true(condition) else else_branch()


def _scanned(
    step: Callable[..., list[Tensor]], carry: list[Tensor], xs: Sequence[Tensor]
) -> list[Tensor]:
    """Return the last carry and the stacks. ``step`` takes and gives the carry and then rows."""

    def checked_step(old: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = step(*old, *rows)
        _require_alike(old, results[: len(old)])
        return results[: len(old)], results[len(old) :]

    run, steps = RUN.get(), xs[0].shape[0]
    last, ys = repeat_over("Scan", checked_step, carry, xs, steps, limit=run.most_steps)
    return [*last, *ys]


def _stacks(rows: list[list[Any]], count: int) -> list[Tensor]:
    """Stack each of ``count`` results over the steps. Without a step, nothing tells their types."""
    run = RUN.get()
    if not rows:
        return [ops.zeros(0)] * count
    return [ops.stack(list(map(run.tensor, column))) for column in zip(*rows, strict=True)]


def _check_steps(steps: int) -> None:
    if steps > RUN.get().most_steps:
        raise TooManySteps.over(present(RUN.get().most_steps))


@operator(results=math.inf)
def Scan(
    *inputs: Unconverted,
    body: Any,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> Any:
    given = list(map(RUN.get().tensor, inputs))
    if not 1 <= num_scan_inputs <= len(given):
        raise ValueError(f"num_scan_inputs is {num_scan_inputs}, but it has {len(given)} inputs")
    carry, xs = given[:-num_scan_inputs], []
    for x, axis, is_reversed in _ways(given[len(carry) :], scan_input_axes, scan_input_directions):
        x = x.transpose([axis, *(i for i in range(x.ndim) if i != axis)])
        xs.append(ops.flip(x, 0) if is_reversed else x)
    steps = xs[0].shape[0]
    if any(x.shape[0] != steps for x in xs):
        raise ValueError("the axes that it scans differ in length")
    _check_steps(steps)
    try:
        results = _scanned(body.as_body, carry, xs)
    except _NO_BODY:
        results = _scanned_step_by_step(body, carry, xs)
    outputs, stacks = results[: len(carry)], results[len(carry) :]
    for y, axis, is_reversed in _ways(stacks, scan_output_axes, scan_output_directions):
        y = ops.flip(y, 0) if is_reversed else y
        outputs.append(y.transpose([*range(1, axis + 1), 0, *range(axis + 1, y.ndim)]))
    return outputs


def _ways(stacks: Sequence[Tensor], axes: Ints, directions: Ints) -> list[tuple[Tensor, int, int]]:
    """Pair each stack with the axis of its steps, and with whether those are in reverse."""
    zeros = (0,) * len(stacks)
    triples = zip(stacks, axes or zeros, directions or zeros, strict=True)
    return [(x, axis_of("Scan", axis, x.shape), direction) for x, axis, direction in triples]


def _scanned_step_by_step(body: Subgraph, carry: list[Any], xs: list[Tensor]) -> list[Any]:
    count, rows = len(carry), []
    RUN.get().expect_nodes(xs[0].shape[0] * body.size)
    for given in zip(*xs, strict=True):
        results = body(*carry, *given)
        carry = results[:count]
        rows.append(results[count:])
    return [*carry, *_stacks(rows, body.results - count)]


class _LoopParts:
    """The parts of a `Loop`. ``most`` is its number of steps, unless a condition ends it sooner."""

    def __init__(self, most: Any, starts: Any, carry: Sequence[Any], body: Subgraph) -> None:
        if body.results <= len(carry) or len(body.ports) != len(carry) + 2:
            raise ValueError(f"its graph does not take and give a carry of {len(carry)} values")
        self._run, self._body, self._carry = RUN.get(), body, list(carry)
        self._most = np.array(_NO_END) if most is None else most
        self._starts = _TRUE if starts is None else starts
        self._stacked = body.results - len(carry) - 1
        self._reads = 0

    def _counters(self, number: Any) -> list[Any]:
        """Return the body's first two inputs, which some graphs declare as vectors."""
        pairs = zip((number, _TRUE), self._body.ports, strict=False)
        return [x.reshape(1) if port.shape else x for x, port in pairs]

    def _step(self, number: Tensor, carry: Sequence[Tensor]) -> list[Tensor]:
        results = self._body.as_body(*self._counters(number), *carry)
        _require_alike(carry, results[1 : len(carry) + 1])
        return results

    def as_one_node(self) -> list[Tensor]:
        """A stack needs its length first, so a loop that ends on data then runs twice."""
        run, scope = self._run, current().scope
        carry = list(map(run.tensor, self._carry))
        with _drawing_again(), body_trace("Loop"):
            goes_on = self._step(parameter(Spec((), INT64)), list(map(parameter, carry)))[0]
            constant = run.constant(goes_on)
        if constant is not None and constant.item():
            steps = self._known_steps() if _is_true(self._starts) else 0
        else:
            with _drawing_again():
                taken, *last = self._while_it_goes_on(carry)
            if not (self._stacked or (scope is not None and scope.tracer.backward)):
                return last
            (steps,) = entries_of(run.known(taken))
        _check_steps(steps)

        def step(*given: Tensor) -> list[Tensor]:
            return self._step(given[-1], given[:-1])[1:]

        return _scanned(step, carry, [ops.arange(steps)])

    def _known_steps(self) -> int:
        (most,) = entries_of(self._run.known(self._most))
        return larger(most, 0)

    def _while_it_goes_on(self, carry: list[Tensor]) -> Sequence[Tensor]:
        """Return the number of steps taken, and the last carry."""
        most, zero = _scalar(self._most, INT64), _scalar(np.array(0), INT64)
        is_endless = type(self._most) is np.ndarray and self._most.item() >= _NO_END

        def step(old: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            goes_on, *results = self._step(old[1], old[2:])
            taken, goes_on = old[1] + 1, _scalar(goes_on, BOOL)
            if not is_endless:
                goes_on &= taken < most
            return [goes_on, taken, *results[: len(carry)]], []

        first = [_scalar(self._starts, BOOL) & (zero < most), zero, *carry]
        return repeat_while("Loop", step, first, limit=self._run.most_steps)[1:]

    def _goes_on(self, condition: Any) -> bool:
        """A trace guesses that data ends the loop after twice the steps that are known to run."""
        decided = self._run.decided(condition)
        if decided is not None:
            return bool(decided.item())
        number, self._reads = self._reads, self._reads + 1
        if number > MAX_READ_STEPS:
            raise ValueError(
                f"it takes more than {MAX_READ_STEPS} steps, which is the limit for a loop that "
                "data ends and whose shapes change"
            )
        # Under one name, each reading would be guessed to be as the one before.
        return _read_truth(f"condition {number}", condition, guess=number.bit_count() != 1)

    def step_by_step(self) -> list[Any]:
        """Trace each step, for which the number of the step is known."""
        run, carry, count = self._run, self._carry, len(self._carry)
        most, goes_on = self._known_steps(), self._starts
        rows: list[list[Any]] = []
        while len(rows) < most and self._goes_on(goes_on):
            went_on = goes_on
            goes_on, *results = self._body(*self._counters(np.array(len(rows), INT64)), *carry)
            carry = results[:count]
            rows.append(results[count:])
            if goes_on is went_on and len(rows) == 2:  # No step decides it, so all of them run.
                run.expect_nodes(most * self._body.size)
        return [*carry, *_stacks(rows, self._stacked)]


@contextmanager
def _drawing_again() -> Iterator[None]:
    """Let the next trace of a body make the same random draws as the one in this block."""
    scope = current().scope
    draws = None if scope is None else scope.tracer.draws.copy()
    yield
    if scope is not None:
        scope.tracer.draws = draws


@operator(results=math.inf)
def Loop(
    most: Unconverted = None, starts: Unconverted = None, *carry: Unconverted, body: Any
) -> Any:
    loop = _LoopParts(most, starts, carry, body)
    try:
        return loop.as_one_node()
    except TooManySteps:
        raise
    except _NO_BODY:
        return loop.step_by_step()


@operator(results=math.inf)
def SequenceMap(sequence: Unconverted, *others: Unconverted, body: Any) -> Any:
    run, count = RUN.get(), len(tensors_in(sequence))
    columns = [x.tensors if type(x) is TensorSequence else [x] * count for x in (sequence, *others)]
    if any(len(column) != count for column in columns):
        raise ValueError("its sequences differ in length")
    rows = [body(*given) for given in zip(*columns, strict=True)]
    return [TensorSequence(run.tensor(row[i]) for row in rows) for i in range(body.results)]
