"""Noticing that a value which a traced function has read, such as a global, is now another."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from nativenn._graph.captures import (
    MISSING,
    Capture,
    CaptureSearch,
    Place,
    is_library_code,
    is_same,
)


class Watchlist:
    """The values that the functions in one trace could read, as they were at that time."""

    def __init__(self) -> None:
        self.captures: dict[Place, Capture] = {}
        self._assigned: set[str] = set()

    def add(self, search: CaptureSearch) -> None:
        """Add what a search has found. A value that is known keeps its first reading."""
        self._assigned |= search.names.assigned
        for place, capture in search.captures.items():
            self.captures.setdefault(place, capture)

    def has_changed(self) -> bool:
        """Say whether the trace is out of date."""
        try:
            for capture in self.captures.values():
                value = capture.read()
                if value is not capture.value and not is_same(capture.value, value):
                    return True
        except Exception:  # it has been deleted, which the next trace reports if it matters
            return True
        return False

    def accept_side_effects(self) -> None:
        """Keep what the traced code itself has changed from causing a new trace on every call.

        A variable that it assigns, or an item that it gives a first value, is watched from that
        value on. Any other item that has changed is part of a log or a cache. What remains is
        another thread's doing, and still counts as a change.
        """
        for place, capture in list(self.captures.items()):
            try:
                value = capture.read()
            except Exception:
                del self.captures[place]
                continue
            is_item = capture.name is None
            was_unset = capture.value is None or capture.value is MISSING
            if capture.name in self._assigned or (is_item and was_unset):
                capture.value = value
            elif is_item and not is_same(capture.value, value):
                del self.captures[place]


_ACTIVE: ContextVar[Watchlist | None] = ContextVar("watchlist", default=None)


@contextmanager
def watching() -> Iterator[Watchlist]:
    """Collect what the block's calls of `watch` find."""
    watchlist = Watchlist()
    token = _ACTIVE.set(watchlist)
    try:
        yield watchlist
    finally:
        _ACTIVE.reset(token)
    watchlist.accept_side_effects()


def watch(function: object, *arguments: object) -> None:
    """Make the plan that is being traced depend on what ``function`` can read.

    Call this just before a user's function, with those of its arguments that are constants.
    """
    watchlist = _ACTIVE.get()
    if watchlist is not None and not is_library_code(getattr(function, "__func__", None)):
        watchlist.add(CaptureSearch(function, arguments))
