"""Tests that note no condition, for choices that only save work.

A "no" means "not at every length", so the code that follows it must be right for equal values too.
"""

from collections.abc import Sequence

from nativenn._lengths.length import Length


def same(a: float, b: float) -> bool:
    """Say whether two numbers are equal at every length."""
    return a is b if isinstance(a, Length) or isinstance(b, Length) else a == b


def same_shape(a: Sequence[int], b: Sequence[int]) -> bool:
    """Say whether two shapes are equal at every length."""
    return len(a) == len(b) and all(map(same, a, b))
