"""The table that ``print(model)`` shows."""

import math
from collections.abc import Iterator

from nativenn.nn._graph import Node
from nativenn.nn._store import Store
from nativenn.traits._values import Shape


def summary(root: Node, store: Store, input_shape: Shape) -> str:
    """List each layer with its settings, output shape and number of parameters."""
    rows = [("name", "layer", "output", "parameters")]
    for child in root.children:
        rows += _rows(child, 0)
    name, layer, output, count = (max(map(len, column)) for column in zip(*rows, strict=True))
    sizes = {key: math.prod(param.shape) for key, param in store.params.items()}
    frozen = sum(size for key, size in sizes.items() if key in store.frozen)
    return "\n".join(
        [
            f"Model(input_shape={input_shape}, backend={store.backend.name!r}, "
            f"dtype={store.dtype.name!r})",
            *(
                f"  {a:<{name}}  {b:<{layer}}  {c:<{output}}  {d:>{count}}".rstrip()
                for a, b, c, d in rows
            ),
            f"{sum(sizes.values()):,} parameters" + f", {frozen:,} of them frozen" * bool(frozen),
        ]
    )


def _rows(node: Node, depth: int) -> Iterator[tuple[str, str, str, str]]:
    text = type(node.layer).__name__ if node.children else repr(node.layer)
    count = sum(math.prod(param.shape) for param in node.params.values())
    yield node.name, "  " * depth + text, str(node.output_shape), f"{count:,}" if count else ""
    for child in node.children:
        yield from _rows(child, depth + 1)
