"""Training on a machine that has other work: a step with all threads, over a step with one.

Run as a script, this is one job. It reads a count of threads from each line of its input, trains
for a while, and prints the mean time of a step. A median would hide the stalls that matter here.
"""

import statistics
import subprocess
import sys
import time
from contextlib import ExitStack

import numpy as np

import nativenn
from benchmarks.report import Figure
from nativenn import models, nn, optim

SECONDS = 1.0
SCENES = {"beside a busy process": (1, 1), "as two jobs": (2, 0), "as four jobs": (4, 0)}


def figures(rounds):
    for scene, (jobs, busy) in SCENES.items():
        for name in ("small_cnn", "mlp"):
            one, several = step_times(name, jobs, busy, rounds)
            ratio = statistics.median(a / b for a, b in zip(several, one, strict=True))
            times = " and ".join(f"{statistics.median(t) * 1e3:.1f}" for t in (several, one))
            yield Figure(f"`{name}` step {scene}, over one thread's ({times} ms)", ratio, most=1.3)


def step_times(name, jobs, busy, rounds):
    """Return each round's time with one thread, and with all, as the mean over the jobs."""
    with ExitStack() as stack:

        def start(*arguments):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = stack.enter_context(subprocess.Popen([sys.executable, *arguments], **pipes))
            stack.callback(process.kill)
            return process

        def turn(threads):
            for trainer in trainers:
                print(threads, file=trainer.stdin, flush=True)
            return statistics.mean(float(trainer.stdout.readline()) for trainer in trainers)

        trainers = [start("-m", "benchmarks.contention", name) for _ in range(jobs)]
        turn(1)  # until all have started
        for _ in range(busy):
            start("-c", "while True: pass")
        times = [(turn(1), turn(nativenn.get_num_threads())) for _ in range(rounds)]
        return list(zip(*times, strict=True))


def job(name):
    trainer = nn.Trainer(getattr(models, name)(), nn.CrossEntropyLoss(), optim.Adam())
    rng = np.random.default_rng(0)
    images, labels = rng.random((32, 64, 1, 28, 28), np.float32), rng.integers(0, 10, (32, 64))
    for line in sys.stdin:
        nativenn.set_num_threads(int(line))
        start, steps = time.perf_counter(), 0
        while time.perf_counter() < start + SECONDS:
            trainer.step(images[steps % 32], labels[steps % 32])
            steps += 1
        print((time.perf_counter() - start) / steps, flush=True)


if __name__ == "__main__":
    job(sys.argv[1])
