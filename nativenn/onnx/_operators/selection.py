"""Operators whose results have a length that comes from values. NumPy finds what they pick."""

from collections.abc import Iterator
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn import ops
from nativenn._arguments import INT64, axis_of
from nativenn._graph.reading import Measured, read, unpack
from nativenn.onnx._operators.context import RUN
from nativenn.onnx._operators.table import Flag, Frozen, Value, operator
from nativenn.ops._selection import nonzero_places

# Boxes are compared this many at a time, since a call of NumPy for each would take longer.
_BLOCK = 64


@operator()
def NonZero(x: Value) -> Any:
    # ONNX Runtime takes a scalar for a vector. Exporters ask again for each use of one mask.
    return RUN.get().once(nonzero_places, x if x.ndim else x.reshape(1))


@operator()
def Compress(x: Value, condition: Value, *, axis: int | None = None) -> Any:
    if condition.ndim != 1:
        raise ValueError("its condition must have one axis")
    length = x.size if axis is None else x.shape[axis_of("Compress", axis, x.shape)]
    return ops.take(x, ops.nonzero(condition[:length])[0], axis)


@operator(results=4)
def Unique(x: Value, *, axis: int | None = None, sorted: Flag = 1) -> Iterator[Any]:
    if axis is None:
        x, axis = x.reshape(x.size), 0
    axis = axis_of("Unique", axis, x.shape)
    length = x.shape[axis]
    (count,), found = read("Unique", _find_unique, [x], [length], options=(axis, sorted))
    firsts = unpack(found, function=itemgetter(0), shape=(count,), dtype=INT64)
    yield ops.take(x, firsts, axis)
    yield firsts
    yield unpack(found, function=itemgetter(1), shape=(length,), dtype=INT64)
    yield unpack(found, function=itemgetter(2), shape=(count,), dtype=INT64)


def _find_unique(x: NDArray[Any], axis: int, in_order: bool) -> Measured:
    """Find where each distinct slice first is, which of them each slice is, and their counts."""
    _, firsts, inverse, counts = np.unique(x, True, True, True, axis if x.ndim > 1 else None)
    inverse = inverse.reshape(-1)
    if not in_order:
        order = firsts.argsort()
        firsts, inverse, counts = firsts[order], order.argsort()[inverse], counts[order]
    return Measured([len(firsts)], (firsts, inverse, counts))


@operator()
def NonMaxSuppression(
    boxes: Frozen,
    scores: Frozen,
    most_per_class: Value = None,
    iou_threshold: Frozen = None,
    score_threshold: Frozen = None,
    *,
    center_point_box: Flag = 0,
) -> Any:
    if boxes.ndim != 3 or scores.ndim != 3 or boxes.shape != (*scores.shape[::2], 4):
        raise ValueError("it needs boxes of shape (N, B, 4), and scores of shape (N, classes, B)")
    given = {"most": most_per_class, "overlap": iou_threshold, "least_score": score_threshold}
    settings = {name: t for name, t in given.items() if t is not None and t.size}
    inputs = [boxes, scores, *(t.reshape(()) for t in settings.values())]
    options = tuple(settings), center_point_box
    (count,), kept = read("NonMaxSuppression", _suppress, inputs, [scores.size], options)
    return unpack(kept, function=np.asarray, shape=(count, 3), dtype=INT64)


def _suppress(boxes: NDArray[Any], scores: NDArray[Any], *rest: Any) -> Measured:
    """Find the image, the class and the number of each box that stays."""
    *arrays, names, is_centered = rest
    settings = dict(zip(names, arrays, strict=True))
    most, overlap = int(settings.get("most", 0)), settings.get("overlap", 0)
    if not 0 <= overlap <= 1:
        raise ValueError(f"NonMaxSuppression: iou_threshold is {overlap}, but must be from 0 to 1")
    first, second = boxes[..., :2], boxes[..., 2:]
    if is_centered:
        low, high = first - second / 2, first + second / 2
    else:
        low, high = np.minimum(first, second), np.maximum(first, second)
    areas = (high - low).prod(-1, keepdims=True)
    columns = np.concatenate([low, high, areas], -1).transpose(0, 2, 1)
    is_candidate = np.ones(scores.shape, bool)
    if "least_score" in settings:
        is_candidate = scores > settings["least_score"]
    kept: list[tuple[int, int, int]] = []
    for image, label in np.argwhere(is_candidate.any(-1)).tolist():
        candidates = np.flatnonzero(is_candidate[image, label])
        order = candidates[np.argsort(-scores[image, label, candidates], kind="stable")]
        chosen = order[_greedy_choice(columns[image][:, order], overlap, most)]
        kept += [(image, label, box) for box in chosen.tolist()]
    return Measured([len(kept)], np.array(kept, INT64).reshape(-1, 3))


def _greedy_choice(boxes: NDArray[Any], overlap: Any, most: int) -> list[int]:
    """Take boxes in order, but none that overlaps a taken one by more than ``overlap``."""
    chosen: list[int] = []
    for start in range(0, boxes.shape[1], _BLOCK):
        if len(chosen) >= most:
            break
        block = boxes[:, start : start + _BLOCK]
        left = np.flatnonzero(~_overlapping(block, boxes.take(chosen, 1), overlap).any(1))
        rivals = np.packbits(_overlapping(block[:, left], block[:, left], overlap), 1, "little")
        suppressed = 0  # a bit for each box that is left
        for i, place in enumerate(left.tolist()):
            if not suppressed >> i & 1:
                chosen.append(start + place)
                suppressed |= int.from_bytes(rivals[i].tobytes(), "little")
    return chosen[: max(most, 0)]


def _overlapping(first: NDArray[Any], second: NDArray[Any], overlap: Any) -> NDArray[Any]:
    """Compare each pair of boxes, which are columns of two low and two high ends and an area."""
    a, b = np.ascontiguousarray(first)[:, :, None], np.ascontiguousarray(second)[:, None]
    found: NDArray[Any] = (a[0] < b[2]) & (b[0] < a[2]) & (a[1] < b[3]) & (b[1] < a[3])
    touching = np.flatnonzero(found)
    a, b = first.take(touching // found.shape[1], 1), second.take(touching % found.shape[1], 1)
    shared = (np.minimum(a[2:4], b[2:4]) - np.maximum(a[:2], b[:2])).prod(0)
    found.flat[touching] = shared / (a[4] + b[4] - shared) > overlap
    return found
