"""What `nn.quantize` saves in size, and what it costs in accuracy. Nothing here is timed."""

import gc
import os
import re
import tempfile
import tracemalloc
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks import onnx_files
from benchmarks.quantized import workloads
from benchmarks.report import Figure
from nativenn import datasets, models, nn, onnx, optim

LARGEST_SIZES = {"int8": 30, "int4": 20}  # percent of float32's
# Debian's package dataset-fashion-mnist puts it there.
FASHION_MNIST = os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist")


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
    """Return the bytes of a checkpoint, and those that its model holds after a prediction."""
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


def size_figures(title, model, x):
    plain = sizes(model, x)
    for format, most in LARGEST_SIZES.items():
        found = sizes(nn.quantize(model, format), x)
        for place, size, plain_size in zip(("on disk", "in memory"), found, plain, strict=True):
            name = f"{title} in {format}: size {place}, in percent of float32's"
            yield Figure(name, 100 * size / plain_size, most=most)


def cosine_figures():
    model = onnx.load(onnx_files.minilm())
    for format in LARGEST_SIZES:
        lost = 1000 * (1 - cosines(model, nn.quantize(model, format)))
        name = f"MiniLM in {format}: 1 less the {{}} cosine to float32, in thousandths"
        yield Figure(name.format("mean"), lost.mean())
        yield Figure(name.format("lowest"), lost.max(), most=2 if format == "int8" else None)


def trained_convnet(data):
    """Return `convnet` after one epoch. It is trained once, and kept."""
    path = onnx_files.FOLDER / "convnet.safetensors"
    if not path.exists():
        model = models.convnet(10, input_shape=(1, 28, 28))
        trainer = nn.Trainer(model, nn.CrossEntropyLoss(), optim.Adam())
        trainer.fit(data.x_train, data.y_train, batch_size=64)
        path.parent.mkdir(parents=True, exist_ok=True)
        model.save(path)
    return nn.load(path)


def convnet_figures():
    data = datasets.load(FASHION_MNIST)

    def accuracy(model):
        return 100 * np.mean(model.predict(data.x_test).argmax(1) == data.y_test)

    model = trained_convnet(data)
    plain = accuracy(model)
    yield Figure("convnet on Fashion-MNIST: accuracy in float32, in percent", plain)
    for format in LARGEST_SIZES:
        lost = plain - accuracy(nn.quantize(model, format))
        yield Figure(f"convnet on Fashion-MNIST in {format}: points lost", lost, most=0.3)


def figures(rounds):
    for title, model, batches in workloads():
        yield from size_figures(title, model, next(iter(batches.values())))
    yield from cosine_figures()
    if os.path.isdir(FASHION_MNIST):
        yield from convnet_figures()
    else:
        print(f"There is no Fashion-MNIST in {FASHION_MNIST}; set FASHION_MNIST to its folder.")
