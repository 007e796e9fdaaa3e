"""Count the faulty kernels that three checks catch, and the honest ones that they reject.

    python -m benchmarks.kernel_faults [tuning] [unseen] [--seeds N] [--only TEXT] [--verbose]

The two usual checks compare the kernel with its reference on the examples themselves, in the
examples' types, and with ``gradients`` also both backward passes. Every check runs in a child
process, where a crash counts as a catch.
"""

import argparse
import importlib
import multiprocessing
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from benchmarks.kernel_sets import Entry
from nativenn.check import check_kernel

SETS = ("tuning", "unseen")
Compare = Callable[[torch.Tensor, torch.Tensor], None]


def _assert_close(got: torch.Tensor, want: torch.Tensor) -> None:
    torch.testing.assert_close(got, want.to(got.dtype))


def _allclose(got: torch.Tensor, want: torch.Tensor) -> None:
    assert got.shape == want.shape
    assert torch.allclose(got.double(), want.double(), rtol=0.01, atol=0.01)


PEERS: dict[str, Compare] = {"assert_close": _assert_close, "allclose 0.01": _allclose}


def _copy(value: Any, gradients: bool) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy("K")
    if isinstance(value, torch.Tensor):
        return value.detach().clone().requires_grad_(gradients and value.is_floating_point())
    return value


def _tensor(value: Any) -> torch.Tensor:
    if isinstance(value, np.ndarray) and value.dtype.name == "bfloat16":
        return torch.from_numpy(value.astype(np.float32)).bfloat16()
    return value if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value))


def _outputs(function: Callable[..., Any], example: tuple[Any, ...], gradients: bool) -> list[Any]:
    """Return a function's results on copies of an example, followed by its gradients."""
    arguments = [_copy(value, gradients) for value in example]
    returned = function(*arguments)
    if returned is None:  # It works in place.
        returned = [value for value in arguments if isinstance(value, (np.ndarray, torch.Tensor))]
    results = [_tensor(leaf) for leaf in tree_leaves(returned) if leaf is not None]
    if gradients:
        random = torch.Generator().manual_seed(0)
        flowing = [y for y in results if y.requires_grad]
        above = [torch.randn(y.shape, generator=random).to(y.dtype) for y in flowing]
        inputs = [x for x in arguments if isinstance(x, torch.Tensor) and x.requires_grad]
        results += torch.autograd.grad(flowing, inputs, above, materialize_grads=True)
    return [result.detach() for result in results]


def _peer(entry: Entry, compare: Compare) -> None:
    gradients = entry.options.get("gradients", False)
    try:
        for example in entry.examples:
            got = _outputs(entry.kernel, example, gradients)
            want = _outputs(entry.reference, example, gradients)
            for pair in zip(got, want, strict=True):
                compare(*pair)
    except Exception:
        sys.exit(1)


def peer_rejects(entry: Entry, compare: Compare) -> bool:
    """Say whether one of the usual checks fails a kernel."""
    child = multiprocessing.get_context("fork").Process(target=_peer, args=(entry, compare))
    child.start()
    child.join()
    return child.exitcode != 0


def run_set(name: str, seeds: int, only: str, verbose: bool) -> None:
    """Print each mistake of ours, and then the totals of all three checks."""
    entries = importlib.import_module(f"benchmarks.kernel_sets.{name}").ENTRIES
    entries = [entry for entry in entries if only in entry.name]
    rejected, times = Counter[tuple[str, bool]](), []
    for entry in entries:
        start = time.perf_counter()
        reports = [
            check_kernel(entry.kernel, entry.reference, *entry.examples, seed=s, **entry.options)
            for s in range(seeds)
        ]
        times.append((time.perf_counter() - start) / seeds)
        # A fault must be caught with every seed, and an alarm with any seed counts.
        mistakes = [report for report in reports if report.ok == entry.faulty]
        rejected["check_kernel", entry.faulty] += not mistakes if entry.faulty else bool(mistakes)
        for peer, compare in PEERS.items():
            rejected[peer, entry.faulty] += peer_rejects(entry, compare)
        if mistakes:
            word = "MISSED" if entry.faulty else "FALSE ALARM"
            print(f"{word}: {entry.name}\n{mistakes[0]}\n", flush=True)
        elif verbose:
            last = reports[0].summary().splitlines()[-1].partition(": ")[2]
            print(f"{entry.name:56}{times[-1]:5.1f} s  {last}", flush=True)
    faulty = sum(entry.faulty for entry in entries)
    print(f"{name:16}{f'caught, of {faulty}':>16}{f'false alarms, of {len(entries) - faulty}':>24}")
    for check in ("check_kernel", *PEERS):
        print(f"{check:16}{rejected[check, True]:16}{rejected[check, False]:24}")
    if times:
        print(f"One check_kernel took {np.median(times):.1f} s, and at most {max(times):.1f} s.\n")


def main() -> None:
    """Run the sets that the command line names, or all."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sets", nargs="*", metavar="SET", help=f"of {', '.join(SETS)}")
    parser.add_argument("--seeds", type=int, default=1, metavar="N", help="try this many seeds")
    parser.add_argument("--only", default="", metavar="TEXT", help="kernels with this in the name")
    parser.add_argument("--verbose", action="store_true", help="print a line for each kernel")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    # PyTorch's threads would not survive into the forked children.
    torch.set_num_threads(1)
    for name in args.sets or SETS:
        run_set(name, args.seeds, args.only, args.verbose)


if __name__ == "__main__":
    main()
