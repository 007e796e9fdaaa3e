"""Saying all that a graph needs and nativenn lacks, before anything runs."""

from collections import Counter
from collections.abc import Collection, Iterator

from nativenn.onnx._description import CODES, Description, OnnxNode, walk
from nativenn.onnx._errors import UnsupportedModel
from nativenn.onnx._operators import OPERATORS

OLDEST_OPSET, NEWEST_OPSET = 7, 29


def check_support(description: Description) -> None:
    """Raise `UnsupportedModel`, or `ValueError` for a node that no runtime would take."""
    nodes, read = list(walk(description.nodes)), description.used()
    lacking = Counter(node.op for node in nodes if node.op not in OPERATORS)
    needs = [_operators_named(lacking)] if lacking else []
    known = [node for node in nodes if node.op in OPERATORS]
    needs += dict.fromkeys(need for node in known for need in _needs(node, read))
    for side, ports in ("input", description.inputs), ("output", description.outputs):
        for port in ports:
            untyped = port.dtype is None and side == "output"
            if not untyped and (port.dtype not in CODES or port.dtype == "bfloat16"):
                needs.append(f"the type {port.dtype} of the {side} {port.name!r}")
    if needs:
        raise UnsupportedModel(f"it needs what nativenn lacks: {'; '.join(needs)}")
    for node in nodes:
        _check_operands(node)


def _operators_named(counts: Counter[str]) -> str:
    names = ", ".join(f"{op} ({n} nodes)" if n > 1 else op for op, n in sorted(counts.items()))
    text = f"the operators {names}" if len(counts) > 1 else f"the operator {names}"
    if any(" of opset " in op for op in counts):
        text += f", where opsets {OLDEST_OPSET} to {NEWEST_OPSET} are read"
    return text


def _needs(node: OnnxNode, read: Collection[str]) -> Iterator[str]:
    operator = OPERATORS[node.op]
    for key, value in node.attributes.items():
        if key not in operator.attributes:
            yield f"the attribute {key} of {node.op}"
        elif choices := operator.attributes[key]:
            given = value if isinstance(value, tuple) else (value,)
            yield from (f"{node.op} with {key}={v!r}" for v in given if v not in choices)
    if "." in node.op and not operator.variadic:  # Such an operator gains inputs within a version.
        extra = (i for i, name in enumerate(node.inputs) if name and i >= len(operator.roles))
        yield from (f"input {i + 1} of {node.op}" for i in extra)
    for i, name in enumerate(node.outputs):
        if i >= operator.results and name in read:
            yield f"output {i + 1} of {node.op}"


def _check_operands(node: OnnxNode) -> None:
    operator, inputs = OPERATORS[node.op], node.inputs
    for key in operator.required:
        if key not in node.attributes:
            raise ValueError(f"{node.label} lacks the attribute {key}")
    least = max(len(inputs), 1) if operator.variadic else operator.least
    optional = range(operator.least, len(operator.roles))
    needed = [
        name
        for i, name in enumerate(inputs[:least])
        if i not in optional and operator.role_of(i) != "omissible"
    ]
    if len(inputs) < least or not all(needed):
        raise ValueError(f"{node.label} lacks an input")
    if len(inputs) > len(operator.roles) and not operator.variadic:
        raise ValueError(f"{node.label} has more than {len(operator.roles)} inputs")
