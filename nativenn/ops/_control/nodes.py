"""The operations that run bodies, and tracing a body within a model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from nativenn._dispatch.kernel_call import Cell
from nativenn._graph.bodies import Body, body_options, cut_out, parameter
from nativenn._graph.loops import Branches, Control, Lengths, Loop
from nativenn._graph.lower import Backend
from nativenn._graph.node import Calls, Node
from nativenn._graph.tensor import PYTHON, Shaped, Spec, Tensor
from nativenn._graph.trace import current, operation
from nativenn.ops._debug import debug_op

STEP = Spec((), PYTHON)


@operation(several=True, selective=True)
def cond_op(*inputs: Tensor, bodies: Sequence[Body], lengths: Lengths) -> list[Shaped]:
    """The inputs are a boolean and the free values. Either body may leave a result unwritten."""
    pairs = zip(bodies[0].ys, bodies[1].ys, strict=True)
    return [a for pair in pairs for a in [t for t in pair if t is not None][:1]]


@operation(several=True, selective=True)
def scan_op(*inputs: Tensor, bodies: Sequence[Body], steps: int, **options: object) -> list[Shaped]:
    """`Loop` has the order of the inputs and the results."""
    stacks = [Spec((steps, *t.shape), t.dtype) for t in bodies[0].ys if t is not None]
    return [*bodies[0].carry, *stacks]


@operation(several=True)
def while_loop_op(*inputs: Tensor, bodies: Sequence[Body], **options: object) -> Sequence[Shaped]:
    """The first carry says whether to go on."""
    return bodies[0].carry


def _lowering_to(control: type[Control]) -> Callable[..., Calls]:
    def lower_control(
        backend: Backend, out: Sequence[object], *inputs: object, **options: Any
    ) -> Calls:
        yield control(backend, out, inputs, **options)

    return lower_control


cond_op.lowering(_lowering_to(Branches))
scan_op.lowering(_lowering_to(Loop))
while_loop_op.lowering(_lowering_to(Loop))


def add_cond(p: Tensor, bodies: Sequence[Body]) -> tuple[Tensor, ...]:
    """Add the node of two branches."""
    free = list(dict.fromkeys(t for body in bodies for t in body.captured()))
    return cond_op(p, *free, **body_options([replace(body, free=free) for body in bodies]))


def add_loop(body: Body, given: Sequence[Tensor], **options: object) -> tuple[Tensor, ...]:
    """Add the node of a loop, ``given`` its first carry and its stacks."""
    body = replace(body, free=body.captured())
    op = scan_op if "steps" in options else while_loop_op
    return op(*given, *body.free, **body_options([body]), **options)


class _Draws(Protocol):
    """What random operations ask of a model's runtime."""

    def seed(self, key: tuple[int, ...]) -> int: ...

    def state(self, key: tuple[int, ...]) -> Mapping[str, object]: ...


class _StepRuntime:
    """A model's runtime, whose draws are those of one step of a loop."""

    def __init__(self, runtime: _Draws, step: int) -> None:
        self._runtime, self._step = runtime, step

    def seed(self, key: tuple[int, ...]) -> int:
        return self._runtime.seed((*key, self._step))

    def state(self, key: tuple[int, ...]) -> Mapping[str, object]:
        return self._runtime.state((*key, self._step))


@operation(early=True)
def _at_step(runtime: Tensor, step: Tensor) -> Tensor:
    return runtime


@_at_step.lowering
def _lower_at_step(backend: Backend, out: Cell, runtime: Cell, step: Cell) -> Calls:
    def enter_step() -> None:
        out.value = _StepRuntime(runtime.value, step.value)

    yield enter_step


@dataclass
class TracedBody:
    """What `body_trace` has found."""

    nodes: list[Node]
    updates: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """The old and the new value of each state that a layer has changed, as a batch norm does."""


@contextmanager
def body_trace(op: str) -> Iterator[TracedBody]:
    """Cut out the nodes of a user's function, and undo what it does to the model's pass."""
    scope = current().scope
    with cut_out() as nodes:
        if scope is None:
            yield TracedBody(nodes)
        else:
            with scope.tracer.within_body() as updates:
                yield TracedBody(nodes, updates)
    for node in nodes:
        if node.op is debug_op:
            raise TypeError(
                f"{op}: a branch or a loop cannot hold debug ({node.origin.line}); return the "
                "value, and look at it afterwards"
            )
        if node.op.effect:
            raise TypeError(
                f"{op}: {node.origin.layer} runs Python of its own, which a branch or a loop "
                "cannot hold; write it as an nn.Module with nativenn.ops"
            )


def store_updates(names: Sequence[str], values: Sequence[Tensor]) -> None:
    """Give state the values that a loop or a branch leaves it with."""
    scope = current().scope
    for name, value in zip(names, values, strict=True):
        assert scope is not None
        scope.tracer.update(name, value)


StepFunction = Callable[[list[Tensor], list[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]
"""``step(carry, xs)`` returns the next carry and the step's results."""


def traced_step(
    op: str, step: StepFunction, carry: Sequence[Tensor], xs: Sequence[Tensor]
) -> tuple[Body, list[Tensor], list[str]]:
    """Return a loop's body, its first carry, and the names of the state that ends that carry."""
    with body_trace(op) as traced:
        own = [parameter(t) for t in carry]
        rows = [parameter(Spec(x.shape[1:], x.dtype)) for x in xs]
        next_carry, ys = step(own, rows)
    old = [t for t, _ in traced.updates.values()]
    state = [Tensor(t.shape, t.dtype) for t in old]
    next_carry = [*next_carry, *(t for _, t in traced.updates.values())]
    body = Body(traced.nodes, list(ys), [*own, *state], next_carry, rows, Tensor(*STEP))
    body = _drawing_anew(body.renamed(dict(zip(old, state, strict=True))))
    return body, [*carry, *old], list(traced.updates)


def _drawing_anew(body: Body) -> Body:
    """Let each step have random draws of its own."""
    trace = current()
    if trace.scope is None or trace.scope.runtime not in body.reads():
        return body
    runtime, own = trace.scope.runtime, Tensor(*STEP)
    first = Node(_at_step, (runtime, body.step), (own,), {}, trace.origin, trace.stage)
    body = body.renamed({runtime: own})
    return replace(body, nodes=[first, *body.nodes])
