"""What ``nativenn info FILE`` shows."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from nativenn._files import expanded
from nativenn.cli._model_file import is_onnx, open_model
from nativenn.nn._checkpoint import container, file
from nativenn.nn._names import listed
from nativenn.onnx._description import walk

_MOST_TENSORS = 40


def contents(path: str) -> tuple[dict[str, str], str]:
    """Return facts about a file by name, and a table of its layers."""
    facts = {"kind": "ONNX", "size": f"{os.path.getsize(expanded(path)):,} bytes"}
    if not is_onnx(path):
        with container.opened(path) as found:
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
    graph = model.layers._graph.description
    for side, ports in ("inputs", graph.inputs), ("outputs", graph.outputs):
        facts[side] = f"\n{'':20}".join(f"{port.name}: {port}" for port in ports)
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
    for key, value in checkpoint.section("metadata").items():
        facts[key] = listed(value, 12) if isinstance(value, list) else str(value)[:200]
    return facts


def _custom_classes(encoded: Any) -> Iterator[str]:
    if isinstance(encoded, dict):
        for key, beside in ("custom", "settings"), ("module", "kwargs"):
            if key in encoded and beside in encoded:
                yield str(encoded[key])
    parts: Iterable[Any] = encoded.values() if isinstance(encoded, dict) else encoded
    for part in parts if isinstance(encoded, (dict, list)) else ():
        yield from _custom_classes(part)


def _tensors(found: container.Container) -> str:
    entries = {n: e for n, e in sorted(found.entries.items()) if not n.startswith("optimizer/")}
    shown = list(entries.items())[:_MOST_TENSORS]
    width = max((len(name) for name, _ in shown), default=0)
    rows = [f"  {name:{width}}  {entry.kind}{list(entry.shape)}" for name, entry in shown]
    numbers = sum(math.prod(entry.shape) for entry in entries.values())
    return "\n".join(
        [
            *rows,
            *["  ..."] * (len(entries) > len(shown)),
            f"{numbers:,} numbers in {len(entries)} tensors",
        ]
    )


def _unquoted(value: object) -> str:
    return str(value).replace("'", "")
