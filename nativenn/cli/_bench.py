"""Time backends or kernels side by side, on cases that they are first checked on."""

import argparse
import json
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from nativenn._charts import check_drawable
from nativenn.cli._check import add_shared_arguments, kernel_output, rows_under
from nativenn.cli._kernel_options import bench_files, has_kernel
from nativenn.cli._model_file import example, model_files, open_model, refuse_without_model
from nativenn.cli._outputs import Inputs, backend_files, check_outputs

_TYPES = ("float32", "float64")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    add = parser.add_argument
    add(
        "--backends",
        default="native,numpy",
        metavar="A,B",
        help="names or pkg.module:Class; ratios are times over the first's (default: native,numpy)",
    )
    add_shared_arguments(parser)
    add(
        "--case",
        action="append",
        default=[],
        metavar="NAME=VALUE,...",
        help="time these sizes of --op, such as 'm=64,k=784,n=256'; may be repeated",
    )
    add("--training", action="store_true", help="time the model's passes in training")
    add("--plot", metavar="FILE", help="draw a chart, as .png, .svg or .pdf")
    add("--compare", metavar="OLD.json", help="mark what has changed by more than the noise")
    add("--dtype", choices=(*_TYPES, "float16", "bfloat16"), help="the last two are for --kernel")
    add("--rounds", type=int, default=5, metavar="N", help="turns per backend (default: 5)")
    add("--seconds", type=float, default=0.03, metavar="S", help="per case a turn (default: 0.03)")
    add("--pause", type=float, default=0.15, metavar="S", help="between backends (default: 0.15)")


def run(args: argparse.Namespace) -> int:
    """Print each operation's times as soon as they are known."""
    from nativenn.bench import Results, plot
    from nativenn.bench._results import HEADING, table, totals

    refuse_without_model(args, "training")
    if not has_kernel(args, ("case",), ()) and args.dtype not in (None, *_TYPES):
        raise ValueError(
            f"a backend has no {args.dtype} tensors; --precision allows for their rounding"
        )
    old = None if args.compare is None else Results.load(args.compare)
    if args.plot is not None:
        _check_plot(args)
    show = rows_under(HEADING)
    with kernel_output(args.json):
        results = _measure(args, None if args.json else lambda rows: show(table(rows, old)))
    if args.json:
        print(json.dumps(results.to_dict(old), indent=2))
    else:
        if args.model is not None and results.results:
            print(f"\n{totals(results.results)}")
        print("\nThe ratio is a backend's time over the first's, so above 1 the first is faster.")
        print("+- is half the rounds' range.")
    if old is not None:
        changed = [key for key, value in results.machine.items() if old.machine.get(key) != value]
        if changed:
            print(f"note: {args.compare} differs in its {', '.join(changed)}", file=sys.stderr)
    if args.plot is not None:
        sys.stdout.flush()  # If the report cannot be written, the old chart stays too.
        if any(result.timing for result in results.results):
            plot(results, args.plot)
        else:
            print(f"note: no case was timed, so {args.plot} was not drawn", file=sys.stderr)
    return 0 if results.ok else 1


def _check_plot(args: argparse.Namespace) -> None:
    check_drawable(args.plot)
    inputs: Inputs = {
        "--model": model_files(args.model),
        "--input": [args.input],
        "--compare": [args.compare],
        "--kernel": [args.kernel],
        "--reference": [args.reference],
        "--backends": backend_files(*args.backends.split(",")),
    }
    check_outputs([("--plot", args.plot)], inputs)


def _measure(args: argparse.Namespace, progress: Callable[[Any], object] | None) -> Any:
    from nativenn.bench import bench_backends
    from nativenn.bench._model import bench_model
    from nativenn.bench._timer import Timer
    from nativenn.check._cases._waivers import parse_case
    from nativenn.check._running.worker import TIMEOUT

    backends = [name.strip() for name in args.backends.split(",")]
    turns = {"rounds": args.rounds, "seconds": args.seconds, "pause": args.pause}
    options = {
        "ops": args.op,
        "bound": args.bound,
        "precision": args.precision,
        "progress": progress,
    }
    if args.kernel is not None:
        return bench_files(args, turns, progress)
    dtype = args.dtype or "float32"
    if args.case and (args.model is not None or not args.op):
        raise ValueError("--case gives the sizes of an operation, so it needs --op, and no --model")
    if args.model is not None:
        model, batch = partial(open_model, args.model), partial(example, args, 0)
        return bench_model(
            model, batch, backends, Timer(**turns), training=args.training, **options
        )
    if args.case:
        cases = [parse_case(op, text, dtype) for op in args.op for text in args.case]
        options |= {"ops": None, "cases": cases}
    isolation = {
        "timeout": TIMEOUT if args.timeout is None else args.timeout,
        "isolation": args.isolation,
    }
    return bench_backends(backends, dtype=dtype, **turns, **isolation, **options)
