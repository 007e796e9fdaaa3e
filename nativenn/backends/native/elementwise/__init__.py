"""Element-wise arithmetic and copies."""

from nativenn import traits
from nativenn.backends.native._base import Array, Native
from nativenn.backends.native.broadcast import _chains
from nativenn.backends.native.broadcast._programs import one_step
from nativenn.backends.native.elementwise import _dropout, _formulas
from nativenn.backends.native.movement import _strided


class NativeElementwise(
    Native,
    traits.Axpy[Array],
    traits.Axpys[Array],
    traits.Maximum[Array],
    traits.Scale[Array],
    traits.Add[Array],
    traits.Sub[Array],
    traits.Mul[Array],
    traits.Copy[Array],
    traits.Concat[Array],
    traits.Dropout[Array],
    traits.DropoutMask[Array],
):
    def _axpy(self, dst: Array, scale: float, a: Array) -> None:
        _formulas.apply(self._engine, dst, _formulas.AXPY, a, None, scale, 0.0)

    def _axpys(self, dst: Array, scale: float, a: Array) -> None:
        _formulas.apply(self._engine, dst, _formulas.AXPYS, a, None, scale, 0.0)

    def _scale(self, dst: Array, factor: float) -> None:
        _formulas.apply(self._engine, dst, _formulas.SCALE, None, None, factor, 0.0)

    def _fill_scalar(self, dst: Array, value: float) -> None:
        if self._are_plain(None, dst):
            _formulas.apply(self._engine, dst, _formulas.FILL, None, None, value, 0.0)
        else:
            super()._fill_scalar(dst, value)

    def _add(self, dst: Array, a: Array) -> None:
        _chains.run(self._engine, one_step("add"), (dst,), (dst, a))

    def _sub(self, out: Array, a: Array, b: Array) -> None:
        _chains.run(self._engine, one_step("subtract"), (out,), (a, b))

    def _mul(self, dst: Array, a: Array) -> None:
        _chains.run(self._engine, one_step("multiply"), (dst,), (dst, a))

    def _maximum(self, dst: Array, a: Array) -> None:
        _chains.run(self._engine, one_step("maximum"), (dst,), (dst, a))

    def _dropout(self, out: Array, x: Array, rate: float, seed: int) -> None:
        _dropout.dropout(self._engine, out, x, None, rate, seed)

    def _dropout_with_mask(self, y: Array, mask: Array, x: Array, rate: float, seed: int) -> None:
        _dropout.dropout(self._engine, y, x, mask, rate, seed)

    def _dropout_by_mask(self, out: Array, x: Array, mask: Array, rate: float) -> None:
        _dropout.dropout(self._engine, out, x, mask, rate, None)

    def _copy(self, dst: Array, a: Array) -> None:
        _strided.copy(self._engine, dst, a)

    def _concat(self, out: Array, tensors: tuple[Array, ...], axis: int) -> None:
        _strided.copy_blocks(self._engine, out, tensors, axis, True)

    def _split(self, out: tuple[Array, ...], x: Array, axis: int) -> None:
        _strided.copy_blocks(self._engine, x, out, axis, False)
