"""Convolution."""

from nativenn import traits
from nativenn.backends.native._base import Array, Native
from nativenn.backends.native.conv import _conv, _im2col
from nativenn.traits import Window

__all__: list[str] = []


class NativeConv(Native, traits.Conv2d[Array], traits.Conv3d[Array], traits.Im2col[Array]):
    def _conv2d_forward(self, out: Array, x: Array, w: Array, window: Window, groups: int) -> None:
        _conv.forward(
            self._engine,
            out.ravel(),
            x.ravel(),
            w.ravel(),
            None,
            False,
            x.shape,
            out.shape,
            window,
            groups,
        )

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
        relu = activation == "relu"
        _conv.forward(
            self._engine,
            out.ravel(),
            x.ravel(),
            w.ravel(),
            bias,
            relu,
            x.shape,
            out.shape,
            window,
            groups,
        )

    def _conv2d_backward_input(
        self, out: Array, dy: Array, w: Array, window: Window, groups: int
    ) -> None:
        _conv.backward_input(
            self._engine, out.ravel(), dy.ravel(), w.ravel(), out.shape, dy.shape, window, groups
        )

    def _conv2d_backward_filter(
        self, out: Array, x: Array, dy: Array, window: Window, groups: int
    ) -> None:
        _conv.backward_filter(
            self._engine, out.ravel(), x.ravel(), dy.ravel(), x.shape, dy.shape, window, groups
        )

    # The kernels take either number of spatial axes.
    _conv3d_forward = _conv2d_forward
    _conv3d_fused = _conv2d_fused
    _conv3d_backward_input = _conv2d_backward_input
    _conv3d_backward_filter = _conv2d_backward_filter

    def _im2col(self, out: Array, x: Array, window: Window) -> None:
        _im2col.convert(self._engine, out.ravel(), x.ravel(), x.shape, out.shape, window, True)

    def _col2im(self, out: Array, cols: Array, window: Window) -> None:
        _im2col.convert(
            self._engine, out.ravel(), cols.ravel(), out.shape, cols.shape, window, False
        )
