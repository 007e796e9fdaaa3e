"""The table that ``print(model)`` shows."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping

from nativenn.nn._layers.attention import AttentionLayer
from nativenn.nn._layers.containers import Sequential
from nativenn.nn._layers.context import Declared
from nativenn.nn._layers.tree import LayerInfo
from nativenn.nn._model.store import Store


def summary(root: LayerInfo, store: Store, input_shape: object) -> str:
    """List each layer with its settings, output shape and number of parameters.

    A quantized model also shows the formats of each layer's weights.
    """
    rows = [("name", "layer", "output", "parameters", "weights" if store.packed else "")]
    for child in root.children.values() if type(root.layer) is Sequential else [root]:
        rows += _rows(child, 0, store)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        f"Model(input_shape={input_shape}, backend={store.backend.name!r}, "
        f"dtype={store.dtype.name!r})"
    ]
    for name, layer, output, count, formats in rows:
        cells = f"{name:<{widths[0]}}  {layer:<{widths[1]}}  {output:<{widths[2]}}"
        lines.append(f"  {cells}  {count:>{widths[3]}}  {formats}".rstrip())
    sizes = {name: math.prod(param.shape) for name, param in root.parameters().items()}
    total = f"{sum(sizes.values()):,} parameters"
    frozen = sum(size for name, size in sizes.items() if name in store.frozen)
    if frozen:
        total += f", {frozen:,} of them frozen"
    if store.packed:
        counts = Counter[str]()
        for name, size in sizes.items():
            counts[_format_of(name, store)] += size
        total += "; " + ", ".join(f"{size:,} in {kind}" for kind, size in counts.most_common())
    return "\n".join([*lines, total])


def _format_of(name: str, store: Store) -> str:
    return store.packed[name].format if name in store.packed else store.dtype.name


def _formats(params: Mapping[str, Declared], store: Store) -> str:
    """Name the formats of a layer's weights. Biases count only in a layer that has nothing else."""
    names = [name for name, param in params.items() if len(param.shape) > 1] or params
    return ", ".join(dict.fromkeys(_format_of(name, store) for name in names))


def _rows(info: LayerInfo, depth: int, store: Store) -> Iterator[tuple[str, str, str, str, str]]:
    # The parts of such a layer follow from its settings, so it takes one row.
    children = {} if isinstance(info.layer, AttentionLayer) else info.children
    text = type(info.layer).__name__ if children else repr(info.layer)
    own = {info.qualify(name): param for name, param in info.params.items()}
    params = own if children else info.parameters()
    count = sum(math.prod(param.shape) for param in params.values())
    output = "not called" if info.output_shape is None else str(info.output_shape)
    formats = _formats(params, store) if store.packed else ""
    yield info.name, "  " * depth + text, output, f"{count:,}" if count else "", formats
    if "," in formats:
        for name, param in params.items():
            if len(param.shape) > 1:
                row = "  " * (depth + 1) + f"a weight of shape {param.shape}"
                yield name, row, "", "", _format_of(name, store)
    for child in children.values():
        yield from _rows(child, depth + 1, store)
