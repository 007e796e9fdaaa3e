"""The formats of weights with fewer bits, and the layout in which kernels read them.

A weight is ``(filters, terms)``, or ``(filters, kh, kw, terms)`` for a convolution. It has three
forms: float32; *stored*, which is its values and scales in that same order; and *packed*.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import Shape, choice
from nativenn.traits.channels_last import LANES

Array = NDArray[Any]
Weight = tuple[Array, Array | None]
"""Values and their scales. The 16-bit formats have no scales."""

BLOCK = 32
"""How many neighbouring terms share a scale."""

# So many weights are converted at a time, which keeps the temporary arrays in the cache.
_CHUNK = 1 << 16
# The search for an int4 block's scale tries to put its extreme at each of these levels.
_INT4_EXTREMES = (-8.0, -8.8, -8.4, -7.6, -7.2, -6.8, 7.0, 7.4)


class Format(NamedTuple):
    """One way to hold a weight."""

    name: str
    bits: int
    block: int
    """The terms that share a scale, or 0 if there are no scales."""
    dtype: np.dtype[Any]
    """The type of the stored values."""
    narrow: Callable[[Array], Weight]
    """Takes float32 ``(..., terms)`` to values, and to a scale for each such line."""
    widen: Callable[[Array], Array]
    """Takes stored values to the float32 numbers that the scales multiply."""

    @property
    def lane_bytes(self) -> int:
        """The bytes of one filter that lie together when packed."""
        return 4 if self.block else 2


def _to_bfloat16(w: Array) -> Weight:
    bits = np.ascontiguousarray(w).view(np.uint32)
    rounded = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
    return np.where(np.isnan(w), 0x7FC0, rounded).astype(np.uint16), None


def _from_bfloat16(values: Array) -> Array:
    return (values.astype(np.uint32) << 16).view(np.float32)


def _to_float16(w: Array) -> Weight:
    return w.astype(np.float16).view(np.uint16), None


def _from_float16(values: Array) -> Array:
    return values.view(np.float16).astype(np.float32)


def _levels(w: Array, scales: Array, low: int, high: int) -> Array:
    levels: Array = np.clip(np.rint(w / np.where(scales == 0, 1, scales)), low, high)
    return levels


def _to_int8(w: Array) -> Weight:
    scales = np.abs(w).max(-1, keepdims=True, initial=0) / np.float32(127)
    return _levels(w, scales, -127, 127).astype(np.int8), scales


def _from_int8(values: Array) -> Array:
    return values.astype(np.float32)


def _to_int4(w: Array) -> Weight:
    """Round at several scales, refit each by least squares, and keep the one that errs least."""
    extreme = np.take_along_axis(w, np.abs(w).argmax(-1)[..., None], -1)
    unit = w / np.where(extreme == 0, 1, extreme)
    best, best_gain = np.zeros_like(extreme), np.zeros_like(extreme)
    for level in _INT4_EXTREMES:
        levels = np.clip(np.rint(unit * level), -8, 7)
        along = np.einsum("...i,...i", levels, unit)[..., None]
        fitted = along / np.maximum(np.einsum("...i,...i", levels, levels)[..., None], 1)
        better = along * fitted > best_gain
        best, best_gain = np.where(better, fitted, best), np.maximum(along * fitted, best_gain)
    scales = best * extreme
    return _join_nibbles((_levels(w, scales, -8, 7) + 8).astype(np.uint8)), scales


def _from_int4(values: Array) -> Array:
    return _split_nibbles(values).astype(np.float32) - 8


def _join_nibbles(codes: Array) -> Array:
    return np.asarray(codes[..., 0::2] | (codes[..., 1::2] << 4))


def _split_nibbles(values: Array) -> Array:
    pairs = np.stack([values & 15, values >> 4], -1)
    return pairs.reshape(*values.shape[:-1], 2 * values.shape[-1])


FORMATS = {
    entry.name: entry
    for entry in (
        Format("bfloat16", 16, 0, np.dtype(np.uint16), _to_bfloat16, _from_bfloat16),
        Format("float16", 16, 0, np.dtype(np.uint16), _to_float16, _from_float16),
        Format("int8", 8, BLOCK, np.dtype(np.int8), _to_int8, _from_int8),
        Format("int4", 4, BLOCK, np.dtype(np.uint8), _to_int4, _from_int4),
    )
}


def format_named(op: str, name: str) -> Format:
    """Return the row of `FORMATS` that has this name."""
    choice(op, "format", name, tuple(FORMATS))
    return FORMATS[name]


def blocks_of(terms: int) -> int:
    """Count the blocks along the last axis, of which the last may be short."""
    return -(-terms // BLOCK)


def stored_shapes(format: str, shape: Shape, by_filter: bool = False) -> tuple[Shape, Shape | None]:
    """Return the shapes of the stored values and scales of a weight of ``shape``."""
    *lines, terms = shape
    if not FORMATS[format].block:
        return shape, None
    scales = (shape[0], *[1] * len(lines)) if by_filter else (*lines, blocks_of(terms))
    return (shape if format == "int8" else (*lines, blocks_of(terms) * BLOCK // 2)), scales


def packed_shapes(format: str, shape: Shape, by_filter: bool = False) -> tuple[Shape, Shape | None]:
    """Return the shapes of the packed bytes and scales of a weight of ``shape``."""
    entry = FORMATS[format]
    filters, *taps, terms = shape
    panels = -(-filters // LANES)
    if not entry.block:
        return (panels, *taps, terms, LANES, 2), None
    scales = 1 if by_filter else math.prod(taps) * blocks_of(terms)
    return (panels, *taps, blocks_of(terms) * entry.bits, LANES, 4), (panels, scales, LANES)


def quantize_weight(w: Array, format: str, *, by_filter: bool = False) -> Weight:
    """Return the stored form of a float weight. ``by_filter`` gives int8 one scale a filter.

    An int4 byte holds two terms, each plus 8, with the first in its low half.
    """
    entry = format_named("quantize", format)
    if by_filter and format != "int8":
        raise ValueError(f"quantize: {format} cannot have one scale for each filter")
    values_shape, scales_shape = stored_shapes(format, w.shape, by_filter)
    values = np.empty(values_shape, entry.dtype)
    scales = None if scales_shape is None else np.empty(scales_shape, np.float32)
    for rows in _chunks(w.shape):
        with np.errstate(over="ignore"):
            part = np.asarray(w[rows], np.float32)
            if scales is None:
                values[rows] = entry.narrow(part)[0]
                if np.any(np.isinf(entry.widen(values[rows])) & np.isfinite(w[rows])):
                    raise ValueError(f"quantize: a weight is too large for {format}")
                continue
        if not np.isfinite(part).all():
            raise ValueError(f"quantize: a weight is NaN or infinite, which {format} cannot hold")
        if by_filter:
            lines = part.reshape(len(part), -1)
        else:
            lines = _padded(part, -1, BLOCK).reshape(-1, BLOCK)
        codes, found = entry.narrow(lines)
        assert found is not None
        values[rows] = codes.reshape(*part.shape[:-1], -1)[..., : values.shape[-1]]
        scales[rows] = found.reshape(scales[rows].shape)
    return values, scales


def widen_weight(values: Array, scales: Array | None, format: str, terms: int) -> Array:
    """Return a stored weight, whose last axis has ``terms``, in float32."""
    wide = FORMATS[format].widen(values)[..., :terms]
    if scales is None:
        return wide
    return wide * (scales if scales.shape[-1] == 1 else scales.repeat(BLOCK, -1)[..., :terms])


def pack_weight(values: Array, scales: Array | None, format: str) -> Weight:
    """Return the packed form of a stored weight: uint8, and float32 scales.

    Filter ``k`` is at ``[k // 16, ..., k % 16, :]``, and its scales at ``[k // 16, :, k % 16]``.
    A lane holds one 16-bit term; or four int8 terms, each plus 128; or eight int4 terms, each plus
    8, of which the first four are the low halves of its bytes. The terms are padded with zeros to
    whole blocks, and the filters to whole panels of 16.
    """
    if format == "int8":
        lanes = _padded(values, -1, BLOCK).view(np.uint8) ^ 128
    elif format == "int4":
        codes = _split_nibbles(values).reshape(*values.shape[:-1], values.shape[-1] // 4, 2, 4)
        lanes = (codes[..., 0, :] | (codes[..., 1, :] << 4)).reshape(values.shape)
    else:
        lanes = np.ascontiguousarray(values).view(np.uint8)
    packed = _interleaved(lanes, FORMATS[format].lane_bytes)
    if scales is None:
        return packed, None
    lines = np.ascontiguousarray(scales).reshape(len(scales), math.prod(scales.shape[1:]))
    return packed, _interleaved(lines.view(np.uint8), 4).view(np.float32)[..., 0]


def unpack_weight(w: Array, scales: Array | None, format: str, shape: Shape) -> Weight:
    """Return the stored form of a packed weight of ``shape``."""
    lanes = separated(w, shape[0])
    if scales is None:
        return lanes.view(np.uint16), None
    if format == "int8":
        values = (lanes[..., : shape[-1]] ^ 128).view(np.int8)
    else:
        fours = lanes.reshape(*lanes.shape[:-1], lanes.shape[-1] // 4, 4)
        values = _join_nibbles(np.concatenate([fours & 15, fours >> 4], -1)).reshape(lanes.shape)
    _, scales_shape = stored_shapes(format, shape, by_filter=scales.shape[1] == 1)
    assert scales_shape is not None
    return values, separated(scales[..., None], shape[0]).reshape(scales_shape)


def pack_integers(
    w: Array, zero_points: Array | int = 0, *, bias: Array | int = 0, groups: int = 1
) -> tuple[Array, Array]:
    """Return the ``w`` and ``offsets`` of `IntegerProduct` for a uint8 or int8 weight.

    ``zero_points`` and the int32 ``bias`` have one entry, or one for each filter. The result is
    ``(groups, panels, steps, 16, 4)``: each filter's terms in their order, as uint8, which for int8
    is each plus 128. They are padded with zero bytes to whole steps. ``offsets`` has a column for
    each filter, with its zero point as uint8, the sum of its terms less that, and its bias.
    """
    if w.dtype not in (np.uint8, np.int8):
        raise TypeError(f"pack_integers: w is {w.dtype}, but must be uint8 or int8")
    shift = 128 if w.dtype == np.int8 else 0
    filters, terms = len(w), math.prod(w.shape[1:])
    lines = w.reshape(filters, terms).view(np.uint8) ^ np.uint8(shift)
    zeros = np.broadcast_to(np.asarray(zero_points, np.int64).ravel() + shift, filters)
    sums = lines.sum(1, np.int64) - terms * zeros
    offsets = np.stack([zeros, sums, np.broadcast_to(np.ravel(bias), filters)]).astype(np.int32)
    packed = _aligned((groups, -(-filters // groups // LANES), -(-terms // 4), LANES, 4))
    for group, part in zip(packed, np.split(_padded(lines, -1, 4), groups), strict=True):
        _interleaved(part, 4, group)
    return packed, offsets


def separated(packed: Array, filters: int) -> Array:
    """Return ``(filters, ..., steps * n)`` for panels ``(panels, ..., steps, 16, n)``."""
    panels, *taps, steps, lanes, width = packed.shape
    whole_lanes = np.ascontiguousarray(packed).view(f"u{width * packed.itemsize}")[..., 0]
    lines = np.ascontiguousarray(np.moveaxis(whole_lanes, -1, 1))
    return lines.reshape(panels * lanes, *taps, steps)[:filters].view(packed.dtype)


def _interleaved(lines: Array, width: int, out: Array | None = None) -> Array:
    """The inverse of `separated`, for bytes."""
    whole_lanes = np.ascontiguousarray(_padded(lines, 0, LANES)).view(f"u{width}")
    panels = whole_lanes.reshape(len(whole_lanes) // LANES, LANES, *whole_lanes.shape[1:])
    if out is None:
        out = _aligned((len(panels), *panels.shape[2:], LANES, width))
    out.view(f"u{width}")[..., 0] = np.moveaxis(panels, 1, -1)
    return out


def _aligned(shape: Shape) -> Array:
    """Allocate bytes from the start of a cache line, so that no step of a panel straddles two."""
    memory = np.empty(math.prod(shape) + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][: math.prod(shape)].reshape(shape)


def _padded(t: Array, axis: int, multiple: int) -> Array:
    amounts = [(0, 0)] * t.ndim
    amounts[axis] = (0, -t.shape[axis] % multiple)
    return np.pad(t, amounts) if amounts[axis][1] else t


def _chunks(shape: Shape) -> Iterator[slice]:
    count = max(1, _CHUNK // max(1, math.prod(shape[1:])))
    return (slice(start, start + count) for start in range(0, shape[0], count))
