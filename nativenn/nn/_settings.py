"""Layers and their settings as JSON values. Decoding only ever calls a class that it was given."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from nativenn.nn._containers import MAX_DEPTH
from nativenn.nn._layer import BUILT_IN, Layer, is_built_in
from nativenn.traits._values import describe

# A container and its list are a level each, and a layer's settings add a few.
_MAX_NESTING = 2 * MAX_DEPTH + 16


def encode(value: Any) -> Any:
    """Return a layer or a setting as a JSON value. An array stands for a tuple."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, tuple):
        return [encode(item) for item in value]
    if isinstance(value, list):
        return {"list": encode(tuple(value))}
    if isinstance(value, dict):
        return {"dict": encode(tuple(value.items()))}
    if not isinstance(value, Layer):
        raise TypeError(
            f"save: a layer has {describe(value)} as a setting, but only None, booleans, numbers, "
            "strings, layers, and tuples, lists and dicts of those can be saved"
        )
    kind = "layer" if is_built_in(value) else "custom"
    return {kind: type(value).__name__, "settings": _fields(value)}


def _fields(layer: Layer) -> dict[str, Any]:
    cls = type(layer)
    fields: Any = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    # The settings go back through __init__, which only matches the fields if dataclass wrote it.
    maker = next(base for base in cls.__mro__ if "__init__" in vars(base))
    if maker is not object and "__dataclass_fields__" not in vars(maker):
        raise TypeError(
            f"save: {cls.__name__} has its own __init__, so its settings are unknown; "
            "make it a dataclass"
        )
    return {field.name: encode(getattr(layer, field.name)) for field in fields if field.init}


def custom_classes(custom: Iterable[type[Layer]]) -> dict[str, type[Layer]]:
    """Return the caller's layer classes by name."""
    classes: dict[str, type[Layer]] = {}
    for cls in custom if isinstance(custom, Iterable) else [None]:
        if not (isinstance(cls, type) and issubclass(cls, Layer)):
            raise TypeError("load: custom must be a list of subclasses of nn.Layer")
        if classes.setdefault(cls.__name__, cls) is not cls:
            raise ValueError(f"load: custom has two classes named {cls.__name__}")
    return classes


def decode(value: Any, custom: dict[str, type[Layer]], depth: int = 0) -> Any:
    """Undo `encode`."""
    if depth > _MAX_NESTING:
        raise ValueError(f"its layers are nested more than {MAX_DEPTH} deep")
    if isinstance(value, list):
        return tuple(decode(item, custom, depth + 1) for item in value)
    if not isinstance(value, dict):
        return value
    if "list" in value:
        return [decode(item, custom, depth + 1) for item in value["list"]]
    if "dict" in value:
        return {
            decode(key, custom, depth + 1): decode(item, custom, depth + 1)
            for key, item in value["dict"]
        }
    if "custom" in value:
        name = value["custom"]
        if name not in custom:
            raise ValueError(
                f"it has a custom layer named {describe(name)}; pass its class in custom=[...]"
            )
        cls = custom[name]
    elif value["layer"] in BUILT_IN:
        cls = BUILT_IN[value["layer"]]
    else:
        raise ValueError(f"it has a layer of unknown type {describe(value['layer'])}")
    settings = dict(value["settings"])
    return cls(**{name: decode(item, custom, depth + 1) for name, item in settings.items()})
