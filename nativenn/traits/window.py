"""The geometry of a window that slides over the spatial axes of a tensor."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from nativenn._arguments import Shape, choice, is_sequence, per_axis, sequence
from nativenn._lengths import larger, smaller

PerAxis = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]
Pairs = tuple[tuple[int, int], ...]

# A stride, dilation or padding this large, times any length that fits in memory, fits in 64 bits.
MAX_STEP = 2**31 - 1


@dataclass(frozen=True)
class Window:
    """A sliding window, with one entry per spatial axis in each field.

    Along an axis, tap ``t`` of output ``o`` reads input ``o * stride + t * dilation - before``,
    where ``padding`` holds ``(before, after)``. The output's shape gives the number of windows:
    under ``ceil_mode``, the last one may hang over the padding.
    """

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]


def resolve_window(
    op: str,
    spatial: Shape,
    kernel: PerAxis,
    stride: PerAxis | None,
    padding: Padding,
    dilation: PerAxis,
    *,
    ceil_mode: bool = False,
    pooling: bool = False,
) -> tuple[Window, Shape]:
    """Return the window over an input of lengths ``spatial``, and the output's lengths.

    In ``pooling``, the stride defaults to the kernel, and every window must hold some input.
    """
    settings = kernel, stride, padding, dilation
    # Other settings may be unhashable, or equal to valid ones without being valid, as True is.
    cacheable = all(map(_is_plain, (spatial, *settings)))
    resolve = _cached_resolve if cacheable else _resolve
    return resolve(op, spatial, *settings, ceil_mode, pooling)


def _is_plain(setting: object) -> bool:
    if type(setting) is tuple:
        return len(setting) <= 3 and all(type(e) is int or _is_pair(e) for e in setting)
    return setting is None or type(setting) is int or type(setting) is str


def _is_pair(entry: object) -> bool:
    return type(entry) is tuple and len(entry) == 2 and type(entry[0]) is type(entry[1]) is int


def padding_pairs(op: str, padding: Any, axes: int) -> Pairs | None:
    """Return one ``(before, after)`` pair per axis, or ``None`` for ``"same"``."""
    if isinstance(padding, str):
        choice(op, "padding", padding, ("valid", "same"))
        return None if padding == "same" else ((0, 0),) * axes
    if not is_sequence(padding):
        return (_pair(op, padding),) * axes
    return tuple(_pair(op, entry) for entry in sequence(op, "padding", padding, axes))


def _pair(op: str, entry: Any) -> tuple[int, int]:
    before, after = per_axis(op, "padding", entry, 2, 0, MAX_STEP)
    return before, after


def _resolve(
    op: str,
    spatial: Shape,
    kernel: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
    pooling: bool,
) -> tuple[Window, Shape]:
    axes = len(spatial)
    kernel = per_axis(op, "the kernel size", kernel, axes, 1)
    if pooling and stride is None:
        stride = tuple(smaller(k, MAX_STEP) for k in kernel)
    stride = per_axis(op, "stride", stride, axes, 1, MAX_STEP)
    padding = padding_pairs(op, padding, axes)
    dilation = per_axis(op, "dilation", dilation, axes, 1, MAX_STEP)
    if 0 in spatial:
        raise ValueError(f"{op}: the input's spatial size is {spatial}, but no length may be 0")
    pairs, lengths = [], []
    for axis, (n, k, s, d) in enumerate(zip(spatial, kernel, stride, dilation, strict=True)):
        extent = d * (k - 1) + 1
        if padding is None:
            before, after = _pair(op, _same(n, s, extent))
            count = (n - 1) // s + 1
        else:
            before, after = padding[axis]
            count = _count_windows(before + n, after, s, extent, ceil_mode)
        if count < 1:
            raise ValueError(
                f"{op}: kernel {kernel} with dilation {dilation} spans {extent} along spatial "
                f"axis {axis}, but the input of size {spatial} has only {before + n + after} "
                "there, padding included"
            )
        if pooling and not _always_meets_input(n, count, s, d, extent, before):
            raise ValueError(
                f"{op}: along spatial axis {axis}, a window holds only padding (length {n}, "
                f"kernel {k}, stride {s}, padding {(before, after)}, dilation {d}); "
                "every window must hold some of the input"
            )
        pairs.append((before, after))
        lengths.append(count)
    return Window(kernel, stride, tuple(pairs), dilation), tuple(lengths)


_cached_resolve = lru_cache(maxsize=512)(_resolve)


def _count_windows(end: int, after: int, stride: int, extent: int, ceil_mode: bool) -> int:
    """The input ends at ``end``, counted from the start of the padding."""
    if not ceil_mode:
        return (end + after - extent) // stride + 1
    count = (end + after - extent + stride - 1) // stride + 1
    if after + stride <= extent:
        return count
    # The last window is dropped if it starts past the input.
    return larger(count - 1, smaller(count, (end - 1) // stride + 1))


def _same(n: int, stride: int, extent: int) -> tuple[int, int]:
    total = larger(0, (n - 1) // stride * stride + extent - n)
    return total // 2, total - total // 2


def _always_meets_input(n: int, count: int, s: int, d: int, extent: int, before: int) -> bool:
    if before >= extent or (count - 1) * s - before >= n:
        return False
    if d <= n:
        return True
    # Taps further apart than the input is long can step over it. Window o does so when
    # (o * s - before) % d >= n, which is when adding d - n carries into the quotient by d.
    first = -before % d
    return _floor_sum(count, s, first + d - n, d) == _floor_sum(count, s, first, d)


def _floor_sum(count: int, a: int, b: int, m: int) -> int:
    """Return the sum of ``(a * i + b) // m`` over ``range(count)``, in as few steps as a gcd."""
    whole = a // m * (count * (count - 1) // 2) + b // m * count
    top = a % m * count + b % m
    return whole if top < m else whole + _floor_sum(top // m, m, top % m, a % m)


def check_layout(op: str, name: str, shape: Shape, axes: int) -> None:
    """Require a batch of images (``axes`` is 2) or of volumes (3)."""
    if len(shape) != axes + 2:
        layout = "(N, C, H, W)" if axes == 2 else "(N, C, D, H, W)"
        raise ValueError(f"{op}: {name} has shape {shape}, but must be {layout}")
