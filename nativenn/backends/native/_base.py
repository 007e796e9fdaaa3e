"""The settings of the ``native`` backend, which all its families share."""

import copy
import os
from typing import Any

from numpy.typing import NDArray

from nativenn._arguments import describe, integer
from nativenn._cpus import describe_cores
from nativenn._threads import MAX_THREADS, get_num_threads
from nativenn.backends.native.runtime import _storage
from nativenn.backends.native.runtime._engine import THREADED, Engine, instruction_sets
from nativenn.traits import Backend

Array = NDArray[Any]


class Native(Backend[Array]):
    _empty = staticmethod(_storage.empty)
    _are_plain = staticmethod(_storage.are_plain)
    _is_contiguous = staticmethod(_storage.is_contiguous)
    _is_writable = staticmethod(_storage.is_writable)

    def __init__(self, *, isa: str | None = None, threads: int | None = None) -> None:
        """Use the instruction set ``isa``, and at most ``threads`` threads.

        The defaults are ``NATIVENN_ISA`` or else the best that this CPU supports, and whatever
        `nativenn.get_num_threads` gives at each call.
        """
        if not (isa is None or isinstance(isa, str)):
            raise TypeError(f"NativeBackend: isa must be a string, not {describe(isa)}")
        if threads is None:
            get_num_threads()  # a bad setting is reported now, not at the first large call
        else:
            threads = integer("NativeBackend", "threads", threads, 1, MAX_THREADS)
        self._settings = isa, threads
        self._engine = _engine_for(isa, threads)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_engine"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle may travel to another CPU, so a default is worked out anew.
        vars(self).update(state)
        self._engine = _engine_for(*self._settings)

    def info(self) -> dict[str, str]:
        usable = [name for name, supported in instruction_sets().items() if supported]
        return {
            "instruction set": self._engine.isa,
            "threads": str(self._engine.threads),
            "cores": describe_cores(),
            "thread pool": "its own" if THREADED else "none: built with NATIVENN_THREADS=0",
            "usable instruction sets": ", ".join(usable),
        }

    def _variants(self) -> dict[str, Backend[Array] | str]:
        variants: dict[str, Backend[Array] | str] = {}
        for isa, supported in instruction_sets().items():
            if not supported:
                variants[isa] = "this CPU does not support it"
                continue
            variants[f"{isa}, 1 thread"] = self._variant(isa, 1)
            if THREADED:
                several = max(self._engine.threads, 2)
                variants[f"{isa}, {several} threads"] = self._variant(isa, several)
        if not THREADED:
            variants["several threads"] = "built without threads"
        return variants

    def _variant(self, isa: str, threads: int) -> "Native":
        variant = copy.copy(self)
        variant.__setstate__({"_settings": (isa, threads)})
        return variant


def _engine_for(isa: str | None, threads: int | None) -> Engine:
    source = "NativeBackend"
    if isa is None:
        source, isa = "NATIVENN_ISA", os.environ.get("NATIVENN_ISA", "").strip().lower()
    best = [name for name, supported in instruction_sets().items() if supported][-1]
    try:
        return Engine(isa or best, threads or 0)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
