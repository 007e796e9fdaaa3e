"""Pooling regions of images to one size. NumPy does it, as two small products for each region."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import Shape, flag, integer, per_axis, real
from nativenn._graph.node import Gradients
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import operation
from nativenn.ops._base import Operand, floats, public
from nativenn.ops._indexing import positions
from nativenn.traits.window import PerAxis

_MOST_SAMPLES = 1024
_WEIGHTS_AT_ONCE = 2**20  # of the regions that are prepared together


class _RoiSettings(NamedTuple):
    size: Shape
    scale: float
    ratio: int
    aligned: bool


@operation()
def _roi_align(x: Tensor, boxes: Tensor, images: Tensor, sampling: _RoiSettings) -> Spec:
    """The images and the result have their channels last."""
    return Spec((boxes.shape[0], *sampling.size, x.shape[3]), x.dtype)


@operation()
def _roi_align_grad(
    dy: Tensor, boxes: Tensor, images: Tensor, sampling: _RoiSettings, shape: Shape
) -> Spec:
    return Spec(shape, dy.dtype)


@_roi_align.gradient
def _roi_align_gradients(
    dy: Tensor, y: Tensor, x: Tensor, *regions: Tensor, sampling: _RoiSettings
) -> Gradients:
    return [_roi_align_grad(dy, *regions, sampling=sampling, shape=x.shape)]


_roi_align_grad.gradient(
    lambda dy, y, x, *regions, sampling, shape: [_roi_align(dy, *regions, sampling=sampling)]
)


@_roi_align.on_host
def _pool(
    x: NDArray[Any], boxes: NDArray[Any], images: NDArray[Any], sampling: _RoiSettings
) -> NDArray[Any]:
    channels = x.shape[3]
    y = np.empty((len(boxes), *sampling.size, channels), x.dtype)
    for i, (crop, down, across) in enumerate(_regions(x, boxes, images, sampling)):
        height, width, _ = crop.shape
        rows = down @ crop.reshape(height, width * channels)
        np.matmul(across, rows.reshape(len(down), width, channels), out=y[i])
    return y


@_roi_align_grad.on_host
def _spread(
    dy: NDArray[Any],
    boxes: NDArray[Any],
    images: NDArray[Any],
    sampling: _RoiSettings,
    shape: Shape,
) -> NDArray[Any]:
    dx = np.zeros(shape, dy.dtype)
    for i, (crop, down, across) in enumerate(_regions(dx, boxes, images, sampling)):
        crop += np.tensordot(down, across.T @ dy[i], (0, 0))
    return dx


def _regions(
    x: NDArray[Any], boxes: NDArray[Any], images: NDArray[Any], sampling: _RoiSettings
) -> Iterator[tuple[NDArray[Any], NDArray[Any], NDArray[Any]]]:
    """Yield a view of the pixels that each region reads, and their weights along each axis."""
    corners = boxes * x.dtype.type(sampling.scale) - x.dtype.type(0.5 * sampling.aligned)
    count = 1 + _WEIGHTS_AT_ONCE // (max(sampling.size) * max(*x.shape[1:3], sampling.ratio))
    for first in range(0, len(boxes), count):
        part = slice(first, first + count)
        left, top, right, bottom = corners[part].T
        vertical = _weights(top, bottom, sampling.size[0], x.shape[1], sampling)
        horizontal = _weights(left, right, sampling.size[1], x.shape[2], sampling)
        for image, (rows, down), (columns, across) in zip(
            images[part], vertical, horizontal, strict=True
        ):
            yield x[image, rows, columns], down, across


def _weights(
    starts: NDArray[Any], ends: NDArray[Any], bins: int, length: int, sampling: _RoiSettings
) -> Iterator[tuple[slice, NDArray[Any]]]:
    """Yield each region's span of an axis, and the weight of each pixel there in each bin."""
    extents = ends - starts if sampling.aligned else np.maximum(ends - starts, 1)
    widths = (extents / bins)[:, None, None]
    counts = np.full_like(widths, sampling.ratio) if sampling.ratio else np.ceil(widths)
    origins = starts[:, None, None] + np.arange(bins, dtype=starts.dtype)[:, None] * widths
    samples = np.arange(sampling.ratio, dtype=starts.dtype)
    if not sampling.ratio:
        # Samples lie over half a pixel apart, so few of a huge box's are in the image.
        most = np.clip(np.nan_to_num(counts), 0, 2 * length + 8).max()
        skipped = np.maximum(np.floor((-1 - origins) * counts / widths) - 1, 0)
        samples = skipped + np.arange(most, dtype=starts.dtype)
    at = origins + (samples + 0.5) * widths / counts
    counted = (samples < counts) & (at >= -1) & (at <= length)
    at, shares = np.where(counted, np.clip(at, 0, length - 1), 0), np.where(counted, 1 / counts, 0)
    below, lines = at.astype(np.intp), len(starts) * bins
    places = np.arange(lines).reshape(-1, bins, 1) * (length + 1) + below
    upper = (at - below) * shares
    sums = np.bincount(places.ravel(), (shares - upper).ravel(), lines * (length + 1))
    sums += np.bincount(places.ravel() + 1, upper.ravel(), lines * (length + 1))
    weights = sums.reshape(-1, bins, length + 1)[..., :length].astype(starts.dtype)
    used = np.asarray(weights.any(1))
    firsts, stops = used.argmax(1), (length - used[:, ::-1].argmax(1)) * used.any(1)
    for matrix, first, stop in zip(weights, firsts, stops, strict=True):
        yield slice(first, stop), matrix[:, first:stop]


@public
def roi_align(
    x: Operand,
    boxes: Operand,
    batch_indices: Operand,
    output_size: PerAxis,
    *,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    aligned: bool = True,
) -> Tensor:
    """Return ``(R, C, *output_size)``: the means over the bins of each box, in ``(N, C, H, W)``.

    A box is ``(left, top, right, bottom)``, which times ``spatial_scale`` is in pixels, and has no
    gradient. A bin has ``sampling_ratio`` bilinear samples a side, or for 0 one for each pixel.
    With ``aligned``, the first pixel's centre is at 0.5, and otherwise at 0.
    """
    op = "roi_align"
    x, boxes = floats(op, x, boxes)
    if x.ndim != 4 or 0 in x.shape[2:]:
        raise ValueError(f"{op}: x has shape {x.shape}, but must be (N, C, H, W), with pixels")
    images = positions(op, batch_indices, x.shape[0], 0)
    if images.ndim != 1 or boxes.shape != (images.size, 4):
        raise ValueError(f"{op}: shapes {boxes.shape} and {images.shape} are not (R, 4) and (R,)")
    sampling = _RoiSettings(
        per_axis(op, "output_size", output_size, 2, 1, _MOST_SAMPLES),
        real(op, "spatial_scale", spatial_scale),
        integer(op, "sampling_ratio", sampling_ratio, 0, _MOST_SAMPLES),
        flag(op, "aligned", aligned),
    )
    pooled = _roi_align(x.transpose(0, 2, 3, 1), boxes, images, sampling=sampling)
    return pooled.transpose(0, 3, 1, 2)
