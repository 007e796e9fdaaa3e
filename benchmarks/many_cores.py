"""An estimate of a run on many cores, made on one. It knows nothing of memory, or of waking.

One thread runs each chunk of each parallel loop and times it. The chunks are dealt out as the pool
would deal them, and the time outside the loops is added whole. For the kernels of one workload:

    python -m benchmarks.many_cores "ResNet-18" --cores 16 64
"""

import argparse
import heapq
import itertools
import time
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np

import nativenn
from benchmarks import onnx_files as files
from benchmarks import report
from benchmarks.generation import MODEL as SMOLLM2
from benchmarks.networks import batches, our_step
from benchmarks.onnx_models import tokens
from benchmarks.race import paired_ratio
from benchmarks.report import Figure
from benchmarks.sequences import CLASSES, WORDS, Encoder, Recurrent, labelled
from nativenn import models, nn, onnx
from nativenn._dispatch.binding import route
from nativenn._dispatch.composite import Composite
from nativenn.backends.native.runtime._thread_pool import time_loops
from nativenn.bench import measure
from nativenn.traits._kernel import TRAITS

OUTSIDE = "outside the kernels"
MOST_WORK = {16: 1.15, 64: 1.4}
# One thread's seconds from which a workload should gain 11 times from 16 cores.
LONG = 0.015


def predicting(path, x, backend, weights=None):
    model = onnx.load(path(), backend=backend)
    return partial((nn.quantize(model, weights) if weights else model).predict, x)


def writing(backend):
    """Return a function that reads one new token after a prompt of 256."""
    decoder = models.Decoder(models.from_pretrained(SMOLLM2, backend=backend, weights="int8"))
    prompts = itertools.cycle([[*range(256), last] for last in (1, 2)])
    decoder.logits(next(prompts))
    return lambda: decoder.logits(next(prompts))


def stepping_on_images(make, batch, backend):
    model = make(backend=backend)
    return our_step(model, batches(model, batch, 4))


def stepping_on_sequences(make, inputs, backend):
    model = nn.Model(make(), nn.Input(inputs.shape[2:], inputs.dtype), backend=backend)
    return our_step(model, labelled(inputs))


def workloads():
    """Map each name to a function of a backend, which returns the function to time."""
    rng = np.random.default_rng(0)
    image, sentences = rng.random(files.IMAGE, np.float32), tokens(rng, [128] * 8)
    resnet18 = partial(models.resnet18, CLASSES, input_shape=(3, 128, 128))
    return {
        "ResNet-18": partial(predicting, files.resnet18, image),
        "ResNet-50": partial(predicting, files.resnet50, image),
        "MobileNetV2": partial(predicting, files.mobilenet_v2, image),
        "DINOv2": partial(predicting, files.dinov2, image),
        "MiniLM": partial(predicting, files.minilm, sentences),
        "MiniLM in int8": partial(predicting, files.minilm, sentences, weights="int8"),
        "MiniLM, 32 tokens": partial(predicting, files.minilm, tokens(rng, [32])),
        "SmolLM2 in int8, a token": writing,
        "convnet step": partial(stepping_on_images, models.convnet, 64),
        "ResNet-18 step": partial(stepping_on_images, resnet18, 16),
        "encoder step": partial(
            stepping_on_sequences,
            partial(Encoder, 128, 4, 4),
            rng.integers(WORDS, size=(4, 32, 64)),
        ),
        "LSTM step": partial(
            stepping_on_sequences,
            partial(Recurrent, "LSTM", 128),
            rng.standard_normal((4, 32, 64, 32), np.float32),
        ),
    }


@dataclass
class Call:
    """The time of a kernel outside its loops, and each loop's threads and times of chunks."""

    kernel: str
    serial: float
    loops: list


class Recorder(Composite):
    """`native`, with a `Call` for each kernel that it runs."""

    def __init__(self):
        super().__init__((nativenn.get_backend("native"),), TRAITS)
        self.calls = []

    def _intercept(self, call):
        return partial(self._timed, call.kernel.name, route(self._members[0], call))

    def _timed(self, kernel, bound):
        loops = []
        time_loops(loops)
        start = time.perf_counter()
        result = bound()
        self.calls.append((kernel, time.perf_counter() - start, loops))
        time_loops(None)
        return result

    def record(self, run, threads):
        """Return the calls of one run whose work is cut for so many threads."""
        self.calls.clear()
        with thread_count(threads):
            start = time.perf_counter()
            run()
            outside = time.perf_counter() - start
        calls = []
        for kernel, seconds, loops in self.calls:
            calls.append(Call(kernel, seconds - sum(sum(chunks) for _, chunks in loops), loops))
            outside -= seconds
        return [*calls, Call(OUTSIDE, outside, [])]


@contextmanager
def thread_count(threads):
    before = nativenn.get_num_threads()
    nativenn.set_num_threads(threads)
    try:
        yield
    finally:
        nativenn.set_num_threads(before)


def median_run(runs):
    """Return a run in which each chunk takes its median time, and so is free of interruptions."""
    calls = []
    for same in zip(*runs, strict=True):
        loops = [
            (loop[0][0], np.median([chunks for _, chunks in loop], axis=0))
            for loop in zip(*(call.loops for call in same), strict=True)
        ]
        calls.append(Call(same[0].kernel, np.median([call.serial for call in same]), loops))
    return calls


def dealt_out(chunks, threads):
    """Return a loop's time if each thread empties its own queue, and then the next ones."""
    queues = [list(part[::-1]) for part in np.array_split(chunks, threads)]
    clocks, end = [(0.0, rank) for rank in range(threads)], 0.0
    while any(queues):
        clock, rank = clocks[0]
        queue = next(filter(None, itertools.chain(queues[rank:], queues)))
        clock += queue.pop()
        end = max(end, clock)
        heapq.heapreplace(clocks, (clock, rank))
    return end


@dataclass
class Times:
    """The seconds of all the work, of that which one thread does alone, and of the estimate."""

    work: float = 0
    serial: float = 0
    estimate: float = 0

    def add(self, call):
        self.work += call.serial + sum(chunks.sum() for _, chunks in call.loops)
        self.serial += call.serial + sum(chunks.sum() for n, chunks in call.loops if n == 1)
        self.estimate += call.serial + sum(dealt_out(chunks, n) for n, chunks in call.loops)


def estimate(make, counts, rounds):
    """Return the `Times` of each kernel and of ``"all"``, for each count of cores and for 1."""
    recorder = Recorder()
    run = make(recorder)
    runs = {count: [] for count in (1, *counts)}
    for _ in range(1 + rounds):
        for count, recorded in runs.items():
            recorded.append(recorder.record(run, count))
    times = {count: defaultdict(Times) for count in runs}
    for count, (_, *recorded) in runs.items():  # The first round plans and packs.
        for call in median_run(recorded):
            times[count][call.kernel].add(call)
            times[count]["all"].add(call)
    return times


def print_kernels(name, times, count):
    columns = "Kernel", "One thread", "Work over that", "Serial share", "Estimate", "Gain"
    print(report.heading(f"{name}, estimated for {count} cores", *columns))
    for kernel, cut in sorted(times[count].items(), key=lambda item: -item[1].estimate):
        alone = times[1][kernel].work
        if cut.estimate >= 0.01 * times[count]["all"].estimate:
            cells = (
                f"{alone * 1e3:.2f} ms",
                f"{cut.work / alone:.2f}",
                f"{cut.serial / cut.work:.1%}",
                f"{cut.estimate * 1e3:.2f} ms",
                f"{alone / cut.estimate:.1f}",
            )
            print(report.line(kernel, *cells), flush=True)


def real_gain(make, rounds):
    """Return what a second thread really gains."""
    run = make("native")

    def run_on(threads):
        with thread_count(threads):
            run()

    timings = measure({"one": partial(run_on, 1), "two": partial(run_on, 2)}, rounds=rounds)
    return paired_ratio(timings["one"], timings["two"])


def figures(rounds):
    for name, make in workloads().items():
        times = estimate(make, (2, *MOST_WORK), rounds)
        print_kernels(name, times, 16)
        alone = times[1]["all"].work
        for count, most in MOST_WORK.items():
            work = times[count]["all"].work / alone
            yield Figure(f"{name}: work when cut for {count} threads", work, most=most)
        gains = {count: alone / cut["all"].estimate for count, cut in times.items()}
        least = 11 if alone > LONG else None
        yield Figure(f"{name}: estimated gain on 16 cores", gains[16], least=least)
        yield Figure(f"{name}: estimated gain on 2 cores", gains[2])
        yield Figure(f"{name}: real gain on 2 cores", real_gain(make, rounds))


def main():
    known = workloads()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.many_cores")
    parser.add_argument("names", nargs="+", choices=known, help="the workloads")
    parser.add_argument("--cores", type=int, nargs="+", default=[16], help="(default: 16)")
    parser.add_argument("--rounds", type=int, default=5, help="runs at each count (default: 5)")
    args = parser.parse_args()
    for name in args.names:
        times = estimate(known[name], args.cores, args.rounds)
        for count in args.cores:
            print_kernels(name, times, count)


if __name__ == "__main__":
    main()
