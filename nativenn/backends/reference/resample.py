"""Interpolation, padding and cropping."""

import math
from fractions import Fraction
from itertools import product

import numpy as np

from nativenn.backends.reference._ieee import total
from nativenn.backends.reference._storage import Array, Shape, lines, store, store_lines, values
from nativenn.traits import Interpolate, PaddingCopy2d

Taps = list[tuple[int, float]]


class Resample(Interpolate[Array], PaddingCopy2d[Array]):
    def _interpolate(self, out: Array, x: Array, mode: str, align_corners: bool) -> None:
        if out.size:
            sizes = zip(x.shape[2:], out.shape[2:], strict=True)
            mix_axes(out, x, [matrix(n, m, mode, align_corners) for n, m in sizes])

    def _interpolate_backward(self, out: Array, dy: Array, mode: str, align_corners: bool) -> None:
        if out.size:
            sizes = zip(out.shape[2:], dy.shape[2:], strict=True)
            mix_axes(out, dy, [transpose(matrix(n, m, mode, align_corners), n) for n, m in sizes])

    def _copy_with_padding2d(
        self, dst: Array, src: Array, dst_offset: Shape, src_offset: Shape, size: Shape
    ) -> None:
        if not (dst.size and src.size):
            return
        for i, j in product(range(size[0]), range(size[1])):
            pixel = src[..., src_offset[0] + i, src_offset[1] + j]
            dst[..., dst_offset[0] + i, dst_offset[1] + j] = pixel


def mix_axes(out: Array, x: Array, matrices: list[list[Taps]]) -> None:
    """Multiply each spatial axis by its sparse matrix, keeping float64 between the passes."""
    # Axes that shrink go first, so that no pass needs more room than the input or the output.
    for axis, rows in sorted(enumerate(matrices, 2), key=lambda p: len(p[1]) / x.shape[p[0]]):
        y = np.empty((*x.shape[:axis], len(rows), *x.shape[axis + 1 :]))
        mixed = ([total([line[i] * w for i, w in row]) for row in rows] for line in lines(x, axis))
        store_lines(y, axis, mixed)
        x = y
    store(out, values(x))


def matrix(n: int, m: int, mode: str, align_corners: bool) -> list[Taps]:
    """Return the ``(index, weight)`` pairs of each of ``m`` outputs, over ``n`` inputs."""
    if mode == "nearest":
        return [[(o * n // m, 1.0)] for o in range(m)]
    half = Fraction(1, 2)
    rule = {"linear": linear, "cubic": cubic, "lanczos3": lanczos3}[mode]
    if align_corners:
        return [rule(Fraction(o * (n - 1), max(m - 1, 1)), n) for o in range(m)]
    return [rule((o + half) * n / m - half, n) for o in range(m)]


def transpose(rows: list[Taps], n: int) -> list[Taps]:
    columns: list[Taps] = [[] for _ in range(n)]
    for o, row in enumerate(rows):
        for i, weight in row:
            columns[i].append((o, weight))
    return columns


def linear(c: Fraction, n: int) -> Taps:
    left, t = divmod(min(max(c, Fraction(0)), Fraction(n - 1)), 1)
    return [(left, float(1 - t)), (min(left + 1, n - 1), float(t))]


def cubic(c: Fraction, n: int) -> Taps:
    first = math.floor(c) - 1
    return [(min(max(i, 0), n - 1), float(keys(abs(i - c)))) for i in range(first, first + 4)]


def keys(t: Fraction) -> Fraction:
    a = Fraction(-3, 4)
    if t <= 1:
        return (a + 2) * t**3 - (a + 3) * t**2 + 1
    return a * t**3 - 5 * a * t**2 + 8 * a * t - 4 * a


def lanczos3(c: Fraction, n: int) -> Taps:
    first = math.floor(c) - 2
    taps = [(i, sinc(i - c) * sinc((i - c) / 3)) for i in range(first, first + 6) if 0 <= i < n]
    norm = total(weight for _, weight in taps)
    return [(i, weight / norm) for i, weight in taps]


def sinc(t: Fraction) -> float:
    # Whole half-turns come off exactly, so the zeros are exact.
    turns = round(t)
    sign = -1 if turns % 2 else 1
    return sign * math.sin(math.pi * (t - turns)) / (math.pi * t) if t else 1.0
