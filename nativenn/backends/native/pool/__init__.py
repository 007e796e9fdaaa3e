"""Pooling."""

from nativenn import traits
from nativenn.backends.native._base import Array, Native
from nativenn.backends.native.pool import _pool
from nativenn.traits import Window

__all__: list[str] = []


class NativePool(
    Native,
    traits.MaxPool2d[Array],
    traits.MaxPool3d[Array],
    traits.AvgPool2d[Array],
    traits.AvgPool3d[Array],
):
    def _max_pool2d(self, out: Array, x: Array, window: Window) -> None:
        _pool.pool(
            self._engine, out.ravel(), x.ravel(), None, None, _pool.MAX, x.shape, out.shape, window
        )

    def _max_pool2d_with_indices(
        self, out: Array, indices: Array, x: Array, window: Window
    ) -> None:
        _pool.pool(
            self._engine,
            out.ravel(),
            x.ravel(),
            None,
            indices.ravel(),
            _pool.MAX_INDICES,
            x.shape,
            out.shape,
            window,
        )

    def _max_pool2d_backprop(
        self, out: Array, dy: Array, x: Array, indices: Array | None, window: Window
    ) -> None:
        if indices is None:
            _pool.pool(
                self._engine,
                out.ravel(),
                x.ravel(),
                dy.ravel(),
                None,
                _pool.MAX_BACKWARD,
                x.shape,
                dy.shape,
                window,
            )
        else:
            planes = x.shape[0] * x.shape[1]
            _pool.unpool(self._engine, out.ravel(), dy.ravel(), indices.ravel(), planes)

    def _avg_pool2d(self, out: Array, x: Array, window: Window, count_include_pad: bool) -> None:
        _pool.pool(
            self._engine,
            out.ravel(),
            x.ravel(),
            None,
            None,
            _pool.MEAN,
            x.shape,
            out.shape,
            window,
            count_include_pad,
        )

    def _avg_pool2d_backprop(
        self, out: Array, dy: Array, window: Window, count_include_pad: bool
    ) -> None:
        _pool.pool(
            self._engine,
            out.ravel(),
            None,
            dy.ravel(),
            None,
            _pool.MEAN_BACKWARD,
            out.shape,
            dy.shape,
            window,
            count_include_pad,
        )

    # The kernels take either number of spatial axes.
    _max_pool3d = _max_pool2d
    _max_pool3d_with_indices = _max_pool2d_with_indices
    _max_pool3d_backprop = _max_pool2d_backprop
    _avg_pool3d = _avg_pool2d
    _avg_pool3d_backprop = _avg_pool2d_backprop
