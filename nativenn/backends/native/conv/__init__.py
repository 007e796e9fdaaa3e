"""Convolution.

`_conv` picks one of these methods for each pass. With channels first:

- Implicit GEMM (`_implicit_gemm`) has pixels in a vector's lanes. It runs any shape, and is the
  quickest for few channels or filters, and for 1x1 kernels.
- The direct method (`_direct`, `_direct_filter`) has filters in the lanes, and suits wide layers.
- The depthwise method (`_depthwise`, `_depthwise_input`) has channels in the lanes.
- `_small_images` takes many images of a few pixels.

With channels last:

- The direct method (`_nhwc`, `_nhwc_filter`) runs any shape.
- `_sliding` takes depthwise 3x3 layers.
- Winograd's F(2, 3), F(4, 3) and F(4, 5) (`_winograd`, `_winograd_filter`) take 3x3 and 5x5
  filters, and lines of 3 or 5 taps, at stride 1 and from about 16 channels.

The direct methods and Winograd's products share one micro-kernel (``simd/panel.h``), and one way to
give it filters (`_filters`). Its register tile is six rows by two vectors, or by four where there
are 32 registers. Few filters, and depthwise layers, get nine rows by one vector.

The backend keeps no filters between calls. It transposes plain ones a block at a time, which costs
a few percent when there are many pixels.
"""

import math

from nativenn import traits
from nativenn.backends.native._base import Array, Native
from nativenn.backends.native.conv import _conv, _im2col
from nativenn.backends.native.conv._conv import NCHW, NHWC, WINOGRAD
from nativenn.backends.native.conv._small_images import SmallImages, are_small
from nativenn.backends.native.runtime._engine import Engine
from nativenn.traits import Window
from nativenn.traits._epilogue import NO_CLIP, Clip

_CLIPS = {None: NO_CLIP, "relu": (0.0, math.inf)}
_POINTWISE = Window(kernel=(1, 1), stride=(1, 1), padding=((0, 0), (0, 0)), dilation=(1, 1))


class NativeConv(
    Native,
    traits.Conv2d[Array],
    traits.Conv3d[Array],
    traits.Im2col[Array],
    traits.Winograd[Array],
):
    def _conv2d_forward(self, out: Array, x: Array, w: Array, window: Window, groups: int) -> None:
        _forward(self._engine, out, x, w, None, None, window, groups)

    def _conv2d_fused(
        self,
        out: Array,
        x: Array,
        w: Array,
        bias: Array | None,
        activation: str | None,
        window: Window,
        groups: int,
    ) -> None:
        _forward(self._engine, out, x, w, bias, activation, window, groups)

    def _conv2d_backward_input(
        self, out: Array, dy: Array, w: Array, window: Window, groups: int
    ) -> None:
        if are_small(out, w, window):
            SmallImages(self._engine, window, groups).backward_input(out, dy, w)
        else:
            _conv.backward_input(self._engine, NCHW, out, dy, w, None, window, groups)

    def _conv2d_backward_filter(
        self, out: Array, x: Array, dy: Array, window: Window, groups: int
    ) -> None:
        if are_small(x, out, window):
            SmallImages(self._engine, window, groups).backward_filter(out, x, dy)
        else:
            _conv.backward_filter(self._engine, NCHW, out, x, dy, window, groups)

    # The kernels take either number of spatial axes.
    _conv3d_forward = _conv2d_forward
    _conv3d_fused = _conv2d_fused
    _conv3d_backward_input = _conv2d_backward_input
    _conv3d_backward_filter = _conv2d_backward_filter

    def _pack_filters(self, out: Array, w: Array) -> None:
        _conv.pack(self._engine, out, w)

    def _packed_linear(
        self, out: Array, x: Array, w: Array, bias: Array | None, residual: Array | None, clip: Clip
    ) -> None:
        """The direct method's tiles serve, with the rows as one line of pixels."""
        line = None if residual is None else residual[None, None]
        tensors = out[None, None], x[None, None], w, bias, line
        _conv.forward(self._engine, NHWC, *tensors, clip, _POINTWISE, 1)

    def _conv2d_nhwc(
        self,
        out: Array,
        x: Array,
        w: Array,
        bias: Array | None,
        residual: Array | None,
        clip: Clip,
        window: Window,
        groups: int,
    ) -> None:
        _conv.forward(self._engine, NHWC, out, x, w, bias, residual, clip, window, groups)

    def _conv2d_nhwc_backward_input(
        self, out: Array, dy: Array, w: Array, residual: Array | None, window: Window, groups: int
    ) -> None:
        _conv.backward_input(self._engine, NHWC, out, dy, w, residual, window, groups)

    def _conv2d_nhwc_backward_filter(
        self, out: Array, x: Array, dy: Array, window: Window, groups: int
    ) -> None:
        _conv.backward_filter(self._engine, NHWC, out, x, dy, window, groups)

    def _winograd_conv2d(
        self,
        out: Array,
        x: Array,
        w: Array,
        bias: Array | None,
        residual: Array | None,
        clip: Clip,
        window: Window,
    ) -> None:
        _conv.forward(self._engine, WINOGRAD, out, x, w, bias, residual, clip, window, 1)

    def _winograd_conv2d_backward_input(
        self, out: Array, dy: Array, w: Array, residual: Array | None, window: Window
    ) -> None:
        _conv.backward_input(self._engine, WINOGRAD, out, dy, w, residual, window, 1)

    def _winograd_conv2d_backward_filter(
        self, out: Array, x: Array, dy: Array, window: Window
    ) -> None:
        _conv.backward_filter(self._engine, WINOGRAD, out, x, dy, window, 1)

    def _im2col(self, out: Array, x: Array, window: Window) -> None:
        _im2col.convert(self._engine, x, out, window, True)

    def _col2im(self, out: Array, cols: Array, window: Window) -> None:
        _im2col.convert(self._engine, out, cols, window, False)


def _forward(
    engine: Engine,
    out: Array,
    x: Array,
    w: Array,
    bias: Array | None,
    activation: str | None,
    window: Window,
    groups: int,
) -> None:
    clip = _CLIPS[activation]
    if are_small(x, w, window):
        SmallImages(engine, window, groups).forward(out, x, w, bias, clip)
    else:
        _conv.forward(engine, NCHW, out, x, w, bias, None, clip, window, groups)
