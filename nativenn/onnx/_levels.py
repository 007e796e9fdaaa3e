"""Writing `QuantizeLinear` in one form, which names the type of its levels if a trace cannot tell.

Integers of under 8 bits are computed in int8, so their range must be known from the file.
"""

from dataclasses import replace

from nativenn.onnx._description import (
    CODES,
    MICROSOFT,
    NARROW_INTEGERS,
    TYPES,
    Description,
    OnnxNode,
    rewritten,
)
from nativenn.onnx._errors import UnsupportedModel

# ONNX's own operators have since taken over all that these added.
_STANDARD = {MICROSOFT + op: op for op in ("QuantizeLinear", "DequantizeLinear")}
_MOVEMENTS = ("Flatten", "Identity", "Pad", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


def with_explicit_levels(description: Description) -> Description:
    """Return the graph with ``output_dtype`` set wherever a zero point has under 8 bits."""
    narrow = {p.name: p.dtype for p in description.inputs if p.dtype in NARROW_INTEGERS}
    narrow |= description.narrow_integers

    def explicit(node: OnnxNode) -> list[OnnxNode]:
        node = node._replace(op=_STANDARD.get(node.op, node.op))
        kinds = [narrow.get(name) for name in node.inputs] + [None] * 3
        if node.op == "CastLike" and kinds[1]:
            raise UnsupportedModel(f"it needs what nativenn lacks: CastLike to {kinds[1]}")
        if node.op == "QuantizeLinear" and kinds[2]:
            node = node._replace(attributes=node.attributes | {"output_dtype": CODES[kinds[2]]})
        kind = kinds[0] if node.op in _MOVEMENTS else None
        if node.op == "QuantizeLinear":
            kind = TYPES.get(node.attributes.get("output_dtype", 0))
        if kind in NARROW_INTEGERS:
            narrow.update(dict.fromkeys(node.outputs, kind))
        return [node]

    return replace(description, nodes=rewritten(description.nodes, explicit))
