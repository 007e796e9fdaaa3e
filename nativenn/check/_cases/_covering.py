"""Crossing a shape with its options, for the fixed cases.

A fast path is chosen by a few properties of a call, and its fault shows with a few more, which
random cases seldom have all at once. So each shape that authors specialise meets every pair of
options, in far fewer cases than all their combinations would take.
"""

import itertools
import random
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from nativenn.check._cases._operation import Params

Option = Sequence[Params]
"""The ways to set one option."""

IN_FLOAT64: Option = [{"dtype": "float64"}]
IN_PLACE: Option = [{"layout": "in place"}, {"layout": "in place", "values": "special"}]
"""Each stands for one case for each input that the operation may overwrite."""


def each(name: str, *values: Any) -> list[Params]:
    """Return the option that gives ``name`` each of ``values``, where ``None`` leaves it out."""
    return [{} if value is None else {name: value} for value in values]


def together(*options: Option) -> list[Params]:
    """Return the option that is every combination of ``options``."""
    return [_merged(settings) for settings in itertools.product(*options)]


def cover(shape: Params, *options: Option, apart: Option = ()) -> Iterator[Params]:
    """Yield ``shape`` with every pair of settings of ``options``, then with each one of ``apart``.

    Those are departures that would turn a fast path off, or blur its results, so they are kept out
    of the pairs. Each shape has its own arrangement, so similar ones try different triples.
    """
    rng = random.Random(repr(shape))
    shuffled = [sorted(option, key=lambda _: rng.random()) for option in options]
    rows = [
        _merged([shape, *(option[i] for option, i in zip(shuffled, row, strict=True))])
        for row in _pairwise(tuple(map(len, options)))
    ]
    yield from rows
    for departure in apart:
        yield rows[int(rng.random() * len(rows))] | departure


def meet(shape: Params, *options: Option) -> Iterator[Params]:
    """Yield ``shape`` with every setting of ``options``, in as few cases as the longest one has.

    That suits many similar shapes, since each has its own arrangement, and so its own pairs.
    """
    rng = random.Random(repr(shape))
    count = max(map(len, options), default=1)
    columns = [
        sorted(itertools.islice(itertools.cycle(option), count), key=lambda _: rng.random())
        for option in options
    ]
    return (_merged([shape, *(column[i] for column in columns)]) for i in range(count))


def _merged(settings: Sequence[Params]) -> Params:
    return {name: value for setting in settings for name, value in setting.items()}


@cache
def _pairwise(sizes: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Return rows in which any two columns, of so many levels each, show all their combinations."""
    if len(sizes) < 3:
        return list(itertools.product(*map(range, sizes)))
    # The columns are filled in greedily, the largest first, and rows are added for what is left.
    order = sorted(range(len(sizes)), key=lambda column: -sizes[column])
    rows = [{order[0]: level} for level in range(sizes[order[0]])]
    for done, column in enumerate(order[1:], 1):
        levels = range(sizes[column])
        missing = {(o, i, level) for o in order[:done] for i in range(sizes[o]) for level in levels}
        for row in rows:
            gains = [sum((*item, level) in missing for item in row.items()) for level in levels]
            row[column] = gains.index(max(gains))
            missing -= {(*item, row[column]) for item in row.items()}
        for other, theirs, level in sorted(missing):
            free = (row for row in rows if row[column] == level and other not in row)
            spare = next(free, None)
            if spare is None:
                spare = {column: level}
                rows.append(spare)
            spare[other] = theirs
    return [
        tuple(row.get(column, i % size) for column, size in enumerate(sizes))
        for i, row in enumerate(rows)
    ]
