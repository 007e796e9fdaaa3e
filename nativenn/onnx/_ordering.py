"""Finding the nodes that some outputs need, in an order in which they can run."""

from collections import Counter
from collections.abc import Collection, Sequence

from nativenn.nn._names import listed
from nativenn.onnx._description import MAX_NODES, Branch, Node, walk


def ordered(nodes: Sequence[Node], outputs: Sequence[str], sources: Collection[str]) -> Branch:
    """Return such a graph, or say why there is none. No node makes ``sources``."""
    everything = list(walk(nodes))
    if len(everything) > MAX_NODES:
        raise ValueError(f"it has more than {MAX_NODES:,} nodes")
    counts = Counter([*sources, *(name for node in everything for name in node.outputs if name)])
    if twice := [name for name, count in counts.items() if count > 1]:
        raise ValueError(f"more than one of its values is named {listed(twice)}")
    graph, outer = _sorted(Branch(tuple(nodes), tuple(outputs)))
    if missing := outer - set(sources):
        raise ValueError(f"it reads {listed(sorted(missing))}, which nothing in it makes")
    return graph


def _sorted(graph: Branch) -> tuple[Branch, set[str]]:
    """Also return the names that it reads from outside. Nodes that are in order stay so."""
    nodes, reads = list(graph.nodes), [[*filter(None, node.inputs)] for node in graph.nodes]
    for i, node in enumerate(nodes):
        for key, branch in node.branches().items():
            branch, outer = _sorted(branch)
            nodes[i] = nodes[i]._replace(attributes=nodes[i].attributes | {key: branch})
            reads[i] += sorted(outer)
    makers = {name: i for i, node in enumerate(nodes) for name in node.outputs}
    needed, names, seen = set[int](), list(graph.outputs), set(graph.outputs)
    while names:
        if (i := makers.get(names.pop(), -1)) >= 0 and i not in needed:
            needed.add(i)
            names += reads[i]
            seen.update(reads[i])
    done: dict[int, Node] = {}
    started, stack = set[int](), sorted(needed, reverse=True)
    while stack:
        i = stack[-1]
        waiting = [makers[name] for name in reads[i] if name in makers and makers[name] not in done]
        if waiting and i in started:
            raise ValueError(f"its nodes form a cycle, through {nodes[i].label}")
        started.add(i)
        stack += waiting
        if not waiting:
            done[stack.pop()] = nodes[i]
    return Branch(tuple(done.values()), graph.outputs), seen - makers.keys()
