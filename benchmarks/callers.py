"""Four Python threads that share a session, beside four processes of one thread each."""

import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache, partial

import numpy as np

import nativenn
from benchmarks import onnx_files as files
from benchmarks.onnx_models import tokens
from benchmarks.report import Figure
from nativenn.onnx import InferenceSession

CALLERS, SECONDS = 4, 1.5


@cache
def session_of(path):
    return InferenceSession(path)


def runs_per_second(path, feed, together):
    session = session_of(path)
    session.run(None, feed)
    together.wait()
    start, runs = time.perf_counter(), 0
    while time.perf_counter() < start + SECONDS:
        session.run(None, feed)
        runs += 1
    return runs / (time.perf_counter() - start)


def throughput(pool, job):
    return sum(future.result() for future in [pool.submit(job) for _ in range(CALLERS)])


def figures(rounds):
    rng, spawn = np.random.default_rng(0), multiprocessing.get_context("spawn")
    with (
        spawn.Manager() as manager,
        ThreadPoolExecutor(CALLERS) as threads,
        ProcessPoolExecutor(CALLERS, spawn, nativenn.set_num_threads, (1,)) as processes,
    ):
        for name, path, feed in [
            ("MiniLM, 32 tokens", files.minilm(), tokens(rng, [32])),
            ("ResNet-18", files.resnet18(), {"x": rng.random(files.IMAGE, np.float32)}),
        ]:
            session_of(path)
            job = partial(runs_per_second, path, feed, manager.Barrier(CALLERS))
            shares = [throughput(threads, job) / throughput(processes, job) for _ in range(rounds)]
            title = f"{name}: four threads' throughput over four processes'"
            yield Figure(title, statistics.median(shares), least=0.9)
