"""Check a backend's or a kernel's results, case by case, against an oracle."""

import argparse
import json
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from functools import partial
from typing import Any

from nativenn.cli._kernel_options import add_kernel_arguments, check_files, has_kernel
from nativenn.cli._model_file import add_model_arguments, example, open_model, refuse_without_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    add = parser.add_argument
    add("backend", nargs="?", help="a name or pkg.module:Class (default: native)")
    add("--against", default="reference", metavar="BACKEND", help="the oracle (default: reference)")
    add_shared_arguments(parser)
    add("--seed", type=int, default=0, metavar="N", help="draw other sizes and values")
    add("--jobs", type=int, metavar="N", help="the processes that run cases at once (default: 2)")
    add("--quick", action="store_true", help="run a sample of the cases, and none of the largest")
    add("--strict", action="store_true", help="fail if an operation that it has skips a case")
    add("--gradients", action="store_true", help="also compare the backward passes of --kernel")
    add("--dtype", choices=("float32", "float16", "bfloat16"), help="run --kernel in this type")
    add("--case", metavar="JSON", help="run only this case of --kernel, as a failure prints it")
    add(
        "--waive",
        action="append",
        default=[],
        metavar="OP:NAME=VALUE,...",
        help="show the failures of these cases, but do not count them; may be repeated",
    )


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options that ``check`` and ``bench`` share."""
    add = parser.add_argument
    add(
        "--op",
        action="extend",
        type=lambda names: names.split(","),
        metavar="NAME",
        help="only this public method, such as conv2d_forward; may be repeated",
    )
    add_model_arguments(parser)
    add_kernel_arguments(parser)
    add(
        "--precision",
        choices=("float32", "tf32", "float16", "bfloat16"),
        help="what inputs, results and stored steps may round to (default: their own type)",
    )
    add(
        "--bound",
        choices=("elementwise", "normwise"),
        default="elementwise",
        help="normwise allows for Winograd and FFT convolutions (default: elementwise)",
    )
    add("--json", action="store_true", help="print the report as JSON")
    add(
        "--timeout",
        type=float,
        metavar="S",
        help="the seconds after which a small case has hung (default: 10, and 60 for --kernel)",
    )
    add(
        "--isolation",
        choices=("fork", "spawn", "none"),
        default="fork",
        help="how to start the process that checks the cases (default: fork)",
    )


def run(args: argparse.Namespace) -> int:
    """Print the report, each operation's row as soon as it is known."""
    from nativenn.check import check_backend
    from nativenn.check._report import HEADING
    from nativenn.check._running.model import check_model
    from nativenn.check._running.worker import TIMEOUT

    refuse_without_model(args)
    if has_kernel(
        args, ("backend", "quick", "strict", "waive", "jobs"), ("gradients", "dtype", "case")
    ):
        with kernel_output(args.json):
            found = check_files(args)
        print(json.dumps(found.to_dict(), indent=2) if args.json else found)
        return 0 if found.ok else 1
    backend = "native" if args.backend is None else args.backend
    options = {"ops": args.op, "seed": args.seed, "bound": args.bound, "strict": args.strict}
    options["precision"] = args.precision
    show = rows_under(HEADING)

    def progress(outcome: Any) -> None:
        if not (args.json or outcome.lacks):
            show(outcome)

    with kernel_output(args.json):
        if args.model is None:
            report = check_backend(
                backend,
                against=args.against,
                quick=args.quick,
                waive=args.waive,
                jobs=args.jobs,
                timeout=TIMEOUT if args.timeout is None else args.timeout,
                isolation=args.isolation,
                progress=progress,
                **options,
            )
        elif args.quick or args.waive:
            raise ValueError("--quick and --waive choose among cases, and a model has only calls")
        else:
            model, batch = partial(open_model, args.model), partial(example, args, args.seed)
            report = check_model(model, batch, backend, args.against, **options)
    if args.json:
        print(json.dumps(report.to_dict(), indent=2))
    else:
        print(f"\n{report.summary()}" if args.model is None else report)
    return 0 if report.ok else 1


def rows_under(heading: str) -> Callable[[object], None]:
    """Return a function that prints rows. The heading waits for the first, in case of an error."""
    waiting = [heading]

    def show(row: object) -> None:
        print(*waiting, row, sep="\n", flush=True)
        waiting.clear()

    return show


def kernel_output(as_json: bool) -> AbstractContextManager[object]:
    """Keep what a backend prints out of the JSON."""
    return redirect_stdout(sys.stderr) if as_json else nullcontext()
