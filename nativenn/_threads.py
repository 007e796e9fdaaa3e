"""The one place that decides how many threads the ``native`` backend uses."""

import os
from collections import Counter

from nativenn._arguments import integer
from nativenn._cpus import allowed_cpus, quotas, usable_cpus

MAX_THREADS = 1024

_count: int | None = None
_chosen = False  # by the program, so that `share_machine` leaves it alone
limit: int | None = None
"""What threadpoolctl has set for now. It also holds down a backend with a count of its own."""


def set_num_threads(count: int) -> None:
    """Set the most threads that a ``native`` kernel uses, for the whole process.

    NumPy's BLAS and OpenMP libraries keep their own counts.
    """
    global _count, _chosen, limit
    _count, _chosen, limit = integer("set_num_threads", "count", count, 1, MAX_THREADS), True, None


def get_num_threads() -> int:
    """Return the most threads that a ``native`` kernel uses.

    Until `set_num_threads` is called, that is ``NATIVENN_NUM_THREADS``, else ``OMP_NUM_THREADS``,
    else the number of CPUs that affinity and the container's quota allow. A limit that
    threadpoolctl sets goes before all of these while it lasts.
    """
    global _count
    if _count is None:
        _count = _from_environment() or min(usable_cpus(), MAX_THREADS)
    return limit or _count


def share_machine(processes: list[set[int]]) -> None:
    """Make the default this process's share, given the CPUs of each on this machine, itself too."""
    global _count
    if not (_chosen or _from_environment()):
        users = Counter(cpu for cpus in processes for cpu in cpus)
        mine = Counter(users[cpu] or 1 for cpu in allowed_cpus())
        shares = [sum(cpus // sharers for sharers, cpus in mine.items()), MAX_THREADS]
        _count = max(min(*shares, *(quota // len(processes) for quota in quotas())), 1)


def pool_limits() -> tuple[int, int]:
    """Return the threads that several callers may keep busy at once, and the most for anyone."""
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
    """OpenMP's variables may list one count per nesting level, and are not ours to refuse."""
    outermost = os.environ.get(variable, "").partition(",")[0].strip()
    return min(int(outermost), MAX_THREADS) if outermost.isdecimal() else None
