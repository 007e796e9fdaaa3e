"""Quantised ONNX files, beside ONNX Runtime on the same files: their speed, and their accuracy."""

import logging
import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from sklearn.datasets import load_sample_images

from benchmarks import onnx_files
from benchmarks.onnx_models import tokens
from benchmarks.peers import ONNX, runtime
from benchmarks.race import paired_ratio
from benchmarks.report import Figure
from nativenn.bench import measure
from nativenn.onnx import InferenceSession

MOST_DISTANCE = 1.2


def has_vnni():
    flags = Path("/proc/cpuinfo")
    return flags.exists() and "vnni" in flags.read_text()


def crops(count, seed):
    """Return feeds with parts of two photographs, scaled as ImageNet's models take them."""
    rng, photographs, side = np.random.default_rng(seed), load_sample_images().images, 224
    feeds = []
    for i in range(count):
        photograph = photographs[i % 2]
        top, left = (rng.integers(length - side) for length in photograph.shape[:2])
        pixels = photograph[top : top + side, left : left + side].transpose(2, 0, 1)[None]
        feeds.append({"x": np.ascontiguousarray((pixels / 255 - 0.45) / 0.225, np.float32)})
    return feeds


def resnet50_qdq():
    """Return ResNet-50 with uint8 inputs, and int8 weights with a scale for each filter."""
    from onnxruntime import quantization

    class Calibration(quantization.CalibrationDataReader):
        get_next = partial(next, iter(crops(8, seed=0)), None)

    path = onnx_files.resnet50().with_name("qdq.onnx")
    if not path.exists():
        logging.disable(logging.WARNING)
        with tempfile.TemporaryDirectory(dir=path.parent) as room:
            plain, draft = Path(room, "plain.onnx"), Path(room, "qdq.onnx")
            quantization.quant_pre_process(onnx_files.resnet50(), plain, skip_symbolic_shape=True)
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_static(
                plain, draft, Calibration(), per_channel=True, activation_type=unsigned
            )
            shutil.move(draft, path)
        logging.disable(logging.NOTSET)
    return path


def minilm_int8():
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"))


def cases():
    """Yield each workload's name, its file, the float32 one, its feeds, and its target."""
    rng, minilm = np.random.default_rng(0), (minilm_int8(), onnx_files.minilm())
    target = 1.3 if has_vnni() else 1.15
    yield "MiniLM in int8, (1, 32)", *minilm, [tokens(rng, [32]) for _ in range(16)], target
    yield "MiniLM in int8, (8, 128)", *minilm, [tokens(rng, [128] * 8) for _ in range(2)], target
    yield "ResNet-50 as QDQ", resnet50_qdq(), onnx_files.resnet50(), crops(8, seed=1), 1.0


def outputs(session, feeds):
    return np.stack([session.run(None, feed)[0] for feed in feeds])


def figures(rounds):
    for name, path, float32, feeds, target in cases():
        exact = outputs(runtime(float32), feeds)
        sessions = {"ours": InferenceSession(path), ONNX: runtime(path)}
        ours, theirs = (np.linalg.norm(outputs(s, feeds) - exact) for s in sessions.values())
        yield Figure(
            f"{name}: distance from float32, over {ONNX}'s", ours / theirs, most=MOST_DISTANCE
        )
        if not ours <= MOST_DISTANCE * theirs:
            continue  # Only a right answer is timed.
        sides = {side: partial(session.run, None, feeds[0]) for side, session in sessions.items()}
        timings = measure(sides, rounds=rounds)
        yield Figure(
            f"{name}, against {ONNX}", paired_ratio(timings[ONNX], timings["ours"]), target
        )
