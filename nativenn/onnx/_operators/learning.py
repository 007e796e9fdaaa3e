"""The operators of the domain ``ai.onnx.ml`` that surround a network, and its linear models."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from nativenn import ops
from nativenn.onnx._description import MACHINE_LEARNING, OnnxNode
from nativenn.onnx._errors import UnsupportedModel
from nativenn.onnx._operators.context import RUN
from nativenn.onnx._operators.table import Ints, Value, is_float, operator

Floats = tuple[float, ...]


def _in_float32(x: Value) -> Any:
    return x.astype(RUN.get().type_for("float32"))


@operator(domain=MACHINE_LEARNING)
def Scaler(x: Value, *, offset: Floats = (0.0,), scale: Floats = (1.0,)) -> Any:
    x = x if is_float(x) else _in_float32(x)
    return _in_float32((x - np.array(offset)) * np.array(scale))


@operator(domain=MACHINE_LEARNING)
def Normalizer(x: Value, *, norm: Literal["MAX", "L1", "L2"] = "MAX") -> Any:
    x = _in_float32(x)
    if norm == "MAX":
        sizes = x.max(-1, keepdims=True)
    else:
        sizes = ops.norm(x, 1 if norm == "L1" else 2, -1, keepdims=True)
    return x / ops.where(sizes == 0, 1, sizes)


@operator(domain=MACHINE_LEARNING)
def Binarizer(x: Value, *, threshold: float = 0.0) -> Any:
    return (x > threshold).astype(x.dtype)


@operator(domain=MACHINE_LEARNING)
def Imputer(
    x: Value,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Ints = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Any:
    values = imputed_value_floats if is_float(x) else imputed_value_int64s
    marker = replaced_value_float if is_float(x) else replaced_value_int64
    return ops.where(x != x if math.isnan(marker) else x == marker, np.array(values, x.dtype), x)


@operator(domain=MACHINE_LEARNING)
def ArrayFeatureExtractor(x: Value, indices: Value) -> Any:
    return ops.take(x if x.ndim > 1 else x[None], indices.reshape(indices.size), -1)


@operator(domain=MACHINE_LEARNING)
def ZipMap(scores: Value, *, classlabels_int64s: Ints) -> Any:
    """The scores stay a matrix, of whose rows a session makes dicts."""
    if scores.shape[-1] != len(classlabels_int64s):
        raise ValueError("it needs one score for each class")
    return scores if scores.ndim > 1 else scores[None]


def zipped_labels(nodes: Sequence[OnnxNode]) -> dict[str, Ints]:
    """Return the class labels of each result of a `ZipMap`."""
    zipping = (node for node in nodes if node.op == MACHINE_LEARNING + "ZipMap" and node.outputs)
    return {node.outputs[0]: node.attributes.get("classlabels_int64s", ()) for node in zipping}


def _linear(x: Value, coefficients: Floats, intercepts: Floats, count: int) -> Any:
    rows, weight = _in_float32(x if x.ndim > 1 else x[None]), np.reshape(coefficients, (count, -1))
    return ops.linear(rows, weight, np.array(intercepts) if intercepts else None)


@operator(domain=MACHINE_LEARNING, results=2)
def LinearClassifier(
    x: Value,
    *,
    classlabels_ints: Ints,
    coefficients: Floats,
    intercepts: Floats = (),
    multi_class: int = 0,
    post_transform: Literal["NONE", "SOFTMAX", "LOGISTIC"] = "NONE",
) -> Any:
    count = len(classlabels_ints)
    if count < 2 or len(coefficients) != count * x.shape[-1]:
        raise UnsupportedModel("it needs a row of coefficients for each of two classes or more")
    scores = _linear(x, coefficients, intercepts, count)
    labels = ops.take(np.array(classlabels_ints), ops.argmax(scores, 1))
    if post_transform == "NONE":
        return labels, scores
    return labels, ops.softmax(scores) if post_transform == "SOFTMAX" else ops.sigmoid(scores)


@operator(domain=MACHINE_LEARNING)
def LinearRegressor(
    x: Value,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    post_transform: Literal["NONE"] = "NONE",
    targets: int = 1,
) -> Any:
    return _linear(x, coefficients, intercepts, targets)
