"""Writing a model's quantized weights in their own types, each with a node that widens it."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn.nn._checkpoint.quantized import StoredWeight, scales_name
from nativenn.nn._model.store import Store
from nativenn.onnx._description import HALVES, Description, OnnxNode, declared_type
from nativenn.onnx._packed import dequantize_attributes
from nativenn.onnx._weights import PACKED_ROLES
from nativenn.traits._formats import FORMATS

_ROLES = {by_columns: role for role, by_columns in PACKED_ROLES.items()}


def with_values(
    description: Description, store: Store
) -> tuple[Description, dict[str, Any], dict[str, str]]:
    """Return a graph as it is to be written, its tensors' values, and the packed ones' roles."""
    values, names, packed = store.plain_arrays(), description.names(), store.packed
    constants, halves = dict(description.constants), dict(description.halves)
    nodes: list[OnnxNode] = []
    roles = {}
    for port in description.given():
        name = port.name
        if name not in packed:
            continue
        weight = packed.read(name)
        role = _ROLES[weight.encoding.by_columns]
        halves.pop(name, None)
        # An imported graph may compute in float64, which no format widens to.
        if port.dtype != "float32":
            values[name] = weight.widened()
        elif weight.encoding.format in HALVES:
            values[name], halves[name] = weight.widened(), weight.encoding.format
            roles[name] = role
        else:
            inputs = names.fresh(f"quantized/{name}"), names.fresh(scales_name(name))
            constants.update(zip(inputs, _levels_and_scales(weight), strict=True))
            roles[inputs[0]], attributes = role, dequantize_attributes(weight.encoding)
            nodes.append(OnnxNode("DequantizeLinear", inputs, (name,), attributes))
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
    return description, values, roles


def _levels_and_scales(weight: StoredWeight) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the integers in the weight's own order, and their scales."""
    encoding, scales = weight.encoding, weight.scales
    assert scales is not None
    if encoding.by_filter:
        levels = encoding.from_kernel_order(weight.values)
        return levels, scales.reshape(-1)
    levels = FORMATS[encoding.format].widen(weight.values)[..., : encoding.kernel_shape[-1]]
    levels = encoding.from_kernel_order(
        levels.astype(np.int8).astype(declared_type(encoding.format))
    )
    return levels, encoding.from_kernel_order(scales)
