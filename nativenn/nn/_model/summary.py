"""The table that ``print(model)`` shows."""

import math
from collections.abc import Iterator

from nativenn.nn._layers.base import SequenceLayer
from nativenn.nn._layers.containers import Sequential
from nativenn.nn._layers.site import Site
from nativenn.nn._model.store import Store


def summary(root: Site, store: Store, input_shape: object) -> str:
    """List each layer with its settings, output shape and number of parameters."""
    rows = [("name", "layer", "output", "parameters")]
    for child in root.children.values() if type(root.layer) is Sequential else [root]:
        rows += _rows(child, 0)
    name, layer, output, count = (max(map(len, column)) for column in zip(*rows, strict=True))
    sizes = {key: math.prod(param.shape) for key, param in root.parameters().items()}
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


def _rows(site: Site, depth: int) -> Iterator[tuple[str, str, str, str]]:
    # The parts of such a layer follow from its settings, so it takes one row.
    children = {} if isinstance(site.layer, SequenceLayer) else site.children
    text = type(site.layer).__name__ if children else repr(site.layer)
    params = site.params if children else site.parameters()
    count = sum(math.prod(param.shape) for param in params.values())
    output = "not called" if site.output_shape is None else str(site.output_shape)
    yield site.name, "  " * depth + text, output, f"{count:,}" if count else ""
    for child in children.values():
        yield from _rows(child, depth + 1)
