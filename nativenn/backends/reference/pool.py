"""Pooling, for any number of spatial axes."""

import math
from itertools import product

from nativenn.backends.reference._ieee import total
from nativenn.backends.reference._storage import Array, Vector, chunks, store
from nativenn.backends.reference._windows import start, windows
from nativenn.traits import AvgPool2d, AvgPool3d, MaxPool2d, MaxPool3d, Window


class Pool(MaxPool2d[Array], MaxPool3d[Array], AvgPool2d[Array], AvgPool3d[Array]):
    def _max_pool3d(self, out: Array, x: Array, window: Window) -> None:
        store(out, maxima(x, out, window))

    def _max_pool3d_with_indices(
        self, out: Array, indices: Array, x: Array, window: Window
    ) -> None:
        store(out, maxima(x, out, window))
        store(indices, (i for found in winners(x, out, window) for i in found))

    def _max_pool3d_backprop(
        self, out: Array, dy: Array, x: Array, indices: Array | None, window: Window
    ) -> None:
        targets = winners(x, dy, window) if indices is None else chunks(indices, 2)
        sums = []
        for ds, found in zip(chunks(dy, 2), targets, strict=True):
            sums += share_out(ds, [[i] for i in found], out)
        store(out, sums)

    def _avg_pool3d(self, out: Array, x: Array, window: Window, count_include_pad: bool) -> None:
        counted = zip(boxes(x, out, window), counts(x, out, window, count_include_pad), strict=True)
        cases = product(chunks(x, 2), counted)
        store(out, (total([image[i] for i in box]) / count for image, (box, count) in cases))

    def _avg_pool3d_backprop(
        self, out: Array, dy: Array, window: Window, count_include_pad: bool
    ) -> None:
        targets, divisors = boxes(out, dy, window), counts(out, dy, window, count_include_pad)
        sums = []
        for ds in chunks(dy, 2):
            sums += share_out([d / n for d, n in zip(ds, divisors, strict=True)], targets, out)
        store(out, sums)

    _max_pool2d = _max_pool3d
    _max_pool2d_with_indices = _max_pool3d_with_indices
    _max_pool2d_backprop = _max_pool3d_backprop
    _avg_pool2d = _avg_pool3d
    _avg_pool2d_backprop = _avg_pool3d_backprop


def boxes(x: Array, y: Array, window: Window) -> list[list[int]]:
    """Return the pixels in each window; no windows if there are no planes to pool."""
    if not y.size:
        return []
    return [[i for _, i in reads] for reads in windows(window, x.shape[2:], y.shape[2:])]


def winner(image: Vector, box: list[int]) -> int:
    """Return the position of the last NaN, or else of the first maximum."""
    best = box[0]
    for i in box:
        if image[i] > image[best] or math.isnan(image[i]):
            best = i
    return best


def maxima(x: Array, y: Array, window: Window) -> list[float]:
    """Return the value that wins each window."""
    cases = product(chunks(x, 2), boxes(x, y, window))
    return [image[winner(image, box)] for image, box in cases]


def winners(x: Array, y: Array, window: Window) -> list[list[int]]:
    """Return the winning positions, plane by plane."""
    candidates = boxes(x, y, window)
    return [[winner(image, box) for box in candidates] for image in chunks(x, 2)]


def counts(x: Array, y: Array, window: Window, count_include_pad: bool) -> list[int]:
    """Return how many elements each window's average counts."""

    def count(axis: int, o: int) -> int:
        before, after = window.padding[axis] if count_include_pad else (0, 0)
        first = start(window, axis, o)
        return min(first + window.kernel[axis], x.shape[axis + 2] + after) - max(first, -before)

    if not y.size:
        return []
    sides = ([count(axis, o) for o in range(m)] for axis, m in enumerate(y.shape[2:]))
    return [math.prod(box) for box in product(*sides)]


def share_out(shares: Vector, targets: list[list[int]], x: Array) -> list[float]:
    """Return a plane of ``x`` in which each pixel sums the shares that have it as a target."""
    terms: list[list[float]] = [[] for _ in range(math.prod(x.shape[2:]))]
    for share, pixels in zip(shares, targets, strict=True):
        for i in pixels:
            terms[i].append(share)
    return [total(received) for received in terms]
