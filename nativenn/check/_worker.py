"""Running cases in another process, so that a kernel's crash or hang is just a failing case."""

import contextlib
import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import warnings
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

from nativenn.check._case import Case
from nativenn.check._compare import Verdict
from nativenn.check._examiner import Briefing, Examiner

ISOLATIONS = ("fork", "spawn", "none")
CRASHED, HUNG = "crashed", "hung"


class _Lost(Exception):
    """The process has died, or has been killed for taking too long."""

    def __init__(self, problem: str, detail: str) -> None:
        self.verdict = Verdict(problem=problem, detail=detail)


class Worker:
    """Hands cases to an `Examiner` in a child process, which it starts again as needed."""

    def __init__(self, examiner: Examiner, isolation: str, timeout: float) -> None:
        self.examiner, self._timeout = examiner, timeout
        self._isolation = "spawn" if isolation == "fork" and not hasattr(os, "fork") else isolation
        self._child: Any = None
        self._pipe: Any = None

    def run(self, case: Case, labels: Sequence[str]) -> tuple[Briefing, dict[str, Verdict]]:
        """Return the verdict of each variant. Those after one that hangs get none."""
        if self._isolation == "none":
            replies: list[Any] = list(self.examiner.examine(case, labels))
            return replies[0], dict(zip(labels, replies[1:], strict=False))
        seconds = self._timeout * (1 + case.effort / 500_000)
        verdicts: dict[str, Verdict] = {}
        try:
            briefing = self._brief(case, labels, seconds)
        except _Lost as lost:
            # An oracle that manages in a new process was undone by what ran before it.
            briefing = self._brief_or_refuse(case, labels, seconds)
            detail = f"{lost.verdict.detail} between calls: an earlier case has corrupted memory"
            verdicts[labels[0]] = Verdict(problem=lost.verdict.problem, detail=detail)
        if briefing.skipped or briefing.error:
            return briefing, {}
        for i, label in enumerate(labels):
            try:
                verdicts.setdefault(label, self._receive(seconds))
            except _Lost as lost:
                verdicts[label] = lost.verdict
                if lost.verdict.problem == HUNG or i + 1 == len(labels):
                    break
                self._brief_or_refuse(case, labels[i + 1 :], seconds)
        return briefing, verdicts

    def stop(self) -> None:
        """End the child, with whatever state a faulty kernel has left in it."""
        child, self._child = self._child, None
        if child is not None:
            child.kill()
            child.join()
            self._pipe.close()

    def _brief(self, case: Case, labels: Sequence[str], seconds: float) -> Briefing:
        if self._child is None:
            self._start()
        with contextlib.suppress(ConnectionError):  # The wait for a reply says why it has gone.
            self._pipe.send((case, labels))
        briefing: Briefing = self._receive(max(10 * seconds, 60))
        return briefing

    def _brief_or_refuse(self, case: Case, labels: Sequence[str], seconds: float) -> Briefing:
        try:
            return self._brief(case, labels, seconds)
        except _Lost as lost:
            message = f"check: the oracle {lost.verdict.problem} on {case}: {lost.verdict.detail}"
            raise ChildProcessError(message) from None

    def _receive(self, seconds: float) -> Any:
        try:
            if self._pipe.poll(seconds):
                return self._pipe.recv()
        except (EOFError, ConnectionError):
            child = self._child
            self.stop()
            raise _Lost(CRASHED, _cause_of_death(child.exitcode)) from None
        self.stop()
        raise _Lost(HUNG, f"no answer within {seconds:.3g} s")

    def _start(self) -> None:
        if self._isolation == "spawn":
            try:
                pickle.dumps(self.examiner)
            except (pickle.PicklingError, AttributeError, TypeError) as error:
                message = f"check: isolation='spawn' needs a backend that can be pickled: {error}"
                raise TypeError(message) from error
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            if self._isolation == "fork":
                self._child = _Fork(self.examiner, theirs)
                return
            spawn = multiprocessing.get_context("spawn")
            child = spawn.Process(target=_serve, args=(self.examiner, theirs), daemon=True)
            child.start()
            self._child = child


class _Fork:
    """A forked child. Unlike that of `multiprocessing`, it can be started by a pool's worker."""

    def __init__(self, examiner: Examiner, pipe: Connection) -> None:
        self.exitcode: int | None = None
        _flush()
        with warnings.catch_warnings():
            # Python warns of forking with threads, which the contract requires kernels to survive.
            warnings.simplefilter("ignore", DeprecationWarning)
            self._pid = os.fork()
        if self._pid == 0:
            try:
                _serve(examiner, pipe)
            finally:
                os._exit(1)

    def kill(self) -> None:
        os.kill(self._pid, signal.SIGKILL)

    def join(self) -> None:
        self.exitcode = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])


def _serve(examiner: Examiner, pipe: Connection) -> None:
    """Answer requests for as long as the parent lives. The parent handles Ctrl-C, and crashes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    faulthandler.disable()
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    def answer() -> None:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                for reply in examiner.examine(*pipe.recv()):
                    _flush()
                    pipe.send(reply)

    # GNU OpenMP keeps a team per thread. The forking thread's has not survived, and it would wait
    # for that team for ever, whereas a new thread starts its own.
    parent, thread = os.getppid(), threading.Thread(target=answer, daemon=True)
    thread.start()
    while thread.is_alive() and os.getppid() == parent:
        thread.join(0.5)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, ValueError, OSError):
            stream.flush()


def _cause_of_death(status: int) -> str:
    if status >= 0:
        return f"the process exited with status {status}"
    name = next((s.name for s in signal.Signals if s == -status), f"signal {-status}")
    return f"the process was killed by {name} ({signal.strsignal(-status)})"
