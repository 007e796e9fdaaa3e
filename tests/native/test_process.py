"""`native` as a guest in someone else's process."""

import os
import pickle
import platform
import subprocess
import sys
import textwrap
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nativenn
from nativenn import models, nn, optim
from nativenn.backends.native import NativeBackend

linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's process interfaces")
threaded = pytest.mark.skipif(NativeBackend().info()["OpenMP"] != "yes", reason="no OpenMP")

# Enough work for several threads in every kind of parallel region, with exact results.
WORK = """
import numpy as np
import nativenn

def work(backend="native"):
    be, rng = nativenn.get_backend(backend), np.random.default_rng(0)
    x, w = (rng.integers(-2, 3, s).astype("float32") for s in [(16, 8, 32, 32), (8, 8, 3, 3)])
    a = x.reshape(256, 512)
    return [
        be.matmul_nt(a, a), be.relu(x), be.bias_grad(x, axis=1), be.max_pool2d(x, 2),
        be.conv2d_forward(x, w), be.conv2d_backward_input(x, w, x.shape, padding=1),
        be.conv2d_backward_filter(x, x, w.shape, padding=1), be.interpolate(x, (64, 64)),
        be.mse(x, 2 * x),
    ]

def verify():
    for ours, expected in zip(work(), work("numpy"), strict=True):
        np.testing.assert_array_equal(ours, expected)
"""


@pytest.fixture
def python(tmp_path):
    """Run a script in a new process, and return what it prints."""

    def run(code, **environment):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(code).replace("WORK\n", WORK))
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("OMP_", "NATIVENN_"))}
        done = subprocess.run(
            [sys.executable, script],
            env=inherited | environment,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_children_work_after_the_parent_has_run_threads(python, method):
    code = f"""
        import multiprocessing
        WORK
        if __name__ == "__main__":
            for _ in range(2):
                verify()
                child = multiprocessing.get_context("{method}").Process(target=verify, daemon=True)
                child.start()
                child.join(50)
                print(child.exitcode)
    """
    assert python(code, NATIVENN_NUM_THREADS="3").split() == ["0", "0"]


@pytest.mark.parametrize("limit", [{"OMP_THREAD_LIMIT": "1"}, {"OMP_THREAD_LIMIT": "2"}])
def test_fewer_threads_than_were_asked_for_do_all_the_work(python, limit):
    assert python("WORK\nverify()\nprint('right')", NATIVENN_NUM_THREADS="5", **limit) == "right"


def test_several_python_threads_can_call_at_once():
    namespace = {}
    exec(WORK, namespace)
    expected = namespace["work"]("numpy")
    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(namespace["work"], [NativeBackend(threads=2)] * 16):
            for ours, right in zip(results, expected, strict=True):
                assert_array_equal(ours, right)


@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.parametrize(
    ("package", "use"),
    [
        ("torch", "import torch; assert torch.ones(300, 300).relu().sum() == 90000"),
        ("sklearn", "from sklearn.cluster import KMeans; KMeans(2).fit(np.eye(300))"),
    ],
    ids=["torch", "sklearn"],
)
def test_other_openmp_libraries_work_in_either_order(python, package, use, ours_first):
    pytest.importorskip(package)
    steps = ["verify()", use][:: 1 if ours_first else -1] * 2
    assert python("\n".join(["WORK", *steps, "print('right')"])) == "right"


def test_other_libraries_keep_their_thread_counts(python):
    pytest.importorskip("threadpoolctl")
    code = """
        from threadpoolctl import threadpool_info
        WORK
        nativenn.get_backend()
        before = threadpool_info()
        nativenn.set_num_threads(7)
        verify()
        print(threadpool_info() == before)
    """
    assert python(code) == "True"


def test_subnormals_survive_in_this_thread_and_in_the_pool():
    backend, tiny = NativeBackend(threads=2), np.full(200_000, 1e-40, np.float32)
    state = [np.ones_like(tiny) for _ in range(4)]
    backend.adam_step(*state, step=1)
    backend.sgd_step(*state[:3], lr=0.1, momentum=0.9)
    backend.scale(state[0], 0.5)
    doubled = tiny.copy()
    backend.add(doubled, tiny)
    assert_array_equal(doubled.view(np.int32), 2 * tiny.view(np.int32))
    assert_array_equal((tiny + tiny).view(np.int32), 2 * tiny.view(np.int32))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 is slow on subnormals")
def test_decaying_state_never_becomes_subnormal():
    backend, smallest = NativeBackend(), np.finfo(np.float32).smallest_normal
    dst, grad = np.ones(9, np.float32), np.zeros(9, np.float32)
    moms, vels, velocity, average = (np.full(9, smallest) for _ in range(4))
    backend.adam_step(dst, grad, moms, vels, step=1000)
    backend.sgd_step(dst, grad, velocity, lr=0.1, momentum=0.9)
    backend.scale(average, 0.99)
    assert_array_equal([moms, vels, velocity, average], 0)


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
    ],
)
def test_a_containers_quota_limits_the_thread_count(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": "0::/pod/app", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert nativenn._threads.usable_cpus(str(tmp_path)) == expected


@pytest.mark.parametrize(
    ("variable", "value"),
    [("NATIVENN_NUM_THREADS", "0"), ("NATIVENN_NUM_THREADS", "many"), ("NATIVENN_ISA", "mmx")],
)
def test_a_bad_setting_is_named(python, variable, value):
    code = """
        import nativenn
        try:
            nativenn.get_backend("native")
        except ValueError as error:
            print(error)
    """
    message = python(code, **{variable: value})
    assert variable in message
    assert repr(value) in message


def test_an_instruction_set_that_the_cpu_lacks_is_refused():
    lacking = [
        isa for isa, v in NativeBackend()._variants().items() if v == "this CPU does not support it"
    ]
    if not lacking:
        pytest.skip("this CPU has every instruction set")
    with pytest.raises(
        ValueError, match=f"CPU does not support the instruction set '{lacking[0]}'"
    ):
        NativeBackend(isa=lacking[0])


@threaded
def test_a_pickle_keeps_explicit_settings():
    info = pickle.loads(pickle.dumps(NativeBackend(isa="baseline", threads=3))).info()
    assert (info["instruction set"], info["threads"]) == ("baseline", "3")


@linux
def test_a_failed_scratch_allocation_raises_memory_error(python):
    code = """
        import resource
        import numpy as np
        import nativenn
        backend = nativenn.get_backend()
        x, w = np.ones((1, 1, 1, 10**6 + 999), "float32"), np.ones((1, 1, 1, 10**6), "float32")
        out = np.full((1, 1, 1, 1000), 7, "float32")
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**24, -1))
        try:
            backend.conv2d_forward(x, w, out=out)
        except MemoryError as error:
            print(error, (out == 7).all())
    """
    assert python(code, NATIVENN_NUM_THREADS="1").endswith("bytes of scratch memory True")


def scratch_of(function):
    """Return the bytes that a call allocates in a new thread, which has no scratch memory yet."""
    function()
    tracemalloc.start()
    try:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(function).result()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("channels", "size"), [(32, 7), (16, 40)])
def test_convolution_scratch_does_not_grow_with_the_batch(channels, size):
    backend, w = NativeBackend(threads=2), np.ones((channels, channels, 3, 3), np.float32)

    def passes(batch):
        x = np.ones((batch, channels, size, size), np.float32)
        y, dw = np.empty_like(x), np.empty_like(w)
        yield scratch_of(lambda: backend.conv2d_forward(x, w, padding=1, out=y))
        yield scratch_of(lambda: backend.conv2d_backward_input(x, w, x.shape, padding=1, out=y))
        yield scratch_of(lambda: backend.conv2d_backward_filter(x, x, w.shape, padding=1, out=dw))

    python_objects = 16_384  # a thread and a future, whose sizes vary a little
    for small, large in zip(passes(8), passes(80), strict=True):
        assert python_objects < small
        assert abs(large - small) < python_objects


@linux
def test_memory_stays_flat_over_ten_thousand_steps(rng):
    def resident_pages():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1])

    trainer = nn.Trainer(models.small_cnn(), nn.CrossEntropyLoss(), optim.Adam())
    x, y = rng.random((4, 1, 28, 28), np.float32), np.arange(4)
    for _ in range(100):
        trainer.step(x, y)
    before = resident_pages()
    for _ in range(10_000):
        trainer.step(x, y)
    # The smallest Python object, leaked once a step, would take 160 kB.
    assert (resident_pages() - before) * os.sysconf("SC_PAGESIZE") < 150_000


@pytest.mark.skipif(not os.environ.get("NATIVENN_TEST_HUGE"), reason="needs 10 GB of memory")
def test_more_than_two_to_the_31_elements():
    backend, side = NativeBackend(), 46_344
    x = backend.zeros((1, 1, side, side))
    assert x.size > 2**31
    x[0, 0, -1, -2:] = -5, 3
    backend.relu(x, out=x)
    backend.axpy(x, 1.0, x)
    assert_array_equal(x[0, 0, -1, -2:], [0, 6])
    assert_array_equal(backend.bias_grad(x, axis=1), [6])
    y, indices = backend.max_pool2d_with_indices(x, 8)
    assert (y[0, 0, -1, -1], indices[0, 0, -1, -1]) == (6, x.size - 1)
    y = backend.conv2d_forward(x, np.ones((1, 1, 8, 8), np.float32), stride=8)
    assert (y[0, 0, -1, -1], y.sum()) == (6, 6)
    y = backend.matmul(x[0, 0], np.ones((side, 1), np.float32))
    assert (y[-1, 0], y.sum()) == (6, 6)
    y = backend.interpolate(x, (2, 2), mode="linear", align_corners=True)
    assert_array_equal(y[0, 0], [[0, 0], [0, 6]])
