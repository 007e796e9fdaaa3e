"""Element-wise arithmetic and copies."""

from collections.abc import Iterator

from nativenn import traits
from nativenn.backends.native._base import Array, Native
from nativenn.backends.native.elementwise import _dropout, _formulas
from nativenn.backends.native.movement import _strided

__all__: list[str] = []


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
):
    def _axpy(self, dst: Array, scale: float, a: Array) -> None:
        _formulas.apply(self._engine, dst, _formulas.AXPY, a, None, scale, 0.0)

    def _axpys(self, dst: Array, scale: float, a: Array) -> None:
        _formulas.apply(self._engine, dst, _formulas.AXPYS, a, None, scale, 0.0)

    def _scale(self, dst: Array, factor: float) -> None:
        _formulas.apply(self._engine, dst, _formulas.SCALE, None, None, factor, 0.0)

    def _add(self, dst: Array, a: Array) -> None:
        _formulas.apply(self._engine, dst, _formulas.ADD, a, None, 0.0, 0.0)

    def _sub(self, out: Array, a: Array, b: Array) -> None:
        _formulas.apply(self._engine, out, _formulas.SUB, a, b, 0.0, 0.0)

    def _mul(self, dst: Array, a: Array) -> None:
        _formulas.apply(self._engine, dst, _formulas.MUL, a, None, 0.0, 0.0)

    def _maximum(self, dst: Array, a: Array) -> None:
        _formulas.apply(self._engine, dst, _formulas.MAXIMUM, a, None, 0.0, 0.0)

    def _dropout(self, out: Array, x: Array, rate: float, seed: int) -> None:
        _dropout.dropout(self._engine, out, x, rate, seed)

    def _copy(self, dst: Array, a: Array) -> None:
        _strided.copy(self._engine, dst, a)

    def _concat(self, out: Array, tensors: tuple[Array, ...], axis: int) -> None:
        for block, part in _blocks(out, tensors, axis):
            _strided.copy(self._engine, block, part)

    def _split(self, out: tuple[Array, ...], x: Array, axis: int) -> None:
        for block, part in _blocks(x, out, axis):
            _strided.copy(self._engine, part, block)


def _blocks(whole: Array, parts: tuple[Array, ...], axis: int) -> Iterator[tuple[Array, Array]]:
    """Pair each part with its block of ``whole``."""
    before, start = (slice(None),) * axis, 0
    for part in parts:
        yield whole[(*before, slice(start, start + part.shape[axis]))], part
        start += part.shape[axis]
