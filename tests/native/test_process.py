"""`native` as a guest in someone else's process."""

import os
import pickle
import platform
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nativenn import models, nn, optim
from nativenn.backends.native import NativeBackend
from nativenn.backends.native.runtime._engine import THREADED

linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's process interfaces")
threaded = pytest.mark.skipif(not THREADED, reason="no threads")


@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.parametrize(
    ("package", "use"),
    [
        ("torch", "import torch; assert torch.ones(300, 300).relu().sum() == 90000"),
        ("sklearn", "from sklearn.cluster import KMeans; KMeans(2).fit(np.eye(300))"),
    ],
    ids=["torch", "sklearn"],
)
@pytest.mark.slow
def test_other_openmp_libraries_work_in_either_order(python, package, use, ours_first):
    pytest.importorskip(package)
    steps = ["verify()", use][:: 1 if ours_first else -1] * 2
    assert python("\n".join(["SHARED", *steps, "print('right')"])) == "right"


@linux
def test_no_openmp_library_is_loaded(python):
    """An older copy that another package had loaded would take its place, and lack symbols."""
    code = """
        SHARED
        import re
        work()
        print(re.findall(r"lib[gi]?omp", open("/proc/self/maps").read()))
    """
    assert python(code) == "[]"


def test_other_libraries_keep_their_thread_counts(python):
    pytest.importorskip("threadpoolctl")
    code = """
        from threadpoolctl import threadpool_info
        SHARED
        def others():
            return [lib for lib in threadpool_info() if lib["user_api"] != "nativenn"]
        before = others()
        nativenn.set_num_threads(7)
        verify()
        print(others() == before != [])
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
