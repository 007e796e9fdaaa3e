"""Sums of products in Einstein's notation, as products of matrices."""

import math
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from nativenn._arguments import broadcast_shape, describe
from nativenn._graph.tensor import Spec, Tensor
from nativenn.ops._base import Operand, alike, numpy, public
from nativenn.ops._creation import arange
from nativenn.ops._indexing import take_op
from nativenn.ops._movement import broadcast_to
from nativenn.ops._products import matmul

Term = tuple[Tensor, str]
"""A tensor, with a letter for each axis."""


def exact_matmul(a: Tensor, b: Tensor) -> Tensor:
    """As `matmul`, but integers keep their type."""
    product = matmul(a, b)
    if a.dtype.kind == "f":
        return product
    # Floats would round large integers, so that product gives only the shape.
    return numpy(a, b, function=np.matmul, spec=Spec(product.shape, a.dtype))


@public
def einsum(equation: str, *operands: Operand) -> Tensor:
    """Return the sum of products that ``equation`` names, such as ``"bij,bjk->bik"``.

    The operands are multiplied in pairs, from left to right.
    """
    if not isinstance(equation, str) or not operands:
        raise TypeError(f"einsum: it takes an equation and then tensors, not {describe(equation)}")
    tensors = alike("einsum", *operands)
    terms, wanted = _parsed(equation, tensors)
    (x, letters), *others = (_diagonal(*term) for term in terms)
    for i, other in enumerate(others):
        still_needed = wanted + "".join(later for _, later in others[i + 1 :])
        x, letters = _contracted((x, letters), other, still_needed)
    x, letters = _summed(x, letters, wanted)
    return x.transpose([letters.index(letter) for letter in wanted])


def _parsed(equation: str, operands: Sequence[Tensor]) -> tuple[list[Term], str]:
    """Return the terms and the result's letters, with further letters for what ``...`` covers."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    given = left.split(",")
    if not all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", part) for part in (*given, right)):
        raise ValueError(f"einsum: {equation!r} is no equation")
    covered = [x.ndim - len(s.replace("...", "")) for x, s in zip(operands, given, strict=False)]
    spare = "".join(chr(0x100 + i) for i in range(max(covered)))
    spelled = [
        s.replace("...", spare[len(spare) - n :]) for s, n in zip(given, covered, strict=False)
    ]
    if len(given) != len(operands) or [*map(len, spelled)] != [x.ndim for x in operands]:
        shapes = ", ".join(str(x.shape) for x in operands)
        raise ValueError(f"einsum: {equation!r} has other numbers of axes than the shapes {shapes}")
    if not arrow:
        single = [letter for letter, count in Counter(left).items() if count == 1]
        right = "..." + "".join(sorted(filter(str.isalpha, single)))
    wanted = right.replace("...", spare)
    if len(set(wanted)) < len(wanted) or not set(wanted) <= set("".join(spelled)):
        raise ValueError(f"einsum: the result of {equation!r} repeats a letter, or has a new one")
    return list(zip(operands, spelled, strict=True)), wanted


def _diagonal(x: Tensor, letters: str) -> Term:
    """Return a term in which no letter comes twice."""
    for first, letter in enumerate(letters):
        second = letters.find(letter, first + 1)
        if second < 0:
            continue
        length = x.shape[first]
        if x.shape[second] != length:
            raise ValueError(f"einsum: axes {first} and {second} of shape {x.shape} must be equal")
        others = [axis for axis in range(x.ndim) if axis not in (first, second)]
        squares = x.transpose(*others, first, second)
        rows = squares.reshape(*squares.shape[:-2], length * length)
        x = take_op(rows, arange(length) * (length + 1), axis=len(others))
        return _diagonal(x, "".join(letters[axis] for axis in (*others, first)))
    return x, letters


def _summed(x: Tensor, letters: str, kept: str) -> Term:
    axes = tuple(i for i, letter in enumerate(letters) if letter not in kept)
    return x.sum(axes).astype(x.dtype) if axes else x, "".join(c for c in letters if c in kept)


def _contracted(first: Term, second: Term, kept: str) -> Term:
    """Return the product of two terms as one of matrices, summed over letters not ``kept``."""
    a, left = _summed(*first, kept + second[1])
    b, right = _summed(*second, kept + first[1])
    lengths = dict(zip(left, a.shape, strict=True))
    for letter, n in zip(right, b.shape, strict=True):
        (lengths[letter],) = broadcast_shape("einsum", (lengths.get(letter, 1),), (n,))
    stack = [c for c in left if c in right and c in kept]
    inner = [c for c in left if c in right and c not in kept]
    rows, columns = [c for c in left if c not in right], [c for c in right if c not in left]

    def matrices(x: Tensor, letters: str, *groups: list[str]) -> Tensor:
        x = broadcast_to(x, [lengths[c] for c in letters])
        x = x.transpose([letters.index(c) for group in (stack, *groups) for c in group])
        shape = [math.prod(lengths[c] for c in group) for group in groups]
        return x.reshape(*(lengths[c] for c in stack), *shape)

    a, b = matrices(a, left, rows, inner), matrices(b, right, inner, columns)
    y = exact_matmul(a, b) if inner else a * b
    return y.reshape([lengths[c] for c in stack + rows + columns]), "".join(stack + rows + columns)
