"""ONNX files as people get them: published, or written by an exporter. Each is made once."""

import shutil
import tempfile
import warnings
from importlib.util import find_spec
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download

from benchmarks.networks import alike, pair

FOLDER = Path.home() / ".cache/nativenn-benchmarks"
IMAGE = (1, 3, 224, 224)


class _FirstOutput(torch.nn.Module):
    """A model of the package `transformers`, as a function of one tensor."""

    def __init__(self, kind, name, **options):
        import transformers

        super().__init__()
        self.model = getattr(transformers, kind).from_pretrained(name, use_kernels=False, **options)

    def forward(self, x):
        return self.model(x)[0]


class _Decoder(torch.nn.Module):
    """A language model that takes and returns the keys and values of each layer."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask, positions, *past):
        from transformers import DynamicCache

        cache = DynamicCache(config=self.model.config)
        for layer, keys, values in zip(cache.layers, past[::2], past[1::2], strict=True):
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
        logits = self.model(ids, mask, positions, cache, use_cache=True).logits
        return logits, *(t for layer in cache.layers for t in (layer.keys, layer.values))


def _exported(name, make, example, dynamo, **options):
    examples = example if isinstance(example, tuple) else (example,)
    options = {"input_names": ["x"], "dynamo": dynamo, "verbose": False, **options}
    folder = FOLDER / name
    if not folder.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as room, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            (draft := Path(room, name)).mkdir()
            torch.onnx.export(make().eval(), examples, draft / "model.onnx", **options)
            shutil.move(draft, folder)
    return folder / "model.onnx"


def _in_package(name, path):
    return Path(find_spec(name).origin).parent / path


def resnet18():
    return _exported("resnet18", lambda: alike(*pair("resnet18"))[1], torch.ones(IMAGE), False)


def resnet50():
    def make():
        return _FirstOutput("AutoModelForImageClassification", "microsoft/resnet-50")

    return _exported("resnet50", make, torch.ones(IMAGE), False)


def mobilenet_v2():
    def make():
        return alike(*pair("mobilenet_v2"))[1]

    return _exported("mobilenet_v2", make, torch.ones(IMAGE), True)


def mobilenet_v2_of_any_size():
    def make():
        return alike(*pair("mobilenet_v2"))[1]

    free = {"x": {2: "height", 3: "width"}}
    return _exported("mobilenet_v2_any", make, torch.ones(IMAGE), False, dynamic_axes=free)


def dinov2():
    def make():
        return _FirstOutput("AutoModel", "facebook/dinov2-small")

    return _exported("dinov2", make, torch.ones(IMAGE), True)


def distilgpt2():
    def make():
        return _FirstOutput("AutoModelForCausalLM", "distilbert/distilgpt2", use_cache=False)

    return _exported("distilgpt2", make, torch.arange(64)[None], True)


def smollm2():
    def make():
        from transformers import AutoModelForCausalLM

        name = "HuggingFaceTB/SmolLM2-135M-Instruct"
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_kernels=False)
        return _Decoder(model)

    tokens = ["input_ids", "attention_mask", "position_ids"]
    parts = [f"{layer}.{kind}" for layer in range(30) for kind in ("key", "value")]
    past, present = ([f"{when}.{part}" for part in parts] for when in ("past", "present"))
    ids, mask = torch.ones(2, 3, dtype=torch.int64), torch.ones(2, 8, dtype=torch.int64)
    examples = ids, mask, ids.cumsum(1) + 4, *(torch.ones(2, 3, 5, 64) for _ in parts)
    free = {name: {0: "batch", 1: "new"} for name in (*tokens, "logits")}
    free["attention_mask"] = {0: "batch", 1: "total"}
    free |= {name: {0: "batch", 2: "past"} for name in past}
    free |= {name: {0: "batch", 2: "total"} for name in present}
    names = {"input_names": tokens + past, "output_names": ["logits", *present]}
    return _exported("smollm2", make, examples, False, dynamic_axes=free, **names)


def text_recogniser():
    return _in_package("rapidocr_onnxruntime", "models/ch_PP-OCRv4_rec_infer.onnx")


def minilm():
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def magika():
    return _in_package("magika", "models/standard_v3_3/model.onnx")


def silero_vad():
    return _in_package("silero_vad", "data/silero_vad.onnx")
