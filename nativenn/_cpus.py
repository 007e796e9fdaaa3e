"""Which CPUs and cores this process may use, how much of their time, and their caches."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

_OPENMP_BINDING = {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"}
# Files that rate a CPU. Arm has the first, and most x86 kernels vary only the second.
_RATINGS = ("cpu_capacity", "cpufreq/cpuinfo_max_freq")
# A core is slow below this share of the best rating. Cores of one kind differ by up to a tenth.
_SLOW = 0.85


class Core(NamedTuple):
    """A physical core."""

    cpus: frozenset[int]
    """Its hyperthreads."""
    slow: bool


def usable_cpus(root: str = "/") -> int:
    """Count the CPUs that affinity and the control groups under ``root`` let this process use."""
    return min([len(allowed_cpus()), *quotas(root)])


def allowed_cores(root: str = "/") -> list[Core]:
    """Return the cores of `allowed_cpus`. A CPU that the system does not describe is a core."""
    ratings: dict[frozenset[int], list[int]] = {}
    unseen = allowed_cpus()
    while unseen:
        cpu = min(unseen)
        folder = os.path.join(root, f"sys/devices/system/cpu/cpu{cpu}")
        siblings = frozenset({cpu, *_listed(_read(folder, "topology/thread_siblings_list"))})
        ratings[siblings] = [int(_read(folder, name) or 0) for name in _RATINGS]
        unseen -= siblings
    best = [max(column) for column in zip(*ratings.values(), strict=True)]
    return [
        Core(cpus, any(0 < own < _SLOW * top for own, top in zip(rating, best, strict=True)))
        for cpus, rating in ratings.items()
    ]


def describe_cores(root: str = "/") -> str:
    """Say what the default count of threads follows from."""
    cores = allowed_cores(root)
    facts = [f"{len(cores)} physical", f"{len(allowed_cpus())} logical"]
    if slow := sum(core.slow for core in cores):
        facts[0] += f" ({len(cores) - slow} fast and {slow} slow)"
    if limits := list(quotas(root)):
        facts.append(f"a quota of {min(limits)}")
    return ", ".join(facts)


def allowed_cpus() -> set[int]:
    """Return the CPUs that this process may run on."""
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    return {*os.sched_getaffinity(0), *_openmp_places()}


@cache
def cache_bytes() -> int:
    """Return the size of a core's L2 cache, within the range that the kernels' blocks suit."""
    try:
        with open("/sys/devices/system/cpu/cpu0/cache/index2/size") as file:
            return min(max(int(file.read().removesuffix("K\n")), 256), 2048) << 10
    except (OSError, ValueError):
        return 1 << 20


@contextmanager
def on_all_cpus() -> Iterator[None]:
    """Let threads that start in the block use `allowed_cpus`, even if OpenMP has bound ours."""
    if not set(_openmp_places()):
        yield
        return
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, allowed_cpus())
    try:
        yield
    finally:
        os.sched_setaffinity(0, own)


def _openmp_places() -> Iterator[int]:
    """Yield the CPUs that another library's GNU OpenMP binds its threads to.

    OpenMP binds the thread that loads it to the first CPU, so only OpenMP still knows the others.
    """
    if _OPENMP_BINDING.isdisjoint(os.environ):
        return
    import ctypes

    for path in set(re.findall(r" (/.*/libgomp[^/\s]*)$", _read("/proc/self/maps"), re.MULTILINE)):
        openmp = ctypes.CDLL(path)
        for place in range(openmp.omp_get_num_places()):
            cpus = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
            openmp.omp_get_place_proc_ids(place, cpus)
            yield from cpus


def quotas(root: str = "/") -> Iterator[int]:
    """Yield the CPU quota of the process's control group and of each one above it."""
    groups = {}
    for line in _read(root, "proc/self/cgroup").splitlines():
        # Version 1 has a line for each hierarchy, with its controllers. Version 2 names none.
        fields = line.split(":", 2)
        if len(fields) == 3:
            _, controllers, group = fields
            groups.update(dict.fromkeys(controllers.split(","), group))
    files = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}
    for controller, names in files.items():
        parts = [part for part in groups.get(controller, "").split("/") if part]
        for depth in range(len(parts) + 1):
            folder = os.path.join(root, "sys/fs/cgroup", controller, *parts[:depth])
            limit = [word for name in names for word in _read(folder, name).split()]
            if len(limit) == 2 and all(text.isdecimal() and int(text) for text in limit):
                yield math.ceil(int(limit[0]) / int(limit[1]))


def _listed(cpus: str) -> Iterator[int]:
    """Yield the CPUs of a list as Linux writes it, such as ``0-1,64``."""
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", cpus):
        yield from range(int(first), int(last or first) + 1)


def _read(*path: str) -> str:
    try:
        with open(os.path.join(*path), encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return ""
