"""Taking back the weights of an exported quantized model, so that they are never widened."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn.nn._checkpoint.quantized import StoredWeight
from nativenn.onnx._description import Description, OnnxNode, ValueInfo
from nativenn.onnx._weights import PACKED_ROLES, Origins
from nativenn.ops._quantized import Encoding, int4_values
from nativenn.traits._formats import BLOCK


def packed_halves(array: NDArray[Any], half: str, role: str | None) -> StoredWeight | None:
    """Return a tensor of a 16-bit type as a weight in that format, if an export has marked it."""
    encoding = _encoding(half, array, role)
    return None if encoding is None else StoredWeight.of("load", "a weight", array, encoding)


def with_packed_weights(
    description: Description, origins: Origins, halves: dict[str, StoredWeight]
) -> tuple[Description, dict[str, StoredWeight]]:
    """Make weights of ``halves``, and of the marked integers in place of their nodes."""
    packed, nodes = dict(halves), []
    for node in description.nodes:
        weight = _packed_integers(description, origins, node)
        if weight is None:
            nodes.append(node)
        else:
            packed[node.outputs[0]] = weight
    if not packed:
        return description, {}
    ports = (ValueInfo(name, "float32", weight.shape) for name, weight in packed.items())
    description = replace(description, nodes=tuple(nodes), weights=(*description.weights, *ports))
    used = description.used()
    constants = {name: t for name, t in description.constants.items() if name in used}
    narrow = {name: kind for name, kind in description.narrow_integers.items() if name in used}
    return replace(description, constants=constants, narrow_integers=narrow), packed


def dequantize_attributes(encoding: Encoding) -> dict[str, int]:
    """Return those of the `DequantizeLinear` that widens a weight of integers."""
    if encoding.by_filter:
        return {"axis": encoding.axes[0]}
    return {"axis": encoding.axes[-1], "block_size": BLOCK}


def _encoding(format: str, array: NDArray[Any], role: str | None) -> Encoding | None:
    if role not in PACKED_ROLES:
        return None
    encoding = Encoding(format, array.shape, by_columns=PACKED_ROLES[role])
    return encoding if encoding.has_kernel else None


def _packed_integers(
    description: Description, origins: Origins, node: OnnxNode
) -> StoredWeight | None:
    """A node that another tool has changed stays as it is."""
    if node.op != "DequantizeLinear" or len(node.inputs) != 2:
        return None
    name = node.inputs[0]
    levels, scales = map(description.constants.get, node.inputs)
    if levels is None or scales is None or scales.dtype != np.float32:
        return None
    format = description.narrow_integers.get(name, levels.dtype.name)
    encoding = _encoding(format, levels, origins.marked.get(name))
    if encoding is None or format not in ("int8", "int4"):
        return None
    encoding = encoding._replace(by_filter=format == "int8" and scales.ndim == 1)
    _, stored = encoding.stored_shapes()
    assert stored is not None
    in_file = stored[:1]
    if not encoding.by_filter:
        in_file = encoding.from_kernel_order(np.empty(stored)).shape
    if node.attributes != dequantize_attributes(encoding) or scales.shape != in_file:
        return None
    values = encoding.to_kernel_order(levels)
    scales = scales if encoding.by_filter else scales.transpose(encoding.axes)
    values = int4_values(values) if format == "int4" else values
    return StoredWeight(encoding, values, scales.reshape(stored))
