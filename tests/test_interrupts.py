"""Signals wait for the end of an update, and every handler is afterwards as it was."""

import faulthandler
import signal
import sys

import numpy as np
import pytest

from nativenn import nn, optim
from nativenn._interrupts import expecting_updates, uninterrupted

NAMES = ["SIGINT", "SIGTERM", "SIGALRM", "SIGHUP", "SIGUSR1", "SIGUSR2"]


@pytest.fixture
def handle():
    """Install Python handlers for the length of a test."""
    before = {}

    def install(number, handler):
        before.setdefault(number, signal.signal(number, handler))

    yield install
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("chain", [True, False])
@pytest.mark.parametrize("name", NAMES)
def test_a_handler_from_outside_python_stays(handle, tmp_path, name, chain):
    number, events = getattr(signal, name), []
    trainer = nn.Trainer(nn.Model([nn.Linear(1)], 1), nn.MseLoss(), optim.Sgd())
    handle(number, lambda *event: events.append("handled"))

    def update():
        signal.raise_signal(number)
        events.append("updated")

    with open(tmp_path / "dump", "w") as dump:
        faulthandler.register(number, dump, all_threads=False, chain=chain)
        try:
            uninterrupted(update)
            trainer.step(np.ones((2, 1)), np.ones((2, 1)))
            signal.raise_signal(number)
        finally:
            faulthandler.unregister(number)
    assert (tmp_path / "dump").read_text().count("most recent call first") == 2
    assert events == (["updated", "handled", "handled"] if chain else ["updated"])


def test_every_signal_is_delivered_after_the_outermost_call(handle):
    events = []
    handle(signal.SIGINT, signal.default_int_handler)
    handle(signal.SIGTERM, lambda *event: sys.exit(events.append("terminated")))

    def update():
        uninterrupted(signal.raise_signal, signal.SIGINT)
        signal.raise_signal(signal.SIGTERM)
        events.append("updated")

    with pytest.raises(SystemExit) as caught:
        uninterrupted(update)
    assert isinstance(caught.value.__context__, KeyboardInterrupt)
    assert events == ["updated", "terminated"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_while_updates_are_expected_only_they_hold_a_signal_back(handle):
    events = []
    handle(signal.SIGTERM, lambda *event: events.append("first"))
    handle(signal.SIGINT, signal.default_int_handler)

    def second(*event):
        events.append("second")

    def update():
        signal.raise_signal(signal.SIGTERM)
        events.append("updated")

    def epoch():
        update()
        uninterrupted(update)
        handle(signal.SIGTERM, second)
        uninterrupted(update)

    expecting_updates(epoch)
    assert events == ["first", "updated", "updated", "first", "updated", "second"]
    assert signal.getsignal(signal.SIGTERM) is second
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_handler_from_outside_python_may_come_while_updates_are_expected(handle, tmp_path):
    handle(signal.SIGTERM, lambda *event: None)
    with open(tmp_path / "dump", "w") as dump:
        try:
            expecting_updates(faulthandler.register, signal.SIGTERM, dump, False)
            signal.raise_signal(signal.SIGTERM)
        finally:
            faulthandler.unregister(signal.SIGTERM)
    assert "most recent call first" in (tmp_path / "dump").read_text()
