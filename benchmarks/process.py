"""What a whole process sees: scaling, start-up, memory, and a long run. Each yields a `Figure`."""

import statistics
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from benchmarks.networks import batches, our_step
from benchmarks.operations import NATIVE, normal
from benchmarks.race import paired_ratio
from benchmarks.report import Figure
from nativenn import grad, models, ops
from nativenn.backends.native import NativeBackend
from nativenn.bench import measure

_OUR_TRAINING = """
import numpy as np
from nativenn import models, nn, optim
model = models.{name}(10, input_shape={shape}[1:])
trainer = nn.Trainer(model, nn.CrossEntropyLoss(), optim.Adam())
for _ in range(20):
    trainer.step(np.random.rand(*{shape}), np.random.randint(10, size={shape}[0]))
"""
_THEIR_TRAINING = """
import torch
from benchmarks import twins
model = twins.{name}(10)
optimizer = torch.optim.Adam(model.parameters(), fused=True)
for _ in range(20):
    optimizer.zero_grad()
    logits = model(torch.rand({shape}))
    torch.nn.functional.cross_entropy(logits, torch.randint(10, {shape}[:1])).backward()
    optimizer.step()
"""
PRINT_PEAK = "print(*[line.split()[1] for line in open('/proc/self/status') if 'VmHWM' in line])"


def figures(rounds):
    scaling = batch_scaling, length_scaling, graph_scaling
    for part in (thread_scaling, import_time, peak_memory, *scaling, steady_state):
        yield from part(rounds)


def _ratio(first, second, rounds):
    timings = measure({"first": first, "second": second}, rounds=rounds)
    return paired_ratio(timings["first"], timings["second"])


def _passes(backend, batch):
    x, w = normal(batch, 64, 56, 56), normal(64, 64, 3, 3)
    y, dw = np.empty_like(x), np.empty_like(w)
    return {
        "forward": partial(backend.conv2d_forward, x, w, padding=1, out=y),
        "input": partial(backend.conv2d_backward_input, x, w, x.shape, padding=1, out=y),
        "filter": partial(backend.conv2d_backward_filter, x, x, w.shape, padding=1, out=dw),
    }


def thread_scaling(rounds):
    one, two = NativeBackend(threads=1), NativeBackend(threads=2)
    a, out = normal(1024, 1024), np.empty((1024, 1024), np.float32)
    speedup = _ratio(*(partial(side.matmul, a, a, out=out) for side in (one, two)), rounds)
    yield Figure("Two threads over one: GEMM 1024x1024x1024", speedup, least=1.8)
    for name in ("forward", "input", "filter"):
        speedup = _ratio(_passes(one, 8)[name], _passes(two, 8)[name], rounds)
        yield Figure(f"Two threads over one: convolution 8x64x56x56, {name}", speedup, least=1.8)


def python(code):
    return subprocess.run([sys.executable, "-c", code], check=True, capture_output=True).stdout


def import_time(rounds):
    code = "from time import perf_counter as now; t = now(); import {}; print(now() - t)"
    times = [
        [float(python(code.format(name))) for name in ("nativenn", "numpy")]
        for _ in range(3 * rounds)
    ]
    ours, theirs = map(statistics.median, zip(*times, strict=True))
    yield Figure("Time of `import nativenn` over `import numpy`", ours / theirs, most=1.5)


def peak_memory(rounds):
    steps = {"convnet": (64, 1, 28, 28), "resnet18": (16, 3, 128, 128)}
    for name, shape in steps.items() if sys.platform == "linux" else ():
        programs = (
            code.format(name=name, shape=shape) for code in (_OUR_TRAINING, _THEIR_TRAINING)
        )
        ours, theirs = (int(python(code + PRINT_PEAK)) for code in programs)
        sizes = f"{theirs >> 10} and {ours >> 10} MB"
        what = f"Peak memory training `{name}`, PyTorch's over ours ({sizes})"
        yield Figure(what, theirs / ours, least=2)


def _allocated(function):
    """Return the most bytes that a call holds at once, scratch memory included."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def _scratch(function):
    """A new thread has no scratch memory yet, so it allocates all that the call needs."""
    function()
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_allocated, function).result()


def batch_scaling(rounds):
    small, large = _passes(NATIVE, 8), _passes(NATIVE, 80)
    for name in small:
        what = f"Ten times the batch, convolution {name}"
        yield Figure(f"{what}: time", _ratio(large[name], small[name], rounds), most=10)
        yield Figure(f"{what}: scratch", _scratch(large[name]) / _scratch(small[name]), most=1)


def length_scaling(rounds):
    def gradients(length):
        """A new function plans anew, so all its memory is counted."""
        attend = grad(lambda *qkv: ops.attention(*qkv, causal=True).sum(), (0, 1, 2))
        return attend(*normal(3, 1, 4, length, 64))

    short, long = (_scratch(partial(gradients, length)) for length in (512, 5120))
    yield Figure("Ten times the length, attention in both passes: memory", long / short, most=10)


def graph_scaling(rounds):
    def first_call(steps):
        def chain(x):
            for _ in range(steps):
                x = ops.tanh(x @ x) + x
            return x.sum()

        grad(chain)(np.zeros((2, 2)))

    ratio = _ratio(partial(first_call, 3400), partial(first_call, 340), rounds)
    yield Figure("Ten times the nodes, up to 10,000: time to plan a gradient", ratio)


def steady_state(rounds):
    data = batches(model := models.convnet())
    step = our_step(model, data)
    step(), step()
    name = "Bytes allocated in a `convnet` step, over those of its input"
    yield Figure(name, _allocated(step) / data[0][0].nbytes)

    # Pixels that go dark get no more gradient, so their weights' state decays toward subnormals.
    old, young = our_step(models.mlp(), data), our_step(models.mlp(), data)
    old()
    for images, _ in data:
        images[:, :, :14] = 0
    for _ in range(5000):
        old()
    time.sleep(0.15)
    slowdown = _ratio(old, young, rounds)
    yield Figure("Time of an `mlp` step after 5,000 steps, over a fresh one's", slowdown)
