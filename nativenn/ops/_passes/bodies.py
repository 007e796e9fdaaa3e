"""Running the passes on the bodies of loops and branches, and giving those their memory."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nativenn._dispatch.composite import Composite
from nativenn._graph.bodies import Body, bodies_of, body_options, needed_for
from nativenn._graph.lower import Backend, only_calls_hooks
from nativenn._graph.node import CONSTANT, Graph, Node
from nativenn._graph.passes import optimise
from nativenn._graph.passes.target import Target
from nativenn._graph.passes.weights import WeightOnly
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import Port
from nativenn.ops._control.hoisting import may_fail
from nativenn.ops._control.nodes import cond_op, scan_op, while_loop_op
from nativenn.ops._quantized import widen

Reader = Callable[[], Any] | None


def optimise_bodies(graph: Graph, target: Target) -> Graph:
    """Optimise each body for those of its results that are read.

    To a loop's body, all its free values are weights: it may have them packed, before the loop. A
    branch may not run, so only a model's weights count, whose packed forms a prediction keeps.
    """
    if not graph.has(cond_op, scan_op, while_loop_op):
        return graph
    weight_only = WeightOnly(target)
    for node in graph:
        weight_only.add(node)
    # A body must see a constant to fold it, and the bytes of a quantised weight to multiply by it.
    visible = (CONSTANT,) if graph.has_backward_pass() else (CONSTANT, widen)
    producers = {t: node for node in graph if node.op in visible for t in node.outputs}
    needed: set[Tensor] = set()
    kept: list[Node] = []
    for node in reversed(graph):
        if node.op.effect or not needed.isdisjoint(node.outputs):
            nodes = [node]
            if bodies_of(node):
                nodes = _optimised(node, needed, producers, weight_only, target)
            needed.update(t for each in nodes for t in each.inputs)
            kept += reversed(nodes)
    return Graph(reversed(kept))


def _optimised(
    node: Node,
    needed: set[Tensor],
    producers: dict[Tensor, Node],
    weight_only: WeightOnly,
    target: Target,
) -> list[Node]:
    """Return the nodes that have left the bodies, and then the node that runs what remains."""
    first = bodies_of(node)[0]
    carried, start = len(first.carry), len(node.inputs) - len(first.free)
    results = node.outputs[carried : carried + len(first.ys)]
    outer: dict[Tensor, Tensor] = {}
    before: list[Node] = []
    bodies = []
    for body in bodies_of(node):
        ys = [t if y in needed else None for t, y in zip(body.ys, results, strict=True)]
        body, around = _with_producers(replace(body, ys=ys), node.inputs[start:], producers)
        invariant = {
            t: _reader(weight_only, around[t])
            for t in body.free
            if node.op is not cond_op or around[t] in weight_only
        }
        body, moved = _rewritten(body, invariant, target)
        for each in moved:
            # Two bodies may have had the same node, so its results are new values out here.
            copies = tuple(Tensor(t.shape, t.dtype) for t in each.outputs)
            before.append(replace(each.renamed(around), outputs=copies, stage=node.stage))
            around.update(zip(each.outputs, copies, strict=True))
        outer |= {t: around[t] for t in body.captured()}
        if node.op is scan_op:
            body = replace(body, uncopied=_uncopied_rows(body, target.backend))
        bodies.append(body)
    bodies = [replace(body, free=list(outer)) for body in bodies]

    read = bodies[0].reads()
    rows = zip(first.xs, node.inputs[carried:start], strict=False)
    stacks = [x if row in read else None for row, x in rows]
    inputs = (*node.inputs[: start - len(stacks)], *stacks, *outer.values())
    given = [y if y in needed else Tensor((0,), y.dtype) for y in results]
    scratch = [Tensor(b.value.shape, b.value.dtype) for each in bodies for b in each.memory.scratch]
    outputs = (*node.outputs[:carried], *given, *scratch)
    options = {**node.options, **body_options(bodies)}
    return [*before, replace(node, inputs=inputs, outputs=outputs, options=options)]


def _with_producers(
    body: Body, inputs: Sequence[Tensor], producers: dict[Tensor, Node]
) -> tuple[Body, dict[Tensor, Tensor]]:
    """Copy those of ``producers`` that make its free values into a body.

    Also return the value of the graph that each of its free values now stands for.
    """
    around: dict[Tensor, Tensor] = {}
    names: dict[Tensor, Tensor] = {}
    copied = []
    for t, given in zip(body.free, inputs, strict=True):
        names[t] = Tensor(t.shape, t.dtype)
        if given in producers:
            node = producers[given]
            operands = tuple(Tensor(x.shape, x.dtype) for x in node.inputs)
            around.update(zip(operands, node.inputs, strict=True))
            copied.append(replace(node, inputs=operands, outputs=(names[t],)))
        else:
            around[names[t]] = given
    body = body.renamed(names)
    return replace(body, nodes=[*copied, *body.nodes], free=list(around)), around


def _reader(weight_only: WeightOnly, t: Tensor) -> Reader:
    read = weight_only.reader(t)
    return None if read is None else lambda: read()[0]


def _rewritten(
    body: Body, invariant: dict[Tensor, Reader], target: Target
) -> tuple[Body, list[Node]]:
    """Apply the passes, and take out the nodes that depend only on ``invariant`` values."""
    known = set(invariant)
    weights = {("free", i): invariant[t] for i, t in enumerate(body.free) if t in known}
    inner = replace(target, weights=weights, may_not_run=True)
    body = body.with_graph(optimise(body.graph(), inner))
    moved, kept = [], []
    for node in body.nodes:
        is_made_here = not node.inputs and node.op is not CONSTANT and body.step is None
        stays = is_made_here or may_fail(node) or bodies_of(node)
        if known.issuperset(node.reads()) and not stays:
            known.update(node.outputs)
            moved.append(node)
        else:
            kept.append(node)
    body = replace(body, nodes=kept)
    return body, needed_for(body.reads(), moved)


def _uncopied_rows(body: Body, backend: Backend) -> frozenset[Port]:
    """Find the rows that only hooks touch, and that are no other input or result of the body."""
    # A composite backend looks at the tensors of a call when that is bound.
    if isinstance(backend, Composite) or type(backend.empty(0)) is not np.ndarray:
        return frozenset()
    bases: dict[Tensor, Tensor] = {}
    pinned = {*body.carry, *body.captured()}
    for node in body.nodes:
        if node.op.view:
            bases[node.outputs[0]] = bases.get(node.inputs[0], node.inputs[0])
        elif not only_calls_hooks(backend, node):
            pinned.update(bases.get(t, t) for t in (*node.reads(), *node.outputs))
    pinned.update(bases.get(t, t) for t in body.next_carry)
    rows: dict[Port, Tensor] = {("x", i): t for i, t in enumerate(body.xs)}
    rows |= {("y", i): bases.get(t, t) for i, t in enumerate(body.ys) if t is not None}
    uses = Counter(rows.values())
    return frozenset(port for port, t in rows.items() if uses[t] == 1 and t not in pinned)
