"""Running neighbouring element-wise functions in one pass over memory."""

from dataclasses import dataclass, replace

from nativenn._dispatch.owners import is_one_complete_layer, may_take_over, owner
from nativenn._graph.lower import Backend, kernel_calls
from nativenn._graph.node import Graph, Node
from nativenn._graph.passes.target import Target
from nativenn._graph.tensor import Tensor
from nativenn._lengths.sameness import match_now
from nativenn.ops._table import CHAIN_HOOK, MAX_STEPS, elementwise_chain


@dataclass(eq=False)
class _ChainGroup:
    """Nodes that will run as one chain, at the place of the last of them."""

    places: list[int]
    """Their places in the graph, starting with that one."""
    may_grow: bool = True
    """Is false once another node reads it, since the chain must run before that node."""


def fuse_elementwise(graph: Graph, target: Target) -> Graph:
    """Join each element-wise node to the chains of its inputs that have its shape."""
    runner = owner(target.backend, CHAIN_HOOK)
    if runner is None or runner.is_default:
        return graph
    groups = _groups(graph, target.backend)
    readers, fused = graph.readers(), Graph()
    for place, node in enumerate(graph):
        group = groups.get(node.outputs[0]) if node.outputs else None
        if group is None or len(group.places) == 1:
            fused.append(node)
        elif place == group.places[0]:
            fused.append(_as_chain([graph[i] for i in sorted(group.places)], readers))
    return fused


def _groups(graph: Graph, backend: Backend) -> dict[Tensor, _ChainGroup]:
    """Return the group of each value that a chain may compute."""
    groups: dict[Tensor, _ChainGroup] = {}
    anything_goes = is_one_complete_layer(backend)
    for place, node in enumerate(graph):
        joins = node.op.elementwise and (anything_goes or _may_join(backend, node))
        own = _ChainGroup([place])
        for t in node.reads():
            earlier = groups.get(t, own)
            if earlier is own:
                continue
            if joins and earlier.may_grow and _can_merge(graph, earlier, own):
                own.places += earlier.places
                groups.update((graph[i].outputs[0], own) for i in earlier.places)
            earlier.may_grow = False
        if joins:
            groups[node.outputs[0]] = own
    return groups


def _may_join(backend: Backend, node: Node) -> bool:
    return may_take_over(backend, CHAIN_HOOK, kernel_calls(backend, node)[-1].hook)


def _can_merge(graph: Graph, first: _ChainGroup, second: _ChainGroup) -> bool:
    a, b = graph[first.places[0]], graph[second.places[0]]
    alike = a.stage == b.stage and match_now(a.outputs[0].shape, b.outputs[0].shape)
    return alike and len(first.places) + len(second.places) <= MAX_STEPS


def _as_chain(nodes: list[Node], readers: dict[Tensor, list[Node]]) -> Node:
    made, members = dict.fromkeys(node.outputs[0] for node in nodes), set(nodes)
    inputs = dict.fromkeys(t for node in nodes for t in node.inputs if t not in made)
    numbers = {t: i for i, t in enumerate([*inputs, *made])}
    *earlier, last = made
    read_outside = [t for t in earlier if not members.issuperset(readers[t])]
    options = {
        "steps": tuple((node.op.name, *(numbers[t] for t in node.inputs)) for node in nodes),
        "keep": tuple(numbers[t] for t in read_outside),
    }
    outputs = last, *read_outside
    return replace(
        nodes[-1], op=elementwise_chain, inputs=tuple(inputs), outputs=outputs, options=options
    )
