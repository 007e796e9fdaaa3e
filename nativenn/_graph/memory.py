"""Planning memory: how long each value lives, what works in place, and what shares a buffer."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from nativenn._graph.node import CONSTANT, INPUT, OUTPUT, READ, Graph, Node
from nativenn._graph.tensor import PYTHON, Tensor
from nativenn._graph.trace import Port


@dataclass(eq=False, slots=True)
class PlannedBuffer:
    """Memory for values of one size and type, from the node ``first`` to the node ``last``."""

    value: Tensor
    first: int
    last: int
    port: Port | None = None
    """Set if the memory is the caller's."""
    constant: NDArray[Any] | None = None
    kept_for: int = 0
    """If it stays with a bound shape, a bit for each free axis that its contents depend on."""

    @property
    def in_arena(self) -> bool:
        """Whether it is scratch memory, which other buffers may use before and after."""
        is_own = self.port is None and self.constant is None
        return is_own and not self.kept_for and self.value.dtype != PYTHON


class Memory:
    """A graph in its final order, with a buffer for each value.

    Sizes count as equal if their formulas are, so that the buffers serve any lengths. The values
    that are ``kept`` from one run to the next get memory of their own.
    """

    def __init__(
        self, graph: Graph, repeatable: bool, kept: Mapping[Tensor, int] | None = None
    ) -> None:
        self.graph = _in_running_order(graph)
        self.buffers: dict[Tensor, PlannedBuffer] = {}
        self._find_lifetimes(repeatable)
        for t, symbols in (kept or {}).items():
            if self.buffers[t].port is None and self.buffers[t].constant is None:
                self.buffers[t].kept_for |= symbols
        self._deliver_directly()
        self._share_equal_sizes()
        self.scratch = [b for b in dict.fromkeys(self.buffers.values()) if b.in_arena]
        """The buffers that lie in the arena."""
        self.kept = [b for b in dict.fromkeys(self.buffers.values()) if b.kept_for]

    def _find_lifetimes(self, repeatable: bool) -> None:
        graph, buffers = self.graph, self.buffers
        # The caller writes a stage's inputs before it starts, so they must not share.
        loaded = {node.stage: i + 1 for i, node in enumerate(graph) if node.op is INPUT}
        for i, node in enumerate(graph):
            for t in node.reads():
                buffer = buffers[t]
                must_stay = repeatable and graph[buffer.first].stage != node.stage
                buffer.last = max(buffer.last, len(graph) if must_stay else i)
            for t in node.outputs:
                buffers[t] = buffers[node.inputs[0]] if node.op.view else PlannedBuffer(t, i, i)
                if node.op is INPUT:
                    buffers[t].last = loaded[node.stage]
                    buffers[t].port = node.options["port"] if node.options["external"] else None
                elif node.op is CONSTANT:
                    buffers[t].constant = node.options["array"]

    def _deliver_directly(self) -> None:
        """Let an output be computed in the caller's tensor, unless that is still to be read."""
        inputs = {buffer.port: buffer for buffer in self.buffers.values() if buffer.port}
        # A plan may be given up at any reading, and must have changed nothing until then.
        last_reading = max((i for i, n in enumerate(self.graph) if n.op is READ), default=-1)
        for node in self.graph:
            if node.op is not OUTPUT or not node.options["external"]:
                continue
            buffer, old = self.buffers[node.inputs[0]], inputs.get(node.options["port"])
            if buffer.first < last_reading:
                continue
            maker = self.graph[buffer.first]
            is_free = (
                old is None
                or old.last < buffer.first
                or self._may_overwrite(maker, buffer.first, buffer, old)
            )
            if is_free and buffer.in_arena and maker.stage == node.stage and maker.op is not INPUT:
                buffer.port = node.options["port"]

    def _may_overwrite(self, node: Node, i: int, new: PlannedBuffer, old: PlannedBuffer) -> bool:
        """Say whether the node at place ``i`` may make its first result, ``new``, in ``old``."""
        out = node.outputs[0]
        if old.last != i or new.value is not out:
            return False
        uses = [(k, t) for k, t in enumerate(node.inputs) if self.buffers.get(t) is old]
        layouts = {(t.shape, t.dtype) for _, t in uses}
        return layouts == {(out.shape, out.dtype)} and all(k < node.op.in_place for k, _ in uses)

    def _share_equal_sizes(self) -> None:
        """Reuse the buffer of that size which was freed last.

        That one is likely to be cached. Threads split equal tensors alike, so each core finds its
        own part in its cache.
        """
        free: dict[Hashable, list[PlannedBuffer]] = defaultdict(list)
        ending: dict[int, list[PlannedBuffer]] = defaultdict(list)
        shared: dict[PlannedBuffer, PlannedBuffer] = {}
        for i, node in enumerate(self.graph):
            for new in (self.buffers[t] for t in node.outputs if not node.op.view):
                if not new.in_arena:
                    continue
                overwritable = (b for b in ending[i][::-1] if self._may_overwrite(node, i, new, b))
                old = next(overwritable, None)
                if old is not None:
                    ending[i].remove(old)
                    shared[new] = shared[old]
                else:
                    spare = free[new.value.size, new.value.dtype]
                    shared[new] = spare.pop() if spare else PlannedBuffer(new.value, i, i)
                shared[new].last = new.last
                ending[new.last].append(new)
            for old in ending.pop(i, ()):
                free[old.value.size, old.value.dtype].append(shared[old])
        self.buffers = {t: shared.get(buffer, buffer) for t, buffer in self.buffers.items()}


def _in_running_order(graph: Graph) -> Graph:
    """Within a stage, the inputs come first, then the early nodes, and the outputs last."""
    ranks: dict[Node, int] = {}
    has_read = False
    for node in graph:
        has_read = has_read or node.op is READ
        if node.op is INPUT:
            ranks[node] = 0
        elif node.op is OUTPUT:
            ranks[node] = 3
        else:
            ranks[node] = 1 if node.op.early and not has_read else 2
    return Graph(sorted(graph, key=lambda node: (node.stage, ranks[node])))
