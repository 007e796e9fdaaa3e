"""Opening a checkpoint or an ONNX file for a command, and making up a batch for it."""

import argparse
from typing import Any

import numpy as np

from nativenn._arguments import Shape
from nativenn.cli._pixels import USUAL_SIDE

MODELS = ("mlp", "small_cnn", "convnet", "resnet18", "resnet50", "mobilenet_v2")
METADATA_KEY = "nativenn train"
"""Under which that command keeps its settings in a checkpoint."""

# What an axis that the model leaves free is given.
_PREDICTION_BATCH, _TRAINING_BATCH, _LENGTH = 1, 4, 128


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare ``--model``, and the options that describe its batch."""
    add = parser.add_argument
    add("--model", metavar="FILE", help="use the calls of this checkpoint or ONNX file")
    add(
        "--shape",
        action="append",
        default=[],
        metavar="[NAME=]N,...",
        help="the shape of the model's batch, or of one input in it; may be repeated",
    )
    add("--input", metavar="FILE", help="an .npy or .npz with the values of some or all inputs")


def refuse_without_model(args: argparse.Namespace, *others: str) -> None:
    """Refuse the options that mean nothing without ``--model``."""
    for name in ("shape", "input", *others):
        if vars(args)[name] and args.model is None:
            raise ValueError(f"--{name} needs --model")


def is_onnx(path: str) -> bool:
    """Tell the two kinds of file apart."""
    return path.lower().endswith(".onnx")


def metadata_of(path: str) -> dict[str, Any]:
    """Return a checkpoint's metadata. Other files have none."""
    from nativenn.nn._checkpoint import container, file

    if is_onnx(path):
        return {}
    with container.opened(path) as found:
        return file.Checkpoint(found).section("metadata") if file.KEY in found.metadata else {}


def open_model(path: str, backend: Any) -> Any:
    """Return the model in a file of either kind."""
    from nativenn import nn, onnx

    return (onnx.load if is_onnx(path) else nn.load)(path, backend=backend)


def example(args: argparse.Namespace, seed: int, model: Any, training: bool) -> Any:
    """Return a batch: what the options give, and else normal draws, or ones for integers."""
    from nativenn.datasets._npz import read_arrays

    inputs, rng = model._inputs, np.random.default_rng(seed)
    given = {} if args.input is None else read_arrays(args.input)
    shapes = dict(map(_shape, args.shape))
    if unknown := (given.keys() | shapes.keys()) - {"", *inputs.names} if inputs.names else ():
        raise ValueError(f"there is no input {min(unknown)!r}, only {', '.join(inputs.names)}")
    if not inputs.names:  # Whatever names an only input stands for it.
        if len(given) > 1:
            raise ValueError(f"{args.input} has {len(given)} arrays, but the model takes one")
        given = dict(zip([""], given.values(), strict=False))
        shapes = dict(zip([""], shapes.values(), strict=False))
    elif "" in given:
        raise ValueError(f"the model takes {', '.join(inputs.names)}; name them in an .npz file")
    sizes = [shape[0] for shape in (*(a.shape for a in given.values()), *shapes.values()) if shape]
    count = inputs.batch * (_TRAINING_BATCH if training else _PREDICTION_BATCH)
    count = sizes[0] if sizes and inputs.batched else count
    batch = []
    for name, own, dtype in zip(inputs.names or [""], inputs.shapes, inputs.dtypes, strict=True):
        own = (None, *own) if inputs.batched and own is not None else own
        shape = shapes.get(name)
        if shape is None and "" in shapes and (own is None or len(own) == len(shapes[""])):
            shape = shapes[""]
        if name in given:
            batch.append(given[name])
        elif shape is None and own is None:
            raise ValueError(f"the shape of {name or 'the input'} is not declared; give --shape")
        else:
            shape = _filled(own, count) if shape is None else shape
            batch.append(np.ones(shape, dtype) if dtype else rng.normal(size=shape))
    return inputs.named(batch)


def _filled(shape: tuple[int | None, ...], count: int) -> Shape:
    """The first free axis counts the samples."""
    free = iter([count] + [USUAL_SIDE if len(shape) == 4 else _LENGTH] * len(shape))
    return tuple(next(free) if length is None else length for length in shape)


def _shape(text: str) -> tuple[str, Shape]:
    name, _, lengths = text.rpartition("=")
    parts = lengths.strip("()[] ").lower().replace("x", " ").replace(",", " ").split()
    if not all(part.isdecimal() and int(part) for part in parts):
        raise ValueError(f"--shape is {text!r}, but must be like 8,3,224,224 or input_ids=1,32")
    return name.strip(), tuple(map(int, parts))
