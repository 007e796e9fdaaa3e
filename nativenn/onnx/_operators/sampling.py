"""Sampling images at given points, and pooling given regions."""

import math
from typing import Any, Literal

from nativenn import ops
from nativenn._lengths import larger
from nativenn.onnx._operators.context import afford
from nativenn.onnx._operators.table import Flag, Known, Value, integers, operator


@operator(limit="1 to 3 spatial axes")
def GridSample(
    x: Value,
    grid: Value,
    *,
    align_corners: Flag = 0,
    mode: Literal["linear", "nearest", "cubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Any:
    aligned = bool(align_corners)
    y = ops.grid_sample(x, grid, mode=mode, padding_mode=padding_mode, align_corners=aligned)
    return y.astype(x.dtype)


@operator()
def AffineGrid(theta: Value, size: Known, *, align_corners: Flag = 0) -> Any:
    shape = integers(size)
    afford(math.prod(larger(length, 1) for length in shape[2:]))
    return ops.affine_grid(theta, shape, align_corners=bool(align_corners))


@operator(limit="`mode` is avg")
def RoiAlign(
    x: Value,
    boxes: Value,
    images: Value,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Any:
    return ops.roi_align(
        x,
        boxes,
        images,
        (output_height, output_width),
        spatial_scale=spatial_scale,
        sampling_ratio=sampling_ratio,
        aligned=coordinate_transformation_mode == "half_pixel",
    )
