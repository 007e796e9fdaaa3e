"""Direct calls on tiny tensors, whose time is that of the checks and the call itself.

    python -m benchmarks.short_calls --ops concat matmul

These are the sweep's operations, on one thread. The clock is that thread's own, so other
programs disturb it little.
"""

import argparse
import math
import time

import numpy as np
import torch

import nativenn
from benchmarks import operations, report, sweep

LIMIT = 1.5  # our time over PyTorch's
LENGTH = 4
CALLS = 40  # between two readings of the clock


class TinyDraw(sweep.Draw):
    stacked_elements = 100

    def pick(self, *options):
        return super().pick(*[n for n in options if not isinstance(n, int) or n <= 8])

    def shape(self, *choices):
        return (LENGTH,) * sum(np.size(axis[0]) for axis in choices)


def cases(ops):
    """Yield ``(operation, label, ours, theirs)``, once both sides agree."""
    families = [(family, 1) for family, _ in sweep.FAMILIES]
    yield from sweep.cases(ops, families=families, draw=TinyDraw)
    if "matmul_tn".startswith(tuple(ops)):
        product = operations.gemm(72, 72, 72, "tn")
        yield "matmul_tn", "72x72x72", product.ours, product.peers["PyTorch"]


def seconds_per_call(function):
    start = time.thread_time()
    for _ in range(CALLS):
        function()
    return (time.thread_time() - start) / CALLS


def best_times(functions, rounds):
    """Alternate between the functions, and return the shortest time of each."""
    best = [math.inf] * len(functions)
    for _ in range(rounds):
        best = [min(least, seconds_per_call(f)) for least, f in zip(best, functions, strict=True)]
    return best


def figures(rounds=20, ops=("",)):
    """Print each call's times, and return the highest ratio of ours to PyTorch's."""
    print(report.heading("Short calls", "Call", "nativenn, us", "PyTorch, us", "Ours over theirs"))
    ratios = []
    for op, name, *sides in cases(ops):
        ours, theirs = best_times(sides, rounds)
        ratios.append(ours / theirs)
        numbers = (f"{n:.2f}" for n in (ours * 1e6, theirs * 1e6, ratios[-1]))
        print(report.line(f"`{op}` of {name}", *numbers))
    if not ratios:
        return []
    return [report.Figure("Short calls: highest time over PyTorch's", max(ratios), most=LIMIT)]


def main():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.short_calls", description=__doc__.splitlines()[0]
    )
    parser.add_argument("--ops", nargs="+", default=[""], help="operations, or starts of names")
    args = parser.parse_args()
    nativenn.set_num_threads(1)
    torch.set_num_threads(1)
    found = figures(ops=args.ops)
    if not found:
        parser.error(f"no operation's name starts with any of {args.ops}")
    print(f"\nThe highest ratio is {found[0].value:.2f}, and the target is at most {LIMIT}.")


if __name__ == "__main__":
    main()
