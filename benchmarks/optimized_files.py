"""ONNX files after ONNX Runtime's optimisers, beside the plain files that they were made from."""

import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks import onnx_files
from benchmarks.onnx_models import tokens
from benchmarks.peers import runtime
from benchmarks.race import assert_agree, paired_ratio
from benchmarks.report import Figure
from nativenn.bench import measure
from nativenn.onnx import InferenceSession

MOST_TIME = 1.05


def by_the_transformer_optimizer(source, path, kind, heads, width):
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(source), kind, heads, width).save_model_to_file(str(path))


def by_a_session(source, path, *family):
    """The level above this one lays out convolutions for one CPU."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(str(source), options)


OPTIMIZERS = {"transformer optimiser": by_the_transformer_optimizer, "session": by_a_session}


def optimized(name, source, optimize, family):
    path = onnx_files.FOLDER / f"{name}-{optimize.__name__}.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as room:
            optimize(source, Path(room, path.name), *family)
            shutil.move(Path(room, path.name), path)
    return path


def decoder_feed(rng, new, past):
    feed = {
        "input_ids": rng.integers(40000, size=(1, new)),
        "attention_mask": np.ones((1, past + new), np.int64),
        "position_ids": np.arange(past, past + new)[None],
    }
    names = (f"past.{layer}.{kind}" for layer in range(30) for kind in ("key", "value"))
    return feed | {name: rng.standard_normal((1, 3, past, 64), np.float32) for name in names}


def cases():
    """Yield each model's name, its plain file, what the optimiser is told, and its feeds."""
    rng = np.random.default_rng(0)
    ragged = tokens(rng, [128, *rng.integers(16, 128, 7)])
    feeds = {"32 tokens": tokens(rng, [32]), "8 sentences of up to 128": ragged}
    yield "MiniLM", onnx_files.minilm(), ("bert", 12, 384), feeds
    feeds = {"a prompt of 64": decoder_feed(rng, 64, 0), "token 129": decoder_feed(rng, 1, 128)}
    yield "SmolLM2", onnx_files.smollm2(), ("gpt2", 9, 576), feeds


def figures(rounds):
    for name, source, family, feeds in cases():
        plain = InferenceSession(source)
        for how, optimize in OPTIMIZERS.items():
            path = optimized(name, source, optimize, family)
            ours, theirs = InferenceSession(path), runtime(path)
            for what, feed in feeds.items():
                title = f"{name} from the {how}, {what}"
                for pair in zip(ours.run(None, feed), theirs.run(None, feed), strict=True):
                    assert_agree(title, *pair)
                sides = {"ours": ours, "plain": plain}
                calls = {side: partial(s.run, None, feed) for side, s in sides.items()}
                timings = measure(calls, rounds=rounds)
                ratio = paired_ratio(timings["ours"], timings["plain"])
                yield Figure(f"{title}: its time over the plain file's", ratio, most=MOST_TIME)
