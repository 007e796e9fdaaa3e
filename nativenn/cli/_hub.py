"""The weights that ``--pretrained`` names: a file, a folder, or a model on the Hugging Face Hub."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from nativenn._files import expanded
from nativenn.cli._model_file import model_files

_WEIGHTS = "model.safetensors"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = (".safetensors", ".onnx", ".pt", ".pth", ".bin")


class LocalWeights(NamedTuple):
    """The file to read, and all the files that belong to it."""

    path: str
    files: list[str]


def find_weights(given: str) -> LocalWeights:
    """Return the weights on this machine. A hub's model is downloaded unless it is cached."""
    path = expanded(given)
    if os.path.isdir(path):
        path = os.path.join(path, _WEIGHTS)
    elif _is_hub_name(given):
        path = _download(given)
        cache = Path(path).parents[2]  # The file is snapshots/COMMIT/NAME in the model's cache.
        return LocalWeights(path, [path, *map(str, cache.rglob("*"))])
    return LocalWeights(path, model_files(path))


def _is_hub_name(given: str) -> bool:
    if os.path.lexists(given) or given.lower().endswith(_FILE_SUFFIXES):
        return False
    return _HUB_NAME.fullmatch(given) is not None


def _download(name: str) -> str:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise ValueError(
            f"--pretrained: there is no file {name}, and a model from the Hugging Face Hub needs "
            f"huggingface_hub, the 'hub' extra: pip install 'nativenn[hub]' ({error})"
        ) from error
    try:
        return str(hf_hub_download(name, _WEIGHTS))
    except Exception as error:  # The client raises its HTTP library's errors as well as its own.
        raise ValueError(
            f"--pretrained: there is no file {name}, and the Hugging Face Hub gave no {_WEIGHTS} "
            f"for that name: {error}"
        ) from error
