"""What it costs a new process to open MiniLM and answer once."""

import sys
import tempfile
import time

import numpy as np

from benchmarks import onnx_files
from benchmarks.process import PRINT_PEAK, python
from benchmarks.report import Figure
from nativenn.onnx import load

_START = """
import os, time
import numpy as np
def timed(length):
    names = "input_ids", "attention_mask", "token_type_ids"
    feed = dict.fromkeys(names, np.ones((1, length), "i8"))
    start = time.perf_counter()
    session.run(None, feed)
    return time.perf_counter() - start
"""
_OURS = """
from nativenn.onnx import InferenceSession
start = time.perf_counter()
session = InferenceSession({!r})
"""
_THEIRS = """
import onnxruntime as ort
start = time.perf_counter()
options = ort.SessionOptions()
options.intra_op_num_threads = int(os.environ["OMP_NUM_THREADS"])
session = ort.InferenceSession({!r}, options)
"""
_FIRST_ANSWER = "timed(32); print(time.perf_counter() - start)"


def cold_start(path, rounds):
    """Time whole processes up to their answer. Ours opens a converted checkpoint."""

    def run(side, file):
        start = time.time()
        code = f"{_START}{side.format(str(file))}timed(32); print(time.time())\n{PRINT_PEAK}"
        end, peak = map(float, python(code).split())
        return end - start, peak / 1024

    with tempfile.TemporaryDirectory() as folder:
        load(path).save(converted := f"{folder}/model.safetensors")
        runs = np.array([[run(_OURS, converted), run(_THEIRS, path)] for _ in range(rounds)])
    ratios, (ours, theirs) = np.median(runs[:, 1] / runs[:, 0], axis=0), np.median(runs, axis=0)
    name = "MiniLM from a cold process, ONNX Runtime's over ours"
    yield Figure(f"{name}: time ({theirs[0]:.2f} and {ours[0]:.2f} s)", ratios[0], least=1)
    yield Figure(f"{name}: peak memory ({theirs[1]:.0f} and {ours[1]:.0f} MB)", ratios[1], least=1)


def figures(rounds):
    path = str(onnx_files.minilm())
    ours, theirs = (_START + side.format(path) for side in (_OURS, _THEIRS))
    times = [[float(python(s + _FIRST_ANSWER)) for s in (ours, theirs)] for _ in range(rounds)]
    loading = np.median([b / a for a, b in times])
    yield Figure(
        "MiniLM: loading and the first answer, ONNX Runtime's over ours", loading, least=0.5
    )
    if sys.platform == "linux":
        yield from cold_start(path, rounds)
