"""The thread pool. CI also runs this file under ThreadSanitizer."""

import ctypes
import platform
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nativenn import traits
from nativenn.backends.native import NativeBackend
from nativenn.backends.native.runtime._engine import THREADED
from nativenn.backends.native.runtime._thread_pool import time_loops
from tests.native.scripts import inexact_work, verify

pytestmark = pytest.mark.skipif(not THREADED, reason="no threads")
linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's process interfaces")


@pytest.mark.parametrize("threads", [2, 3, 16, 64, 100])
def test_any_number_of_threads_is_right_and_gives_the_same_bits_each_time(threads):
    backend = NativeBackend(threads=threads)
    verify(backend)
    assert len({inexact_work(backend) for _ in range(4)}) == 1


@contextmanager
def threads_of_loops():
    """Afterwards, the list has the count of threads that each loop was cut for."""
    loops, counts = [], []
    time_loops(loops)
    try:
        yield counts
    finally:
        time_loops(None)
    counts += [count for count, _ in loops]


@pytest.mark.parametrize("threads", [19, 23, 38, 64])
def test_one_quantized_row_is_shared_out_whatever_the_factors_of_the_count(threads, rng):
    """Its 576 filters make 18 strips, which is fewer than some of those factors."""
    stored = traits.quantize_weight(rng.random((576, 6144), "f4"), "int8")
    tensors = rng.random((1, 6144), "f4"), *traits.pack_weight(*stored, "int8")
    options = {"format": "int8", "filters": 576}
    with threads_of_loops() as counts:
        found = NativeBackend(threads=threads).quantized_linear(*tensors, **options)
    assert_array_equal(found, NativeBackend(threads=1).quantized_linear(*tensors, **options))
    assert 16 <= min(counts) <= threads


@pytest.mark.parametrize("threads", [19, 31, 61])
def test_a_weight_gradient_leaves_out_a_few_of_a_prime_count_of_threads(threads, rng):
    """All of them could only cut the result into slivers, and each would pack all of a factor."""
    x, dy = rng.integers(-3, 4, (2, 2048, 128)).astype("f4")
    with threads_of_loops() as counts:
        found = NativeBackend(threads=threads).matmul_tn(dy, x)
    assert_array_equal(found, dy.T @ x)
    assert 0.9 * threads < counts[0] < threads


def test_callers_that_compete_for_the_pool_get_the_bits_that_they_would_alone():
    backends = [NativeBackend(threads=threads) for threads in (2, 5, 3)]
    alone = list(map(inexact_work, backends))
    with ThreadPoolExecutor(4) as callers:
        assert list(callers.map(inexact_work, backends * 4)) == alone * 4


@linux
def test_fewer_threads_than_were_asked_for_give_the_same_bits(python):
    code = """
        SHARED
        import zlib
        print(len(started_by(work)), zlib.crc32(inexact_work()))
    """
    runs = [python(code, NATIVENN_NUM_THREADS="5", OMP_THREAD_LIMIT=n).split() for n in "129"]
    helpers, results = zip(*runs, strict=True)
    assert (helpers, len(set(results))) == (("0", "1", "4"), 1)


def test_slow_cores_get_smaller_chunks_and_the_same_bits(python):
    code = """
        import zlib
        from nativenn import _cpus
        _cpus.allowed_cores = lambda: [_cpus.Core(frozenset({0}), SLOW)]
        SHARED
        from nativenn.backends.native.runtime._thread_pool import time_loops
        bits, loops = zlib.crc32(inexact_work()), []
        time_loops(loops)
        nativenn.get_backend().relu(np.ones(2**20))
        print(bits, *(f"{threads} {len(chunks)}" for threads, chunks in loops))
    """
    even, uneven = (
        python(code.replace("SLOW", slow), NATIVENN_NUM_THREADS="3").split()
        for slow in ("False", "True")
    )
    assert (even[1:], uneven[1:]) == (["3", "3"], ["3", "12"])
    assert even[0] == uneven[0]


@linux
def test_all_work_gets_done_when_the_system_refuses_threads(python):
    """There is no room for a new stack, though one may be left from a thread that has ended."""
    code = """
        SHARED
        import resource
        backend, x = nativenn.get_backend(), np.full(2**18, -1.0)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**19, -1))
        print(len(started_by(lambda: backend.relu(x, out=x))) <= 1, x.any())
    """
    assert python(code, NATIVENN_NUM_THREADS="8") == "True False"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the constant is x86's")
def test_helpers_round_as_the_caller_does():
    one, tiny = np.ones(2**22, np.float32), np.full(2**22, -1e-20, np.float32)
    backend, upward, libc = NativeBackend(threads=4), 0x800, ctypes.CDLL(None)
    assert_array_equal(backend.sub(one, tiny), 1)
    libc.fesetround(upward)
    try:
        rounded_up = backend.sub(one, tiny)
    finally:
        libc.fesetround(0)
    assert_array_equal(rounded_up, 1 + 2**-23)
    assert_array_equal(backend.sub(one, tiny), 1)


@linux
@pytest.mark.parametrize("count", [2, 16, 64])
def test_no_thread_starts_or_ends_in_steady_state(python, count):
    code = """
        SHARED
        from nativenn import models, nn, optim
        trainer = nn.Trainer(models.small_cnn(), nn.CrossEntropyLoss(), optim.Adam())
        def step():
            trainer.step(np.ones((64, 1, 28, 28)), np.arange(64) % 10)
            return frozenset(threads())
        print(len(started_by(step)), len({step() for _ in range(10)}))
    """
    helpers, states = map(int, python(code, NATIVENN_NUM_THREADS=str(count)).split())
    assert (min(count - 1, 10) <= helpers < count, states) == (True, 1)


@linux
def test_many_callers_start_no_more_threads_than_there_are_cpus(python):
    code = """
        SHARED
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(8) as callers:
            helpers = started_by(lambda: list(callers.map(work, ["native"] * 16)))
        print(2 <= len(helpers) < max(3, len(os.sched_getaffinity(0))))
    """
    assert python(code, NATIVENN_NUM_THREADS="3") == "True"


@linux
def test_idle_threads_go_to_sleep_and_stay_asleep(python):
    code = """
        SHARED
        import re, time
        helpers = started_by(work)
        def facts():
            texts = [open(f"/proc/self/task/{helper}/status").read() for helper in helpers]
            return [re.findall(r"(?:State|ctxt_switches):\\s+(\\w+)", text) for text in texts]
        for _ in range(50):
            before = facts()
            time.sleep(0.2)
            if facts() == before:
                print(*(state for state, *_ in before))
                break
    """
    assert python(code, NATIVENN_NUM_THREADS="4") == "S S S"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_children_work_after_the_parent_has_run_threads(python, method):
    code = f"""
        import multiprocessing
        SHARED
        if __name__ == "__main__":
            for _ in range(2):
                verify()
                child = multiprocessing.get_context("{method}").Process(target=verify, daemon=True)
                child.start()
                child.join(50)
                print(child.exitcode)
    """
    assert python(code, NATIVENN_NUM_THREADS="3").split() == ["0", "0"]


@linux
def test_a_fork_finds_no_helper_running(python):
    """Python 3.12 and later warn of a fork in a process that has several threads."""
    code = """
        SHARED
        helpers = started_by(work)
        if os.fork() == 0:
            os._exit(len(started_by(work)))
        status = os.waitstatus_to_exitcode(os.wait()[1])
        print(len(helpers), status, len(helpers & threads()), len(started_by(work)))
    """
    assert python(code, NATIVENN_NUM_THREADS="3") == "2 2 0 2"


BUSY = """
        SHARED
        backend, a, running = nativenn.get_backend(), np.ones((300, 300)), threading.Event()
        def multiply():
            while True:
                backend.matmul(a, a)
                running.set()
        threading.Thread(target=multiply, daemon=True).start()
        running.wait()
"""


def test_children_work_when_another_thread_was_in_a_kernel(python):
    code = """
        for _ in range(5):
            if os.fork() == 0:
                os._exit(int((backend.matmul(a, a) != 300).any()))
            print(os.wait()[1])
    """
    assert python(BUSY + code, NATIVENN_NUM_THREADS="3").split() == ["0"] * 5


def test_the_interpreter_exits_while_a_kernel_runs_and_after_using_it_at_exit(python):
    code = """
        import atexit
        atexit.register(lambda: print(backend.matmul(a, a).min()))
    """
    assert python(BUSY + code, NATIVENN_NUM_THREADS="3") == "300.0"
