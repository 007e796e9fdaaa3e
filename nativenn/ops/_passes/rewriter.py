"""Replacing nodes by what a rule traces in their place, where the backend's layers allow it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import chain

from nativenn._arguments import FLOAT64
from nativenn._dispatch.owners import is_one_complete_layer, may_take_over, owner
from nativenn._graph.bodies import needed_for
from nativenn._graph.lower import kernel_calls
from nativenn._graph.node import Graph, Node, Operation
from nativenn._graph.passes.dead_code import remove_dead_code
from nativenn._graph.passes.target import Target
from nativenn._graph.passes.weights import WeightOnly
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import Primitive, Trace, current, tracing
from nativenn.ops._movement import reshape_op, transpose_op

Replacement = Tensor | Sequence[Tensor] | None
"""New values for the results of a node, or ``None`` to leave the node as it is."""
RewriteRule = Callable[["Rewriter", Node], Replacement]


class Patterns:
    """A pass that is a list of rules. Each starts from a node of the operations that it names."""

    def __init__(self, *kernels: Operation) -> None:
        """A graph with none of ``kernels`` is passed over."""
        self._kernels = kernels
        self._rules: dict[Operation, list[RewriteRule]] = {}

    def on(self, *ops: Operation) -> Callable[[RewriteRule], RewriteRule]:
        """Add a rule. The first that gives a replacement wins."""

        def add(rule: RewriteRule) -> RewriteRule:
            for op in ops:
                self._rules.setdefault(op, []).append(rule)
            return rule

        return add

    def __call__(self, graph: Graph, target: Target) -> Graph:
        return rewrite(graph, target, self._rules) if graph.has(*self._kernels) else graph


def rewrite(graph: Graph, target: Target, rules: dict[Operation, list[RewriteRule]]) -> Graph:
    """Go through a graph in order, and try on each node the rules of its operation."""
    with tracing(FLOAT64, target.backend) as trace:
        rewriter = Rewriter(graph, target, trace)
        for node in graph:
            rewriter.visit(node, rules.get(node.op, ()))
    return remove_dead_code(trace.graph, target) if rewriter.replaced else graph


def retrace(node: Node, *inputs: Tensor | None, **options: object) -> Tensor:
    """Trace the operation of ``node`` again, with other inputs and these options changed."""
    assert isinstance(node.op, Primitive)
    current().origin = node.origin
    result: Tensor = node.op.whole(*inputs, **{**node.options, **options})
    return result


class Rewriter:
    """The rewritten graph so far, which a rule looks back into.

    A replacement is refused if the backend cannot run it, or if it would take work from an earlier
    layer of the backend. So rules need not know who runs what.
    """

    def __init__(self, graph: Graph, target: Target, trace: Trace) -> None:
        self.backend, self._trace = target.backend, trace
        self.has_backward_pass = graph.has_backward_pass()
        self.weight_only = WeightOnly(target)
        self.replaced: dict[Tensor, Tensor] = {}
        self._reads = Counter(chain.from_iterable(node.inputs for node in graph))
        self._places: dict[Node, int] = {}
        self._anything_goes = is_one_complete_layer(target.backend)

    def producer(self, t: Tensor) -> Node:
        """Return the node that makes ``t``."""
        return self._trace.producers[t]

    def place(self, t: Tensor) -> int:
        """Return a number that is higher for a value that is made later."""
        return self._places[self.producer(t)]

    def reads(self, t: Tensor) -> int:
        """Count how often the whole graph reads ``t``."""
        return self._reads[t]

    def exclusive_producer(self, t: Tensor, reads: int = 1) -> Node | None:
        """Return the node that makes ``t``, if it can be merged into the node at hand.

        That is so if nothing else reads ``t``, given that the pattern reads it ``reads`` times.
        A result of the weights alone stays apart, so that a prediction can keep it.
        """
        node = self.producer(t)
        alone = self._reads[t] == reads and node.stage == self._trace.stage
        return node if alone and t not in self.weight_only else None

    def exclusive_source(self, t: Tensor, reads: int = 1) -> Node | None:
        """As `exclusive_producer`, but look through reshapes."""
        node = self.exclusive_producer(t, reads)
        while node is not None and node.op is reshape_op:
            node = self.exclusive_producer(node.inputs[0])
        return node

    def visit(self, node: Node, rules: Sequence[RewriteRule]) -> None:
        """Append the next node of the graph, or what the first rule that fits makes of it."""
        trace = self._trace
        if self.replaced:
            node = node.renamed(self.replaced)
        for rule in rules:
            trace.stage, trace.origin = node.stage, node.origin
            start = len(trace.graph)
            results = rule(self, node)
            if results is not None:
                results = [results] if isinstance(results, Tensor) else results
                if self._replace(node, results, trace.graph[start:]):
                    return
            del trace.graph[start:]
        trace.append(node)
        self._enter(node)

    def _enter(self, node: Node) -> bool:
        self._places[node] = len(self._places)
        return self.weight_only.add(node)

    def _replace(self, node: Node, results: Sequence[Tensor], traced: list[Node]) -> bool:
        new = needed_for(results, traced)
        change: dict[Tensor, int] = defaultdict(int)
        for each in new:
            for t in each.inputs:
                change[t] += 1
        for old, result in zip(node.outputs, results, strict=True):
            change[result] += self._reads[old]
        gone = self._left_unread(node, change)
        of_weights = {each for each in new if self._enter(each)}
        if not (self._anything_goes or self._is_allowed(gone, new, of_weights)):
            return False
        self._reads.update(change)
        self.replaced.update(zip(node.outputs, results, strict=True))
        return True

    def _left_unread(self, node: Node, change: dict[Tensor, int]) -> list[Node]:
        """Return ``node`` and the nodes that only it needs, and take their reads off ``change``."""
        gone = [node]
        for dropped in gone:  # which grows meanwhile
            for t in dropped.reads():
                change[t] -= 1
                producer = self.producer(t)
                if not any(self._reads[y] + change[y] for y in producer.outputs):
                    gone.append(producer)
        return gone

    def _is_allowed(self, gone: list[Node], new: list[Node], of_weights: set[Node]) -> bool:
        backend = self.backend
        calls = [call for node in new for call in kernel_calls(backend, node)]
        if any(owner(backend, call.hook) is None for call in calls):
            return False
        takers = self._hooks_of([node for node in new if node not in of_weights])
        givers = [hook for hook in self._hooks_of(gone) if hook not in takers]
        return all(may_take_over(backend, taker, giver) for taker in takers for giver in givers)

    def _hooks_of(self, nodes: list[Node]) -> list[str]:
        """Name the hooks that do these nodes' work. A transpose does none: it is a layout's."""
        each = (kernel_calls(self.backend, node) for node in nodes if node.op is not transpose_op)
        return [calls[-1].hook for calls in each if calls]
