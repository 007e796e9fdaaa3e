"""Running bodies: a loop's for each step, and a branch's if it is taken.

A body is bound once for a shape, so a step is a loop over calls, on that step's rows. That is
Python, so Ctrl-C stops it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property
from types import EllipsisType
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import Shape
from nativenn._dispatch.kernel_call import BoundCall, Cell, KernelCall
from nativenn._graph.bodies import Body
from nativenn._graph.lower import (
    Backend,
    BackendTensor,
    allocate,
    bound_calls,
    calls_of,
    copier,
    upload,
)
from nativenn._graph.memory import PlannedBuffer
from nativenn._graph.node import CONSTANT, INPUT, OUTPUT, Node
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import Port
from nativenn._lengths import evaluated

Lengths = Sequence[tuple[int, float]]
"""The number of each `Length` in a body, with its value."""


class _StepRow:
    """Stands for each step's row of a stack, while a node is lowered."""

    def __init__(self, stack: NDArray[Any]) -> None:
        self.stack, self.shape, self.dtype = stack, stack.shape[1:], stack.dtype

    def reshape(self, shape: Shape) -> "_StepRow":
        return _StepRow(self.stack.reshape(len(self.stack), *shape))


class BoundBody:
    """A body's calls at one shape. ``scratch`` has a tensor for each of its buffers, or none."""

    def __init__(
        self,
        backend: Backend,
        body: Body,
        ports: Mapping[Port, BackendTensor],
        scratch: Sequence[BackendTensor],
        lengths: Lengths,
    ) -> None:
        self._backend, self._memory, self._ports = backend, body.memory, ports
        self._varying = body.nodes_with_lengths
        self._values = cast("Sequence[float]", dict(lengths))  # `evaluated` only indexes them.
        self._whole = dict(zip(body.memory.scratch, scratch, strict=False))
        self._views: dict[tuple[PlannedBuffer, Shape], BackendTensor] = {}
        self.kernels: list[tuple[Node, list[BoundCall]]] = []
        self.own: dict[str, dict[int, BackendTensor]] = {"x": {}, "y": {}}
        """Its own tensors for the rows that a loop copies in and out."""
        self.deliveries: list[BoundCall] = []
        """The copies of those results that were not computed in their places."""
        self._rows: list[tuple[Cell, NDArray[Any]]] = []
        self._groups: list[tuple[Cell, tuple[object, ...]]] = []
        for node in body.memory.graph:
            if node.op in (INPUT, OUTPUT):
                self._bind_port(node)
            elif not node.op.view and node.op is not CONSTANT:
                self.kernels.append((node, self._bind_node(node)))
        self.calls = [call for _, calls in self.kernels for call in calls]

    def move_to(self, at: tuple[int, EllipsisType]) -> None:
        """Let the calls that work in stacks have the rows of this step."""
        for cell, stack in self._rows:
            cell.value = stack[at]
        for cell, group in self._groups:
            cell.value = tuple([t.stack[at] if type(t) is _StepRow else t for t in group])

    def _bind_node(self, node: Node) -> list[BoundCall]:
        if node in self._varying:
            node = replace(node, options=evaluated(node.options, self._values))
        calls = list(calls_of(self._backend, node, self._find))
        for call in calls:
            if isinstance(call, KernelCall):
                call.args = tuple(map(self._with_cells, call.args))
        return bound_calls(self._backend, node, calls)

    def _with_cells(self, argument: object) -> object:
        """Return a hook's argument, or if it holds a row, a cell that `move_to` fills."""
        cell = Cell(argument)  # Binding may ask for its shape.
        if type(argument) is _StepRow:
            self._rows.append((cell, argument.stack))
        elif type(argument) is tuple and _StepRow in map(type, argument):
            self._groups.append((cell, argument))
        else:
            return argument
        return cell

    def _bind_port(self, node: Node) -> None:
        port, (t,) = node.options["port"], node.inputs or node.outputs
        found_at = self._memory.buffers[t].port
        if not node.options["external"]:
            self.own[port[0]][port[1]] = self._find(t)
        elif found_at != port:
            source = self._find(t)
            if found_at is not None and found_at[0] == "carry":  # It may be overwritten first.
                spare = allocate(self._backend, self._spec(t))
                self.deliveries.insert(0, copier(self._backend, spare, source))
                source = spare
            self.deliveries.append(copier(self._backend, self._ports[port], source))

    def _spec(self, t: Tensor) -> Spec:
        return Spec(evaluated(t.shape, self._values), t.dtype)

    def _find(self, t: Tensor) -> BackendTensor:
        """Equal views of a buffer are one object, as work in place requires."""
        buffer, values = self._memory.buffers[t], self._values
        shape = tuple([n if type(n) is int else evaluated(n, values) for n in t.shape])
        if (buffer, shape) not in self._views:
            whole = self._tensor_of(buffer)
            self._views[buffer, shape] = whole if whole.shape == shape else whole.reshape(shape)
        return self._views[buffer, shape]

    def _tensor_of(self, buffer: PlannedBuffer) -> BackendTensor:
        if buffer.port is not None:
            return self._ports[buffer.port]
        if buffer not in self._whole:
            if buffer.constant is not None:
                self._whole[buffer] = upload(self._backend, buffer.constant)
            else:
                self._whole[buffer] = allocate(self._backend, self._spec(buffer.value))
        return self._whole[buffer]


def _ports(**groups: Sequence[Any]) -> dict[Port, Any]:
    return {(group, i): t for group, tensors in groups.items() for i, t in enumerate(tensors)}


@dataclass
class Control(ABC):
    """The call of a node with bodies, on its tensors. A body is bound when it first runs.

    After its results, ``out`` may have the scratch memory of each body in turn.
    """

    backend: Backend
    out: Sequence[Any]
    inputs: Sequence[Any]
    bodies: Sequence[Body]
    lengths: Lengths

    @abstractmethod
    def __call__(self) -> None: ...

    def bound_bodies(self) -> list[BoundBody]:
        """Return those that have run."""
        return [body for body in vars(self).values() if isinstance(body, BoundBody)]


class Branches(Control):
    """The first input says whether the first of two bodies runs, or the second."""

    def _bind(self, number: int) -> BoundBody:
        body = self.bodies[number]
        count = len(body.ys)
        skipped = len(self.bodies[0].memory.scratch) if number else 0
        ports = _ports(free=self.inputs[1:], y=self.out[:count])
        return BoundBody(self.backend, body, ports, self.out[count + skipped :], self.lengths)

    @cached_property
    def _if_true(self) -> BoundBody:
        return self._bind(0)

    @cached_property
    def _if_false(self) -> BoundBody:
        return self._bind(1)

    def __call__(self) -> None:
        body = self._if_true if self.backend._to_numpy(self.inputs[0]).item() else self._if_false
        for call in body.calls:
            call()
        for call in body.deliveries:
            call()


class _Budget:
    """The steps that a loop may still take, together with the loops in it."""

    def __init__(self, limit: int) -> None:
        self._limit = self._left = limit

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise TooManySteps.over(self._limit)


class TooManySteps(ValueError):
    """A loop is past its limit."""

    @classmethod
    def over(cls, limit: int) -> "TooManySteps":
        """Return the error for this limit."""
        return cls(
            f"a loop takes more than {limit:,} steps, with those of the loops in it, which is the "
            "limit for inputs of this size"
        )


_BUDGET: ContextVar[_Budget | None] = ContextVar("budget", default=None)


@dataclass
class Loop(Control):
    """Runs a body ``steps`` times, or if that is ``None`` for as long as its first carry is true.

    The inputs are the first carry, the stacks and the free values. The results are the last carry,
    which is also where each step keeps it, and the stacks of what the steps gave.
    """

    steps: int | None = None
    reverse: bool = False
    limit: int | None = None
    """How many steps it may take, with those of the loops in it."""

    @cached_property
    def _step(self) -> Cell:
        return Cell()

    @cached_property
    def _body(self) -> BoundBody:
        (body,) = self.bodies
        carried = len(body.carry)
        free = self.inputs[carried + len(body.xs) :]
        ports = _ports(carry=self.out[:carried], step=[self._step], free=free)
        for group, i in body.uncopied:
            stack = (self.inputs if group == "x" else self.out)[carried + i]
            if stack is not None:
                ports[group, i] = _StepRow(stack)
        scratch = self.out[carried + len(body.ys) :]
        return BoundBody(self.backend, body, ports, scratch, self.lengths)

    @cached_property
    def _first_carry(self) -> list[BoundCall]:
        carried = range(len(self.bodies[0].carry))
        return [copier(self.backend, self.out[i], self.inputs[i]) for i in carried]

    def __call__(self) -> None:
        for call in self._first_carry:
            call()
        if self.limit is None or _BUDGET.get() is not None:
            return self._run()
        token = _BUDGET.set(_Budget(self.limit))
        try:
            return self._run()
        finally:
            _BUDGET.reset(token)

    def _run(self) -> None:
        body, step, carried = self._body, self._step, len(self.bodies[0].carry)
        load, to_numpy = self.backend._load, self.backend._to_numpy
        xs = [(row, to_numpy(self.inputs[carried + i])) for i, row in body.own["x"].items()]
        with self._stacks(carried) as ys:
            for step.value in self._step_numbers():
                at = step.value, ...
                body.move_to(at)
                for row, stack in xs:
                    load(row, stack[at])
                for call in body.calls:
                    call()
                for row, stack in ys:
                    stack[at] = to_numpy(row)
                for call in body.deliveries:
                    call()

    def _step_numbers(self) -> Iterator[int]:
        budget = _BUDGET.get()
        spend: Callable[[int], None] = budget.spend if budget else lambda steps: None
        if self.steps is not None:
            spend(self.steps)
            yield from range(self.steps)[:: -1 if self.reverse else 1]
            return
        number, to_numpy, goes_on = 0, self.backend._to_numpy, self.out[0]
        while to_numpy(goes_on).item():
            spend(1)
            yield number
            number += 1

    @contextmanager
    def _stacks(self, carried: int) -> Iterator[list[tuple[BackendTensor, NDArray[Any]]]]:
        """Pair each result's row with an array to stack it in, which is the result if it is one."""
        rows, backend = self._body.own["y"], self.backend
        stacks = {i: self.out[carried + i] for i in rows}
        arrays = {
            i: stack if isinstance(stack, np.ndarray) else backend._to_numpy(stack).copy()
            for i, stack in stacks.items()
        }
        yield [(rows[i], array) for i, array in arrays.items()]
        for i, array in arrays.items():
            if array is not stacks[i]:
                backend._load(stacks[i], array)
