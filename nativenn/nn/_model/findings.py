"""Remembering what trial traces find out, for all the shapes that it holds for."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from nativenn._arguments import Shape
from nativenn._lengths import LengthScope, evaluated

Shapes = tuple[Shape, ...]

_Result = TypeVar("_Result")

_MAX_FINDINGS = 64


class _Finding(NamedTuple):
    key: Hashable
    shapes: Shapes
    """Those that it was found for, with lengths on the ``free`` axes."""
    free: Sequence[tuple[int, int]]
    lengths: LengthScope
    result: Any


class Findings(Generic[_Result]):
    """The results of one function of shapes. As a plan does, each serves many shapes.

    The function gets a `Length` for each axis that has been seen to differ, and for all axes of the
    first ``always_free`` shapes. Lengths in its result are evaluated.
    """

    def __init__(self, always_free: int = 0) -> None:
        self._always_free = always_free
        self._findings: list[_Finding] = []
        self._varying: set[tuple[int, int]] = set()

    def get(self, key: Hashable, shapes: Shapes, find: Callable[[Shapes], _Result]) -> _Result:
        """Return ``find(shapes)``. Different functions need different ``key``s."""
        key = key, tuple(map(len, shapes))
        related = [finding for finding in self._findings if finding.key == key]
        for finding in related:
            values = finding.lengths.evaluate([shapes[i][axis] for i, axis in finding.free])
            if values is not None and evaluated(finding.shapes, values) == shapes:
                return evaluated(finding.result, values)  # type: ignore[no-any-return]
        axes = [(i, axis) for i, shape in enumerate(shapes) for axis in range(len(shape))]
        for finding in related[:1]:
            self._varying |= _differing(axes, finding.shapes, shapes)
        free = [axis for axis in axes if axis[0] < self._always_free or axis in self._varying]
        try:
            finding = _found(key, shapes, free, find)
        except Exception:
            if not free:
                raise
            # Code may insist on an `int`. Any other fault shows again with plain numbers.
            finding = _found(key, shapes, [], find)
        self._findings = [finding, *self._findings[: _MAX_FINDINGS - 1]]
        values = finding.lengths.evaluate([shapes[i][axis] for i, axis in finding.free])
        assert values is not None
        return evaluated(finding.result, values)  # type: ignore[no-any-return]


def _differing(axes: list[tuple[int, int]], traced: Shapes, shapes: Shapes) -> set[tuple[int, int]]:
    plain = [(i, axis) for i, axis in axes if type(traced[i][axis]) is int]
    return {(i, axis) for i, axis in plain if traced[i][axis] != shapes[i][axis]}


def _found(
    key: Hashable, shapes: Shapes, free: list[tuple[int, int]], find: Callable[[Shapes], Any]
) -> _Finding:
    lengths = LengthScope([shapes[i][axis] for i, axis in free])
    length_of: dict[tuple[int, int], Any] = dict(zip(free, lengths.axes, strict=True))
    traced = tuple(
        tuple(length_of.get((i, axis), n) for axis, n in enumerate(shape))
        for i, shape in enumerate(shapes)
    )
    try:
        return _Finding(key, traced, free, lengths, find(traced))
    finally:
        lengths.close()
