"""Transposes, slices and gathers."""

from nativenn import traits
from nativenn._arguments import Shape
from nativenn.backends.native._base import Array, Native
from nativenn.backends.native.movement import _strided, _take

_SHARED_LOAD = 1 << 16  # bytes


class NativeMovement(Native, traits.Transpose[Array], traits.Slice[Array], traits.Gather[Array]):
    def _load(self, dst: Array, data: Array) -> None:
        """Each thread fetches that part of a batch which it is likely to work on."""
        if data.nbytes < _SHARED_LOAD and data.dtype is dst.dtype:
            dst[...] = data
        elif data.nbytes >= _SHARED_LOAD and self._are_plain(dst, data):
            _strided.copy(self._engine, dst, data)
        else:
            super()._load(dst, data)

    def _transpose(self, out: Array, x: Array, axes: Shape) -> None:
        _strided.copy(self._engine, out, x.transpose(axes))

    def _strided_slice(self, out: Array, x: Array, starts: Shape, steps: Shape) -> None:
        _strided.copy_part(self._engine, out, x, starts, steps, False)

    def _strided_slice_backward(self, out: Array, dy: Array, starts: Shape, steps: Shape) -> None:
        _strided.copy_part(self._engine, dy, out, starts, steps, True)

    def _update_slice(self, out: Array, x: Array, values: Array, start: Array, axis: int) -> None:
        _strided.update(self._engine, out, x, values, start, axis)

    def _take(self, out: Array, x: Array, indices: Array, axis: int) -> None:
        _take.take(self._engine, out, x, indices, axis, False)

    def _take_backward(self, out: Array, dy: Array, indices: Array, axis: int) -> None:
        _take.take(self._engine, dy, out, indices, axis, True)
