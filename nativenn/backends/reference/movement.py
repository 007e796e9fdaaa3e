"""Transposes, slices and gathers."""

import itertools
from collections.abc import Iterable, Sequence

from nativenn.backends.reference._ieee import total
from nativenn.backends.reference._storage import Array, Shape, store, values
from nativenn.traits import Gather, Slice, Transpose


class Movement(Transpose[Array], Slice[Array], Gather[Array]):
    def _transpose(self, out: Array, x: Array, axes: Shape) -> None:
        back = [axes.index(axis) for axis in range(x.ndim)]
        store(out, (x.item(tuple(index[i] for i in back)) for index in _indices(out)))

    def _strided_slice(self, out: Array, x: Array, starts: Shape, steps: Shape) -> None:
        store(out, map(x.item, _spaced(out, starts, steps)))

    def _strided_slice_backward(self, out: Array, dy: Array, starts: Shape, steps: Shape) -> None:
        _sum_into(out, _spaced(dy, starts, steps), dy)

    def _update_slice(self, out: Array, x: Array, values: Array, start: Array, axis: int) -> None:
        corner = tuple(int(start) if i == axis else 0 for i in range(x.ndim))
        new = dict(zip(_spaced(values, corner, (1,) * x.ndim), values.flat, strict=True))
        store(out, [new.get(index, x.item(index)) for index in _indices(x)])

    def _take(self, out: Array, x: Array, indices: Array, axis: int) -> None:
        store(out, map(x.item, _taken(x, indices, axis)))

    def _take_backward(self, out: Array, dy: Array, indices: Array, axis: int) -> None:
        _sum_into(out, _taken(out, indices, axis), dy)


def _product(axes: Sequence[Sequence[int]]) -> Iterable[Shape]:
    """Yield the subscripts in C order. Beside an empty axis, another may be too long to list."""
    return itertools.product(*axes) if all(axes) else ()


def _indices(t: Array) -> Iterable[Shape]:
    return _product([range(length) for length in t.shape])


def _spaced(part: Array, starts: Shape, steps: Shape) -> Iterable[Shape]:
    """Yield where each element of ``part`` lies in the whole."""
    axes = zip(part.shape, starts, steps, strict=True)
    return _product([range(start, start + count * step, step) for count, start, step in axes])


def _taken(whole: Array, indices: Array, axis: int) -> Iterable[Shape]:
    """Yield where each element that `take` returns lies in ``whole``."""
    return _product([values(indices) if i == axis else range(n) for i, n in enumerate(whole.shape)])


def _sum_into(out: Array, places: Iterable[Shape], dy: Array) -> None:
    terms: dict[Shape, list[float]] = {}
    for place, term in zip(places, values(dy), strict=True):
        terms.setdefault(place, []).append(term)
    store(out, (total(terms.get(index, ())) for index in _indices(out)))
