"""Keeping the program's shortcuts, such as TF32 and autocast, out of this backend's calls."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_BACKENDS = torch.backends
_SETTINGS = (
    (_BACKENDS.cuda.matmul, "fp32_precision", "ieee"),
    (_BACKENDS.cudnn.conv, "fp32_precision", "ieee"),
    (_BACKENDS.mkldnn.matmul, "fp32_precision", "ieee"),
    (_BACKENDS.mkldnn.conv, "fp32_precision", "ieee"),
    (_BACKENDS.cudnn, "deterministic", True),
    (_BACKENDS.cudnn, "benchmark", False),
)


class _Calls:
    """The settings are the whole process's. The first call changes them, and the last restores."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock, self._running = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._running:
                self._theirs = [(owner, name, getattr(owner, name)) for owner, name, _ in _SETTINGS]
                for setting in _SETTINGS:
                    setattr(*setting)
            self._running += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._running -= 1
            for setting in () if self._running else self._theirs:
                setattr(*setting)


_CALLS = _Calls()
os.register_at_fork(after_in_child=_CALLS.reset)


@contextmanager
def full_precision(like: torch.Tensor) -> Iterator[None]:
    """Let products and convolutions on this tensor's device use all the digits of their type."""
    with _CALLS, torch.autocast(like.device.type, enabled=False):
        yield
