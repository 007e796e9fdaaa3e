"""What `nn.quantize` gains in speed over float32."""

from functools import partial

import numpy as np

from benchmarks import onnx_files
from benchmarks.onnx_models import tokens
from benchmarks.quantized_files import crops, has_vnni
from benchmarks.race import paired_ratio
from benchmarks.report import Figure
from nativenn import nn, onnx
from nativenn.bench import measure

# A result that is further than this from float32's, over the norm of that, is wrong.
MOST_ERRORS = {"int8": 0.15, "int4": 0.7, "bfloat16": 0.05}


def workloads():
    """Yield each model's name, the model, and its batches by what their rows are called."""
    rng, image = np.random.default_rng(0), crops(1, seed=1)[0]["x"]
    texts = {" at (1, 32)": tokens(rng, [32]), " at (8, 128)": tokens(rng, [128] * 8)}
    yield "MiniLM", onnx.load(onnx_files.minilm()), texts
    yield "DINOv2", onnx.load(onnx_files.dinov2()), {"": image}
    yield "ResNet-50", onnx.load(onnx_files.resnet50()), {"": image}


def figures(rounds):
    least = 2.2 if has_vnni() else 1.3
    for title, model, batches in workloads():
        built = {format: nn.quantize(model, format) for format in MOST_ERRORS}
        for key, x in batches.items():
            exact = model.predict(x)
            for format, quantized in built.items():
                error = np.linalg.norm(quantized.predict(x) - exact) / np.linalg.norm(exact)
                assert error <= MOST_ERRORS[format], f"{title} in {format} errs by {error:.3f}"
            sides = {name: partial(m.predict, x) for name, m in {"float32": model, **built}.items()}
            timings = measure(sides, rounds=rounds)
            for format in built:
                ratio = paired_ratio(timings["float32"], timings[format])
                target = least if format == "int8" else None
                yield Figure(f"{title}{key} in {format}, over float32", ratio, target)
