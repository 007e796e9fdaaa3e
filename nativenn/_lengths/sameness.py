"""Tests whose "no" records no condition, for choices that only save work.

A "no" means "not at every length", so the code that follows it must be right for equal values too.
"""

from collections.abc import Sequence

from nativenn._lengths.length import Length, present


def same(a: float, b: float) -> bool:
    """Say whether two numbers are equal at every length."""
    return a is b if isinstance(a, Length) or isinstance(b, Length) else a == b


def match_now(a: Sequence[int], b: Sequence[int]) -> bool:
    """As `same_shape`, but take two lengths that are equal now for equal, as a condition.

    Such lengths are seldom equal by chance: those of a sentence and of its mask always are.
    """
    pairs = list(zip(a, b, strict=False))
    alike = (
        isinstance(n, Length) == isinstance(m, Length) and present(n) == present(m)
        for n, m in pairs
    )
    return len(a) == len(b) and all(alike) and all(n == m for n, m in pairs)


def same_shape(a: Sequence[int], b: Sequence[int]) -> bool:
    """Say whether two shapes are equal at every length."""
    return len(a) == len(b) and all(map(same, a, b))
