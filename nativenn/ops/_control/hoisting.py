"""Leaving in a loop only what its carry needs step by step.

What is the same in all steps runs before it. Products of the stacks run before it, and products
that the carry does not need run after it, each once for all steps. That happens as the loop is
traced, so the gradients of those products are single products too.
"""

from collections.abc import Sequence
from dataclasses import replace

from nativenn._graph.bodies import Body, needed_for
from nativenn._graph.gradients import downstream
from nativenn._graph.node import Node
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import current
from nativenn.ops._control.nodes import add_loop
from nativenn.ops._control.stacking import can_stack, gains_by_stacking, stacked
from nativenn.ops._movement import reshape_op


def may_fail(node: Node) -> bool:
    """Say whether a node's work is NumPy's, which checks indices. It must run only if it is due."""
    return node.op.lowering_rule is None and node.op.host_rule is not None


def loop_while(body: Body, carry: Sequence[Tensor], **options: object) -> Sequence[Tensor]:
    """Add a loop that runs for as long as its first carry is true, and return the last carry."""
    if current().recorder is None:
        body = body.without_dead_code()
        checked = [t for node in body.nodes if may_fail(node) for t in node.outputs]
        body = _without_invariants(body, [*body.parameters(), *checked])
    return add_loop(body, carry, **options)


def loop_over(
    body: Body, carry: Sequence[Tensor], xs: Sequence[Tensor], steps: int, **options: object
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """Add a loop over the rows of ``xs``, and return its last carry and the stacks of its ys."""
    if current().recorder is not None:  # An export writes the body as it was called.
        results = add_loop(body, [*carry, *xs], steps=steps, **options)
        return results[: len(carry)], results[len(carry) :]
    body = _without_invariants(body.without_dead_code(), body.parameters())
    varying = downstream(body.nodes, body.parameters(), through_integers=True)
    before = _before(body, varying)
    after = _after(body, varying, before)
    stacks = _Stacks(body, xs, steps)
    for node in before:
        stacks.add(node, varying)

    ys = [t for t in body.ys if t is not None]
    made_after = {t for node in after for t in node.outputs}
    read_after = [t for node in after for t in node.reads() if t in varying]
    wanted = dict.fromkeys(stacks.base(t) for t in (*ys, *read_after) if t not in made_after)
    given = [t for t in wanted if t not in stacks.known and t not in made_after]
    # A reshape costs nothing, so the loop does its own and is spared a copy.
    moved = {node for node in (*before, *after) if node.op is not reshape_op}
    inner = replace(body, nodes=[n for n in body.nodes if n not in moved], ys=list(given))
    inner = inner.without_dead_code()
    rows = [t for t in inner.reads() if t in stacks.known]
    inputs = [*carry, *(stacks.known[t] for t in rows)]
    results = add_loop(replace(inner, xs=rows), inputs, steps=steps, **options)

    stacks.known.update(zip(given, results[len(carry) :], strict=True))
    for node in after:
        stacks.add(node, varying)
    return results[: len(carry)], [stacks.of(t) for t in ys]


class _Stacks:
    """For values of a body, the tensors that hold them for all steps."""

    def __init__(self, body: Body, xs: Sequence[Tensor], steps: int) -> None:
        self.known = dict(zip(body.xs, xs, strict=True))
        self._steps = steps
        self._reshaped = {n.outputs[0]: n.inputs[0] for n in body.nodes if n.op is reshape_op}

    def base(self, t: Tensor) -> Tensor:
        """Return what ``t`` is a reshape of, which shares its stack."""
        while t in self._reshaped:
            t = self._reshaped[t]
        return t

    def of(self, t: Tensor) -> Tensor:
        return self.known[self.base(t)].reshape(self._steps, *t.shape)

    def add(self, node: Node, varying: set[Tensor]) -> None:
        if node.op is not reshape_op:
            inputs = {t: self.of(t) for t in node.reads() if t in varying}
            self.known |= stacked(node, inputs, self._steps)


def _without_invariants(body: Body, sources: Sequence[Tensor]) -> Body:
    """Move the nodes that do not depend on ``sources`` to the trace."""
    trace, kept = current(), []
    varying = downstream(body.nodes, sources, through_integers=True)
    for node in body.nodes:
        if varying.isdisjoint(node.outputs):
            trace.append(node)
        else:
            kept.append(node)
    return replace(body, nodes=kept)


def _before(body: Body, varying: set[Tensor]) -> list[Node]:
    """Return the nodes that gain by stacking and follow from the stacks, with those before them."""
    known, nodes = set(body.xs), []
    for node in body.nodes:
        if all(t in known or t not in varying for t in node.reads()) and can_stack(node, varying):
            known.update(node.outputs)
            nodes.append(node)
    return needed_for((t for n in nodes if gains_by_stacking(n) for t in n.outputs), nodes)


def _after(body: Body, varying: set[Tensor], before: list[Node]) -> list[Node]:
    """Return the nodes that gain by stacking and that the loop can do without, and what follows."""
    needed, moved, spare = set(body.next_carry), set(before), []
    for node in reversed(body.nodes):
        if node not in moved and needed.isdisjoint(node.outputs) and can_stack(node, varying):
            spare.append(node)
        else:
            needed.update(node.inputs)
    made, nodes = set[Tensor](), []
    for node in reversed(spare):
        if gains_by_stacking(node) or not made.isdisjoint(node.inputs):
            made.update(node.outputs)
            nodes.append(node)
    return nodes
