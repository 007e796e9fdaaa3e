"""Keeping Ctrl-C from cutting something in two, such as an update."""

# The wrappers in `signal` convert each handler to an enum, which costs a small step a tenth.
import _signal  # type: ignore[import-not-found]
import ctypes
import threading
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import TypeVar

Handler = Callable[[int, FrameType | None], object]
_Result = TypeVar("_Result")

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
_arrived: list[Callable[[], object]] = []
_kept_handlers: list[object] = []
"""Within `expecting_updates`, the handlers of `_SIGNALS` as it has set them."""


def uninterrupted(function: Callable[..., object], *args: object) -> None:
    """Call ``function``, and only then the Python handlers of the signals that came meanwhile."""
    # Python runs its handlers in the main thread alone.
    if _deferring or threading.get_ident() != threading.main_thread().ident:
        function(*args)
    elif _kept_handlers and _kept_handlers == list(map(_signal.getsignal, _SIGNALS)):
        _call_deferring(function, args)
    else:
        _call_behind_gates(partial(_call_deferring, function, args))


def expecting_updates(function: Callable[..., _Result], *args: object) -> _Result:
    """Call ``function``, within which `uninterrupted` needs no system calls.

    Outside those calls, signals are handled at once, as usual.
    """
    if _kept_handlers or threading.get_ident() != threading.main_thread().ident:
        return function(*args)

    def run() -> _Result:
        try:
            _kept_handlers[:] = map(_signal.getsignal, _SIGNALS)
            return function(*args)
        finally:
            _kept_handlers.clear()
            # The function may have changed the system's actions, and those are the ones to keep.
            for number in _SIGNALS:
                _sigaction(number, None, _actions[number])

    return _call_behind_gates(run)


def _call_deferring(function: Callable[..., object], args: tuple[object, ...]) -> None:
    global _deferring
    try:
        _deferring = True
        function(*args)
    finally:
        _deferring = False
        if _arrived:
            _deliver()


def _gate(handler: Handler, number: int, frame: FrameType | None) -> None:
    if _deferring:
        _arrived.append(partial(handler, number, frame))
    else:
        handler(number, frame)


def _call_behind_gates(function: Callable[[], _Result]) -> _Result:
    """Call ``function`` while each signal's Python handler is reached through `_gate`."""
    gates = []
    try:
        for number in _SIGNALS:
            handler = _signal.getsignal(number)
            if callable(handler):
                _sigaction(number, None, _actions[number])
                gate = partial(_gate, handler)
                gates.append((number, handler, gate))
                _set_python_handler(number, gate)
        return function()
    finally:
        for number, handler, gate in gates:
            # A handler that the program has set meanwhile stays.
            if _signal.getsignal(number) is gate:
                _set_python_handler(number, handler)


def _set_python_handler(number: int, handler: Handler) -> None:
    """Change which Python function a signal calls, and leave the system's action as it was.

    `signal.signal` replaces both, which would remove a handler such as faulthandler's.
    """
    try:
        _signal.signal(number, handler)
    finally:
        _sigaction(number, _actions[number], None)


def _deliver() -> None:
    """Call the handler of each signal that has arrived, also if an earlier one raises."""
    try:
        _arrived.pop(0)()
    finally:
        if _arrived:
            _deliver()
