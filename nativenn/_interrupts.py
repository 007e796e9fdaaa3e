"""Keeping Ctrl-C from cutting something in two, such as an update."""

# The wrappers in `signal` convert each handler to an enum, which costs a small step a tenth.
import _signal  # type: ignore[import-not-found]
import threading
from collections.abc import Callable
from typing import Any

_SIGNALS = (_signal.SIGINT, _signal.SIGTERM, _signal.SIGALRM)


def uninterrupted(function: Callable[..., object], *args: Any) -> None:
    """Call ``function``, and only then the Python handlers of the signals that came meanwhile."""
    came: list[tuple[int, Any]] = []
    handlers = {}
    try:
        # Handlers run in the main thread alone.
        for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if callable(handler := _signal.getsignal(number)):
                handlers[number] = handler
                _signal.signal(number, lambda *event: came.append(event))
        function(*args)
    finally:
        for number, handler in handlers.items():
            _signal.signal(number, handler)
        for number, frame in came:
            handlers[number](number, frame)
