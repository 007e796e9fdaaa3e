"""Finding the loop that PyTorch exports for ``repeat_interleave``, as speech models use it.

It cuts a tensor and its counts into sequences, expands each slice, and joins them. As it stands it
would be traced anew for each set of counts, but as `ops.repeat` it keeps all lengths free.
"""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

from nativenn import ops
from nativenn._graph.tensor import Tensor
from nativenn.onnx._description import Description, OnnxNode, walk
from nativenn.onnx._matching import Match, Matcher
from nativenn.onnx._operators.context import RUN
from nativenn.onnx._operators.table import Value, integers

_WANTED = ("Concat", "before", ("SequenceAt", "counts", "step"), "after")
_ONES = ("ConstantOfShape", ("Shape", _WANTED))
_SHAPE = ("Where", ("Equal", _WANTED, ("Mul", _ONES, -1)), _ONES, _WANTED)
_EXPANDED = ("Expand", ("Unsqueeze", ("SequenceAt", "slices", "step"), "axes"), _SHAPE)
_STEP = ("SequenceInsert", "joined", ("Reshape", _EXPANDED, "target"))
_CONSTANTS = ("before", "after", "axes", "target")


def with_repeats(
    steps: Sequence[OnnxNode | Match], description: Description
) -> list[OnnxNode | Match]:
    """Return the steps of one graph, with a match in the place of each such loop and its parts."""
    producers = {step.outputs[0]: step for step in steps if type(step) is OnnxNode}
    matches: dict[int, Match | None] = {}
    for last in producers.values():
        match = _match_at(last, producers, description) if last.op == "ConcatFromSequence" else None
        if match is not None:
            matches |= {id(node): match if node is last else None for node in match.nodes}
    found = (matches.get(id(step), step) for step in steps)
    return [step for step in found if step is not None]


def _match_at(
    last: OnnxNode, producers: dict[str, OnnxNode], description: Description
) -> Match | None:
    def made_by(op: str, name: str) -> OnnxNode | None:
        node = producers.get(name)
        return node if node is not None and node.op == op else None

    def holds_ones(name: str) -> bool:
        if name in description.constants:
            return bool((description.constants[name] == 1).all())
        return _fills_with_ones(made_by("ConstantOfShape", name))

    loop = made_by("Loop", last.inputs[0])
    if loop is None or (len(loop.inputs), len(loop.outputs)) != (3, 1) or not all(loop.inputs):
        return None
    names = _names_in_step(loop, description)
    if names is None or not (
        holds_ones(loop.inputs[1]) and made_by("SequenceEmpty", loop.inputs[2])
    ):
        return None
    slices, counts = (made_by("SplitToSequence", names[key]) for key in ("slices", "counts"))
    if slices is None or counts is None:
        return None
    reads = Counter(name for node in walk(description.nodes) for name in node.operands())
    reads.update(port.name for port in description.outputs)
    if any(reads[node.outputs[0]] > 1 for node in (slices, counts, loop)):
        return None
    if not all(len(node.inputs) == 2 and holds_ones(node.inputs[1]) for node in (slices, counts)):
        return None
    axis = last.attributes["axis"]
    if last.attributes.get("new_axis") or slices.attributes.get("axis", 0) != axis:
        return None
    operands = {key: names[key] for key in _CONSTANTS}
    operands |= {"x": slices.inputs[0], "counts": counts.inputs[0], "steps": loop.inputs[0]}
    return Match(partial(_repeat, axis), operands, (counts, slices, loop, last))


def _fills_with_ones(node: OnnxNode | None) -> bool:
    return node is not None and node.attributes.get("value", ())[1:] == (1,)


def _names_in_step(loop: OnnxNode, description: Description) -> dict[str, str] | None:
    """Return what `_STEP` has matched, if the body does that alone and never ends the loop."""
    body = loop.attributes["body"]
    if (len(body.inputs), len(body.outputs)) != (3, 2):
        return None
    goes_on = body.outputs[0]
    match = None
    for step in Matcher(description, [(_STEP, _repeat)]).grouped(body.nodes):
        if type(step) is Match and step.nodes[-1].outputs[0] == body.outputs[1]:
            match = step
        elif (
            type(step) is OnnxNode
            and step.op in ("Cast", "Identity")
            and step.outputs == (goes_on,)
        ):
            goes_on = step.inputs[0]
    if match is None or goes_on not in (loop.inputs[1], body.inputs[1].name):
        return None
    names = match.operands
    is_right = (
        (names["step"], names["joined"]) == (body.inputs[0].name, body.inputs[2].name)
        and all(names[key] in description.constants for key in _CONSTANTS)
        and all(_fills_with_ones(node) for node in match.nodes if node.op == "ConstantOfShape")
        and not any(node.attributes.get("allowzero") for node in match.nodes)
    )
    return names if is_right else None


def _repeat(
    axis: int, nodes: Sequence[OnnxNode], x: Value, counts: Value, steps: Value, **constants: Any
) -> Tensor | None:
    """In the shape to expand to, -1 keeps a length. In the target, 0 does so before the axis."""
    run = RUN.get()
    before, after, axes, target = (integers(constants[key]) for key in _CONSTANTS)
    if not (0 <= axis < x.ndim == len(target)) or axes != [axis + 1] or len(before) != axis + 1:
        return None
    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    for i, (length, wanted, final) in enumerate(zip(shape, before + after, target, strict=True)):
        is_kept = final == -1 if i == axis else (final == 0 and i < axis) or final == length
        if not (is_kept and wanted in (-1, length)):
            return None
    if counts.shape != (x.shape[axis],) or integers(run.known(steps)) != [x.shape[axis]]:
        return None
    y: Tensor = ops.repeat(run.tensor(x), run.tensor(counts), axis)
    return y
