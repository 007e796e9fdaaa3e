"""Tracing exact products with a constant weight of bytes, which is packed once for all traces."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from nativenn._arguments import Shape
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import current
from nativenn.ops._integer import integer_conv, integer_linear
from nativenn.ops._levels import Array
from nativenn.ops._window import over_images
from nativenn.traits import Window
from nativenn.traits._epilogue import NO_CLIP
from nativenn.traits._formats import pack_integers

# A group's filters are padded to 16, so with fewer than these the float kernels are quicker.
_FEWEST_FILTERS = 8
_INT32 = np.dtype(np.int32)

_Made = TypeVar("_Made")
_MADE_OF: dict[int, dict[Hashable, Any]] = {}


def kept(make: Callable[..., _Made], constant: Array, *settings: object) -> _Made:
    """Return ``make(constant, *settings)``, which is kept for as long as the constant lives.

    The result must not be a view of the constant, which would then live for ever.
    """
    whole = constant.base if isinstance(constant.base, np.ndarray) else constant
    made = _MADE_OF.get(id(whole))
    if made is None:
        made = _MADE_OF[id(whole)] = {}
        weakref.finalize(whole, _MADE_OF.pop, id(whole), None)
    view = constant.ctypes.data, constant.shape, constant.strides, constant.dtype
    key = make, view, *map(_fingerprint, settings)
    if key not in made:
        made[key] = make(constant, *settings)
    result: _Made = made[key]
    return result


def _fingerprint(setting: object) -> Hashable:
    if not isinstance(setting, np.ndarray):
        return setting
    import hashlib  # It loads OpenSSL, which a float model is spared.

    return setting.shape, setting.dtype, hashlib.sha1(setting.tobytes()).digest()


class ByteWeight(NamedTuple):
    """Levels with one zero point, or one for each filter, and likewise an int32 bias."""

    levels: Array
    zero: Array
    filters_last: bool = False
    """Whether a matrix is ``(terms, filters)``. Other weights are ``(filters, terms, *kernel)``."""
    bias: Array = np.zeros(1, _INT32)

    @property
    def filters(self) -> int:
        """The number of results in a row or a pixel."""
        return int(self.levels.shape[-1 if self.filters_last else 0])


def _packed(
    levels: Array, zero: Array, filters_last: bool, bias: Array, groups: int
) -> tuple[Array, Array]:
    by_filter = levels.T if filters_last else np.moveaxis(levels, 1, -1)
    return pack_integers(np.ascontiguousarray(by_filter), zero, bias=bias, groups=groups)


def _operands(
    x: Tensor, quantizer: Tensor, w: ByteWeight, scales: Array | None, groups: int
) -> tuple[Tensor | None, ...]:
    constant = current().constant
    packed, offsets = map(constant, kept(_packed, *w, groups))
    if scales is None:
        return None, x, quantizer, packed, offsets, None
    each = np.broadcast_to(scales.ravel(), w.filters).astype(quantizer.dtype)
    return None, x, quantizer, packed, offsets, constant(each)


def _epilogue(quantizer: Tensor, scales: Array | None) -> dict[str, object]:
    return {"clip": NO_CLIP, "out_zero": 0, "dtype": _INT32 if scales is None else quantizer.dtype}


def byte_product(
    x: Tensor, quantizer: Tensor, w: ByteWeight, scales: Array | None, bias: Tensor | None = None
) -> Tensor:
    """Return the int32 sums of `integer_linear`, or with ``scales`` its floats."""
    operands = _operands(x, quantizer, w, scales, 1)
    return integer_linear(*operands, bias, **_epilogue(quantizer, scales))


def suits_byte_convolution(filters: Shape, groups: int) -> bool:
    """Say whether `byte_convolution` takes filters of this shape, and is quick for them."""
    is_wide = groups == 1 or filters[0] // groups >= _FEWEST_FILTERS
    return len(filters) in (3, 4) and is_wide


def byte_convolution(
    x: Tensor,
    quantizer: Tensor,
    w: ByteWeight,
    scales: Array | None,
    bias: Tensor | None = None,
    *,
    window: Window,
    groups: int,
    shape: Shape,
) -> Tensor:
    """As `byte_product`, for lines or images with channels first, and a result of ``shape``."""
    batch, filters, *size = shape
    last = x.transpose(0, *range(2, x.ndim), 1)
    if x.ndim == 3:
        last, size = last.reshape(batch, 1, *last.shape[1:]), [1, *size]
    geometry = {"window": over_images(window), "groups": groups, "size": (*size, filters)}
    operands = _operands(last, quantizer, w, scales, groups)
    y = integer_conv(*operands, bias, **geometry, **_epilogue(quantizer, scales))
    return y.reshape(batch, *shape[2:], filters).transpose(0, x.ndim - 1, *range(1, x.ndim - 1))
