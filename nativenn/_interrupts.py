"""Keeping Ctrl-C from cutting something in two, such as an update."""

# The wrappers in `signal` convert each handler to an enum, which costs a small step a tenth.
import _signal  # type: ignore[import-not-found]
import ctypes
import threading
from collections.abc import Callable
from types import FrameType

Handler = Callable[[int, FrameType | None], object]

# Handlers are put back in this order. Ctrl-C comes last, so that it cannot keep the others out.
_SIGNALS = (
    _signal.SIGHUP,
    _signal.SIGUSR1,
    _signal.SIGUSR2,
    _signal.SIGALRM,
    _signal.SIGTERM,
    _signal.SIGINT,
)

_sigaction = ctypes.PyDLL(None).sigaction
# Room for a `struct sigaction` of any system. Only the C library looks inside it.
_actions = {number: ctypes.byref(ctypes.create_string_buffer(256)) for number in _SIGNALS}

_deferring = False
_arrived: list[tuple[int, FrameType | None]] = []


def uninterrupted(function: Callable[..., object], *args: object) -> None:
    """Call ``function``, and only then the Python handlers of the signals that came meanwhile."""
    global _deferring
    # Python runs its handlers in the main thread alone.
    if _deferring or threading.get_ident() != threading.main_thread().ident:
        function(*args)
        return
    handlers: dict[int, Handler] = {}
    try:
        for number in _SIGNALS:
            handler = _signal.getsignal(number)
            if callable(handler):
                _sigaction(number, None, _actions[number])
                handlers[number] = handler
                _set_python_handler(number, _defer)
        _deferring = True
        function(*args)
    finally:
        _deferring = False
        for number, handler in handlers.items():
            _set_python_handler(number, handler)
        if _arrived:
            _deliver(handlers)


def _defer(number: int, frame: FrameType | None) -> None:
    _arrived.append((number, frame))


def _set_python_handler(number: int, handler: Handler) -> None:
    """Change which Python function a signal calls, and leave the system's action as it was.

    `signal.signal` replaces both, which would remove a handler such as faulthandler's.
    """
    try:
        _signal.signal(number, handler)
    finally:
        _sigaction(number, _actions[number], None)


def _deliver(handlers: dict[int, Handler]) -> None:
    """Call the handler of each signal that has arrived, also if an earlier one raises."""
    number, frame = _arrived.pop(0)
    try:
        handlers[number](number, frame)
    finally:
        if _arrived:
            _deliver(handlers)
