"""Turning a checkpoint back into a model."""

from collections.abc import Iterable
from typing import Any

from numpy.typing import DTypeLike

from nativenn._arguments import choice, flag, integer, storage_type
from nativenn._dispatch.registry import get_backend
from nativenn._files import Path
from nativenn.nn._checkpoint.file import Checkpoint, read
from nativenn.nn._checkpoint.settings import LayerDecoder, custom_classes
from nativenn.nn._layers.base import Part
from nativenn.nn._model.inputs import Inputs
from nativenn.nn._model.model import Model


def load(
    path: Path,
    *,
    backend: Any = "native",
    dtype: DTypeLike | None = None,
    custom: Iterable[type[Part]] = (),
    winograd: bool | None = None,
) -> Model:
    """Return the model in a file that `Model.save` or `Trainer.save` wrote.

    ``custom`` lists the classes of its custom layers and modules: nothing that a file names is
    imported or run. ``dtype`` converts the parameters, and float64 widens quantized ones.
    ``winograd`` replaces the saved setting. A damaged file raises `ValueError`.
    """
    backend, classes = get_backend(backend), custom_classes(custom)
    dtype = None if dtype is None else storage_type("load", dtype)
    winograd = None if winograd is None else flag("load", "winograd", winograd)
    with read(path) as file:
        return read_model(file, backend, classes, dtype, winograd)


def read_model(
    file: Checkpoint,
    backend: Any,
    classes: dict[str, type[Part]],
    dtype: Any = None,
    winograd: bool | None = None,
) -> Model:
    """Return a checkpoint's model. Nothing is allocated until its tensors are known to fit."""
    saved = file.section("model")
    layers = LayerDecoder(file, classes).layers(saved["layers"])
    model = Model.__new__(Model)
    seed = integer("model", "seed", saved["seed"], 0, 2**64 - 1)
    choice("model", "dtype", saved["dtype"], ("float32", "float64"))
    dtype = saved["dtype"] if dtype is None else dtype
    winograd = saved.get("winograd", True) if winograd is None else winograd
    model._build(layers, Inputs.decode(saved["input_shape"]), backend, dtype, seed, winograd)
    model._network.adapt(saved.get("adapters", {}))
    encodings, declared = file.encodings(), model._root.tensors()
    quantizable = model._network.quantizable() if encodings else {}
    for name, encoding in encodings.items():
        if quantizable.get(name) != encoding.shape:
            raise ValueError(
                f"its architecture has no weight {name[:60]!r} of shape {encoding.shape} that can "
                "be quantized"
            )
    file.expect("", {n: (t.shape, t.dtype) for n, t in declared.items() if n not in encodings})
    model._restore(saved, file.load, encodings, lambda name: file.quantized(name, encodings[name]))
    return model
