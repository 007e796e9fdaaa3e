"""The gradient of a scan is a scan in reverse, and that of a branch is a branch.

A backward body reads values of the forward one. The rules here give the forward node those as
further results, so a pass without gradients saves nothing.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from nativenn._graph.bodies import Body, body_options, cut_out, parameter, reopen
from nativenn._graph.gradients import downstream, gradients
from nativenn._graph.loops import Lengths
from nativenn._graph.node import CONSTANT, Gradients, Node
from nativenn._graph.tensor import PYTHON, Tensor
from nativenn._graph.trace import current
from nativenn.ops._control.hoisting import loop_over
from nativenn.ops._control.nodes import add_cond, cond_op, scan_op
from nativenn.ops._control.stacking import split_sum, summed
from nativenn.ops._movement import or_zeros, zeros_like

Seeds = Sequence[tuple[Tensor, Tensor]]


def _backward_nodes(forward: Body, traced: list[Node]) -> list[Node]:
    """Drop the forward nodes, but for those that cost less to repeat than to save."""
    saved = {
        node
        for node in forward.nodes
        if not (node.op.view or node.op is CONSTANT or node.outputs[0].dtype == PYTHON)
    }
    return [node for node in traced if node not in saved]


def _add_results(node: Node, bodies: Sequence[Body], results: Iterable[Tensor]) -> None:
    """Let a node of the trace run these bodies, which give more results. The old ones stay."""
    if current().recorder is not None:
        raise ValueError(
            f"export: the gradient of {node.op.name}, in {node.origin.layer}, has no ONNX form"
        )
    node.outputs += tuple(results)
    node.options = {**node.options, **body_options(bodies)}
    current().producers.update(dict.fromkeys(node.outputs, node))


@cond_op.gradient
def _cond_gradients(
    dy: Gradients,
    y: Sequence[Tensor],
    p: Tensor,
    *free: Tensor,
    bodies: Sequence[Body],
    wanted: Sequence[bool],
    lengths: Lengths,
) -> Gradients:
    node = current().producers[y[0]]
    sources = [t for t, is_wanted in zip(free, wanted[1:], strict=True) if is_wanted]
    forward = [body.reading(free) for body in bodies]
    backward = []
    for number in range(2):
        body = forward[number]
        pairs = zip(body.ys, dy, strict=False)
        seeds = [(t, d) for t, d in pairs if t is not None and d is not None]
        with cut_out() as traced:
            found = or_zeros(list(_gradients_in(body, seeds, sources).values()), sources)
        reverse = Body(_backward_nodes(body, traced), list(found)).without_dead_code()
        made = {t for each in body.nodes for t in each.outputs}
        saved = {t: out for t, out in zip(body.ys, node.outputs, strict=True) if t in made}
        new = {t: Tensor(t.shape, t.dtype) for t in reverse.reads() if t in made and t not in saved}
        forward = [
            replace(each, ys=[*each.ys, *(t if each is body else None for t in new)])
            for each in forward
        ]
        _add_results(node, forward, new.values())
        read = reverse.reads()
        backward.append(reverse.renamed({t: u for t, u in (saved | new).items() if t in read}))
    results = dict(zip(sources, add_cond(p, backward), strict=True))
    return [None, *map(results.get, free)]


def _gradients_in(
    body: Body, seeds: Seeds, sources: Sequence[Tensor]
) -> dict[Tensor, Tensor | None]:
    start = len(current().graph)
    reopen(body)
    return dict(zip(sources, gradients(seeds, sources, start), strict=True))


@scan_op.gradient
def _scan_gradients(
    dy: Gradients,
    y: Sequence[Tensor],
    *inputs: Tensor,
    bodies: Sequence[Body],
    wanted: Sequence[bool],
    steps: int,
    reverse: bool = False,
    **options: object,
) -> Gradients:
    body = bodies[0].reading(inputs)
    given = [*body.carry, *body.xs, *body.free]
    sources = _with_carry(body, [t for t, flag in zip(given, wanted, strict=True) if flag])
    step = _BackwardStep(body, sources, dy)
    rows = step.result_gradients | _saved_stacks(current().producers[y[0]], body, step.body)
    last = or_zeros([dy[i] for i in step.carried], [y[i] for i in step.carried])
    first = [*last, *map(zeros_like, step.totals)]
    backward = replace(step.body, xs=list(rows))
    carry, ys = loop_over(backward, first, list(rows.values()), steps, reverse=not reverse)

    stacks = dict(zip(step.stacked, ys, strict=True))
    found = dict(zip([*(body.carry[i] for i in step.carried), *step.totals], carry, strict=True))
    found |= {x: stacks[dx] for x, dx in step.row_gradients.items()}
    for t, node in step.sums:
        term = summed(node, stacks).reshape(t.shape)
        found[t] = found[t] + term if t in found else term
    return [found.get(t) for t in given]


def _with_carry(body: Body, sources: list[Tensor]) -> list[Tensor]:
    """Add each carry that comes to depend on ``sources`` in some step."""
    while True:
        reached = downstream(body.nodes, sources)
        pairs = zip(body.carry, body.next_carry, strict=True)
        more = [old for old, new in pairs if new in reached and old not in reached]
        if not more:
            return sources
        sources = sources + more


class _BackwardStep:
    """The body that takes one step's gradients, given ``dy`` for the results of the whole scan.

    Its carry has the gradients of the forward carry, and then the `totals`.
    """

    def __init__(self, forward: Body, sources: list[Tensor], dy: Gradients) -> None:
        self._forward, self._sources, self._dy = forward, sources, dy
        active = set(sources)
        self.carried = [i for i, t in enumerate(forward.carry) if t in active and dy[i] is not None]
        """The places of those in the forward carry that have a gradient."""
        self.result_gradients: dict[Tensor, Tensor] = {}
        """The gradient of each stacked result, by its row in the body."""
        self.row_gradients: dict[Tensor, Tensor] = {}
        """The gradient of each row that the forward body is given."""
        self.totals: list[Tensor] = []
        """The free values whose gradients have a part that is added up step by step."""
        self.sums: list[tuple[Tensor, Node]] = []
        """Free values, each with a term of its gradient that `summed` finds after the loop."""
        self.stacked: list[Tensor] = []
        """The results of the body."""
        # A carry may get a gradient only through another, which shows once that one has been tried.
        while True:
            with cut_out() as traced:
                body = self._trace()
            if body is not None:
                self.body = replace(body, nodes=_backward_nodes(forward, traced))
                self.body = self.body.without_dead_code()
                return

    def _trace(self) -> Body | None:
        """Return the body without its nodes, unless more of the carry has a gradient."""
        forward, start = self._forward, len(current().graph)
        carry = [parameter(forward.carry[i]) for i in self.carried]
        seeds = [(forward.next_carry[i], d) for i, d in zip(self.carried, carry, strict=True)]
        self.result_gradients = {}
        for t, stack in zip(forward.ys, self._dy[len(forward.carry) :], strict=False):
            if t is not None and stack is not None:
                seeds.append((t, parameter(t)))
                self.result_gradients[seeds[-1][1]] = stack
        found = _gradients_in(forward, seeds, self._sources)
        reached = {i for i, t in enumerate(forward.carry) if found.get(t) is not None}
        if not reached.issubset(self.carried):
            self.carried = sorted(reached.union(self.carried))
            return None

        next_carry = or_zeros([found[forward.carry[i]] for i in self.carried], carry)
        self.row_gradients = {x: dx for x in forward.xs if (dx := found.get(x)) is not None}
        given = [*forward.parameters(), *(d for _, d in seeds)]
        varying = downstream(current().graph[start:], given, through_integers=True)
        for t in forward.free:
            gradient = found.get(t)
            nodes, terms = ([], []) if gradient is None else split_sum(gradient, varying)
            self.sums += [(t, node) for node in nodes]
            if terms:
                self.totals.append(t)
                carry.append(parameter(t))
                next_carry.append(sum((term.reshape(t.shape) for term in terms), carry[-1]))
        operands = [t for _, node in self.sums for t in node.inputs]
        self.stacked = list(dict.fromkeys([*self.row_gradients.values(), *operands]))
        return Body([], list(self.stacked), carry, next_carry, step=forward.step)


def _saved_stacks(node: Node, forward: Body, backward: Body) -> dict[Tensor, Tensor]:
    """Return the stack of each forward value that the backward body reads."""
    carried, steps = len(forward.carry), node.options["steps"]
    stacks = dict(zip(forward.xs, node.inputs[carried:], strict=False))
    own = {*forward.carry, *(t for each in forward.nodes for t in each.outputs)}
    pairs = zip(forward.ys, node.outputs[carried:], strict=True)
    stacks |= {t: stack for t, stack in pairs if t is not None and t in own}
    read = backward.reads()
    new = {t: Tensor((steps, *t.shape), t.dtype) for t in read if t in own and t not in stacks}
    _add_results(node, [replace(forward, ys=[*forward.ys, *new])], new.values())
    return {t: stack for t, stack in (stacks | new).items() if t in read}
