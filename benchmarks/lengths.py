"""ONNX files on streams of shapes that they have not seen, beside ONNX Runtime."""

import statistics
import sys
import time

import numpy as np

from benchmarks import onnx_files as files
from benchmarks.onnx_models import tokens
from benchmarks.peers import ONNX, runtime
from benchmarks.process import python
from benchmarks.race import assert_agree
from benchmarks.report import Figure
from nativenn.onnx import InferenceSession

SEEN = 12
"""How many other shapes come before those that are timed."""
PER_ROUND = 12
# An idle runtime's threads spin for a while, on the cores that the other one is about to use.
_SETTLING_SECONDS = 0.3

_MEMORY = """
import numpy as np
from nativenn.onnx import InferenceSession
session = InferenceSession({path!r})
shapes = [(1, 3, height, width) for height in range(16, 66) for width in range(16, 116)]
if {alone}:
    shapes = shapes[-1:]
for i in np.random.default_rng(0).permutation(len(shapes)):
    session.run(None, {{"x": np.ones(shapes[i], "f4")}})
print(*[line.split()[1] for line in open("/proc/self/status") if "VmRSS" in line])
"""


def sentences(rng, count):
    """Batches of 1 to 3 sentences of 5 to 112 tokens, no two of one shape."""
    feeds = {}
    while len(feeds) < count:
        feed = tokens(rng, rng.integers(5, 113, rng.integers(1, 4)))
        feeds.setdefault(feed["input_ids"].shape, feed)
    return list(feeds.values())


def lines_of_text(rng, count):
    widths = rng.choice(np.arange(64, 640), count, replace=False)
    return [{"x": rng.uniform(-1, 1, (1, 3, 48, width)).astype("f4")} for width in widths]


def decoding(session, rng, count):
    """Yield a prompt and then single tokens, with the keys and values from ``session``."""
    names = [port.name for port in session.get_inputs()[3:]]
    past, length = [np.zeros((1, 3, 0, 64), "f4")] * len(names), 0
    for new in (32, *[1] * (count - 1)):
        feed = dict(zip(names, past, strict=True))
        feed["input_ids"] = rng.integers(1000, 40000, (1, new))
        feed["position_ids"] = np.arange(length, length + new)[None]
        length += new
        feed["attention_mask"] = np.ones((1, length), np.int64)
        yield feed
        _, *past = session.run(None, feed)


def seconds_for_each(session, feeds):
    time.sleep(_SETTLING_SECONDS)
    times = []
    for feed in feeds:
        start = time.perf_counter()
        session.run(None, feed)
        times.append(time.perf_counter() - start)
    return np.array(times)


def stream(name, path, feeds, least):
    """Time each shape when it is new to both runtimes, and then when it is known to ours."""
    # Other sessions are checked, so that the shapes stay new to those that are timed.
    checked, reference = InferenceSession(path), runtime(path)
    for feed in feeds:
        for pair in zip(checked.run(None, feed), reference.run(None, feed), strict=True):
            assert_agree(name, *pair)
    del checked, reference

    ours, theirs = InferenceSession(path), runtime(path)
    for session in (ours, theirs):
        seconds_for_each(session, feeds[:SEEN])
    turns = [feeds[start : start + PER_ROUND] for start in range(SEEN, len(feeds), PER_ROUND)]
    times = np.array(
        [[seconds_for_each(side, turn) for side in (theirs, ours, ours)] for turn in turns]
    )
    peer, new, known = times.transpose(1, 0, 2)
    # A round's whole time counts, with any trace that a shape in it causes.
    ratio = statistics.median(peer.sum(1) / new.sum(1))
    yield Figure(f"{name} ({1000 * new.mean():.1f} ms): {ONNX}'s time over ours", ratio, least)
    extra, slowdown = np.median(new - known), np.median(new / known)
    most = max(1.1, round(1 + 0.0005 / np.median(known), 2))
    title = f"{name}: a new shape's time over a known one's ({1000 * extra:.2f} ms more)"
    yield Figure(title, slowdown, most=most)


def memory():
    path = str(files.mobilenet_v2_of_any_size())
    many, one = (
        float(python(_MEMORY.format(path=path, alone=alone))) / 1024 for alone in (False, True)
    )
    title = f"Memory after 5,000 shapes, over the largest alone ({many:.0f} and {one:.0f} MB)"
    return Figure(title, many / one, most=1.2)


def figures(rounds):
    rng, count = np.random.default_rng(0), SEEN + PER_ROUND * min(rounds, 20)
    yield from stream("MiniLM on 1 to 3 sentences", files.minilm(), sentences(rng, count), 1.1)
    lines = lines_of_text(rng, count)
    yield from stream("PP-OCR's recogniser on lines of text", files.text_recogniser(), lines, 1.15)
    steps = list(decoding(runtime(files.smollm2()), rng, count))
    yield from stream("SmolLM2-135M, a token at a time", files.smollm2(), steps, 1.05)
    if sys.platform == "linux":
        yield memory()
