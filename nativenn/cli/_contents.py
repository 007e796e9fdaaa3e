"""What ``nativenn info FILE`` shows."""

import math
import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

from nativenn._files import expanded
from nativenn.cli._metadata import metadata_of
from nativenn.cli._model_file import is_onnx, open_model
from nativenn.nn._checkpoint import file, reader
from nativenn.nn._names import listed
from nativenn.onnx._description import walk

_MOST_TENSORS = 40


def contents(path: str) -> tuple[dict[str, str], str]:
    """Return facts about a file by name, and a table of its layers."""
    facts = {"kind": "ONNX", "size": f"{os.path.getsize(expanded(path)):,} bytes"}
    if not is_onnx(path):
        with reader.opened(path) as found:
            if file.KEY not in found.metadata:
                return facts | {"kind": "safetensors, with weights only"}, _tensors(found)
            checkpoint = file.Checkpoint(found)
            checkpoint.verify()
            facts |= _of_checkpoint(checkpoint)
            saved = checkpoint.section("model")
            if own := sorted(set(_custom_classes(saved["layers"]))):
                needs = {"needs classes": ", ".join(own), "inputs": str(saved["input_shape"])}
                return facts | needs, _tensors(found)
    model = open_model(path, "numpy")
    if not model._inputs.declared:
        inputs = zip(model._inputs.shapes, model._inputs.dtypes, strict=True)
        described = [f"{dtype or model.dtype} of shape {shape}" for shape, dtype in inputs]
        facts["inputs"] = _unquoted(model._inputs.named(described)) + " for each sample"
        facts["outputs"] = f"{_unquoted(model.output_shape)} for each sample"
        return facts, repr(model).partition("\n")[2]
    facts |= _of_metadata(metadata_of(path, model.layers))
    graph = model.layers._graph.description
    for side, ports in ("inputs", graph.inputs), ("outputs", graph.outputs):
        facts[side] = "\n".join(f"{port.name}: {port}" for port in ports)
    counts = Counter(node.op for node in walk(graph.nodes))
    rows = [f"  {op:24}{count:6}" for op, count in [("operator", "nodes"), *counts.most_common()]]
    parameters = sum(math.prod(port.shape) for port in graph.weights)
    return facts, "\n".join([*rows, f"{parameters:,} parameters"])


def _of_checkpoint(checkpoint: file.Checkpoint) -> dict[str, str]:
    facts = {"kind": f"checkpoint, format {checkpoint.version}"}
    if checkpoint.has("trainer"):
        trainer = checkpoint.section("trainer")
        facts["trained"] = (
            f"{trainer['epoch']} epochs, {trainer['steps']} steps of {trainer['optimizer']}"
        )
    return facts | _of_metadata(checkpoint.section("metadata"))


def _of_metadata(metadata: dict[str, Any]) -> dict[str, str]:
    return {
        key: listed(value, 12) if isinstance(value, list) else str(value)[:200]
        for key, value in metadata.items()
    }


def _custom_classes(encoded: Any) -> Iterator[str]:
    """Yield the names of the user's own classes in a checkpoint's description of its layers."""
    if isinstance(encoded, dict):
        for key, beside in ("custom", "settings"), ("module", "kwargs"):
            if key in encoded and beside in encoded:
                yield str(encoded[key])
        encoded = list(encoded.values())
    if isinstance(encoded, list):
        for part in encoded:
            yield from _custom_classes(part)


def _tensors(found: reader.TensorFile) -> str:
    entries = {n: e for n, e in sorted(found.entries.items()) if not n.startswith("optimizer/")}
    shown = list(entries.items())[:_MOST_TENSORS]
    width = max((len(name) for name, _ in shown), default=0)
    rows = [f"  {name:{width}}  {entry.kind}{list(entry.shape)}" for name, entry in shown]
    if len(entries) > len(shown):
        rows.append("  ...")
    numbers = sum(math.prod(entry.shape) for entry in entries.values())
    return "\n".join([*rows, f"{numbers:,} numbers in {len(entries)} tensors"])


def _unquoted(value: object) -> str:
    return str(value).replace("'", "")
