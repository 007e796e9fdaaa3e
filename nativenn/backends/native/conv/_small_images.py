"""The passes of convolution on NCHW tensors with many planes of few pixels.

The usual methods spend more on starting such a plane than on its arithmetic. A window that is the
whole image makes a plain product. Other images go through the kernels for channels last, a few at a
time.
"""

from dataclasses import dataclass

from nativenn.backends.native._base import Array
from nativenn.backends.native.conv import _conv
from nativenn.backends.native.conv._conv import NHWC
from nativenn.backends.native.elementwise import _formulas
from nativenn.backends.native.linalg import _matmul
from nativenn.backends.native.movement import _strided
from nativenn.backends.native.runtime._engine import Engine
from nativenn.backends.native.runtime._storage import empty
from nativenn.traits import Window
from nativenn.traits._epilogue import Clip

_MANY_PLANES = 256
_FEW_PIXELS = 32
_CHUNK = 1 << 17  # elements that are transposed at once, unless the filters have more


def are_small(x: Array, w: Array, window: Window) -> bool:
    """Say whether the passes for such an input and such filters belong here."""
    shape = x.shape
    if shape[0] * shape[1] < _MANY_PLANES or not (x.size and w.size):
        return False
    return (len(shape) == 4 and shape[2] * shape[3] <= _FEW_PIXELS) or _is_product(x, w, window)


def _is_product(x: Array, w: Array, window: Window) -> bool:
    return x.shape[1:] == w.shape[1:] and not any(map(any, window.padding))


@dataclass
class SmallImages:
    """The three passes, for the settings of one layer."""

    engine: Engine
    window: Window
    groups: int

    def forward(self, out: Array, x: Array, w: Array, bias: Array | None, clip: Clip) -> None:
        if _is_product(x, w, self.window):
            _matmul.gemm(self.engine, *_rows(out, x, w), False, True, 1, 0, bias, clip[0] == 0)
            return
        for part in _parts(x, w, out):
            y, images = _room(out[part]), self._last(x[part])
            _conv.forward(self.engine, NHWC, y, images, w, bias, None, clip, *self._geometry)
            _strided.copy(self.engine, out[part], y.transpose(0, 3, 1, 2))

    def backward_input(self, out: Array, dy: Array, w: Array) -> None:
        if _is_product(out, w, self.window):
            _matmul.gemm(self.engine, *_rows(out, dy, w), False, False, 1, 0)
            return
        for part in _parts(out, w, dy):
            dx, above = _room(out[part]), self._last(dy[part])
            _conv.backward_input(self.engine, NHWC, dx, above, w, None, *self._geometry)
            _strided.copy(self.engine, out[part], dx.transpose(0, 3, 1, 2))

    def backward_filter(self, out: Array, x: Array, dy: Array) -> None:
        if _is_product(x, out, self.window):
            _matmul.gemm(self.engine, *_rows(out, dy, x), True, False, 1, 0)
            return
        for part in _parts(x, out, dy):
            dw = empty(out.shape, out.dtype) if part.start else out
            factors = self._last(x[part]), self._last(dy[part])
            _conv.backward_filter(self.engine, NHWC, dw, *factors, *self._geometry)
            if part.start:
                _formulas.apply(self.engine, out, _formulas.AXPY, dw, None, 1.0, 0.0)

    @property
    def _geometry(self) -> tuple[Window, int]:
        return self.window, self.groups

    def _last(self, images: Array) -> Array:
        moved = _room(images)
        _strided.copy(self.engine, moved, images.transpose(0, 2, 3, 1))
        return moved


def _rows(out: Array, a: Array, b: Array) -> tuple[Array, Array, Array]:
    return out.reshape(len(out), -1), a.reshape(len(a), -1), b.reshape(len(b), -1)


def _parts(x: Array, w: Array, y: Array) -> list[slice]:
    step = max(max(_CHUNK, 2 * w.size) * len(x) // (x.size + y.size), 1)
    return [slice(start, start + step) for start in range(0, len(x), step)]


def _room(images: Array) -> Array:
    count, channels, *size = images.shape
    return empty((count, *size, channels), images.dtype)
