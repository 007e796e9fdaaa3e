"""Explaining why the compiled modules are missing."""

import os
import sys
from importlib.machinery import PathFinder

_PACKAGE = os.path.dirname(os.path.realpath(__file__))


def require_compiled(module: str) -> None:
    """Raise an `ImportError` that says what to do if the extension ``module`` is not built."""
    folder = os.path.join(_PACKAGE, *module.split(".")[1:-1])
    if PathFinder.find_spec(module, [folder]) is not None:
        return
    clone = os.path.dirname(_PACKAGE)
    problem = f"nativenn was imported from the source in {clone!r}, which is not built"
    build = f"build it in place with `pip install -e .` in {clone!r}"
    elsewhere = [entry for entry in sys.path if os.path.realpath(entry) != clone]
    installed = PathFinder.find_spec("nativenn", elsewhere)
    if installed is None or installed.origin is None:
        raise ImportError(f"{problem} for this Python; {build}")
    raise ImportError(
        f"{problem} and hides the installed package in {os.path.dirname(installed.origin)!r}; "
        f"run your program from another folder, or {build}"
    )
