"""Where the time of a pass goes."""

import statistics
import time
from dataclasses import dataclass
from typing import Any

from nativenn._arguments import Shape
from nativenn._graph.node import OUTPUT, Node
from nativenn._graph.replay import Replay

_FEWEST_RUNS, _MOST_RUNS, _SECONDS = 3, 200, 0.5


@dataclass(frozen=True)
class Row:
    """One kernel. ``flops`` counts its products alone, as in a convolution or in attention."""

    layer: str
    kernel: str
    inputs: tuple[Shape, ...]
    outputs: tuple[Shape, ...]
    seconds: float
    flops: int
    bytes: int

    @property
    def rate(self) -> str:
        """Its speed: in arithmetic if it has any, and else in bytes read and written."""
        amount, unit = (self.flops, "GFLOP/s") if self.flops else (self.bytes, "GB/s")
        return f"{amount / max(self.seconds, 1e-9) / 1e9:.1f} {unit}"


@dataclass(frozen=True, repr=False)
class Profile:
    """The kernels of a pass in the order that they run. It prints as a table."""

    rows: tuple[Row, ...]

    @property
    def seconds(self) -> float:
        """The time of all the kernels."""
        return sum(row.seconds for row in self.rows)

    def __repr__(self) -> str:
        total = max(self.seconds, 1e-9)
        table = [("layer", "kernel", "shapes", "time", "share", "rate")]
        for row in self.rows:
            shapes = " -> ".join(" ".join(map(str, side)) for side in (row.inputs, row.outputs))
            times = f"{row.seconds * 1e6:,.1f} us", f"{row.seconds / total:.1%}"
            table.append((row.layer, row.kernel, shapes.strip(), *times, row.rate))
        table.append(("total", "", "", f"{total * 1e6:,.1f} us", "", ""))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return "\n".join(
            "  ".join(map("{:{}{}}".format, cells, "<<<>>>", widths)).rstrip() for cells in table
        )


def profile(backend: Any, replay: Replay, feeds: list[tuple[str, list[Any]]]) -> Profile:
    """Time each kernel within whole passes, where it finds the caches as it usually does.

    ``feeds`` has the group and the arrays of each stage's inputs.
    """
    times: dict[Node, list[float]] = {n: [] for n, calls in replay.kernels if n.stage < len(feeds)}
    deadline = time.perf_counter() + _SECONDS
    for run in range(_MOST_RUNS):
        if run >= _FEWEST_RUNS and time.perf_counter() > deadline:
            break
        for stage, feed in enumerate(feeds):
            replay.feed(*feed)
            for node, calls in (kernel for kernel in replay.kernels if kernel[0].stage == stage):
                start = time.perf_counter()
                for call in calls:
                    call()
                backend.synchronize()
                times[node].append(time.perf_counter() - start)
    return Profile(tuple(_row(node, statistics.median(runs)) for node, runs in times.items()))


def _row(node: Node, seconds: float) -> Row:
    kernel = "copy" if node.op is OUTPUT else node.op.name
    kernel = "+".join(step[0] for step in node.options.get("chain", ())) or kernel
    if epilogue := node.options.get("activation") or "clip" * ("clip" in node.options):
        kernel += f"+{epilogue}"
    count = node.op.rules.get("arithmetic")
    flops = 2 * count(node.result(node.outputs), *node.inputs, **node.options) if count else 0
    moved = sum(t.size * t.dtype.itemsize for t in (*node.reads(), *node.outputs))
    inputs = tuple(t.shape for t in node.reads() if t.shape)
    layer = node.origin.layer.removeprefix("layer ").replace("'", "")
    return Row(layer, kernel, inputs, tuple(t.shape for t in node.outputs), seconds, flops, moved)
