"""Rewriting the nodes of older opsets in today's form, so that each operator has one meaning."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn.onnx._description import Branch, Names, OnnxNode, ValueInfo, rewritten, trimmed
from nativenn.onnx._errors import UnsupportedModel

_REDUCTIONS = ("Max", "Min", "Mean", "Prod", "L1", "L2", "LogSum", "LogSumExp", "SumSquare")


class _Rewrite:
    """One node's replacement. Its methods change the node, and may add others before it."""

    def __init__(self, node: OnnxNode, names: Names, constants: dict[str, NDArray[Any]]) -> None:
        self._node, self._names, self._constants = node, names, constants
        self.op, self.inputs, self.outputs = node.op, list(node.inputs) or [""], node.outputs
        self.attributes, self._before = dict(node.attributes), list[OnnxNode]()

    def nodes(self) -> list[OnnxNode]:
        last = OnnxNode(
            self.op, trimmed(self.inputs), self.outputs, self.attributes, self._node.name
        )
        return [*self._before, last]

    def _name(self, suffix: str) -> str:
        return self._names.fresh(f"{''.join(self.outputs[:1])}/{suffix}")

    def _constant(self, value: Any, dtype: str = "int64") -> str:
        name = self._name("constant")
        self._constants[name] = np.array(value, dtype)
        return name

    def _add(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = self._name(op)
        self._before.append(OnnxNode(op, inputs, (name,), attributes))
        return name

    def as_inputs(self, *keys: str) -> None:
        """Make further inputs of these attributes. Floats get the type of the first input."""
        for key in keys:
            if (value := self.attributes.pop(key, None)) is None:
                self.inputs.append("")
            elif isinstance(value, float):
                number = self._constant(value, "float32")
                self.inputs.append(self._add("CastLike", number, self.inputs[0]))
            else:
                self.inputs.append(self._constant([value] if isinstance(value, int) else value))

    def softmax(self) -> None:
        """Softmax took all axes from ``axis`` on as one."""
        x, axis = self.inputs[0], self.attributes.pop("axis", 1)
        if axis != -1:
            flat = self._add(self.op, self._add("Flatten", x, axis=axis), **self.attributes)
            self.op, self.inputs = "Reshape", [flat, self._add("Shape", x)]
            self.attributes = {"allowzero": 1}

    def resize(self) -> None:
        """Resize and Upsample had one way to place samples. The scales were once an attribute."""
        if "scales" in self.attributes:
            self.inputs.append(self._constant(self.attributes.pop("scales"), "float32"))
        self.op, self.inputs = "Resize", [self.inputs[0], "", *self.inputs[1:]]
        self.attributes["coordinate_transformation_mode"] = "asymmetric"
        if self.attributes.get("mode", "nearest") != "nearest":
            return
        # ONNX Runtime rounds up along the axes that shrink, and down along the others.
        scales, one = self.inputs[-1], self._constant(1, "float32")
        shrinking = self.inputs[0], "", self._add("Min", scales, one)
        smaller = self._add("Resize", *shrinking, **self.attributes, nearest_mode="ceil")
        self.inputs = [smaller, "", self._add("Max", scales, one)]
        self.attributes["nearest_mode"] = "floor"

    def split(self) -> None:
        """Without sizes, Split made as many equal parts as it had outputs."""
        if "split" in self.attributes:
            self.as_inputs("split")
        if not any(self.inputs[1:]):
            self.attributes["num_outputs"] = len(self.outputs)

    def batch_norm(self) -> None:
        """More outputs than one meant training, and ``spatial=1`` meant what it now always does."""
        if self.attributes.get("spatial") == 1:
            del self.attributes["spatial"]
        if len(self.outputs) > 1:
            self.attributes["training_mode"] = 1

    def group_norm(self) -> None:
        """Group norm had a scale and a bias for each group, and now has them for each channel."""
        x, *vectors = self.inputs
        groups = self._constant([self.attributes.get("num_groups", 1)])
        each = self._add("Div", self._add("Shape", x, start=1, end=2), groups)
        blocks = self._add("Concat", groups, each, axis=0)
        column, flat = self._constant([-1, 1]), self._constant([-1])
        spread = (self._add("Expand", self._add("Reshape", v, column), blocks) for v in vectors)
        self.inputs = [x, *(self._add("Reshape", v, flat) for v in spread)]

    def dft(self) -> None:
        """The axis was an attribute, and by default the one after the batch."""
        x, length, *_ = *self.inputs, ""
        self.inputs = [x, length, self._constant(self.attributes.pop("axis", 1))]

    def hamming_window(self) -> None:
        """Its coefficients were 25/46 and 21/46. Only opset 29 could say so in attributes."""
        to = self.attributes.get("output_datatype", 1)
        hann = self._add("HannWindow", *self.inputs, **self.attributes | {"output_datatype": 11})
        scaled = self._add("Mul", hann, self._constant(21 / 23, "float64"))
        self.inputs = [self._add("Add", scaled, self._constant(2 / 23, "float64"))]
        self.op, self.attributes = "Cast", {"to": to}

    def grid_sample(self) -> None:
        """Its modes were named for two axes."""
        if isinstance(self.attributes.get("mode"), str):
            self.attributes["mode"] = self.attributes["mode"].removeprefix("bi")

    def roi_align(self) -> None:
        """The first pixel's centre was always at 0."""
        self.attributes.setdefault("coordinate_transformation_mode", "output_half_pixel")

    def scan(self) -> None:
        """Scan took a batch, as its inputs' first axes. That is a scan of today's scans."""
        lengths, *given = self.inputs
        if lengths:
            raise UnsupportedModel("it needs what nativenn lacks: sequence_lens of Scan")
        if "directions" in self.attributes:
            self.attributes["scan_input_directions"] = self.attributes.pop("directions")
        rows = tuple(self._name("sample") for _ in given)
        results = tuple(self._name("result") for _ in self.outputs)
        inner = OnnxNode("Scan", rows, results, self.attributes)
        body = Branch((inner,), results, tuple(map(ValueInfo, rows)))
        self.inputs, self.attributes = given, {"body": body, "num_scan_inputs": len(given)}

    def scatter(self) -> None:
        """ScatterElements was named Scatter."""
        self.op = "ScatterElements"


def _moving(*keys: str) -> Callable[[_Rewrite], None]:
    return lambda rewrite: rewrite.as_inputs(*keys)


CHANGES: dict[str, tuple[int, Callable[[_Rewrite], None]]] = {
    "BatchNormalization": (14, _Rewrite.batch_norm),
    "Clip": (11, _moving("min", "max")),
    "DFT": (20, _Rewrite.dft),
    "Dropout": (12, _moving("ratio")),
    "GridSample": (20, _Rewrite.grid_sample),
    "GroupNormalization": (21, _Rewrite.group_norm),
    "HammingWindow": (29, _Rewrite.hamming_window),
    "Hardmax": (13, _Rewrite.softmax),
    "LogSoftmax": (13, _Rewrite.softmax),
    "Pad": (11, _moving("pads", "value")),
    "ReduceSum": (13, _moving("axes")),
    **{f"Reduce{name}": (18, _moving("axes")) for name in _REDUCTIONS},
    "Resize": (11, _Rewrite.resize),
    "RoiAlign": (16, _Rewrite.roi_align),
    "Scan": (9, _Rewrite.scan),
    "Scatter": (11, _Rewrite.scatter),
    "Slice": (10, _moving("starts", "ends", "axes")),
    "Softmax": (13, _Rewrite.softmax),
    "Split": (18, _Rewrite.split),
    "Squeeze": (13, _moving("axes")),
    "TopK": (10, _moving("k")),
    "Unsqueeze": (13, _moving("axes")),
    "Upsample": (11, _Rewrite.resize),
}
"""For each operator that has changed, the opset since which it has today's form, and the change."""


def upgraded(
    nodes: Sequence[OnnxNode],
    opsets: Mapping[tuple[str, ...], int],
    names: Names,
    constants: dict[str, NDArray[Any]],
) -> tuple[OnnxNode, ...]:
    """Return the nodes in today's form, given the opset of each by its outputs.

    Attributes that have become inputs are added to ``constants``.
    """

    def upgrade(node: OnnxNode) -> list[OnnxNode]:
        if node.op not in CHANGES:
            return [node]
        since, change = CHANGES[node.op]
        if opsets[node.outputs] >= since:
            return [node]
        rewrite = _Rewrite(node, names, constants)
        change(rewrite)
        return rewrite.nodes()

    return rewritten(nodes, upgrade)
