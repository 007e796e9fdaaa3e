"""``--kernel`` and ``--reference``, for ``check`` and ``bench``."""

import argparse
import json
import shlex
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

from nativenn.cli._option_types import non_empty, whole
from nativenn.cli._terminal import warn

_CHECK_ELEMENTS, _BENCH_ELEMENTS = 2**20, 2**24
# These options decide which call a case stands for.
_REPEATED = ("kernel", "reference", "device", "dtype", "precision", "elements")


def add_kernel_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options that name a kernel and its task."""
    add = parser.add_argument
    add("--kernel", type=non_empty, metavar="FILE.py", help="a solution, which defines ModelNew")
    add(
        "--reference",
        type=non_empty,
        metavar="FILE.py",
        help="its task, which defines Model, get_inputs and get_init_inputs, as in KernelBench",
    )
    add("--device", help="where --kernel runs (default: PyTorch's GPU if it has one, or else cpu)")
    add(
        "--elements",
        type=whole(1),
        metavar="N",
        help="shrink a task to about this many elements (default: 2^20 to check, 2^24 to time)",
    )


def has_kernel(args: argparse.Namespace, without: Sequence[str], only_with: Sequence[str]) -> bool:
    """Say whether a kernel is named, and refuse the options that do not go with that."""
    if (args.kernel is None) != (args.reference is None):
        raise ValueError("--kernel and --reference go together: a solution, and its task")
    named = args.kernel is not None
    for name in (*without, "op", "model") if named else (*only_with, "device", "elements"):
        if getattr(args, name):
            option = "a backend" if name == "backend" else f"--{name}"
            raise ValueError(f"{option} {'does not go with' if named else 'needs'} --kernel")
    return named


def check_files(args: argparse.Namespace) -> Any:
    """Return the report on a solution, with a command that reproduces each failure."""
    from nativenn.check import KernelCase, check_kernel

    try:
        case = None if args.case is None else KernelCase(**json.loads(args.case))
    except (ValueError, TypeError) as error:
        raise ValueError(f"--case must be a case as a failure prints it: {error}") from None
    task = _load(args, _CHECK_ELEMENTS)
    options = _options(args)
    options.update(gradients=args.gradients, seed=args.seed, case=case)
    report = check_kernel(task.kernel, task.reference, task.example, **options)
    command = ["nativenn", "check"]
    for name in _REPEATED:
        if getattr(args, name) is not None:
            command += [f"--{name}", str(getattr(args, name))]
    if args.gradients:
        command.append("--gradients")
    for outcome in report.outcomes.values():
        for i, failure in enumerate(outcome.failures):
            assert failure.case is not None
            again = shlex.join([*command, "--case", json.dumps(asdict(failure.case))])
            outcome.failures[i] = replace(failure, reproducer=again)
    return report


def bench_files(
    args: argparse.Namespace, turns: dict[str, Any], progress: Callable[[Any], object] | None
) -> Any:
    """Return the times of a solution and of its task's own model."""
    from nativenn.bench import bench_kernel

    task = _load(args, _BENCH_ELEMENTS)
    kernels = {"ModelNew": task.kernel, "Model": task.reference}
    results = bench_kernel(kernels, task.example, **turns, **_options(args))
    if progress is not None:
        progress(results.results)
    return results


def _options(args: argparse.Namespace) -> dict[str, Any]:
    options = {"precision": args.precision, "isolation": args.isolation}
    return options if args.timeout is None else options | {"timeout": args.timeout}


def _load(args: argparse.Namespace, elements: int) -> Any:
    try:
        from nativenn.check._kernels.task import load_task
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ImportError("--kernel needs PyTorch: pip install 'nativenn[torch]'") from None

    task = load_task(
        args.kernel, args.reference, args.elements or elements, args.device, args.dtype
    )
    if task.shrunk:
        changes = ", ".join(f"{old} to {new}" for old, new in task.shrunk.items())
        warn(f"note: the task is too large, so its sizes shrank: {changes}. See --elements")
    return task
