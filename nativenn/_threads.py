"""The one place that decides how many threads the ``native`` backend uses."""

import os
from collections import Counter
from contextvars import ContextVar

from nativenn._cpus import allowed_cores, quotas, usable_cpus

MAX_THREADS = 1024

_count: int | None = None
_chosen = False
"""Whether the program has set the count, which `share_machine` then leaves alone."""
limit: int | None = None
"""The limit that threadpoolctl has set. It also caps a backend or a call with its own count."""
scoped_count: ContextVar[int] = ContextVar("scoped_count", default=0)
"""The count for the calling thread alone, which an ONNX session sets during its runs, or 0."""


def set_num_threads(count: int) -> None:
    """Set the most threads that a ``native`` kernel uses, for the whole process.

    NumPy's BLAS and OpenMP libraries keep their own counts.
    """
    # `import nativenn` loads this module, and need not wait for the checks and what they import.
    from nativenn._arguments import integer

    global _count, _chosen, limit
    _count = integer("set_num_threads", "count", count, 1, MAX_THREADS)
    _chosen = True
    limit = None


def get_num_threads() -> int:
    """Return the most threads that a ``native`` kernel uses.

    Until `set_num_threads` is called, that is ``NATIVENN_NUM_THREADS``, else ``OMP_NUM_THREADS``,
    else the number of physical cores that affinity and the container's quota allow. A limit that
    threadpoolctl sets goes before all of these while it lasts.
    """
    global _count
    if _count is None:
        _count = _from_environment() or min(len(allowed_cores()), MAX_THREADS, *quotas())
    return limit or _count


def share_machine(processes: list[set[int]]) -> None:
    """Make the default count this process's share of the machine.

    ``processes`` holds the CPUs of each process on the machine, including this one.
    """
    global _count
    if _chosen or _from_environment():
        return
    sharers = [sum(1 for cpus in processes if cpus & core.cpus) for core in allowed_cores()]
    share = sum(cores // (number or 1) for number, cores in Counter(sharers).items())
    quota_shares = [quota // len(processes) for quota in quotas()]
    _count = max(min(share, MAX_THREADS, *quota_shares), 1)


def pool_limits() -> tuple[int, int]:
    """Return how many threads concurrent callers may keep busy, and the pool's largest size."""
    return usable_cpus(), _openmp_count("OMP_THREAD_LIMIT") or MAX_THREADS


def _from_environment() -> int | None:
    if ours := os.environ.get("NATIVENN_NUM_THREADS", "").strip():
        if not (ours.isdecimal() and 1 <= int(ours) <= MAX_THREADS):
            raise ValueError(
                f"NATIVENN_NUM_THREADS is {ours!r}, but must be a whole number "
                f"from 1 to {MAX_THREADS}"
            )
        return int(ours)
    return _openmp_count("OMP_NUM_THREADS")


def _openmp_count(variable: str) -> int | None:
    """Read the outermost level's count. A malformed value is for OpenMP to report, not for us."""
    outermost = os.environ.get(variable, "").partition(",")[0].strip()
    return min(int(outermost), MAX_THREADS) if outermost.isdecimal() else None
