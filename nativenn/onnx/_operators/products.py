"""Matrix products, and sums of products."""

from typing import Any

import numpy as np

from nativenn import ops
from nativenn._graph.tensor import Spec
from nativenn.onnx._operators.table import Flag, Value, Weight, is_float, on_host, operator
from nativenn.ops._einsum import exact_matmul


@operator()
def MatMul(a: Weight, b: Weight) -> Any:
    return exact_matmul(a, b)


@operator()
def Gemm(
    a: Weight,
    b: Weight,
    c: Weight = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: Flag = 0,
    transB: Flag = 0,
) -> Any:
    if b.ndim != 2:
        raise ValueError("its second input must be a matrix")
    a = a.mT if transA and a.ndim > 1 else a
    if transB and is_float(a) and alpha == beta == 1 and (c is None or c.shape == b.shape[:1]):
        return ops.linear(a, b, c)
    y = MatMul(a, b.T if transB else b)
    y = y if alpha == 1 else alpha * y
    if c is not None and beta:
        y = y + (c if beta == 1 else beta * c)
    return y.astype(a.dtype)


@operator()
def Einsum(*operands: Value, equation: str) -> Any:
    return ops.einsum(equation, *operands)


@operator(limit="No gradient")
def Det(x: Value) -> Any:
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ValueError("it needs square matrices")
    return on_host(np.linalg.det, x, spec=Spec(x.shape[:-2], x.dtype))
