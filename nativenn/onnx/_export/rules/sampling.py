"""Functions that read images at given points, or write patches to them."""

from typing import Any

from nativenn._arguments import INT64
from nativenn.onnx._export.builder import Builder
from nativenn.onnx._export.rules.table import rule
from nativenn.traits.window import resolve_window


@rule
def grid_sample(b: Builder, x: Any, grid: Any, mode: str, padding: str, aligned: bool) -> str:
    settings = {"mode": mode, "padding_mode": padding, "align_corners": int(aligned)}
    return b("GridSample", b.typed(x), b.typed(grid), **settings)


@rule
def roi_align(
    b: Builder, x: Any, boxes: Any, images: Any, size: Any, scale: float, ratio: int, aligned: bool
) -> str:
    return b(
        "RoiAlign",
        b.typed(x),
        b.typed(boxes),
        b.typed(images, INT64),
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        output_height=b.result.shape[2],
        output_width=b.result.shape[3],
        sampling_ratio=ratio,
        spatial_scale=scale,
    )


@rule
def fold(b: Builder, x: Any, size: Any, *settings: Any) -> str:
    spatial = b.result.shape[2:]
    window, _ = resolve_window("fold", spatial, *settings)
    return b(
        "Col2Im",
        b.typed(x),
        list(spatial),
        list(window.kernel),
        dilations=window.dilation,
        pads=[pair[side] for side in (0, 1) for pair in window.padding],
        strides=window.stride,
    )
