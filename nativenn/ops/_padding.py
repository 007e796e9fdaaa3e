"""Padding, with a constant or with the tensor's own elements."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import INT64, choice, real
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import current, operation
from nativenn._lengths import larger, symbols_in
from nativenn._lengths.sameness import same
from nativenn.ops._arithmetic import where
from nativenn.ops._base import Operand, filled, made_by, numbers_in, present_array, public, tensor
from nativenn.ops._indexing import place, take_op
from nativenn.ops._movement import concat, ones_like


@public
def pad(
    x: Operand, pad_width: Any, mode: str = "constant", *, constant_values: float = 0
) -> Tensor:
    """Pad by one width for all, or by ``(before, after)`` for all axes or for each.

    The modes are NumPy's ``"constant"``, ``"edge"``, ``"reflect"``, ``"symmetric"`` and ``"wrap"``.
    """
    x = tensor("pad", x)
    choice("pad", "mode", mode, ("constant", "edge", "reflect", "symmetric", "wrap"))
    pairs = _pairs(pad_width, x)
    if mode != "constant":
        for axis, (before, after) in enumerate(pairs):
            x = _extended(x, axis, before, after, mode)
        return x
    shape = tuple(length + sum(pair) for length, pair in zip(x.shape, pairs, strict=True))
    spacing = {"starts": tuple(before for before, _ in pairs), "steps": (1,) * x.ndim}
    padded = place(x, shape=shape, **spacing)
    if same(real("pad", "constant_values", constant_values), 0):
        return padded
    inside = place(ones_like(x), shape=shape, **spacing) > 0
    return where(inside, padded, filled((), constant_values, x.dtype))


def _pairs(pad_width: Any, x: Tensor) -> list[tuple[int, int]]:
    """Return the widths before and after each axis."""
    array = present_array("pad", pad_width) if symbols_in(pad_width) else np.asarray(pad_width)
    fits = array.shape in [(), (1,), (2,), *((n, k) for n in (1, x.ndim) for k in (1, 2))]
    widths = numbers_in(pad_width)
    if not (fits and array.dtype.kind in "iu" and all(width >= 0 for width in widths)):
        raise ValueError(
            f"pad: pad_width is {pad_width}, but for shape {x.shape} it must be a width, a pair of "
            f"them or {x.ndim} pairs, none negative"
        )
    places = np.broadcast_to(np.arange(array.size).reshape(array.shape), (x.ndim, 2))
    return [(widths[before], widths[after]) for before, after in places]


def _extended(x: Tensor, axis: int, before: int, after: int, mode: str) -> Tensor:
    length = x.shape[axis]
    if same(before + after, 0):
        return x
    if not length and before + after:
        raise ValueError(f"pad: axis {axis} of shape {x.shape} is empty, so {mode!r} cannot pad it")
    if not symbols_in((length, before, after)):
        sources = source_places(np.arange(-before, length + after), length, mode)
        return take_op(x, current().constant(sources), axis=axis)

    # A free axis gets indices for its borders alone, since no shape may keep a long array.
    def border(start: int, count: int) -> Tensor:
        return take_op(x, border_op(start=start, count=count, length=length, mode=mode), axis=axis)

    parts = [x]
    if not same(before, 0):
        parts.insert(0, border(-before, before))
    if not same(after, 0):
        parts.append(border(length, after))
    return concat(parts, axis)


def source_places(places: Any, length: int, mode: str) -> Any:
    """Return the place inside an axis that padding copies to each of an array or a tensor."""
    if mode == "edge":
        return np.minimum(np.maximum(places, 0), length - 1)
    if mode == "wrap":
        return places % length
    if mode == "symmetric":
        places = places % (2 * length)
        return np.minimum(places, 2 * length - 1 - places)
    period = larger(2 * length - 2, 1)
    places = places % period
    return np.minimum(places, period - places)


@operation(early=True)
def border_op(start: int, count: int, length: int, mode: str) -> Spec:
    """The `source_places` of ``count`` places from ``start`` on."""
    return Spec((count,), INT64)


def _border_in_numpy(start: int, count: int, length: int, mode: str) -> NDArray[Any]:
    return np.asarray(source_places(np.arange(start, start + count), length, mode))


border_op.lowering(made_by(_border_in_numpy))
