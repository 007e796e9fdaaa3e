"""Writing the nodes that ONNX Runtime's optimisers have fused as ONNX's own operators again.

The patterns and the passes then see what they would in the plain file, and so does an export.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nativenn.onnx._description import CODES, MICROSOFT, OPSET, OnnxNode, rewritten, trimmed
from nativenn.onnx._nodes import NodeReader

_FIRST_OPSETS = {"RMSNormalization": 23}
_SWAPS = {
    (0, 1): "...ij->...ji",
    (1, 0): "i...j->...ij",
    (1, 1): "i...j->...ji",
}
"""How `FusedMatMul` reads an operand, by its ``transBatch`` and its ``trans``."""


class _Parts:
    """The nodes that take the place of one."""

    def __init__(self, fused: OnnxNode, reader: NodeReader) -> None:
        self._fused, self._reader = fused, reader
        self.nodes: list[OnnxNode] = []

    def __call__(self, op: str, *inputs: str, **attributes: Any) -> str:
        """Add a node, and return the name of its result."""
        return self.several(1, op, *inputs, **attributes)[0]

    def several(self, count: int, op: str, *inputs: str, **attributes: Any) -> tuple[str, ...]:
        outputs = tuple(self._name(op) for _ in range(count))
        self.nodes.append(OnnxNode(op, trimmed(inputs), outputs, attributes, self._fused.name))
        return outputs

    def _name(self, suffix: str) -> str:
        return self._reader.names.fresh(f"{''.join(self._fused.outputs[:1])}/{suffix}")

    def number(self, value: float, like: str) -> str:
        name = self._name("constant")
        self._reader.stored[name] = np.array(value, np.float32)
        return self("CastLike", name, like)

    def plus(self, x: str, bias: str) -> str:
        return self("Add", x, bias) if bias else x

    def times(self, x: str, factor: float, like: str) -> str:
        return x if factor == 1 else self("Mul", x, self.number(factor, like))


def _fused_matmul(
    add: _Parts,
    a: str,
    b: str,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> str:
    def swapped(x: str, *flags: int) -> str:
        equation = _SWAPS.get((flags[0] != 0, flags[1] != 0))
        return add("Einsum", x, equation=equation) if equation else x

    product = add("MatMul", swapped(a, transBatchA, transA), swapped(b, transBatchB, transB))
    return add.times(product, alpha, a)


def _fused_gemm(add: _Parts, *inputs: str, activation: str, **attributes: Any) -> str:
    keys = [key for key in attributes if key.startswith("activation_")]
    settings = {key.removeprefix("activation_"): attributes.pop(key) for key in keys}
    return add(str(activation), add("Gemm", *inputs, **attributes), **settings)


def _fused_conv(
    add: _Parts,
    x: str,
    w: str,
    bias: str = "",
    residual: str = "",
    *,
    activation: str = "Identity",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> str:
    y = add.plus(add("Conv", x, w, bias, **window), residual)
    if activation == "Clip":
        return add("Clip", y, *(add.number(limit, x) for limit in activation_params))
    return add(str(activation), y, **dict(zip(("alpha", "beta"), activation_params, strict=False)))


def _quick_gelu(add: _Parts, x: str, *, alpha: float = 1.702) -> str:
    return add("Mul", x, add("Sigmoid", add.times(x, alpha, x)))


def _skip_layer_norm(
    add: _Parts,
    x: str,
    skip: str,
    scale: str,
    shift: str = "",
    bias: str = "",
    *,
    epsilon: float = 1e-12,
) -> tuple[str, ...]:
    total = add("Add", add.plus(x, bias), skip)
    return *add.several(3, "LayerNormalization", total, scale, shift, epsilon=epsilon), total


def _skip_rms_norm(
    add: _Parts, x: str, skip: str, scale: str, bias: str = "", *, epsilon: float = 1e-12
) -> tuple[str, ...]:
    total = add("Add", add.plus(x, bias), skip)
    return *add.several(3, "RMSNormalization", total, scale, epsilon=epsilon), total


def _rms_norm(add: _Parts, x: str, scale: str, **attributes: Any) -> tuple[str, ...]:
    return add.several(2, "RMSNormalization", x, scale, **attributes)


def _scaled_product(
    add: _Parts,
    a: str,
    b: str,
    a_scale: str,
    b_scale: str,
    a_zero: str = "",
    b_zero: str = "",
    bias: str = "",
) -> str:
    sums = add("Cast", add("MatMulInteger", a, b, a_zero, b_zero), to=CODES["float32"])
    return add.plus(add("Mul", sums, add("Mul", a_scale, b_scale)), bias)


def _dynamic_product(
    add: _Parts, x: str, b: str, b_scale: str, b_zero: str = "", bias: str = ""
) -> str:
    a, a_scale, a_zero = add.several(3, "DynamicQuantizeLinear", x)
    return _scaled_product(add, a, b, a_scale, b_scale, a_zero, b_zero, bias)


def _quantized_attention(
    add: _Parts,
    x: str,
    w: str,
    bias: str,
    x_scale: str,
    w_scale: str,
    mask: str = "",
    x_zero: str = "",
    w_zero: str = "",
    **attributes: Any,
) -> str:
    projected = _scaled_product(add, x, w, x_scale, w_scale, x_zero, w_zero, bias)
    q, k, v = add.several(3, "Split", projected, axis=2, num_outputs=3)
    return add(MICROSOFT + "MultiHeadAttention", q, k, v, "", mask, **attributes)


_IN_MICROSOFTS_DOMAIN: dict[str, Callable[..., Any]] = {
    "BiasGelu": lambda add, x, bias: add("Gelu", add.plus(x, bias)),
    "DynamicQuantizeMatMul": _dynamic_product,
    "FastGelu": lambda add, x, bias="": add("Gelu", add.plus(x, bias), approximate="tanh"),
    "FusedConv": _fused_conv,
    "FusedGemm": _fused_gemm,
    "FusedMatMul": _fused_matmul,
    "Gelu": lambda add, x: add("Gelu", x),
    "MatMulIntegerToFloat": _scaled_product,
    "QAttention": _quantized_attention,
    "QuickGelu": _quick_gelu,
    "SkipLayerNormalization": _skip_layer_norm,
    "SkipSimplifiedLayerNormalization": _skip_rms_norm,
}
FUSED = {MICROSOFT + op: function for op, function in _IN_MICROSOFTS_DOMAIN.items()}
"""For each operator, the function that adds its parts, and names its results."""
FUSED["SimplifiedLayerNormalization"] = _rms_norm


def unfused(nodes: Sequence[OnnxNode], reader: NodeReader) -> tuple[OnnxNode, ...]:
    """Return the nodes with each fused one taken apart. The reader gains their names and opsets."""

    def parts_of(node: OnnxNode) -> list[OnnxNode]:
        if node.op not in FUSED:
            return [node]
        function, add = FUSED[node.op], _Parts(node, reader)
        try:
            inspect.signature(function).bind(add, *node.inputs, **node.attributes)
        except TypeError as error:
            return [node._replace(op=f"{node.op} ({error})")]  # No table has this name.
        results = function(add, *node.inputs, **node.attributes)
        results = (results,) if isinstance(results, str) else results
        if len(node.outputs) > len(results):
            return [node._replace(op=f"{node.op} ({len(node.outputs)} outputs)")]
        names = {new: old for new, old in zip(results, node.outputs, strict=False) if old}
        parts = [part.renamed(lambda name: names.get(name, name)) for part in add.nodes]
        reader.opsets |= {part.outputs: _FIRST_OPSETS.get(part.op, OPSET) for part in parts}
        return parts

    return rewritten(nodes, parts_of)
