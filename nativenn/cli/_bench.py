"""Time backends side by side, on cases that they are first checked on."""

import argparse
import json
import sys

from nativenn._charts import check_drawable
from nativenn.cli._check import add_shared_arguments, kernel_output, rows_under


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
    add("--plot", metavar="FILE", help="draw a chart, as .png, .svg or .pdf")
    add("--compare", metavar="OLD.json", help="mark what has changed by more than the noise")
    add("--dtype", choices=("float32", "float64"), default="float32", help="(default: float32)")
    add("--rounds", type=int, default=5, metavar="N", help="turns per backend (default: 5)")
    add("--seconds", type=float, default=0.03, metavar="S", help="per case a turn (default: 0.03)")
    add("--pause", type=float, default=0.15, metavar="S", help="between backends (default: 0.15)")


def run(args: argparse.Namespace) -> int:
    """Print each operation's times as soon as they are known."""
    from nativenn.bench import Results, bench_backends, plot
    from nativenn.bench._results import HEADING, table

    old = None if args.compare is None else Results.load(args.compare)
    if args.plot is not None:
        check_drawable(args.plot)
    show = rows_under(HEADING)
    with kernel_output(args.json):
        results = bench_backends(
            [name.strip() for name in args.backends.split(",")],
            ops=args.op,
            dtype=args.dtype,
            rounds=args.rounds,
            seconds=args.seconds,
            pause=args.pause,
            timeout=args.timeout,
            isolation=args.isolation,
            progress=None if args.json else lambda rows: show(table(rows, old)),
        )
    if args.json:
        print(json.dumps(results.to_dict(old), indent=2))
    else:
        print("\nThe ratio is a backend's time over the first's; +- is half the rounds' range.")
    if old is not None and (
        changed := [k for k, v in results.machine.items() if old.machine.get(k) != v]
    ):
        print(f"note: {args.compare} differs in its {', '.join(changed)}", file=sys.stderr)
    if args.plot is not None and any(result.timing for result in results.results):
        plot(results, args.plot)
    return 0 if results.ok else 1
