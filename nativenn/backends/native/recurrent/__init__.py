"""Recurrent layers."""

from nativenn import traits
from nativenn.backends.native._base import Array, Native
from nativenn.backends.native.recurrent import _steps


class NativeRecurrent(Native, traits.Lstm[Array], traits.Gru[Array]):
    def _lstm(
        self,
        y: Array,
        last_h: Array,
        last_c: Array,
        saved: Array | None,
        x: Array,
        weight: Array,
        h: Array,
        c: Array,
        lengths: Array | None,
        reverse: bool,
    ) -> None:
        last_h[...], last_c[...] = h, c
        _steps.run(self._engine, x, None, y, last_h, last_c, saved, weight, None, lengths, reverse)

    def _lstm_backward(
        self,
        dx: Array,
        first_dh: Array,
        first_dc: Array,
        dy: Array,
        dh: Array,
        dc: Array,
        saved: Array,
        weight: Array,
        lengths: Array | None,
        reverse: bool,
    ) -> None:
        first_dh[...], first_dc[...] = dh, dc
        _steps.run(
            self._engine, dx, dx, dy, first_dh, first_dc, saved, weight, None, lengths, reverse
        )

    def _gru(
        self,
        y: Array,
        last_h: Array,
        saved: Array | None,
        x: Array,
        weight: Array,
        bias: Array,
        h: Array,
        lengths: Array | None,
        reverse: bool,
    ) -> None:
        last_h[...] = h
        _steps.run(self._engine, x, None, y, last_h, None, saved, weight, bias, lengths, reverse)

    def _gru_backward(
        self,
        dx: Array,
        dp: Array,
        first_dh: Array,
        dy: Array,
        dh: Array,
        saved: Array,
        weight: Array,
        lengths: Array | None,
        reverse: bool,
    ) -> None:
        first_dh[...] = dh
        _steps.run(self._engine, dx, dp, dy, first_dh, None, saved, weight, None, lengths, reverse)
