"""Running neighbouring element-wise functions in one pass over memory."""

from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from nativenn._dispatch.bind import bind, replaces
from nativenn._graph.node import Calls, Graph, Node, Operation
from nativenn._graph.tensor import Tensor

# A longer chain saves nothing more, and its blocks would no longer fit the L1 cache together.
MAX_STEPS = 32

CHAIN = Operation("elementwise_chain", several=True, in_place=3 * MAX_STEPS)


@CHAIN.lowering
def _(backend: Any, out: Any, *inputs: Any, chain: Any, keep: Any) -> Calls:
    arguments = {"steps": chain, "inputs": inputs, "keep": keep, "shape": out[0].shape}
    yield bind(backend, "elementwise_chain", out=out, **arguments)


@dataclass(eq=False)
class _Chain:
    places: list[int] = field(default_factory=list)
    open: bool = True
    """Whether it may still grow. It runs where its last node was, which must precede any reader."""


def fuse_elementwise(graph: Graph, backend: Any) -> Graph:
    """Join each element-wise node to the chains of its inputs that have its shape."""
    fusible = cache(lambda old: replaces(backend, "elementwise_chain", old))
    chains: dict[Tensor, _Chain] = {}
    for place, node in enumerate(graph):
        joins = node.op.elementwise and fusible(node.options.get("trait_op", "elementwise"))
        grown = _Chain([place])
        for t in node.reads():
            if (chain := chains.get(t, grown)) is grown:
                continue
            if joins and chain.open and _fits(graph, chain, grown):
                grown.places += chain.places
                chains.update((graph[i].outputs[0], grown) for i in chain.places)
            chain.open = False
        if joins:
            chains[node.outputs[0]] = grown

    readers, fused = graph.readers(), Graph()
    for place, node in enumerate(graph):
        own = chains.get(node.outputs[0]) if node.outputs else None
        if own is None or len(own.places) == 1:
            fused.append(node)
        elif place == own.places[0]:
            fused.append(_as_one([graph[i] for i in sorted(own.places)], readers))
    return fused


def _fits(graph: Graph, chain: _Chain, grown: _Chain) -> bool:
    a, b = graph[chain.places[0]], graph[grown.places[0]]
    alike = (a.stage, a.outputs[0].shape) == (b.stage, b.outputs[0].shape)
    return alike and len(chain.places) + len(grown.places) <= MAX_STEPS


def _as_one(nodes: list[Node], readers: dict[Tensor, list[Node]]) -> Node:
    made, members = dict.fromkeys(node.outputs[0] for node in nodes), set(nodes)
    inputs = dict.fromkeys(t for node in nodes for t in node.inputs if t not in made)
    numbers = {t: i for i, t in enumerate([*inputs, *made])}
    *earlier, last = made
    kept = [t for t in earlier if not members.issuperset(readers[t])]
    options = {
        "chain": tuple((node.op.name, *(numbers[t] for t in node.inputs)) for node in nodes),
        "keep": tuple(numbers[t] for t in kept),
    }
    return replace(
        nodes[-1], op=CHAIN, inputs=tuple(inputs), outputs=(last, *kept), options=options
    )
