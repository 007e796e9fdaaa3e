"""What it costs a new process to open MiniLM's ONNX file, and to run it at many lengths."""

import sys

import numpy as np

from benchmarks.process import python
from benchmarks.report import Figure

_START = """
import os, time
import numpy as np
def timed(length):
    names = "input_ids", "attention_mask", "token_type_ids"
    feed = dict.fromkeys(names, np.ones((1, length), "i8"))
    start = time.perf_counter()
    session.run(None, feed)
    return time.perf_counter() - start
launch = time.perf_counter()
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
_FIRST_ANSWER = "timed(32); end = time.perf_counter(); print(end - start, end - launch)"
_LENGTHS = """
resident = lambda: int(open("/proc/self/statm").read().split()[1])
timed(32)
before = resident()
extras = [timed(length) - timed(length) for length in range(1, 202) if length != 32]
print(1000 * np.median(extras), resident() / before)
"""


def figures(rounds):
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ours, theirs = (_START + side.format(path) for side in (_OURS, _THEIRS))
    times = np.array(
        [[python(side + _FIRST_ANSWER).split() for side in (ours, theirs)] for _ in range(rounds)],
        float,
    )
    loading, importing = np.median(times[:, 0] / times[:, 1], axis=0)
    yield Figure("MiniLM: loading and the first answer, over ONNX Runtime's", loading, most=2)
    yield Figure("MiniLM: the same with each side's import", importing)
    if sys.platform == "linux":
        extra, growth = map(float, python(ours + _LENGTHS).split())
        yield Figure("MiniLM: milliseconds more for the first call at a length", extra, most=30)
        yield Figure("MiniLM: memory after 200 lengths, over that after one", growth, most=1.2)
