"""Telling the user's code from ours on the call stack."""

import contextlib
import os
import sys
import traceback
from types import FrameType

import numpy as np

_OURS = os.path.dirname(__file__) + os.sep
# The lines of these never help anyone: they run on behalf of whoever called them.
_IN_BETWEEN = os.path.dirname(np.__file__) + os.sep, contextlib.__file__


def users_line() -> str:
    """Name the innermost line that is running outside this package."""
    frame = _innermost_outside((_OURS, *_IN_BETWEEN))
    return "" if frame is None else f"{frame.f_code.co_filename}, line {frame.f_lineno}"


def line_that_raised(error: BaseException) -> str:
    """Name the innermost line outside this package that an error passed through."""
    for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        if not frame.f_code.co_filename.startswith((_OURS, *_IN_BETWEEN)):
            return f"{frame.f_code.co_filename}, line {number}"
    return users_line()


def is_called_by_us(module_folder: str) -> bool:
    """Say whether the code in ``module_folder`` is running for another part of this package."""
    frame = _innermost_outside((module_folder, __file__, *_IN_BETWEEN))
    return frame is not None and frame.f_code.co_filename.startswith(_OURS)


def _innermost_outside(paths: tuple[str, ...]) -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(paths):
        frame = frame.f_back
    return frame
