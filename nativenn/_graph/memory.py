"""Planning memory: what works in place, and where each value lies in the arena."""

from bisect import bisect_left, insort
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from nativenn._graph.node import CONSTANT, INPUT, OUTPUT, Graph, Node
from nativenn._graph.tensor import PYTHON, Tensor
from nativenn._graph.trace import Port

_CACHE_LINE = 64


@dataclass(eq=False, slots=True)
class Buffer:
    """Memory for values of one size and type, from the node ``first`` to the node ``last``."""

    value: Tensor
    first: int
    last: int
    port: Port | None = None
    """Set if the memory is the caller's."""
    constant: Any = None
    offset: int = 0

    @property
    def pooled(self) -> bool:
        """Whether it lies in the arena."""
        return self.port is None and self.constant is None and self.value.dtype != PYTHON


class Memory:
    """A graph in its final order, with a buffer for each value.

    If the stages after the first are ``repeatable``, they leave what it made as it is.
    """

    def __init__(self, graph: Graph, repeatable: bool) -> None:
        rank = {INPUT: 0, OUTPUT: 3}
        self.graph = Graph(sorted(graph, key=lambda n: (n.stage, rank.get(n.op, 2 - n.op.early))))
        self.buffers: dict[Tensor, Buffer] = {}
        self._find_lifetimes(repeatable)
        self._deliver_directly()
        self._share_equal_sizes()
        self.sizes = _overlay([b for b in dict.fromkeys(self.buffers.values()) if b.pooled])
        """The number of elements of each type that the arena needs."""

    def _find_lifetimes(self, repeatable: bool) -> None:
        graph, buffers = self.graph, self.buffers
        # The caller writes a stage's inputs before it starts, so they must not share.
        loaded = {node.stage: i + 1 for i, node in enumerate(graph) if node.op is INPUT}
        for i, node in enumerate(graph):
            for buffer in (buffers[t] for t in node.reads()):
                kept = repeatable and graph[buffer.first].stage != node.stage
                buffer.last = max(buffer.last, len(graph) if kept else i)
            for t in node.outputs:
                buffers[t] = buffers[node.inputs[0]] if node.op.view else Buffer(t, i, i)
                if node.op is INPUT:
                    buffers[t].last = loaded[node.stage]
                    buffers[t].port = node.options["port"] if node.options["outside"] else None
                elif node.op is CONSTANT:
                    buffers[t].constant = node.options["array"]

    def _deliver_directly(self) -> None:
        """Let an output be computed in the caller's tensor, unless that is still to be read."""
        old = {buffer.port: buffer for buffer in self.buffers.values() if buffer.port}
        for node in self.graph:
            if node.op is OUTPUT and node.options["outside"]:
                buffer, before = self.buffers[node.inputs[0]], old.get(node.options["port"])
                maker = self.graph[buffer.first]
                free = before is None or before.last < buffer.first
                free = free or before is self._overwritable(maker, buffer.first, buffer, before)
                if free and buffer.pooled and maker.stage == node.stage and maker.op is not INPUT:
                    buffer.port = node.options["port"]

    def _overwritable(self, node: Node, i: int, new: Buffer, old: Buffer | None) -> Buffer | None:
        """Return ``old`` if the node may make its first result, ``new``, in that buffer."""
        out = node.outputs[0]
        if old is None or old.last != i or new.value is not out:
            return None
        uses = [(k, t) for k, t in enumerate(node.inputs) if self.buffers.get(t) is old]
        alike = (
            k < node.op.in_place and (t.shape, t.dtype) == (out.shape, out.dtype) for k, t in uses
        )
        return old if uses and all(alike) else None

    def _share_equal_sizes(self) -> None:
        """Reuse the buffer of that size which was freed last.

        It is likely in cache, and since threads split equal tensors alike, in the right core's.
        """
        free: dict[Any, list[Buffer]] = defaultdict(list)
        ending: dict[int, list[Buffer]] = defaultdict(list)
        shared: dict[Buffer, Buffer] = {}
        for i, node in enumerate(self.graph):
            for new in (self.buffers[t] for t in node.outputs if not node.op.view):
                if not new.pooled:
                    continue
                dying = (b for b in reversed(ending[i]) if self._overwritable(node, i, new, b))
                if (old := next(dying, None)) is not None:
                    ending[i].remove(old)
                    shared[new] = shared[old]
                else:
                    spare = free[new.value.size, new.value.dtype]
                    shared[new] = spare.pop() if spare else Buffer(new.value, i, i)
                shared[new].last = new.last
                ending[new.last].append(new)
            for old in ending.pop(i, ()):
                free[old.value.size, old.value.dtype].append(shared[old])
        self.buffers = {t: shared.get(buffer, buffer) for t, buffer in self.buffers.items()}


def _overlay(buffers: list[Buffer]) -> dict[np.dtype[Any], int]:
    """Give each buffer an offset: in the smallest gap that a finished one has left, if any fits."""
    sizes: dict[np.dtype[Any], int] = defaultdict(int)
    gaps: dict[np.dtype[Any], list[tuple[int, int]]] = defaultdict(list)
    events = [(b.first, False, b) for b in buffers] + [(b.last, True, b) for b in buffers]
    for _, finished, buffer in sorted(events, key=lambda event: event[:2]):
        dtype = buffer.value.dtype
        size = buffer.value.size + -buffer.value.size % (_CACHE_LINE // dtype.itemsize)
        if finished:
            insort(gaps[dtype], (size, buffer.offset))
        elif (at := bisect_left(gaps[dtype], (size, 0))) < len(gaps[dtype]):
            room, buffer.offset = gaps[dtype].pop(at)
            insort(gaps[dtype], (room - size, buffer.offset + size))
        else:
            buffer.offset = sizes[dtype]
            sizes[dtype] += size
    return dict(sizes)
