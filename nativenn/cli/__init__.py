"""The ``nativenn`` program.

Exit status: 0 success, 1 a check failed, 2 bad usage or input, 130 interrupted.

A command is a module with a one-line docstring (its help), ``add_arguments(parser)`` and
``run(args) -> int``. It imports what is slow inside ``run``, so that ``--help`` stays quick.
"""

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Sequence

import nativenn
from nativenn.cli._terminal import one_line, warn

__all__ = ["main"]

_COMMANDS = {
    "info": "_info",
    "check": "_check",
    "bench": "_bench",
    "train": "_train_options",
    "predict": "_predict_options",
    "convert": "_convert",
    "generate": "_generate",
    "embed": "_embed",
}
_BAD_INPUT = (ValueError, TypeError, OSError, MemoryError, ImportError, nativenn.Unsupported)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that ``argv`` (by default the process's own) names, and return its status."""
    if sys.stdout is None:
        warn("nativenn: error: standard output is closed")
        return 2
    try:
        args = _parser().parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    _find_local_backends(args)
    try:
        with warnings.catch_warnings():
            # Pillow warns of junk in EXIF data, without naming the file, and reads the pixels.
            warnings.filterwarnings("ignore", category=UserWarning, module="PIL")
            status: int = args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader has left, as `head` does.
        status = 141
    except _BAD_INPUT as error:
        warn(f"nativenn {args.command}: error: {one_line(error)}")
        status = 2
    except KeyboardInterrupt:
        warn(f"nativenn {args.command}: interrupted")
        status = 130
    _drop_unwritable_output()
    return status


def _drop_unwritable_output() -> None:
    """Python flushes standard output once more on exit, which would change the status."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nativenn", description=nativenn.__doc__)
    parser.add_argument("--version", action="version", version=f"nativenn {nativenn.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, title="commands")
    for name, module_name in _COMMANDS.items():
        module = importlib.import_module(f"{__name__}.{module_name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _find_local_backends(args: argparse.Namespace) -> None:
    """Let ``pkg.module:Class`` lie in the current folder, as it can with ``python -m``."""
    names = [vars(args).get(option) for option in ("backend", "backends", "against", "cross_check")]
    if any(":" in name for name in names if name) and "" not in sys.path:
        sys.path.append("")
