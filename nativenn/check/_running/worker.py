"""Running cases in another process, so that a kernel's crash or hang is just a failing case."""

import contextlib
import multiprocessing
import signal
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, Generic, TypeVar

from nativenn._arguments import choice, integer, non_negative
from nativenn._cpus import usable_cpus
from nativenn._interrupts import uninterrupted
from nativenn.check._cases._case import Case
from nativenn.check._judging.compare import Verdict
from nativenn.check._kernels.case import KernelCase
from nativenn.check._running.launch import launcher
from nativenn.check._running.runner import Runner, Setup

ISOLATIONS = ("fork", "spawn", "none")
TIMEOUT = 10.0
CRASHED, HUNG = "crashed", "hung"

# The cases that wait in a child's pipe, so that it is never idle.
_AHEAD = 8

_Runner = TypeVar("_Runner", bound=Runner)

Request = tuple[Case | KernelCase, Sequence[str]]
"""A case, and the variants to run it on."""
Answer = tuple[Setup, dict[str, Verdict]]
"""A case's setup, and the verdict of each variant."""


class _Lost(Exception):
    """The process has died, or has been killed for taking too long."""

    def __init__(self, problem: str, detail: str) -> None:
        self.verdict = Verdict(problem=problem, detail=detail)


class Workers(Generic[_Runner]):
    """Runs cases in ``jobs`` child processes, by default two, which are started again as needed.

    A ``with`` block leaves none behind, even after Ctrl-C.
    """

    def __init__(self, runner: _Runner, isolation: str, timeout: float, jobs: int | None) -> None:
        choice("check", "isolation", isolation, ISOLATIONS)
        if not non_negative("check", "timeout", timeout, 1e5):
            raise ValueError("check: timeout is 0, but must be a positive number of seconds")
        jobs = min(usable_cpus(), 2) if jobs is None else integer("check", "jobs", jobs, 1, 64)
        self.runner = runner
        launch = launcher(runner, spawn=isolation == "spawn" or not runner.survives_fork)
        self._workers = [_Worker(launch, timeout) for _ in range(jobs)]
        self._isolated = isolation != "none"

    def __enter__(self) -> "Workers[_Runner]":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def run(self, cases: Sequence[Request]) -> Iterator[Answer]:
        """Yield the answer to each case in turn. After leaving early, call `stop`."""
        if not self._isolated:
            for case, labels in cases:
                replies: list[Any] = list(self.runner.run(case, labels))
                yield replies[0], dict(zip(labels, replies[1:], strict=False))
            return
        jobs, submitted = len(self._workers), 0
        for i in range(len(cases)):
            while submitted < min(len(cases), i + jobs * _AHEAD):
                self._workers[submitted % jobs].submit(*cases[submitted])
                submitted += 1
            yield self._workers[i % jobs].collect()

    def stop(self) -> None:
        """End the children, with whatever state a faulty kernel has left in them."""
        for worker in self._workers:
            worker.queue.clear()
            uninterrupted(worker.kill)


class _Worker:
    """One child process, and the cases that it has yet to answer."""

    def __init__(self, launch: Callable[[Connection], Any], timeout: float) -> None:
        self._launch, self._timeout = launch, timeout
        self.queue: deque[Request] = deque()
        self._child: Any = None
        self._pipe: Any = None

    def submit(self, case: Case | KernelCase, labels: Sequence[str]) -> None:
        self.queue.append((case, labels))
        self._dispatch(1)

    def collect(self) -> Answer:
        """Wait for the oldest case. The variants after one that hangs get no verdict."""
        case, labels = self.queue[0]
        seconds = self._timeout * (1 + case.effort / 500_000)
        verdicts: dict[str, Verdict] = {}
        try:
            setup = self._setup(seconds)
        except ChildProcessError:
            # An oracle that works in a new process crashed because of an earlier case.
            setup = self._setup(seconds)
            detail = "the process died between calls, so an earlier case has corrupted memory"
            verdicts[labels[0]] = Verdict(problem=CRASHED, detail=detail)
        for i, label in enumerate(() if setup.skipped or setup.error else labels):
            try:
                verdicts.setdefault(label, self._receive(seconds))
            except _Lost as lost:
                verdicts[label] = lost.verdict
                if lost.verdict.problem == HUNG or i + 1 == len(labels):
                    break
                self.queue[0] = case, labels[i + 1 :]
                self._setup(seconds)
        self.queue.popleft()
        return setup, verdicts

    def kill(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            child.kill()
            child.join()
            self._pipe.close()

    def _dispatch(self, count: int) -> None:
        """Send the newest ``count`` cases, or all of them to a new child."""
        if self._child is None:
            # An interrupt here could leave a child running that nobody knows of.
            uninterrupted(self._start)
            count = len(self.queue)
        with contextlib.suppress(ConnectionError):  # The wait for a reply says why it has gone.
            for i in range(-count, 0):
                self._pipe.send(self.queue[i])

    def _setup(self, seconds: float) -> Setup:
        self._dispatch(0)
        try:
            setup: Setup = self._receive(max(3 * seconds, 30))
        except _Lost as lost:
            problem, detail = lost.verdict.problem, lost.verdict.detail
            message = f"check: the oracle {problem} on {self.queue[0][0]}: {detail}"
            raise ChildProcessError(message) from None
        return setup

    def _receive(self, seconds: float) -> Any:
        try:
            while self._pipe.poll(seconds):
                reply = self._pipe.recv()
                if reply is not None:  # `None` only reports progress.
                    return reply
        except (EOFError, ConnectionError):
            child = self._child
            self.kill()
            raise _Lost(CRASHED, _cause_of_death(child.exitcode)) from None
        self.kill()
        raise _Lost(HUNG, f"no answer within {seconds:.3g} s")

    def _start(self) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            self._child = self._launch(theirs)


def _cause_of_death(status: int) -> str:
    if status >= 0:
        return f"the process exited with status {status}"
    name = next((s.name for s in signal.Signals if s == -status), f"signal {-status}")
    return f"the process was killed by {name} ({signal.strsignal(-status)})"
