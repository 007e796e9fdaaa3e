"""What a slice selects of an axis, in formulas that hold at every length."""

import numbers
from typing import NamedTuple

from nativenn._arguments import MAX_ELEMENTS, describe
from nativenn._lengths import Length, larger, smaller, symbols_in

# A longer step is cut to the length of the axis, so that no offset overflows.
_LONG_STEP = 2**20


class AxisSlice(NamedTuple):
    """Evenly spaced places of an axis. ``start`` is never negative, even if there are none."""

    start: int
    length: int
    step: int = 1


def part_of(length: int, entry: slice) -> AxisSlice:
    """Return what Python's ``entry`` selects of an axis. Any of the numbers may be a `Length`."""
    start, stop, step = map(_limit, (entry.start, entry.stop, entry.step))
    if not symbols_in((length, start, stop, step)):
        places = range(length)[start:stop:step]
        return AxisSlice(
            places.start if places else 0, len(places), places.step if places[1:] else 1
        )
    if step is None:
        step = 1
    if step > 0:
        return _ascending(length, start, stop, step)
    if step == 0:
        raise ValueError("slice step cannot be zero")
    return _descending(length, start, stop, -step)


def from_front(index: int, length: int) -> int:
    """Return ``index + length`` for a negative index, and any other as it is."""
    return index + length * smaller(larger(-index, 0), 1) if _may_be_negative(index) else index


def _may_be_negative(index: int) -> bool:
    return larger(index, 0) is not index if isinstance(index, Length) else index < 0


def _limit(limit: object) -> int | None:
    if not (limit is None or isinstance(limit, numbers.Integral)):
        raise TypeError(
            f"index: a slice's limits decide a shape, so they must be integers, not "
            f"{describe(limit)}"
        )
    if limit is None or isinstance(limit, Length):
        return limit
    return max(-MAX_ELEMENTS, min(int(limit), MAX_ELEMENTS))


# Each limit is clamped only on the side that changes the count. So slices that are equally long,
# such as `x[1:]` and `x[:-1]`, get one formula.


def _ascending(length: int, start: int | None, stop: int | None, step: int) -> AxisSlice:
    first = 0 if start is None else from_front(start, length)
    if start is not None and _may_be_negative(start):
        first = length - smaller(length - first, length)
    end = length if stop is None or _is_past_any_axis(stop) else from_front(stop, length)
    count = _count(smaller(end, length) - first, step)
    return AxisSlice(smaller(first, length), count, _bounded(step, length))


def _descending(length: int, start: int | None, stop: int | None, step: int) -> AxisSlice:
    first = length - 1
    if start is not None and not _is_past_any_axis(start):
        first = smaller(from_front(start, length), first)
    end = -1
    if stop is not None and not _is_past_any_axis(-stop):
        end = larger(from_front(stop, length), end)
    return AxisSlice(larger(first, 0), _count(first - end, step), -_bounded(step, length))


def _is_past_any_axis(limit: int) -> bool:
    return type(limit) is int and limit == MAX_ELEMENTS


def _count(distance: int, step: int) -> int:
    return (larger(distance, 0) + step - 1) // step


def _bounded(step: int, length: int) -> int:
    return step if type(step) is int and step <= _LONG_STEP else smaller(step, length + 1)
