"""Finding the nodes that some outputs need, in an order in which they can run."""

from collections import Counter
from collections.abc import Collection, Sequence

from nativenn.nn._names import listed
from nativenn.onnx._description import MAX_NODES, Branch, OnnxNode, walk


def ordered(nodes: Sequence[OnnxNode], outputs: Sequence[str], sources: Collection[str]) -> Branch:
    """Return the nodes that ``outputs`` need, in order. ``sources`` are given, and not made."""
    everything = list(walk(nodes))
    if len(everything) > MAX_NODES:
        raise ValueError(f"it has more than {MAX_NODES:,} nodes")
    counts = Counter([*sources, *(name for node in everything for name in node.defines())])
    repeated = [name for name, count in counts.items() if count > 1]
    if repeated:
        raise ValueError(f"more than one of its values is named {listed(repeated)}")
    graph, outer = _sorted(Branch(tuple(nodes), tuple(outputs)))
    missing = outer - set(sources)
    if missing:
        raise ValueError(f"it reads {listed(sorted(missing))}, which nothing in it makes")
    return graph


def _sorted(graph: Branch) -> tuple[Branch, set[str]]:
    """Return a graph in order and without dead code, and the names that it reads from outside."""
    nodes, reads = [], []
    for node in graph.nodes:
        names, attributes = [name for name in node.inputs if name], dict(node.attributes)
        for key, branch in node.branches().items():
            attributes[key], outer = _sorted(branch)
            names += sorted(outer)
        nodes.append(node._replace(attributes=attributes))
        reads.append(names)
    producers = {name: i for i, node in enumerate(nodes) for name in node.outputs}
    depends_on = [[producers[name] for name in names if name in producers] for names in reads]
    needed = _reachable([producers[n] for n in graph.outputs if n in producers], depends_on)
    order = _topological_order(nodes, needed, depends_on)
    read = {*graph.outputs, *(name for i in needed for name in reads[i])}
    own = {*producers, *(port.name for port in graph.inputs)}
    return graph._replace(nodes=tuple(nodes[i] for i in order)), read - own


def _reachable(roots: list[int], depends_on: list[list[int]]) -> set[int]:
    found, stack = set[int](), list(roots)
    while stack:
        i = stack.pop()
        if i not in found:
            found.add(i)
            stack += depends_on[i]
    return found


def _topological_order(
    nodes: Sequence[OnnxNode], needed: set[int], depends_on: list[list[int]]
) -> list[int]:
    """Sort by a depth-first search, so that nodes which are in order already stay so."""
    done: dict[int, None] = {}
    started, stack = set[int](), sorted(needed, reverse=True)
    while stack:
        i = stack[-1]
        waiting = [j for j in depends_on[i] if j not in done]
        if not waiting:
            done[stack.pop()] = None
        elif i in started:
            raise ValueError(f"its nodes form a cycle, through {nodes[i].label}")
        else:
            started.add(i)
            stack += waiting
    return list(done)
