"""ONNX files as people get them: published, or written by an exporter. Each is made once."""

import shutil
import tempfile
import warnings
from importlib.util import find_spec
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download

from benchmarks.networks import alike, pair

FOLDER = Path(__file__).parents[1] / "build/onnx"
IMAGE = (1, 3, 224, 224)


class _FirstOutput(torch.nn.Module):
    """A model of the package `transformers`, as a function of one tensor."""

    def __init__(self, kind, name, **options):
        import transformers

        super().__init__()
        self.model = getattr(transformers, kind).from_pretrained(name, **options)

    def forward(self, x):
        return self.model(x)[0]


def _exported(name, make, example, dynamo):
    folder = FOLDER / name
    if not folder.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as room, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            (draft := Path(room, name)).mkdir()
            options = {"input_names": ["x"], "dynamo": dynamo, "verbose": False}
            torch.onnx.export(make().eval(), (example,), draft / "model.onnx", **options)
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


def dinov2():
    def make():
        return _FirstOutput("AutoModel", "facebook/dinov2-small")

    return _exported("dinov2", make, torch.ones(IMAGE), True)


def distilgpt2():
    def make():
        return _FirstOutput("AutoModelForCausalLM", "distilbert/distilgpt2", use_cache=False)

    return _exported("distilgpt2", make, torch.arange(64)[None], True)


def minilm():
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def magika():
    return _in_package("magika", "models/standard_v3_3/model.onnx")


def silero_vad():
    return _in_package("silero_vad", "data/silero_vad.onnx")
