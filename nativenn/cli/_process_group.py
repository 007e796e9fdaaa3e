"""The processes that run one command: this one alone, or the ranks of ``mpiexec``."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class FailedElsewhere(Exception):
    """The command has failed, and rank 0 says why."""


class ProcessGroup:
    """Keeps ranks from repeating each other's messages, or waiting for one that has failed."""

    def __init__(self, mpi: bool) -> None:
        self.comm: Any = _world() if mpi else None
        self.size: int = 1 if self.comm is None else self.comm.Get_size()
        self.leads: bool = self.comm is None or self.comm.Get_rank() == 0
        self._all_stop = False

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's ``value``."""
        return [value] if self.size == 1 else list(self.comm.allgather(value))

    @contextmanager
    def together(self, catch: type[Exception] = Exception) -> Iterator[None]:
        """Stop every rank if the block raises ``catch`` on any. Rank 0 raises the cause."""
        error = None
        try:
            yield
        except catch as caught:
            error = caught
        messages = self.gather(None if error is None else str(error))
        failed = [(rank, text) for rank, text in enumerate(messages) if text is not None]
        if failed:
            self._all_stop = True
            if not self.leads:
                raise FailedElsewhere
            raise error or ValueError("on rank {}: {}".format(*failed[0]))

    def __enter__(self) -> "ProcessGroup":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None and self.size > 1 and not self._all_stop:
            from mpi4py.run import set_abort_status

            # An orderly exit would wait for the other ranks, which wait for this one.
            set_abort_status(130 if issubclass(kind, KeyboardInterrupt) else 2)


def _world() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ValueError(
            "--mpi needs mpi4py (the 'mpi' extra: pip install 'nativenn[mpi]') and an MPI "
            f"library, such as Open MPI: {error}"
        ) from error
    return MPI.COMM_WORLD
