"""Writing a model's quantized weights in their own types, each with a node that widens it."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn.nn._checkpoint.quantized import StoredWeight, scales_name
from nativenn.nn._model.store import Store
from nativenn.onnx._description import HALVES, Description, Node, declared_type
from nativenn.traits._formats import BLOCK, FORMATS


def with_values(description: Description, store: Store) -> tuple[Description, dict[str, Any]]:
    """Return a graph as it is to be written, and the values of its weights and statistics."""
    values, names, packed = store.plain_arrays(), description.names(), store.packed
    constants, halves = dict(description.constants), dict(description.halves)
    nodes: list[Node] = []
    for port in description.given():
        name = port.name
        if name not in packed:
            continue
        weight = packed.read(name)
        halves.pop(name, None)
        # An imported graph may compute in float64, which no format widens to.
        if port.dtype != "float32":
            values[name] = weight.widened()
        elif weight.encoding.format in HALVES:
            values[name], halves[name] = weight.widened(), weight.encoding.format
        else:
            inputs = names.fresh(f"quantized/{name}"), names.fresh(scales_name(name))
            levels, scales, attributes = _dequantize_arguments(weight)
            constants.update(zip(inputs, (levels, scales), strict=True))
            nodes.append(Node("DequantizeLinear", inputs, (name,), attributes))
    made = {node.outputs[0] for node in nodes}
    ports = *description.weights, *(p for p in description.statistics if p.name in packed)
    description = replace(
        description,
        nodes=(*nodes, *description.nodes),
        constants=constants,
        halves=halves,
        weights=tuple(port for port in ports if port.name not in made),
        statistics=tuple(port for port in description.statistics if port.name not in packed),
        overridable=tuple(port for port in description.overridable if port.name not in made),
    )
    return description, values


def _dequantize_arguments(
    weight: StoredWeight,
) -> tuple[NDArray[Any], NDArray[Any], dict[str, int]]:
    """Return the integers in the weight's own order, their scales, and the node's attributes."""
    encoding, scales = weight.encoding, weight.scales
    assert scales is not None
    if encoding.by_filter:
        levels = encoding.from_kernel_order(weight.values)
        return levels, scales.reshape(-1), {"axis": encoding.axes[0]}
    levels = FORMATS[encoding.format].widen(weight.values)[..., : encoding.kernel_shape[-1]]
    levels = encoding.from_kernel_order(
        levels.astype(np.int8).astype(declared_type(encoding.format))
    )
    attributes = {"axis": encoding.axes[-1], "block_size": BLOCK}
    return levels, encoding.from_kernel_order(scales), attributes
