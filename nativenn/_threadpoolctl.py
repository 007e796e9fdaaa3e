"""Showing the ``native`` backend's threads to threadpoolctl, in any program that imports it.

nativenn does not import it itself, since that takes time and sets a variable for Intel's OpenMP.
"""

import sys
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from nativenn import _threads

_NAME = "threadpoolctl"


def introduce(version: str) -> None:
    """Register with threadpoolctl now if it is loaded, and else as soon as it is."""

    class Loader(SourceFileLoader):
        def exec_module(self, module: ModuleType) -> None:
            super().exec_module(module)
            _register(module, version)

    class Finder:
        @staticmethod
        def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
            spec = PathFinder.find_spec(name, path) if name == _NAME else None
            if spec and isinstance(spec.loader, SourceFileLoader):
                spec.loader = Loader(name, spec.loader.path)
            return spec

    if _NAME in sys.modules:
        _register(sys.modules[_NAME], version)
    else:
        sys.meta_path.insert(0, Finder)


class _Unlimited(int):
    """The count while there is no limit. threadpoolctl hands it back to lift its own."""


def _register(threadpoolctl: Any, version: str) -> None:
    if not hasattr(threadpoolctl, "register"):  # before version 3.2
        return
    # It only finds a library that is loaded, and a limit may be set before the first model is made.
    with suppress(ImportError):
        import_module("nativenn.backends.native")

    class Controller(threadpoolctl.LibController):  # type: ignore[misc]
        user_api = internal_api = "nativenn"
        filename_prefixes = ("_thread_pool",)
        check_symbols = ("nativenn_threads_started",)

        def get_version(self) -> str:
            return version

        def get_num_threads(self) -> int:
            return _threads.limit or _Unlimited(_threads.get_num_threads())

        def set_num_threads(self, count: int) -> None:
            lifted = isinstance(count, _Unlimited) or count < 1
            _threads.limit = None if lifted else min(count, _threads.MAX_THREADS)

    threadpoolctl.register(Controller)


def register() -> None:
    """Make the thread pool known to threadpoolctl."""
