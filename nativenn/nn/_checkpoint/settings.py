"""Layers and their settings as JSON values. Decoding only ever calls a class that it was given."""

import dataclasses
import importlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import FLOAT64, FLOATS, INT64, describe
from nativenn.nn._checkpoint.file import Checkpoint
from nativenn.nn._layers.base import (
    BUILT_IN,
    LAYER_BUDGET,
    MAX_DEPTH,
    MAX_LAYERS,
    Part,
    is_built_in,
)
from nativenn.nn._layers.module import ARGUMENTS, Buffer, Module, Parameter, attributes

# A container and its list are a level each, and a layer's settings add a few.
_MAX_NESTING = 2 * MAX_DEPTH + 16
_ARRAY_GROUP = "argument"
# A layer's module is imported when a file names it. These are in packages above this one.
_TEXT_BODIES = ("BertModel", "DistilBertModel", "GPT2Model", "LlamaModel", "RobertaModel")
_TEXT_HEADS = ("CausalLM", "SequenceClassifier", "TokenClassifier")
_PACKAGES = {
    "OnnxGraph": "nativenn.onnx",
    **dict.fromkeys((*_TEXT_BODIES, *_TEXT_HEADS), "nativenn.models._pretrained.heads"),
}


class LayerEncoder:
    """Writes layers as JSON values, and collects the arrays that modules were given."""

    def __init__(self) -> None:
        self.arrays: dict[str, NDArray[Any]] = {}

    def encode(self, value: Any, in_module: bool = False) -> Any:
        """Return a layer or a setting as a JSON value. A JSON array stands for a tuple."""
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, (bool, int, float, str)):
            return value
        if isinstance(value, tuple):
            return [self.encode(item, in_module) for item in value]
        if isinstance(value, list):
            return {"list": self.encode(tuple(value), in_module)}
        if isinstance(value, dict):
            return {"dict": self.encode(tuple(value.items()), in_module)}
        if isinstance(value, Module) and not is_built_in(value):
            return self._module(value)
        if isinstance(value, Part):
            return self._layer(value)
        if in_module and isinstance(value, Parameter):
            return {"parameter": self.encode(value.shape)}
        if in_module and isinstance(value, Buffer):
            return {"buffer": self.encode(value.shape), "dtype": value.dtype}
        if in_module and type(value) is np.ndarray and value.dtype.kind in "biuf":
            name = f"{_ARRAY_GROUP}/{len(self.arrays)}"
            wide = FLOAT64 if value.dtype.kind == "f" else INT64
            self.arrays[name] = value if value.dtype in FLOATS else value.astype(wide)
            return {"array": name, "dtype": value.dtype.name}
        if in_module:
            what, kinds = f"a module has {describe(value)} as an argument", "arrays, layers"
        else:
            what, kinds = f"a layer has {describe(value)} as a setting", "layers"
        raise TypeError(
            f"save: {what}, but only None, booleans, numbers, strings, {kinds}, and tuples, lists "
            "and dicts of those can be saved"
        )

    def _layer(self, layer: Part) -> dict[str, Any]:
        is_module = isinstance(layer, Module)
        given = _fields(layer) | layer._saved_settings()
        settings = {name: self.encode(v, is_module) for name, v in given.items()}
        kind = "layer" if is_built_in(layer) else "custom"
        return {kind: type(layer).__name__, "settings": settings}

    def _module(self, module: Module) -> dict[str, Any]:
        cls = type(module)
        args, kwargs = vars(module)[ARGUMENTS]
        encoded = {
            "module": cls.__name__,
            "args": self.encode(args, True),
            "kwargs": {name: self.encode(value, True) for name, value in kwargs.items()},
        }
        actual, rebuilt = attributes(module), attributes(cls(*args, **kwargs))
        for name in actual | rebuilt:
            if not _alike(actual.get(name), rebuilt.get(name)):
                raise ValueError(
                    f"save: the arguments of {cls.__name__} do not make its attribute {name!r} "
                    "again, so the file would open as another network; set it in __init__ from "
                    "the arguments alone, or make it an nn.Parameter"
                )
        return encoded


def _alike(a: Any, b: Any) -> bool:
    """Say whether two attributes give the same network, as far as that can be told."""
    if type(a) is not type(b):
        return False
    if isinstance(a, Module):
        return _alike(attributes(a), attributes(b))
    if isinstance(a, Part):
        return _alike(vars(a), vars(b))
    if isinstance(a, Parameter):
        return bool(a.shape == b.shape)
    if isinstance(a, Buffer):
        return bool(a.shape == b.shape and a.dtype == b.dtype)
    if isinstance(a, dict):
        return _alike(list(a.items()), list(b.items()))
    if isinstance(a, (tuple, list)):
        return len(a) == len(b) and all(map(_alike, a, b))
    if isinstance(a, (np.ndarray, np.generic)):
        return bool(a.shape == b.shape and a.tobytes() == b.tobytes())
    return not isinstance(a, (int, float, str)) or repr(a) == repr(b)


def _fields(layer: Part) -> dict[str, Any]:
    """Return the settings of a built-in or a custom layer, which are its dataclass fields."""
    cls = type(layer)
    fields: tuple[dataclasses.Field[Any], ...] = (
        dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    )
    # The settings go back through __init__, which only matches the fields if dataclass wrote it.
    owner = next(base for base in cls.__mro__ if "__init__" in vars(base))
    is_handwritten = owner is not object and "__dataclass_fields__" not in vars(owner)
    if is_handwritten and not is_built_in(layer):
        raise TypeError(
            f"save: {cls.__name__} has its own __init__, so its settings are unknown; "
            "make it a dataclass"
        )
    return {field.name: getattr(layer, field.name) for field in fields if field.init}


def custom_classes(custom: Iterable[type[Part]]) -> dict[str, type[Part]]:
    """Return the caller's layer classes by name."""
    refusal = "load: custom must be a list of subclasses of nn.Layer or nn.Module"
    if not isinstance(custom, Iterable):
        raise TypeError(refusal)
    classes: dict[str, type[Part]] = {}
    for cls in custom:
        if not (isinstance(cls, type) and issubclass(cls, Part)):
            raise TypeError(refusal)
        if classes.setdefault(cls.__name__, cls) is not cls:
            raise ValueError(f"load: custom has two classes named {cls.__name__}")
    return classes


class LayerDecoder:
    """Undoes `LayerEncoder`, with the classes of custom layers and modules by name."""

    def __init__(self, file: Checkpoint, custom: dict[str, type[Part]]) -> None:
        self._file, self._custom = file, custom

    def layers(self, value: Any) -> Any:
        """Return a file's outermost layer."""
        # Constructors may make some layers that they do not keep.
        token = LAYER_BUDGET.set(iter(range(4 * MAX_LAYERS)))
        try:
            return self._decode(value, 0)
        finally:
            LAYER_BUDGET.reset(token)

    def _decode(self, value: Any, depth: int) -> Any:
        if depth > _MAX_NESTING:
            raise ValueError(f"its layers are nested more than {MAX_DEPTH} deep")

        def inner(item: Any) -> Any:
            return self._decode(item, depth + 1)

        if isinstance(value, list):
            return tuple(map(inner, value))
        if not isinstance(value, dict):
            return value
        if "list" in value:
            return list(map(inner, value["list"]))
        if "dict" in value:
            return {inner(key): inner(item) for key, item in value["dict"]}
        if "parameter" in value:
            return Parameter(inner(value["parameter"]))
        if "buffer" in value:
            return Buffer(inner(value["buffer"]), dtype=value["dtype"])
        if "array" in value:
            return self._array(value["array"], value["dtype"])
        if "module" in value:
            cls = self._class("module", value["module"])
            # The caller's constructor and forward must not meet damaged arguments.
            self._file.verify()
            kwargs = {name: inner(item) for name, item in dict(value["kwargs"]).items()}
            return cls(*map(inner, value["args"]), **kwargs)
        if "layer" in value:
            importlib.import_module(_PACKAGES.get(value["layer"], "nativenn.nn._layers.families"))
        if "custom" in value:
            cls = self._class("custom layer", value["custom"])
        elif value["layer"] in BUILT_IN:
            cls = BUILT_IN[value["layer"]]
        else:
            raise ValueError(f"it has a layer of unknown type {describe(value['layer'])}")
        return cls(**{name: inner(item) for name, item in dict(value["settings"]).items()})

    def _array(self, name: str, dtype: str) -> NDArray[Any]:
        if name not in self._file.names or np.dtype(dtype).kind not in "biuf":
            raise ValueError(f"it lacks the array {describe(name)} of real numbers")
        return self._file.tensor(name).astype(dtype)

    def _class(self, kind: str, name: Any) -> type[Part]:
        if name not in self._custom:
            raise ValueError(
                f"it has a {kind} named {describe(name)}; pass its class in custom=[...]"
            )
        return self._custom[name]
