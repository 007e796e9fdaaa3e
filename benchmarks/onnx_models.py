"""Whole ONNX files, beside ONNX Runtime and OpenVINO."""

import statistics
from functools import partial

import numpy as np

from benchmarks import onnx_files as files
from benchmarks.networks import alike, pair
from benchmarks.peers import ONNX, OPENVINO, openvino, runtime
from benchmarks.race import Workload, assert_agree
from benchmarks.report import Figure
from nativenn.onnx import InferenceSession

BUILT_IN = "`models.resnet18()`"


def tokens(rng, lengths):
    """A batch of sentences, padded to the longest."""
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    ids = rng.integers(1000, 30000, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def cases():
    """Yield the name of each workload, its file and its inputs."""
    rng = np.random.default_rng(0)
    image = {"x": rng.random(files.IMAGE, np.float32)}
    yield "ResNet-18", files.resnet18(), image
    yield "ResNet-50", files.resnet50(), image
    yield "MobileNetV2", files.mobilenet_v2(), image
    yield "DINOv2", files.dinov2(), image
    yield "DistilGPT2, 64 tokens", files.distilgpt2(), {"x": rng.integers(50000, size=(1, 64))}
    yield "MiniLM, 32 tokens", files.minilm(), tokens(rng, [32])
    ragged = tokens(rng, [128, *rng.integers(16, 128, 7)])
    yield "MiniLM, 8 sentences of up to 128", files.minilm(), ragged
    yield "Magika", files.magika(), {"bytes": rng.integers(257, size=(1, 2048), dtype=np.int32)}
    sound, state = (rng.standard_normal(shape, np.float32) / 9 for shape in [(1, 576), (2, 1, 128)])
    yield "Silero VAD", files.silero_vad(), {"input": sound, "state": state, "sr": np.array(16000)}


def race(name, path, feed):
    ours = partial(InferenceSession(path).run, None, feed)
    peers = {ONNX: partial(runtime(path).run, None, feed), OPENVINO: openvino(path, feed)}

    def verify():
        for peer, run in peers.items():
            for pair_of_outputs in zip(ours(), run(), strict=True):
                assert_agree(f"{name} beside {peer}", *pair_of_outputs)

    return Workload(name, ours, peers, verify=verify)


def workloads():
    for case in cases():
        yield race(*case)


def beside_the_built_in():
    name, path, feed = next(cases())
    session, model = InferenceSession(path), alike(*pair("resnet18"))[0]
    built_in = {BUILT_IN: partial(model.predict, feed["x"])}
    yield Workload(f"{name}, imported", lambda: session.run(None, feed)[0], built_in)


def targets(title, rows):
    for peer, mean, lowest in (ONNX, 1.2, 0.9), (OPENVINO, 1.05, None):
        ratios, name = [row.ratio(peer) for row in rows], f"{title} against {peer}"
        yield Figure(f"{name}: geometric mean", statistics.geometric_mean(ratios), least=mean)
        yield Figure(f"{name}: lowest", min(ratios), least=lowest)
    for row in rows:
        if row.name.startswith(("MiniLM", "DINOv2")):
            yield Figure(f"{row.name}, against {ONNX}", row.ratio(ONNX), least=1.15)
