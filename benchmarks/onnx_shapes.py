"""What it costs a new process to open MiniLM's ONNX file, and to run it at many lengths."""

import statistics
import sys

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
start = time.perf_counter()
"""
_OURS = "from nativenn.onnx import InferenceSession; session = InferenceSession({!r})\n"
_THEIRS = """
import onnxruntime as ort
options = ort.SessionOptions()
options.intra_op_num_threads = int(os.environ["OMP_NUM_THREADS"])
session = ort.InferenceSession({!r}, options)
"""
_FIRST_ANSWER = "timed(32); print(time.perf_counter() - start)"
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
    times = [
        [float(python(side + _FIRST_ANSWER)) for side in (ours, theirs)] for _ in range(rounds)
    ]
    ratio = statistics.median(a / b for a, b in times)
    yield Figure("MiniLM: import, load and first answer, over ONNX Runtime's", ratio, most=2)
    if sys.platform == "linux":
        extra, growth = map(float, python(ours + _LENGTHS).split())
        yield Figure("MiniLM: milliseconds more for the first call at a length", extra, most=30)
        yield Figure("MiniLM: memory after 200 lengths, over that after one", growth, most=1.2)
