"""Matrix products, and sums of products."""

import math
import re
from collections import Counter
from typing import Any

import numpy as np

from nativenn import ops
from nativenn._arguments import broadcast_shape
from nativenn._graph.tensor import Spec
from nativenn.onnx._operators.context import afford
from nativenn.onnx._operators.table import Flag, Value, Weight, is_float, on_host, operator

Term = tuple[Any, str]
"""A tensor, with a letter for each axis."""


@operator()
def MatMul(a: Weight, b: Weight) -> Any:
    product = ops.matmul(a, b)
    if is_float(a):
        return product
    # Floats would round large integers, so that product gives only the shape.
    return on_host(np.matmul, a, b, spec=Spec(product.shape, a.dtype))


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
    terms, wanted = _parsed(equation, operands)
    terms = [_diagonal(*term) for term in terms]
    x, letters = terms.pop(0)
    while terms:
        other = terms.pop(0)
        still_needed = wanted + "".join(later for _, later in terms)
        x, letters = _contracted((x, letters), other, still_needed)
    x, letters = _summed(x, letters, wanted)
    return x.transpose([*map(letters.index, wanted)]).astype(operands[0].dtype)


def _parsed(equation: str, operands: tuple[Value, ...]) -> tuple[list[Term], str]:
    """Return the terms and the result's letters, with further letters for what ``...`` covers."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    given = left.split(",")
    if not all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", part) for part in (*given, right)):
        raise ValueError(f"{equation!r} is no equation")
    covered = [x.ndim - len(s.replace("...", "")) for x, s in zip(operands, given, strict=True)]
    spare = "".join(chr(0x100 + i) for i in range(max(covered)))
    spelled = [
        s.replace("...", spare[len(spare) - n :]) for s, n in zip(given, covered, strict=True)
    ]
    if [*map(len, spelled)] != [x.ndim for x in operands]:
        raise ValueError(f"{equation!r} has other numbers of axes")
    if not arrow:
        single = [letter for letter, count in Counter(left).items() if count == 1]
        right = "..." + "".join(sorted(filter(str.isalpha, single)))
    return list(zip(operands, spelled, strict=True)), right.replace("...", spare)


def _diagonal(x: Value, letters: str) -> Term:
    """Return a term in which no letter comes twice."""
    unique = "".join(dict.fromkeys(letters))
    if unique == letters:
        return x, letters
    lengths = [x.shape[letters.index(letter)] for letter in unique]
    afford(math.prod(lengths))
    grid = dict(zip(unique, np.indices(lengths, sparse=True), strict=True))
    return ops.take(x, np.ravel_multi_index([grid[c] for c in letters], x.shape)), unique


def _summed(x: Value, letters: str, kept: str) -> Term:
    axes = tuple(i for i, letter in enumerate(letters) if letter not in kept)
    return x.sum(axes) if axes else x, "".join(c for c in letters if c in kept)


def _contracted(first: Term, second: Term, kept: str) -> Term:
    """Return the product of two terms as one of matrices, summed over letters not ``kept``."""
    a, left = _summed(*first, kept + second[1])
    b, right = _summed(*second, kept + first[1])
    lengths = dict(zip(left, a.shape, strict=True))
    for letter, n in zip(right, b.shape, strict=True):
        (lengths[letter],) = broadcast_shape("Einsum", (lengths.get(letter, 1),), (n,))
    stack = [c for c in left if c in right and c in kept]
    inner = [c for c in left if c in right and c not in kept]
    rows, columns = [c for c in left if c not in right], [c for c in right if c not in left]

    def matrices(x: Value, letters: str, *groups: list[str]) -> Any:
        x = ops.broadcast_to(x, [lengths[c] for c in letters])
        x = x.transpose([letters.index(c) for group in groups for c in group])
        return x.reshape([math.prod(lengths[c] for c in group) for group in groups])

    y = MatMul(matrices(a, left, stack, rows, inner), matrices(b, right, stack, inner, columns))
    return y.reshape([lengths[c] for c in stack + rows + columns]), "".join(stack + rows + columns)
