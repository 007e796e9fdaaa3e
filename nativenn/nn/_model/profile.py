"""Where the time of a pass goes."""

import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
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
    """The kernels of a pass in the order that they run. It prints as a table, and their sums."""

    rows: tuple[Row, ...]

    @property
    def seconds(self) -> float:
        """The time of all the kernels."""
        return sum(row.seconds for row in self.rows)

    def __repr__(self) -> str:
        kinds: dict[str, list[Row]] = defaultdict(list)
        steps = [("layer", "kernel", "shapes", "time", "share", "rate")]
        for row in self.rows:
            shapes = " -> ".join(" ".join(map(str, side)) for side in (row.inputs, row.outputs))
            steps.append((row.layer, row.kernel, shapes.strip(), *self._figures([row])))
            kinds[row.kernel].append(row)
        steps.append(("total", "", "", f"{self.seconds * 1e6:,.1f} us", "", ""))
        sums = [("kernel", "calls", "time", "share", "rate")]
        for rows in sorted(kinds.values(), key=lambda rows: -sum(row.seconds for row in rows)):
            sums.append((rows[0].kernel, str(len(rows)), *self._figures(rows)))
        return f"{_table(steps, '<<<>>>')}\n\n{_table(sums, '<>>>>')}"

    def _figures(self, rows: list[Row]) -> tuple[str, str, str]:
        """Return the time, the share and the rate of some rows together."""
        whole = replace(
            rows[0],
            seconds=sum(row.seconds for row in rows),
            flops=sum(row.flops for row in rows),
            bytes=sum(row.bytes for row in rows),
        )
        share = whole.seconds / max(self.seconds, 1e-9)
        return f"{whole.seconds * 1e6:,.1f} us", f"{share:.1%}", whole.rate


def _table(lines: Sequence[Sequence[str]], alignments: str) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(map("{:{}{}}".format, cells, alignments, widths)).rstrip() for cells in lines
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


def _name(node: Node) -> str:
    """Name a kernel, with all that has been fused into it."""
    options = node.options
    if node.op.name == "numpy":
        return f"numpy.{options['function'].__name__.strip('_')}"
    steps = [step[0] for step in options.get("chain", ())]
    steps = steps or ["copy" if node.op is OUTPUT else node.op.name]
    steps += ["add"] * (node.op.takes_residual and node.inputs[0] is not None)
    return "+".join(filter(None, [*steps, options.get("activation"), "clip" * ("clip" in options)]))


def _row(node: Node, seconds: float) -> Row:
    count = node.op.rules.get("arithmetic")
    flops = 2 * count(node.result(node.outputs), *node.inputs, **node.options) if count else 0
    moved = sum(t.size * t.dtype.itemsize for t in (*node.touched(), *node.outputs))
    inputs = tuple(t.shape for t in node.reads() if t.shape)
    layer = node.origin.layer.removeprefix("layer ").replace("'", "")
    outputs = tuple(t.shape for t in node.outputs)
    return Row(layer, _name(node), inputs, outputs, seconds, flops, moved)
