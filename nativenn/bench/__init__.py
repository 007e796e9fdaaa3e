"""Timing backends side by side."""

from nativenn.bench._timer import Timing, measure

__all__ = ["Timing", "measure"]
