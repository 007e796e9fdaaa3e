"""What a model's file records beside the network: class names, scaling and ``train``'s options."""

import json
from collections.abc import Mapping
from typing import Any

from nativenn.cli._model_file import is_onnx
from nativenn.nn._checkpoint import file, reader
from nativenn.onnx._module import OnnxGraph

SETTINGS_KEY = "nativenn train"
"""The key under which that command keeps its options in a checkpoint's metadata."""

# An ONNX file holds all the metadata as one JSON object, in the property of this name.
_ONNX_PROPERTY = "nativenn"


def metadata_of(path: str, layers: object) -> dict[str, Any]:
    """Return the metadata of a file of any kind, given the ``layers`` that were loaded from it."""
    metadata = _of_graph(path, layers) if isinstance(layers, OnnxGraph) else {}
    if not is_onnx(path):
        with reader.opened(path) as found:
            if file.KEY in found.metadata:
                metadata |= file.Checkpoint(found).section("metadata")
    return metadata


def _of_graph(path: str, graph: OnnxGraph) -> dict[str, Any]:
    properties = graph._graph.description.about.get("custom_metadata_map", {})
    try:
        metadata = json.loads(properties.get(_ONNX_PROPERTY, "{}"))
    except (ValueError, RecursionError):
        metadata = None
    if not isinstance(metadata, dict):
        raise ValueError(f"{path}: its metadata {_ONNX_PROPERTY!r} is not a JSON object")
    return metadata


def onnx_properties(metadata: Mapping[str, Any]) -> dict[str, str]:
    """Return the properties that hold a checkpoint's metadata in an ONNX file."""
    kept = dict(metadata)
    if SETTINGS_KEY in kept:
        # The options serve only --resume, and name paths on the machine that trained.
        kept[SETTINGS_KEY] = {}
    return {_ONNX_PROPERTY: json.dumps(kept)} if kept else {}
