"""The one place that decides how many threads the ``native`` backend uses."""

import math
import os
from collections.abc import Iterator

from nativenn.traits._values import integer

MAX_THREADS = 1024

_count: int | None = None


def set_num_threads(count: int) -> None:
    """Set the most threads that a ``native`` kernel uses, for the whole process.

    NumPy's BLAS and other OpenMP libraries keep their own counts.
    """
    global _count
    _count = integer("set_num_threads", "count", count, 1, MAX_THREADS)


def get_num_threads() -> int:
    """Return the most threads that a ``native`` kernel uses.

    Until `set_num_threads` is called, that is ``NATIVENN_NUM_THREADS``, else ``OMP_NUM_THREADS``,
    else the number of CPUs that affinity and the container's quota allow.
    """
    global _count
    if _count is None:
        _count = _from_environment() or min(usable_cpus(), MAX_THREADS)
    return _count


def _from_environment() -> int | None:
    if ours := os.environ.get("NATIVENN_NUM_THREADS", "").strip():
        if not (ours.isdecimal() and 1 <= int(ours) <= MAX_THREADS):
            raise ValueError(
                f"NATIVENN_NUM_THREADS is {ours!r}, but must be a whole number "
                f"from 1 to {MAX_THREADS}"
            )
        return int(ours)
    # OpenMP's variable lists one count per nesting level. It is not ours to refuse.
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(int(outermost), MAX_THREADS) if outermost.isdecimal() else None


def usable_cpus(root: str = "/") -> int:
    """Count the CPUs that affinity and the control groups under ``root`` let this process use."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cpus or 1, *_quotas(root)])


def _quotas(root: str) -> Iterator[int]:
    """Yield the CPU quota of the process's control group and of each one above it."""
    mount = os.path.join(root, "sys/fs/cgroup")
    groups = [line.split(":", 2) for line in _read(root, "proc/self/cgroup").splitlines()]
    paths = [group[2] for group in groups if len(group) == 3] or ["/"]
    for path in set(paths):
        parts = [part for part in path.split("/") if part]
        for depth in range(len(parts) + 1):
            version2 = _read(mount, *parts[:depth], "cpu.max").split()
            version1 = [
                _read(mount, "cpu", *parts[:depth], f"cpu.cfs_{name}_us").strip()
                for name in ("quota", "period")
            ]
            for limit in (version2, version1):
                if len(limit) == 2 and all(text.isdecimal() and int(text) for text in limit):
                    yield math.ceil(int(limit[0]) / int(limit[1]))


def _read(*path: str) -> str:
    try:
        with open(os.path.join(*path), encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return ""
