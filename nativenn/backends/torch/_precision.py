"""Keeping the program's shortcuts, such as TF32 and autocast, out of this backend's calls."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch


class _GlobalSetting(NamedTuple):
    get: Callable[[], object]
    set: Callable[[object], None]
    ours: object


def _precision(backend: str, operation: str) -> _GlobalSetting:
    # The public attributes cannot set the level ("mkldnn", "all").
    return _GlobalSetting(
        partial(torch._C._get_fp32_precision_getter, backend, operation),
        partial(torch._C._set_fp32_precision_setter, backend, operation),
        "ieee",
    )


def _cudnn_flag(name: str, ours: bool) -> _GlobalSetting:
    cudnn = torch.backends.cudnn
    return _GlobalSetting(partial(getattr, cudnn, name), partial(setattr, cudnn, name), ours)


# A precision without a value of its own reads as its parent's, and writing that back would stop it
# from inheriting. So parents come first: one that still differs after them has its own value.
_SETTINGS = (
    _precision("generic", "all"),
    _precision("cuda", "all"),
    _precision("cuda", "matmul"),
    _precision("cuda", "conv"),
    _precision("mkldnn", "all"),
    _precision("mkldnn", "matmul"),
    _precision("mkldnn", "conv"),
    _cudnn_flag("deterministic", True),
    _cudnn_flag("benchmark", False),
)


class _Override:
    """Our settings, which apply to the whole process while any thread is in one of our calls."""

    def __init__(self) -> None:
        self._replaced: list[tuple[_GlobalSetting, object]] = []
        self.reset()

    def reset(self) -> None:
        """Start without running calls, as a forked child does."""
        self._lock = threading.Lock()
        self._running = 0
        self._restore()

    def __enter__(self) -> None:
        with self._lock:
            if not self._running:
                self._apply()
            self._running += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._running -= 1
            if not self._running:
                self._restore()

    def _apply(self) -> None:
        for setting in _SETTINGS:
            theirs = setting.get()
            if theirs != setting.ours:
                self._replaced.append((setting, theirs))
                setting.set(setting.ours)

    def _restore(self) -> None:
        while self._replaced:
            setting, theirs = self._replaced.pop()
            if setting.get() == setting.ours:  # or else another thread has set it meanwhile
                setting.set(theirs)


_OVERRIDE = _Override()
os.register_at_fork(after_in_child=_OVERRIDE.reset)


@contextmanager
def full_precision(like: torch.Tensor) -> Iterator[None]:
    """Let products and convolutions on this tensor's device use all the digits of their type."""
    with _OVERRIDE, torch.autocast(like.device.type, enabled=False):
        yield
