"""The ``nativenn`` program.

Exit status: 0 success, 1 a check failed, 2 bad usage or input, 130 interrupted.

A command is a module with a one-line docstring (its help), ``add_arguments(parser)`` and
``run(args) -> int``. It imports what is slow inside ``run``, so that ``--help`` stays quick.
"""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

import nativenn

__all__ = ["main"]

_COMMANDS = ("info", "check", "bench", "train", "predict", "convert")
_BAD_INPUT = (ValueError, TypeError, OSError, MemoryError, ImportError, nativenn.Unsupported)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that ``argv`` (by default the process's own) names, and return its status."""
    try:
        args = _parser().parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    _find_local_backends(args)
    try:
        status: int = args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader left, as `head` does. Python flushes once more on exit, which must not fail.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except _BAD_INPUT as error:
        print(f"nativenn {args.command}: error: {_one_line(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"nativenn {args.command}: interrupted", file=sys.stderr)
        return 130
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nativenn", description=nativenn.__doc__)
    parser.add_argument("--version", action="version", version=f"nativenn {nativenn.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, title="commands")
    for name in _COMMANDS:
        module = importlib.import_module(f"{__name__}._{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _find_local_backends(args: argparse.Namespace) -> None:
    """Let ``pkg.module:Class`` lie in the current folder, as it can with ``python -m``."""
    names = [vars(args).get(option) for option in ("backend", "backends", "against", "cross_check")]
    if any(":" in name for name in names if name) and "" not in sys.path:
        sys.path.append("")


def _one_line(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    text = " ".join(str(error).split())
    if isinstance(error, MemoryError):
        return f"out of memory: {text}" if text else "out of memory"
    return text or type(error).__name__
