"""Choosing the free axes of a trace, and finding the trace that serves a shape."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from nativenn._arguments import Shape
from nativenn._frames import line_that_raised
from nativenn._lengths import LengthScope, evaluated

Shapes = tuple[Shape, ...]
"""The shapes of a trace's inputs. One of a subclass of ``tuple`` is never free."""
Axis = tuple[int, int]
"""The number of an input, and of one of its axes."""

_Member = TypeVar("_Member")


class FreeShapes:
    """The shapes of one trace, with a `Length` for each group of axes."""

    def __init__(self, shapes: Shapes, groups: Sequence[Sequence[Axis]]) -> None:
        self._free = [group[0] for group in groups]
        self.lengths = LengthScope([shapes[i][axis] for i, axis in self._free])
        pairs = zip(groups, self.lengths.axes, strict=True)
        length_of: dict[Axis, Any] = {axis: length for group, length in pairs for axis in group}
        self.shapes = tuple(
            tuple(length_of.get((i, axis), n) for axis, n in enumerate(shape))
            if type(shape) is tuple
            else shape
            for i, shape in enumerate(shapes)
        )

    def values_for(self, shapes: Shapes) -> list[float] | None:
        """Return the values of its lengths for other shapes, if the trace serves them."""
        values = self.lengths.evaluate([shapes[i][axis] for i, axis in self._free])
        return values if values is not None and evaluated(self.shapes, values) == shapes else None


def ranks_of(shapes: Shapes) -> tuple[object, ...]:
    """Return what the shapes of one family have in common."""
    return tuple([len(shape) if type(shape) is tuple else shape for shape in shapes])


class Family(Generic[_Member]):
    """What the traces of one function have made, for inputs of the same numbers of axes."""

    def __init__(self, first: Shapes) -> None:
        self._first = first
        self.varying: set[Axis] = set()
        self.members: dict[_Member, FreeShapes] = {}
        """It is replaced and never changed, since another thread may be searching it."""

    def serving(self, shapes: Shapes) -> Iterator[tuple[_Member, list[float]]]:
        """Yield the members for these shapes, with their lengths' values, from the latest on."""
        for member, traced in reversed(self.members.items()):
            values = traced.values_for(shapes)
            if values is not None:
                yield member, values

    def add(self, member: _Member, traced: FreeShapes) -> None:
        """Make a member the latest."""
        self.members = self._without(member) | {member: traced}

    def remove(self, member: _Member) -> None:
        """Forget a member."""
        self.members = self._without(member)

    def _without(self, member: _Member) -> dict[_Member, FreeShapes]:
        return {other: traced for other, traced in self.members.items() if other is not member}

    def free_axes(self, shapes: Shapes, batched: bool = False) -> list[list[Axis]]:
        """Group the axes that have differed, and if ``batched`` the first. Only those share one."""
        for i, (one, other) in enumerate(zip(self._first, shapes, strict=True)):
            self.varying.update((i, axis) for axis, n in enumerate(one) if n != other[axis])
        firsts = [
            (i, 0) for i, shape in enumerate(shapes) if batched and type(shape) is tuple and shape
        ]
        batch = [(i, 0) for i, _ in firsts if shapes[i][0] == shapes[firsts[0][0]][0]]
        others = [[axis] for axis in sorted(self.varying.difference(batch))]
        return [batch, *others] if batch else others


def traced_freely(
    shapes: Shapes, groups: Sequence[Sequence[Axis]], trace: Callable[[FreeShapes], _Member]
) -> tuple[_Member, FreeShapes, str | None]:
    """Trace with these axes free, or if that fails with none. Then also return the failing line."""
    traced = FreeShapes(shapes, groups)
    try:
        return trace(traced), traced, None
    except Exception as error:
        if not groups:
            raise
        # Code may insist on an `int`. Any other fault shows again with plain numbers.
        line = line_that_raised(error)
    finally:
        traced.lengths.close()
    member, traced, _ = traced_freely(shapes, [], trace)
    return member, traced, line
