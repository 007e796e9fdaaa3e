"""The table that ``print(model)`` shows."""

import math
from collections.abc import Iterator

from nativenn.nn._layers.attention import AttentionLayer
from nativenn.nn._layers.containers import Sequential
from nativenn.nn._layers.tree import LayerInfo
from nativenn.nn._model.store import Store


def summary(root: LayerInfo, store: Store, input_shape: object) -> str:
    """List each layer with its settings, output shape and number of parameters."""
    rows = [("name", "layer", "output", "parameters")]
    for child in root.children.values() if type(root.layer) is Sequential else [root]:
        rows += _rows(child, 0)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        f"Model(input_shape={input_shape}, backend={store.backend.name!r}, "
        f"dtype={store.dtype.name!r})"
    ]
    for name, layer, output, count in rows:
        cells = f"{name:<{widths[0]}}  {layer:<{widths[1]}}  {output:<{widths[2]}}"
        lines.append(f"  {cells}  {count:>{widths[3]}}".rstrip())
    sizes = {name: math.prod(param.shape) for name, param in root.parameters().items()}
    total = f"{sum(sizes.values()):,} parameters"
    frozen = sum(size for name, size in sizes.items() if name in store.frozen)
    if frozen:
        total += f", {frozen:,} of them frozen"
    return "\n".join([*lines, total])


def _rows(info: LayerInfo, depth: int) -> Iterator[tuple[str, str, str, str]]:
    # The parts of such a layer follow from its settings, so it takes one row.
    children = {} if isinstance(info.layer, AttentionLayer) else info.children
    text = type(info.layer).__name__ if children else repr(info.layer)
    params = info.params if children else info.parameters()
    count = sum(math.prod(param.shape) for param in params.values())
    output = "not called" if info.output_shape is None else str(info.output_shape)
    yield info.name, "  " * depth + text, output, f"{count:,}" if count else ""
    for child in children.values():
        yield from _rows(child, depth + 1)
