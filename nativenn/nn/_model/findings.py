"""Remembering what trial traces find out, for all the shapes that it holds for."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

from nativenn._graph.families import Family, Shapes, ranks_of, traced_freely
from nativenn._lengths import evaluated

_Result = TypeVar("_Result")

_MAX_FINDINGS = 64


@dataclass(eq=False)
class _Finding(Generic[_Result]):
    result: _Result


class Findings(Generic[_Result]):
    """The results of one function of shapes. As a plan does, each serves many shapes.

    The function gets a `Length` for each axis that has been seen to differ, and for all axes of the
    first ``always_free`` shapes. Lengths in its result are evaluated.
    """

    def __init__(self, always_free: int = 0) -> None:
        self._always_free = always_free
        self._families: dict[Hashable, Family[_Finding[_Result]]] = {}

    def get(self, key: Hashable, shapes: Shapes, find: Callable[[Shapes], _Result]) -> _Result:
        """Return ``find(shapes)``. Different functions need different ``key``s."""
        family = self._families.setdefault((key, ranks_of(shapes)), Family(shapes))
        for finding, values in family.serving(shapes):
            return evaluated(finding.result, values)
        for i in range(self._always_free):
            family.varying.update((i, axis) for axis in range(len(shapes[i])))
        groups = family.free_axes(shapes)
        finding, traced, _ = traced_freely(shapes, groups, lambda free: _Finding(find(free.shapes)))
        family.add(finding, traced)
        if len(family.members) > _MAX_FINDINGS:
            family.remove(next(iter(family.members)))
        return evaluated(finding.result, traced.values_for(shapes) or ())
