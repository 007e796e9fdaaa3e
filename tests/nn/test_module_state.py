"""`forward` runs only while it is traced, so state that it keeps in a module is an error."""

import itertools
import logging
import random
from collections import deque
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace

import numpy as np
import pytest

from nativenn import nn, ops
from tests.bounds import assert_exact
from tests.nn.support import Gain


@dataclass(slots=True)
class Statistics:
    count: int = 0


def stateful(change, base=nn.Module, *settings):
    """Return a module with attributes of every kind, whose forward calls ``change(self, x)``."""

    class Stateful(base):
        calls = 0
        shared = [0]  # noqa: RUF012

        def __init__(self):
            super().__init__(*settings)
            self.mean, self.count, self.history = np.zeros(2), 0, []
            self.table, self.large = {"a": [0]}, np.zeros(10**6)
            self.seen, self.recent = set(), deque([0], maxlen=1)
            self.stats, self.config = Statistics(), SimpleNamespace(step=0)
            self.rng, self.python_rng = np.random.default_rng(0), random.Random(0)
            self.gain, self.gains = nn.Parameter(2), [nn.Parameter(2)]
            self.norm, self.custom, self.inner = nn.BatchNorm(), Gain(), Inner()
            self.callback, self.ticks = self.tick, itertools.count()

        def tick(self):
            self.count += 1

        def forward(self, x):
            change(self, x)
            return x

    return Stateful()


class Inner(nn.Module):
    pass


def running_mean(self, x):
    self.mean = 0.9 * self.mean + 0.1 * x.mean(0)


def adding_in_place(self, x):
    self.mean += x.mean(0)


def filling_in_place(self, x):
    self.mean[:] = x.mean(0)


def filling_a_tensor(self, x):
    self.gain[0] = 1


def only_in_training(self, x):
    if self.training:
        self.history.append(1)


CHANGES = [
    ("mean", running_mean),
    ("mean", adding_in_place),
    ("mean", filling_in_place),
    ("gain", filling_a_tensor),
    ("ticks", lambda self, x: next(self.ticks)),
    ("count", lambda self, x: self.tick()),
    ("count", lambda self, x: self.callback()),
    ("count", lambda self, x: delattr(self, "count")),
    ("count", lambda self, x: vars(self).update(count=1)),
    ("last", lambda self, x: setattr(self, "last", x)),
    ("last", lambda self, x: object.__setattr__(self, "last", x)),
    ("training", lambda self, x: setattr(self, "training", False)),
    ("gain", lambda self, x: setattr(self, "gain", self.gain + 1)),
    ("gains", lambda self, x: self.gains.__setitem__(0, x[0])),
    ("history", lambda self, x: self.history.append(x)),
    ("history", only_in_training),
    ("table", lambda self, x: self.table.update(b=1)),
    (r"table\['a'\]", lambda self, x: self.table["a"].__setitem__(0, 1)),
    ("mean", lambda self, x: self.mean.__iadd__(1)),
    ("large", lambda self, x: self.large.__setitem__(12345, 1)),
    ("seen", lambda self, x: self.seen.add(x.shape)),
    ("recent", lambda self, x: self.recent.append(1)),
    (r"stats\.count", lambda self, x: setattr(self.stats, "count", 1)),
    (r"config\.step", lambda self, x: setattr(self.config, "step", 1)),
    ("rng", lambda self, x: self.rng.normal()),
    ("python_rng", lambda self, x: self.python_rng.random()),
    ("calls", lambda self, x: setattr(type(self), "calls", 1)),
    ("shared", lambda self, x: self.shared.append(1)),
    ("running_mean", lambda self, x: setattr(self.norm, "running_mean", x[0])),
    ("start", lambda self, x: setattr(self.custom, "start", 2)),
    ("flag", lambda self, x: setattr(self.inner, "flag", True)),
]


@pytest.mark.parametrize(("name", "change"), CHANGES)
@pytest.mark.parametrize("base", [(), (nn.Linear, 2)], ids=["module", "built-in"])
def test_state_is_refused_by_its_name(name, change, base):
    with pytest.raises(AttributeError, match=f"['\"]{name}['\"]"):
        nn.Model([nn.ReLU(), nn.Residual(stateful(change, *base))], 2)


def test_a_change_at_a_later_shape_is_refused_and_no_plan_stays():
    model = nn.Model(stateful(lambda self, x: len(x) == 5 and self.history.append(1)), 2)
    for _ in range(2):
        with pytest.raises(AttributeError, match="forward changes 'history'"):
            model.predict(np.ones((5, 2)))
    assert_exact(model.predict(np.ones((3, 2))), np.ones((3, 2)))


def test_reading_caching_and_logging_are_no_changes():
    class Tidy(nn.Module):
        def __init__(self):
            self.log, self.scales = logging.getLogger("tidy"), [2.0, float("nan")]
            self.table, self.rng = np.array([3.0, np.nan]), np.random.default_rng(0)
            self.circle = SimpleNamespace()
            self.circle.itself = self.circle

        @cached_property
        def offset(self):
            return np.ones(1)

        def forward(self, x):
            self.log.debug("tracing")
            terms = [x * self.scales[0]]
            terms.append(self.table[:1] + self.offset)
            return ops.maximum(*terms)

    assert_exact(nn.Model(Tidy(), 1).predict([[1], [5]]), [[4], [10]])
