"""The types of options' values, for `argparse`."""

import argparse
import math
from collections.abc import Callable


def non_empty(text: str) -> str:
    """Refuse the empty text that an unset shell variable leaves."""
    if not text:
        raise argparse.ArgumentTypeError("must not be empty")
    return text


def whole(low: int, high: int = 2**63 - 1) -> Callable[[str], int]:
    """Return the type of an option that takes a whole number."""

    def whole_number(text: str) -> int:
        number = int(text)
        if number < low:
            raise argparse.ArgumentTypeError(f"{text} must be at least {low}")
        if number > high:
            raise argparse.ArgumentTypeError(f"{text} must be at most {high}")
        return number

    whole_number.__name__ = "whole number"  # argparse names the function when `int` fails.
    return whole_number


def rate(text: str) -> float:
    """Return a finite number above 0."""
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number such as 0.001")
    return value
