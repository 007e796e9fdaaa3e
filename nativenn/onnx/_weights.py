"""Telling a file's weights from its constants, which ONNX does not."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn.onnx._description import Description, OnnxNode, ValueInfo, rewritten, walk
from nativenn.onnx._interpreter import deciding
from nativenn.onnx._operators import OPERATORS

PACKED_ROLES = {"packed rows": False, "packed columns": True}
"""The roles of a quantized model's weights, each with its encoding's ``by_columns``."""
_PLAIN_ROLES = ("weight", "statistic", "constant")
ROLES = {f"nativenn {role}": role for role in (*_PLAIN_ROLES, *PACKED_ROLES)}
"""An exported tensor's doc string says what it is, so that nothing is guessed on the way back."""

_PASSING = ("Cast", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose")
_MASKED = -1e4  # the smallest of the numbers that exporters write for "do not attend"


@dataclass
class Origins:
    """Which tensors were initializers, and the roles of those that an export has marked."""

    initializers: set[str] = field(default_factory=set)
    marked: dict[str, str] = field(default_factory=dict)


def with_weights(
    description: Description, origins: Origins
) -> tuple[Description, dict[str, NDArray[Any]]]:
    """Take the weights and statistics out of the constants, and return their values too."""
    tensors, nodes = dict(description.constants), description.nodes
    stored = {n for n in origins.initializers & tensors.keys() if tensors[n].dtype.kind == "f"}
    needed, uses = deciding(description), _uses(description)
    halves = dict(description.halves)
    overridable = {port.name for port in description.overridable}

    def role_of(name: str, source: str) -> str:
        array = tensors[source]
        if array.dtype.kind != "f" or name in needed or not array.size:
            return "constant"
        role = origins.marked.get(source) or uses.get(name, "")
        if role in _PLAIN_ROLES:
            return role
        # Some exporters keep all in `Constant` nodes. Others have only their buffers there.
        is_stored_like_weights = source in stored or not stored
        if role == "affine":  # a norm without weights of its own gets ones and zeros
            likely = is_stored_like_weights or array.min() < array.max()
        else:
            likely = (role == "bias" and array.ndim) or (is_stored_like_weights and array.size > 1)
        return "weight" if likely and not _is_mask(array) else "constant"

    def untie(node: OnnxNode) -> list[OnnxNode]:
        """PyTorch stores equal weights once, and names the others by `Identity` nodes."""
        if node.op != "Identity" or node.inputs[0] not in stored or origins.marked:
            return [node]
        source, name = node.inputs[0], node.outputs[0]
        # A value that is fed in place of the source has to reach all that read it.
        if source in overridable or role_of(name, source) == "constant":
            return [node]
        tensors[name] = tensors[source]
        stored.add(name)
        if source in halves:
            halves[name] = halves[source]
        return []

    nodes = rewritten(nodes, untie)
    roles = {name: role_of(name, name) for name in tensors}
    weights, statistics = (
        tuple(ValueInfo(n, a.dtype.name, a.shape) for n, a in tensors.items() if roles[n] == role)
        for role in ("weight", "statistic")
    )
    values = {port.name: tensors.pop(port.name) for port in weights + statistics}
    description = replace(description, nodes=nodes, constants=tensors, halves=halves)
    return replace(description, weights=weights, statistics=statistics), values


def _uses(description: Description) -> dict[str, str]:
    """Return the role of each value that a node reads as a weight, bias, statistic or constant."""
    nodes = list(walk(description.nodes))
    unbiased = {n.outputs[0] for n in nodes if n.op in _PRODUCTS and len(n.inputs) == 2}
    uses = dict.fromkeys(_scales_of_integer_sums(nodes), "constant")
    for node in reversed(nodes):
        for name, role in zip(node.inputs, OPERATORS[node.op].roles, strict=False):
            if role in _PLAIN_ROLES:
                is_affine = role == "weight" and node.op.endswith("Normalization")
                uses.setdefault(name, "affine" if is_affine else role)
        if node.op == "Add" and not unbiased.isdisjoint(node.inputs):
            uses |= {name: "bias" for name in node.inputs if name not in uses}
        if node.op in _PASSING and node.outputs[0] in uses:
            uses.setdefault(node.inputs[0], uses[node.outputs[0]])
    return uses


def _scales_of_integer_sums(nodes: list[OnnxNode]) -> list[str]:
    """Name what turns the results of integer products into floats, and the factors of that."""
    sums = {n.outputs[0] for n in nodes if n.op in ("MatMulInteger", "ConvInteger")}
    sums |= {n.outputs[0] for n in nodes if n.op == "Cast" and n.inputs[0] in sums}
    products = {n.outputs[0]: n.inputs for n in nodes if n.op == "Mul"}
    scales = [name for pair in products.values() if not sums.isdisjoint(pair) for name in pair]
    return scales + [factor for name in scales for factor in products.get(name, ())]


def _is_mask(array: NDArray[Any]) -> bool:
    """Say whether it has an infinity, or only zeros and numbers that stand for one."""
    low, high = array.min(), array.max()
    if not (np.isfinite(low) and np.isfinite(high)):
        return True
    return bool(low <= _MASKED and ((array == low) | (array == 0)).all())
