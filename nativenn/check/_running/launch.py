"""Starting a child process that runs cases: by a fork, or afresh."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any

from nativenn.check._running.child import flush, serve
from nativenn.check._running.runner import Runner

_UNPICKLABLE = (pickle.PicklingError, AttributeError, TypeError)


def launcher(runner: Runner, spawn: bool) -> Callable[[Connection], Any]:
    """Return a function that starts a child on a pipe, and returns it as a process."""
    if spawn or not hasattr(os, "fork"):
        return partial(_spawn, runner)
    # Apple's libraries, the BLAS under NumPy among them, may crash in a forked child. So a Mac
    # forks only for a backend that no new process could make.
    if sys.platform == "darwin" and _is_importable(runner):
        return partial(_spawn_without_main, runner)
    return partial(_Fork, runner)


def _is_importable(runner: Runner) -> bool:
    try:
        return b"__main__" not in pickle.dumps(runner)
    except _UNPICKLABLE:
        return False


def _spawn(runner: Runner, pipe: Connection) -> Any:
    try:
        pickle.dumps(runner)
    except _UNPICKLABLE as error:
        message = f"check: isolation='spawn' needs a backend that can be pickled: {error}"
        raise TypeError(message) from error
    spawn = multiprocessing.get_context("spawn")
    child = spawn.Process(target=serve, args=(runner, pipe), daemon=True)
    child.start()
    return child


def _spawn_without_main(runner: Runner, pipe: Connection) -> Any:
    """Hide the main script, which a spawned child would run again. It may lack a main guard."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        return _spawn(runner, pipe)
    finally:
        sys.modules["__main__"] = main


class _Fork:
    """A forked child. Unlike that of `multiprocessing`, it can be started by a pool's worker."""

    def __init__(self, runner: Runner, pipe: Connection) -> None:
        self.exitcode: int | None = None
        flush()
        # A backend may use GNU OpenMP, which in a child would wait for ever for the threads that
        # had served the forking thread. A new thread has had none.
        outcome: list[int | OSError] = []
        thread = threading.Thread(target=lambda: outcome.append(_fork(runner, pipe)))
        with warnings.catch_warnings():
            # Python warns of forking with threads, which the contract requires kernels to survive.
            warnings.simplefilter("ignore", DeprecationWarning)
            thread.start()
            thread.join()
        if isinstance(outcome[0], OSError):
            raise outcome[0]
        self._pid = outcome[0]

    def kill(self) -> None:
        os.kill(self._pid, signal.SIGKILL)

    def join(self) -> None:
        self.exitcode = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])


def _fork(runner: Runner, pipe: Connection) -> int | OSError:
    """Start a child that serves ``pipe``, and return its id, or else what stood in the way."""
    # The child inherits this thread's mask, so Ctrl-C cannot reach it before it is ignored.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        pid = os.fork()
    except OSError as error:
        return error
    if pid == 0:
        try:
            serve(runner, pipe)
        finally:
            os._exit(1)
    return pid
