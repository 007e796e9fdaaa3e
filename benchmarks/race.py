"""One workload on nativenn and on its peers: checked, then timed in turns."""

import statistics
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field

import numpy as np
import torch

from benchmarks import peaks
from nativenn.bench import Timing, measure

OURS = "nativenn"

# This only guards against timing a wrong call. `nativenn check` bounds each element properly.
AGREEMENT = 2e-4


@dataclass
class Workload:
    name: str
    ours: Callable[[], object]
    peers: dict[str, Callable[[], object]]
    """By name. Sides that differ only after a comma, such as in layout, are one peer."""
    flops: float = 0
    moved: int = 0
    """Bytes read and written, for a workload that memory limits."""
    dtype: str = "float32"
    verify: Callable[[], None] | None = None
    """Raises if ours is wrong. The default compares each side's result."""
    gradients: bool = False


@dataclass
class Row:
    name: str
    ours: Timing
    peers: dict[str, Timing] = field(default_factory=dict)
    rate: str = ""
    share_of_peak: float = 0

    def best(self, peer=""):
        """Return the name of the fastest side whose name starts with ``peer``."""
        sides = [name for name in self.peers if name.startswith(peer)]
        return min(sides, key=lambda name: paired_ratio(self.peers[name], self.ours))

    def ratio(self, peer=""):
        """Return that side's time over ours."""
        return paired_ratio(self.peers[self.best(peer)], self.ours)

    def ratios(self):
        """Return the ratio of each peer at its best."""
        peers = dict.fromkeys(name.partition(",")[0] for name in self.peers)
        return {peer: self.ratio(peer) for peer in peers}


def paired_ratio(first, second):
    """Return the median of each round's ratio, in which a change of the machine's load cancels."""
    return statistics.median(a / b for a, b in zip(first.rounds, second.rounds, strict=True))


def assert_agree(what, ours, theirs, bound=AGREEMENT):
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    error = np.abs(ours - theirs).max() / np.abs(theirs).max()
    if ours.shape != theirs.shape or not error <= bound:
        raise AssertionError(f"{what}: the results differ by {error:.1e} of the largest")


def race(workload, rounds):
    """Return the workload's `Row`. The machine's peak takes its turns with the other sides."""
    sides = {OURS: workload.ours, **workload.peers}
    if workload.flops:
        sides["peak"], peak_work = peaks.arithmetic(workload.dtype)
    elif workload.moved:
        sides["peak"], peak_work = peaks.copying(workload.moved)
    with nullcontext() if workload.gradients else torch.inference_mode():
        if workload.verify:
            workload.verify()
        else:
            for name, peer in workload.peers.items():
                assert_agree(f"{workload.name} beside {name}", workload.ours(), peer())
        timings = measure(sides, rounds=rounds)
    row = Row(workload.name, timings[OURS], {name: timings[name] for name in workload.peers})
    if "peak" in timings:
        work = workload.flops or workload.moved
        row.rate = f"{work / row.ours.median / 1e9:.0f} {'GFLOP/s' if workload.flops else 'GB/s'}"
        row.share_of_peak = work / peak_work * paired_ratio(timings["peak"], row.ours)
    return row
