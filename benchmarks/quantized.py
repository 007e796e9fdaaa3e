"""What `nn.quantize` gains in speed and size over float32, and what it costs in accuracy.

``python -m benchmarks.quantized CHECKPOINT DATA`` gives an image classifier's accuracies instead.
"""

import gc
import os
import re
import sys
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks import onnx_files as files
from benchmarks.onnx_models import tokens
from benchmarks.race import paired_ratio
from benchmarks.report import Figure
from nativenn import datasets, get_backend, nn, onnx
from nativenn.bench import measure

FORMATS = ("int8", "int4", "bfloat16", "float16")
LARGEST_SIZES = {"int8": 0.3, "int4": 0.2}


def sentences(count=128):
    """Return sentences of Python's language reference, which every Python carries."""
    text = " ".join(" ".join(topics.values()).split())
    found = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z ,'()-]{40,250}\.", text)))
    return found[:: len(found) // count][:count]


def sentence_vectors(model, texts):
    """Return MiniLM's vectors: the mean over each sentence's tokens, of length 1."""
    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # tokenizers 1.0 and later
        tokenizer = tokenizer.compile()
    encoded = tokenizer.encode_batch(texts)
    ids, mask = np.array([e.ids for e in encoded]), np.array([e.attention_mask for e in encoded])
    longest = mask.sum(1).max()  # This tokenizer pads each text to 128 tokens.
    ids, mask = ids[:, :longest], mask[:, :longest]
    feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    sums = (model.predict(feed, batch_size=16) * mask[..., None]).sum(1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def cosines(model, quantized):
    texts = sentences()
    return (sentence_vectors(model, texts) * sentence_vectors(quantized, texts)).sum(1)


def sizes(model, x):
    """Return the bytes of a checkpoint, and those of its tensors once it has loaded and run."""
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder, "model.safetensors"))
        tracemalloc.start()
        twin = nn.load(path)
        twin.predict(x)
        # The arena holds activations, which are float32 in both.
        twin._idle.clear()
        gc.collect()
        in_memory, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return os.path.getsize(path), in_memory


def figures(rounds):
    rng = np.random.default_rng(0)
    image = rng.random(files.IMAGE, np.float32)
    least = 2.2 if "vnni" in str(get_backend("native").info()).lower() else 1.3
    for title, path, inputs in [
        ("MiniLM", files.minilm(), {" at (1, 32)": [32], " at (8, 128)": [128] * 8}),
        ("DINOv2", files.dinov2(), {"": None}),
        ("ResNet-50", files.resnet50(), {"": None}),
    ]:
        model = onnx.load(path)
        built = {format: nn.quantize(model, format) for format in FORMATS[:3]}
        batches = {
            key: tokens(rng, lengths) if lengths else image for key, lengths in inputs.items()
        }
        for key, x in batches.items():
            sides = {name: partial(m.predict, x) for name, m in {"float32": model, **built}.items()}
            timings = measure(sides, rounds=rounds)
            for format in built:
                ratio = paired_ratio(timings["float32"], timings[format])
                target = least if format == "int8" else None
                yield Figure(f"{title}{key} in {format}, over float32", ratio, target)
        x = next(iter(batches.values()))
        plain = sizes(model, x)
        for format, most in LARGEST_SIZES.items():
            pairs = zip(("on disk", "in memory"), sizes(built[format], x), plain, strict=True)
            for place, size, plain_size in pairs:
                yield Figure(f"{title} in {format}: size {place}", size / plain_size, most=most)
        if title == "MiniLM":
            for format in LARGEST_SIZES:
                lost = 1000 * (1 - cosines(model, built[format]).min())
                name = f"MiniLM in {format}: 1 less the lowest cosine to float32, in thousandths"
                yield Figure(name, lost, most=2 if format == "int8" else None)


def print_accuracies(checkpoint, data):
    model, dataset = nn.load(checkpoint), datasets.load(data)
    x, y = dataset.x_test, dataset.y_test
    for format in ("float32", *FORMATS):
        twin = model if format == "float32" else nn.quantize(model, format)
        print(f"{format}: {np.mean(twin.predict(x).argmax(1) == y):.2%}")


if __name__ == "__main__":
    print_accuracies(*sys.argv[1:])
