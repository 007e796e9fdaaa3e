"""The weights that ``--pretrained`` names: a file, a folder, or a model on the Hugging Face Hub."""

import os
from pathlib import Path
from typing import NamedTuple

from nativenn._files import expanded
from nativenn._hub import download, is_hub_name
from nativenn.cli._model_file import model_files

_WEIGHTS = "model.safetensors"


class LocalWeights(NamedTuple):
    """The file to read, and all the files that belong to it."""

    path: str
    files: list[str]


def find_weights(given: str) -> LocalWeights:
    """Return the weights on this machine. A hub's model is downloaded unless it is cached."""
    path = expanded(given)
    if os.path.isdir(path):
        path = os.path.join(path, _WEIGHTS)
    elif "/" in given and is_hub_name(given):
        path = download("--pretrained", given, _WEIGHTS)
        cache = Path(path).parents[2]  # The file is snapshots/COMMIT/NAME in the model's cache.
        return LocalWeights(path, [path, *map(str, cache.rglob("*"))])
    return LocalWeights(path, model_files(path))
