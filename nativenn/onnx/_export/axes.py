"""The axes that stay free: their names, and whether the model lets them change."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from nativenn import nn
from nativenn._arguments import Shape
from nativenn._lengths import Length, LengthScope, symbols_in

Axis = tuple[str, int]
"""An input's name, and one of its axes."""

_BATCH = 2  # Every model has been traced for this many samples when it was built.
_NEARBY = 256


def input_names(model: nn.Model) -> list[str]:
    """Return the names that the inputs have in the file."""
    return model._inputs.names or ["input"]


class FreeAxes:
    """The batch axis, and then those asked for. Axes that were given one name share a number."""

    def __init__(self, model: nn.Model, free: dict[Axis, str]) -> None:
        self.model = model
        self._built = dict(zip(input_names(model), model._inputs.shapes, strict=True))
        batch = [(name, 0) for name in self._built]
        self.names = [next((free[axis] for axis in batch if free.get(axis)), "batch")]
        self.lengths = [_BATCH]
        """The lengths that the model was built for."""
        self._labels = ["the batch axis"]
        self._numbers = dict.fromkeys(batch, 0)
        for (name, axis), given in free.items():
            if axis:
                wanted = given or f"{name}_{axis}", self._built[name][axis - 1]
                known = list(zip(self.names, self.lengths, strict=True))
                if wanted not in known[1:]:
                    known.append(wanted)
                    self.names.append(wanted[0])
                    self.lengths.append(wanted[1])
                    self._labels.append(f"axis {axis} of {name!r}")
                self._numbers[name, axis] = known.index(wanted, 1)

    def shapes(self, lengths: Sequence[Any]) -> tuple[Shape, ...]:
        """Return the inputs' shapes for these lengths of the free axes."""
        given = {axis: lengths[number] for axis, number in self._numbers.items()}
        return tuple(
            tuple(given.get((name, axis), n) for axis, n in enumerate((_BATCH, *shape)))
            for name, shape in self._built.items()
        )

    def within(self, value: object) -> list[int]:
        """Return the numbers of the axes that a value depends on."""
        return [i for i in range(len(self.names)) if symbols_in(value) >> i & 1]

    def refusal(self, numbers: Collection[int], reason: str) -> ValueError:
        """Return the error for axes that a file would have to fix."""
        labels = " or ".join(self._labels[i] for i in numbers)
        return ValueError(f"export: {labels} cannot stay free, since {reason}")

    def shared_names(self, traced: LengthScope) -> dict[str, str]:
        """Return one name for axes that must be equally long. Refuse one that cannot change.

        Neither bears on what the file computes.
        """
        equal = [(c.left, c.right) for c in traced.conditions if c.op == "=="]
        related = [self.within(pair) for pair in equal]
        tied = [self.within(pair) for pair in equal if all(map(_is_axis, pair))]
        names: dict[str, str] = {}
        for number, name in enumerate(self.names):
            if name in names or not any(number in numbers for numbers in related):
                continue
            error = self._error_on_change([number], traced)
            if error is None:
                continue
            group = _connected(number, tied)
            if group != [number] and self._error_on_change(group, traced) is None:
                names |= {self.names[i]: name for i in group}
            elif self._error_on_change(_connected(number, related), traced) is not None:
                raise self.refusal([number], f"the model takes no other length: {error}")
        return names

    def _error_on_change(self, numbers: list[int], traced: LengthScope) -> BaseException | None:
        """Return why these axes cannot change together, if they cannot."""

        def changed(factor: float, offset: int) -> Iterator[list[int]]:
            lengths = list(self.lengths)
            for i in numbers:
                lengths[i] = int(lengths[i] * factor) + offset
            if all(lengths[i] > 1 for i in numbers):
                yield lengths

        offsets = (sign * step for step in range(1, _NEARBY) for sign in (1, -1))
        if any(traced.evaluate(lengths) for offset in offsets for lengths in changed(1, offset)):
            return None
        # Other lengths need another trace, but a condition may also have chosen a kernel.
        errors = []
        for lengths in (*changed(2, 0), *changed(1, 1), *changed(0.5, 0), *changed(1, -1)):
            try:
                with self.model._network.tracing(self.shapes(lengths)):
                    return None
            except Exception as error:  # The user's code may refuse a length in any way.
                errors.append(error.__cause__ or error)
        return errors[0]


def _is_axis(number: object) -> bool:
    return isinstance(number, Length) and number.formula[0] == "axis"


def _connected(number: int, links: list[list[int]]) -> list[int]:
    found = {number}
    for _ in links:
        found.update(*(link for link in links if not found.isdisjoint(link)))
    return sorted(found)
