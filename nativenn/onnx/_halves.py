"""Half precision, which is computed in float32: finding the casts that must round to it."""

from dataclasses import replace

from nativenn.onnx._description import CODES, HALVES, TYPES, Description, OnnxNode, rewritten, walk
from nativenn.onnx._ordering import ordered

# The input whose type an operator's first result has, where that is not the first.
_TYPED_BY = {"CastLike": 1, "Where": 1, "OneHot": 2, "DequantizeLinear": 1}
_NOT_FLOAT = {"ArgMax", "ArgMin", "Shape", "Size", "IsInf", "IsNaN", "Equal"}
_NOT_FLOAT |= {"Greater", "GreaterOrEqual", "Less", "LessOrEqual", "QuantizeLinear"}
_ONE_TYPED_RESULT = ("Dropout", "LayerNormalization", "MaxPool", "TopK")


def with_explicit_casts(description: Description) -> Description:
    """Write each `CastLike` to half precision as a `Cast`, since a trace sees only float32.

    A cast to the type that a value has in the file changes nothing there, so it does not round.
    """
    if not any(map(_may_round, walk(description.nodes))):
        return description
    halves = _half_types(description)

    def explicit(node: OnnxNode) -> list[OnnxNode]:
        if not _may_round(node):
            return [node]
        kind = TYPES[node.attributes["to"]] if node.op == "Cast" else halves.get(node.inputs[1])
        if kind is None:
            return [node]
        if halves.get(node.inputs[0]) == kind:
            return [node._replace(op="Identity", inputs=node.inputs[:1], attributes={})]
        return [node._replace(op="Cast", inputs=node.inputs[:1], attributes={"to": CODES[kind]})]

    # What served only as an example of the type is no longer needed.
    outputs = [port.name for port in description.outputs]
    nodes = rewritten(description.nodes, explicit)
    return replace(description, nodes=ordered(nodes, outputs, description.sources()).nodes)


def _may_round(node: OnnxNode) -> bool:
    return node.op == "CastLike" or (node.op == "Cast" and TYPES[node.attributes["to"]] in HALVES)


def _half_types(description: Description) -> dict[str, str]:
    """Return the type of each value that has half precision in the file."""
    halves = {port.name: port.dtype for port in description.inputs if port.dtype in HALVES}
    halves |= description.halves
    for node in walk(description.nodes):
        for name, dtype in zip(node.outputs, _result_types(node, halves), strict=False):
            if name and dtype in HALVES:
                halves[name] = dtype
    return halves


def _result_types(node: OnnxNode, halves: dict[str, str]) -> list[str | None]:
    """Return the types of a node's first results. Only those of half precision need be right."""
    if node.op in _NOT_FLOAT:
        return []
    if node.op == "If":
        return [halves.get(name) for name in node.attributes["then_branch"].outputs]
    if node.op == "ConstantOfShape":
        return list(node.attributes.get("value", ())[:1])
    attributes = node.attributes
    code = attributes.get("to") or attributes.get("dtype") or attributes.get("output_dtype")
    if code:
        return [TYPES[code]]
    dtype = halves.get(node.inputs[_TYPED_BY.get(node.op, 0)]) if node.inputs else None
    return [dtype] * (1 if node.op in _ONE_TYPED_RESULT else len(node.outputs))
