"""Where the time of a pass goes."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nativenn._arguments import Shape
from nativenn._dispatch.chain import runner_of
from nativenn._dispatch.kernel_call import BoundCall
from nativenn._graph.loops import BoundBody, Control
from nativenn._graph.lower import Backend, kernel_calls
from nativenn._graph.node import OUTPUT, Node
from nativenn._graph.replay import Replay
from nativenn._graph.tensor import Tensor
from nativenn.ops._indexing import fetched_by
from nativenn.ops._passes.epilogue import fused_steps
from nativenn.ops._table import elementwise_chain

_FEWEST_RUNS, _MOST_RUNS, _SECONDS = 3, 200, 0.5


@dataclass(frozen=True)
class Row:
    """One kernel. ``flops`` counts its products alone, as in a convolution or in attention.

    ``backend`` names who ran it: a member of a chain, a subclass or its base, or ``"host"`` for
    work in NumPy or Python. A kernel in a loop has the sums over all steps.
    """

    layer: str
    kernel: str
    inputs: tuple[Shape, ...]
    outputs: tuple[Shape, ...]
    seconds: float
    flops: int
    bytes: int
    backend: str

    @property
    def rate(self) -> str:
        """Its speed: in arithmetic if it has any, and else in bytes read and written."""
        amount, unit = (self.flops, "GFLOP/s") if self.flops else (self.bytes, "GB/s")
        return f"{amount / max(self.seconds, 1e-9) / 1e9:.1f} {unit}"


@dataclass(frozen=True, repr=False)
class Profile:
    """The kernels of a pass in the order that they run. It prints as a table, and their sums."""

    rows: tuple[Row, ...]
    fixed_by: tuple[str, ...] = ()
    """The lines of your code that fixed a free `Length`, so that each value is traced anew."""

    @property
    def seconds(self) -> float:
        """The time of all the kernels."""
        return sum(row.seconds for row in self.rows)

    def __repr__(self) -> str:
        kinds: dict[str, list[Row]] = defaultdict(list)
        steps = [("layer", "kernel", "backend", "shapes", "time", "share", "rate")]
        for row in self.rows:
            shapes = " -> ".join(" ".join(map(str, side)) for side in (row.inputs, row.outputs))
            steps.append(
                (row.layer, row.kernel, row.backend, shapes.strip(), *self._figures([row]))
            )
            kinds[row.kernel].append(row)
        steps.append(("total", "", "", "", f"{self.seconds * 1e6:,.1f} us", "", ""))
        sums = [("kernel", "calls", "time", "share", "rate")]
        for rows in sorted(kinds.values(), key=lambda rows: -sum(row.seconds for row in rows)):
            sums.append((rows[0].kernel, str(len(rows)), *self._figures(rows)))
        parts = [_table(steps, "<<<<>>>"), _table(sums, "<>>>>")]
        for line in self.fixed_by:
            parts.append(f"A length is fixed at {line}, so each other length is traced anew.")
        return "\n\n".join(parts)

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


def profile(backend: Backend, replay: Replay, x: list[Any], backward: bool = False) -> Profile:
    """Time each kernel within whole passes, where it finds the caches as it usually does.

    A first run finds any lengths that come from values.
    """
    replay.feed("x", x)
    replay.run()
    feeds = [("x", x)]
    if backward:
        feeds.append(("dy1", [np.ones(*spec) for spec in replay.interface.specs(replay)]))
    kernels = [(node, calls) for node, calls in replay.kernels if node.stage < len(feeds)]
    timed = [_Timed(backend, node, calls) for node, calls in kernels]
    deadline = time.perf_counter() + _SECONDS
    for run in range(_MOST_RUNS):
        if run >= _FEWEST_RUNS and time.perf_counter() > deadline:
            break
        for stage, feed in enumerate(feeds):
            replay.feed(*feed)
            for kernel in timed:
                if kernel.node.stage == stage:
                    kernel.begin_pass()
                    kernel()
    rows = [row for kernel in timed for row in kernel.rows(replay)]
    return Profile(tuple(rows), tuple(dict.fromkeys(replay.placement.cached.fixed_by)))


class _Timed:
    """A node's calls, with their time in each pass. A loop or a branch has such within it."""

    def __init__(self, backend: Backend, node: Node, calls: list[BoundCall]) -> None:
        self._backend, self.node, self._calls = backend, node, calls
        self._seconds: list[float] = []
        self._runs = 0
        self._bodies: dict[BoundBody, list[_Timed]] = {}

    def begin_pass(self) -> None:
        self._seconds.append(0)
        self._runs = 0
        # A body is bound when it first runs, so its kernels are known from the second pass on.
        for call in self._calls:
            bodies = call.bound_bodies() if isinstance(call, Control) else []
            for body in bodies:
                if body not in self._bodies:
                    self._bodies[body] = [_Timed(self._backend, *each) for each in body.kernels]
        for kernel in self._inner():
            kernel.begin_pass()

    def _inner(self) -> list["_Timed"]:
        return [kernel for kernels in self._bodies.values() for kernel in kernels]

    def __call__(self) -> None:
        plain = {body: body.calls for body in self._bodies}
        for body, kernels in self._bodies.items():
            body.calls = list(kernels)
        try:
            self._seconds[-1] += _time(self._backend, self._calls)
            self._runs += 1
        finally:
            for body, calls in plain.items():
                body.calls = calls

    def rows(self, replay: Replay) -> list[Row]:
        """Return its own row, which has what its bodies' kernels leave of its time, and theirs."""
        if not (self._runs and self._calls):
            return []
        inner = [row for kernel in self._inner() for row in kernel.rows(replay)]
        seconds = max(float(np.median(self._seconds)) - sum(row.seconds for row in inner), 0)
        row = _row(self._backend, _at_present_lengths(self.node, replay), self._calls, seconds)
        if self._bodies:
            return [replace(row, inputs=(), outputs=(), bytes=0), *inner]
        return [replace(row, flops=row.flops * self._runs, bytes=row.bytes * self._runs)]


def _at_present_lengths(node: Node, replay: Replay) -> Node:
    def sized(t: Tensor) -> Tensor:
        return Tensor(replay.evaluated(t.shape), t.dtype)

    inputs = tuple(None if t is None else sized(t) for t in node.inputs)
    outputs, options = tuple(map(sized, node.outputs)), replay.evaluated(node.options)
    return replace(node, inputs=inputs, outputs=outputs, options=options)


def _time(backend: Backend, calls: list[BoundCall]) -> float:
    start = time.perf_counter()
    for call in calls:
        call()
    backend.synchronize()
    return time.perf_counter() - start


def _name(node: Node) -> str:
    """Name a kernel, with all that has been fused into it."""
    if node.op is OUTPUT:
        return "copy"
    if node.op is elementwise_chain:
        return "+".join(function for function, *_ in node.options["steps"])
    if node.op.name == "numpy":
        return f"numpy.{node.options['function'].__name__.strip('_')}"
    return "+".join([node.op.name, *fused_steps(node)])


def _row(backend: Backend, node: Node, bound: list[BoundCall], seconds: float) -> Row:
    calls = kernel_calls(backend, node)
    return Row(
        layer=node.origin.layer.removeprefix("layer ").replace("'", ""),
        kernel=_name(node),
        inputs=tuple(t.shape for t in node.reads() if t.shape),
        outputs=tuple(t.shape for t in node.outputs),
        seconds=seconds,
        flops=2 * sum(call.kernel.multiply_adds(call.public_arguments()) for call in calls),
        bytes=sum(t.size * t.dtype.itemsize for t in (*fetched_by(node), *node.outputs)),
        backend=runner_of(backend, calls[-1].hook, bound[-1]) if calls else "host",
    )
