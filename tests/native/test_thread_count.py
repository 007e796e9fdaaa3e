"""How many threads `native` takes: from the program, the environment, the machine and others."""

import itertools
import os
import re
import sys

import pytest

from nativenn import _cpus, _threads

linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's process interfaces")

COUNT = "import nativenn; print(nativenn.get_num_threads())"


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"NATIVENN_NUM_THREADS": "3", "OMP_NUM_THREADS": "5"}, "3"),
        ({"OMP_NUM_THREADS": "5,2"}, "5"),
    ],
)
def test_the_environment_sets_the_thread_count(python, environment, expected):
    assert python(COUNT, **environment) == expected


@linux
def test_affinity_limits_the_thread_count(python):
    assert (
        python(f"import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n{COUNT}")
        == "1"
    )


@linux
@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "max 100000"}, 64),
        ({"pod/cpu.max": "400000 100000", "pod/app/cpu.max": "max 100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        ({"cpu/own/cpu.cfs_quota_us": "300", "cpu/own/cpu.cfs_period_us": "100"}, 3),
        ({"cpu/other/cpu.cfs_quota_us": "100", "cpu/other/cpu.cfs_period_us": "100"}, 64),
        ({"cpu/pod/cpu.cfs_quota_us": "100", "cpu/pod/cpu.cfs_period_us": "100"}, 64),
        ({"own/cpu.max": "100 100", "other/cpu.max": "100 100"}, 64),
    ],
)
def test_a_containers_quota_limits_the_thread_count(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    groups = "4:memory:/other\n3:cpuset:/other\n2:cpu,cpuacct:/own\n0::/pod/app"
    for name, text in {"proc/self/cgroup": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert _cpus.usable_cpus(str(tmp_path)) == expected


def hyperthreaded(*megahertz):
    """Describe cores whose two CPUs have neighbouring numbers."""
    return [(f"{2 * i}-{2 * i + 1}", 1024, speed) for i, speed in enumerate(megahertz)]


# Each core's CPUs, its `cpu_capacity`, and its highest clock in MHz, as Linux lists them.
TOPOLOGIES = {
    "two Xeons": [(f"{i},{i + 64}", 1024, 3800) for i in range(64)],
    "Core i7-12700K": [
        *hyperthreaded(4900, 4900, 4900, 4900, 5000, 5000, 4900, 4900),
        *((str(i), 1024, 3800) for i in range(16, 20)),
    ],
    "Ryzen 7 7840U": [(f"{i},{i + 8}", None, None) for i in range(8)],
    "favoured cores": hyperthreaded(5100, 5100, 5300, 5300),
    # Its slow cores' clock is within a tenth of the fast ones'.
    "big and little Arm cores": [
        *((str(i), 512, 2016) for i in range(4)),
        *((str(i), 1024, 2208) for i in range(4, 8)),
    ],
    "a virtual machine": [("0", 1024, None), ("1", 1024, None)],
    "a sandbox without /sys": [],
}


def write_topology(root, cores):
    for cpus, capacity, megahertz in cores:
        files = {"topology/thread_siblings_list": cpus}
        if capacity:
            files["cpu_capacity"] = capacity
        if megahertz:
            files["cpufreq/cpuinfo_max_freq"] = 1000 * megahertz
        for cpu, name in itertools.product(re.findall(r"\d+", cpus), files):
            path = root / f"sys/devices/system/cpu/cpu{cpu}" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{files[name]}\n")


@linux
@pytest.mark.parametrize(
    ("machine", "affinity", "expected"),
    [
        ("two Xeons", range(128), "64 physical, 128 logical"),
        ("two Xeons", range(32), "32 physical, 32 logical"),
        ("two Xeons", [64, 0, 65], "2 physical, 3 logical"),
        ("Core i7-12700K", range(20), "12 physical (8 fast and 4 slow), 20 logical"),
        ("Core i7-12700K", range(16, 20), "4 physical, 4 logical"),
        ("Ryzen 7 7840U", range(16), "8 physical, 16 logical"),
        ("favoured cores", range(8), "4 physical, 8 logical"),
        ("big and little Arm cores", range(8), "8 physical (4 fast and 4 slow), 8 logical"),
        ("a virtual machine", range(2), "2 physical, 2 logical"),
        ("a sandbox without /sys", range(6), "6 physical, 6 logical"),
    ],
)
def test_the_default_count_is_that_of_the_physical_cores(
    tmp_path, monkeypatch, machine, affinity, expected
):
    write_topology(tmp_path, TOPOLOGIES[machine])
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: affinity)
    assert _cpus.describe_cores(str(tmp_path)) == expected
    physical = int(expected.split()[0])
    for quota, count in ([], physical), ([3], min(physical, 3)):
        use_machine(monkeypatch, tmp_path, quota)
        assert _threads.get_num_threads() == count


def use_machine(monkeypatch, root, quota):
    """Let the default count follow the topology under ``root``."""
    for variable in ("NATIVENN_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(_threads, "allowed_cores", lambda: _cpus.allowed_cores(str(root)))
    for name, value in {"_count": None, "_chosen": False, "quotas": lambda: quota}.items():
        monkeypatch.setattr(_threads, name, value)


@linux
@pytest.mark.parametrize("first", ["os", "torch", "sklearn"])
def test_binding_openmp_threads_leaves_us_every_cpu(python, first):
    """GNU OpenMP then ties the thread that loads it to one CPU, and new threads inherit that."""
    pytest.importorskip(first)
    code = f"""
        import os
        cpus = os.sched_getaffinity(0)
        import {first}
        SHARED
        count, bound = nativenn.get_num_threads(), os.sched_getaffinity(0)
        nativenn.set_num_threads(3)
        print(count, [os.sched_getaffinity(helper) == cpus for helper in started_by(work)])
        assert os.sched_getaffinity(0) == bound
    """
    assert python(code, OMP_PROC_BIND="true") == f"{python(COUNT)} [True, True]"


@linux
@pytest.mark.parametrize(
    ("others", "quota", "expected"),
    [
        ([], [], 8),
        ([range(8)], [], 4),
        ([range(8)] * 2, [], 2),
        ([range(8)] * 11, [], 1),
        ([range(8, 16)], [], 8),
        ([range(4, 12)], [], 6),
        ([range(64, 72)], [], 4),
        ([range(8, 16)], [6], 3),
    ],
)
def test_processes_share_the_cpus_that_they_have_in_common(
    tmp_path, monkeypatch, others, quota, expected
):
    write_topology(tmp_path, TOPOLOGIES["two Xeons"])
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8))
    use_machine(monkeypatch, tmp_path, quota)
    processes = [set(cpus) for cpus in (range(8), *others)]
    _threads.share_machine(processes)
    assert _threads.get_num_threads() == expected
    _threads.set_num_threads(5)
    _threads.share_machine(processes)
    assert _threads.get_num_threads() == 5


@linux
@pytest.mark.parametrize(
    "imports",
    [
        "import threadpoolctl, nativenn; nativenn.get_backend()",
        "import nativenn; nativenn.get_backend(); import threadpoolctl",
    ],
)
def test_threadpoolctl_sees_and_limits_the_pool(python, imports):
    code = f"""
        {imports}
        SHARED
        def ours():
            found = threadpoolctl.threadpool_info()
            return [lib["num_threads"] for lib in found if lib["user_api"] == "nativenn"]
        with threadpoolctl.threadpool_limits(1):
            from nativenn.backends.native import NativeBackend
            fixed = NativeBackend(threads=6)
            print(ours(), len(started_by(lambda: (work(), work(fixed)))))
            with threadpoolctl.threadpool_limits(2, "nativenn"):
                print(ours(), len(started_by(work)))
            print(ours())
        with threadpoolctl.threadpool_limits(1, "blas"):
            print(ours(), len(started_by(work)), len(started_by(lambda: work(fixed))))
    """
    lines = python(code, NATIVENN_NUM_THREADS="4", OPENBLAS_NUM_THREADS="1").splitlines()
    assert lines == ["[1] 0", "[2] 1", "[1]", "[4] 2 2"]
