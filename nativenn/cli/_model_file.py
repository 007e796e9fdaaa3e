"""Opening a model of any kind for a command, and making up a batch for it."""

import argparse
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nativenn._arguments import Shape
from nativenn._files import expanded
from nativenn._hub import is_hub_name
from nativenn.cli._option_types import non_empty
from nativenn.cli._pixels import USUAL_SIDE

MODELS = ("mlp", "small_cnn", "convnet", "resnet18", "resnet50", "mobilenet_v2")
FORMATS = ("int8", "int4", "bfloat16", "float16")

# The lengths that are given to the axes that a model leaves free.
_PREDICTION_BATCH, _TRAINING_BATCH, _LENGTH = 1, 4, 128


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare ``--model``, and the options that describe its batch."""
    add = parser.add_argument
    add("--model", metavar="FILE", help="use the calls of this checkpoint, ONNX file or text model")
    add(
        "--shape",
        action="append",
        default=[],
        metavar="[NAME=]N,...",
        help="the shape of the model's batch, or of one input in it; may be repeated",
    )
    add("--input", metavar="FILE", help="an .npy or .npz with the values of some or all inputs")


def add_text_model(parser: argparse.ArgumentParser) -> None:
    """Declare the model of a command for text, and how it is run."""
    add = parser.add_argument
    add("model", type=non_empty, help="a name on the Hugging Face Hub, a folder, or a checkpoint")
    add(
        "--weights",
        choices=FORMATS,
        metavar="FORMAT",
        help=f"{', '.join(FORMATS)} (default: as they are stored)",
    )
    add("--backend", default="native", metavar="NAME", help="(default: native)")


def refuse_without_model(args: argparse.Namespace, *others: str) -> None:
    """Refuse the options that mean nothing without ``--model``."""
    for name in ("shape", "input", *others):
        if vars(args)[name] and args.model is None:
            raise ValueError(f"--{name} needs --model")


def is_onnx(path: str) -> bool:
    """Tell the two kinds of file apart."""
    return path.lower().endswith(".onnx")


def is_published(path: str) -> bool:
    """Say whether a model is given as a folder, or as ``OWNER/NAME`` on the Hugging Face Hub."""
    return os.path.isdir(expanded(path)) or ("/" in path and is_hub_name(path))


def model_files(path: str | None) -> list[str]:
    """Return a model's file, and those that it keeps its weights in."""
    if path is None:
        return []
    if os.path.isdir(expanded(path)):
        patterns = "*.safetensors", "*.json", "*.jinja", "*/config.json"
        return [str(file) for pattern in patterns for file in Path(expanded(path)).glob(pattern)]
    if not is_onnx(path):
        return [path]
    from nativenn.onnx._loading import referenced_files

    return [path, *referenced_files(path)]


def open_model(path: str, backend: Any) -> Any:
    """Return the model in a file of either kind, or a published text model."""
    from nativenn import models, nn, onnx

    if is_published(path):
        return models.from_pretrained(path, backend)
    return (onnx.load if is_onnx(path) else nn.load)(path, backend=backend)


def example(args: argparse.Namespace, seed: int, model: Any, training: bool) -> Any:
    """Return a batch: what the options give, and else normal draws, or ones for integers."""
    from nativenn.datasets._npz import read_arrays

    inputs, rng = model._inputs, np.random.default_rng(seed)
    given = {} if args.input is None else read_arrays(args.input)
    shapes = dict(map(_parse_shape, args.shape))
    if inputs.names:
        _check_names(inputs.names, given, shapes)
    elif len(given) > 1:
        raise ValueError(f"{args.input} has {len(given)} arrays, but the model takes one")
    else:  # Any name stands for a model's only input.
        given = dict(zip([""], given.values(), strict=False))
        shapes = dict(zip([""], shapes.values(), strict=False))

    known = [array.shape for array in given.values() if array.ndim] + list(shapes.values())
    if inputs.batched and known and known[0]:
        count = known[0][0]
    else:
        count = inputs.batch * (_TRAINING_BATCH if training else _PREDICTION_BATCH)
    batch = []
    for name, declared, dtype in zip(
        inputs.names or [""], inputs.shapes, inputs.dtypes, strict=True
    ):
        if name in given:
            batch.append(given[name])
            continue
        if inputs.batched and declared is not None:
            declared = (None, *declared)
        shape = _choose_shape(name, declared, shapes, count)
        batch.append(np.ones(shape, dtype) if dtype else rng.normal(size=shape))
    return inputs.named(batch)


def _check_names(names: Sequence[str], given: dict[str, Any], shapes: dict[str, Shape]) -> None:
    if unknown := (given.keys() | shapes.keys()) - {"", *names}:
        raise ValueError(f"there is no input {min(unknown)!r}, only {', '.join(names)}")
    if "" in given:
        raise ValueError(f"the model takes {', '.join(names)}; name them in an .npz file")


def _choose_shape(
    name: str, declared: tuple[int | None, ...] | None, shapes: dict[str, Shape], count: int
) -> Shape:
    """Return the shape that ``--shape`` gives an input, or else fill in its declared one."""
    if name in shapes:
        return shapes[name]
    if "" in shapes and (declared is None or len(declared) == len(shapes[""])):
        return shapes[""]
    if declared is None:
        raise ValueError(f"the shape of {name or 'the input'} is not declared; give --shape")
    # The first free axis counts the samples.
    other = USUAL_SIDE if len(declared) == 4 else _LENGTH
    free = itertools.chain([count], itertools.repeat(other))
    return tuple(next(free) if length is None else length for length in declared)


def _parse_shape(text: str) -> tuple[str, Shape]:
    name, _, lengths = text.rpartition("=")
    parts = lengths.strip("()[] ").lower().replace("x", " ").replace(",", " ").split()
    if not all(part.isdecimal() and int(part) for part in parts):
        raise ValueError(f"--shape is {text!r}, but must be like 8,3,224,224 or input_ids=1,32")
    return name.strip(), tuple(map(int, parts))
