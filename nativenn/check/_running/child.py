"""What a child process does: set itself up to run kernels that may fail badly, and run them."""

import contextlib
import ctypes
import faulthandler
import gc
import os
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection

from nativenn.check._running.runner import Runner

# glibc's M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD. With these, large blocks are reused,
# so they hold leftovers as they would in a long run, and cost no page faults.
_MALLOC_OPTIONS = {-1: 2**28, -2: 2**26, -3: 2**25}
_parent: Connection | None = None


def serve(runner: Runner, pipe: Connection) -> None:
    """Answer requests for as long as the parent lives. The parent handles Ctrl-C, and crashes."""
    global _parent
    _parent = pipe
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    faulthandler.disable()
    gc.freeze()  # Otherwise a collection would copy every page of the parent's objects.
    if sys.platform == "linux":
        _tune_linux()
    threading.Thread(target=_follow, args=(os.getppid(),), daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            for reply in runner.run(*pipe.recv()):
                flush()
                pipe.send(reply)


def report_progress() -> None:
    """In a child, start the parent's wait for a hang afresh."""
    if _parent is not None:
        _parent.send(None)


def flush() -> None:
    """Write out what has been printed, so that it is neither lost nor printed twice."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, ValueError, OSError):
            stream.flush()


def _follow(parent: int) -> None:
    """End this process once its parent has been killed, also in the middle of a kernel."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _tune_linux() -> None:
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):
        for option, value in _MALLOC_OPTIONS.items():
            libc.mallopt(option, value)
