"""A traced function follows the values that it reads from outside its arguments."""

import argparse
import gc
import sys
import threading
import tracemalloc
import types
import weakref
from collections import defaultdict, namedtuple
from dataclasses import dataclass
from functools import partial, wraps

import numpy as np
import pytest

import nativenn
from nativenn import nn, ops, optim
from nativenn._graph.watching import Watchlist
from tests.bounds import assert_exact

X = np.array([1.0, 2.0])


class Config:
    scale = 2

    def __init__(self, **attributes):
        vars(self).update(attributes)


class Slotted:
    __slots__ = ("scale",)

    def __init__(self, scale):
        self.scale = scale


class Attributes(dict):
    __getattr__ = dict.__getitem__


def decorated(f):
    return wraps(f)(lambda *args: f(*args))


def program(source):
    """Run ``source`` as a module of its own, and return that module's globals."""
    namespace = {"ops": ops, "np": np, "nativenn": nativenn, "partial": partial}
    namespace |= {"Config": Config, "Slotted": Slotted, "Attributes": Attributes}
    namespace |= {"argparse": argparse, "types": types, "decorated": decorated}
    namespace |= {"defaultdict": defaultdict, "namedtuple": namedtuple}
    exec(source, namespace)
    return namespace


def counted(f):
    """Return ``f`` compiled, and a list that grows with each trace."""
    traces = []

    def traced(*args):
        traces.append(1)
        return f(*args)

    return nativenn.compile(traced), traces


SCALER = """
class Base:
    def factor(self): return self.scale
class Scaler(Base):
    scale = 2
    @property
    def same(self): return super().factor()
    def __call__(self, x): return x * self.same
    @staticmethod
    def static(x): return x * Scaler.scale
s = Scaler()
"""

# Each program multiplies by 2, and by 5 after the change.
PROGRAMS = [
    ("k = 2\nf = lambda x: x * k", "k = 5"),
    ("k = np.float32(2)\nf = lambda x: x * k", "k = np.float32(5)"),
    ("k = None\nf = lambda x: x * (k or 2)", "k = 5"),
    ("k = False\nf = lambda x: x * (5 if k else 2)", "k = True"),
    ("k = 'ab'\nf = lambda x: x * len(k)", "k = 'abcde'"),
    ("k = (1, (2,))\nf = lambda x: x * k[1][0]", "k = (1, (5,))"),
    ("k = np.nan\nf = lambda x: x * (k if k == k else 2)", "k = 5.0"),
    ("k = 0.0\nf = lambda x: x * (5 if np.signbit(k) else 2)", "k = -0.0"),
    ("k = 1\nf = lambda x: x * (5 if type(k) is float else 2)", "k = 1.0"),
    ("k = 2\nf = lambda x: [x * k for _ in 'a'][0]", "k = 5"),
    ("k = 2\ng = lambda x, n: g(x, n - 1) if n else x * k\nf = lambda x: g(x, 3)", "k = 5"),
    ("g = lambda x: x * 2\nf = lambda x: g(x)", "g = lambda x: x * 5"),
    ("k = 2\ntable = {'a': lambda x: x * k}\nf = lambda x: table['a'](x)", "k = 5"),
    ("k = 2\nf = decorated(lambda x: x * k)", "k = 5"),
    ("k = 2\ng = nativenn.compile(lambda x: x * k)\nf = lambda x: g(x)", "k = 5"),
    ("k = 2\nf = nativenn.grad(lambda x: ops.sum(x * x) * k / 2)", "k = 5"),
    ("k = 2\nf = lambda x: nativenn.grad(lambda y: ops.sum(x * y * k))(x)", "k = 5"),
    (
        "def make(k):\n def change():\n  nonlocal k; k = 5\n return lambda x: x * k, change\n"
        "f, change = make(2)",
        "change()",
    ),
    ("c = Config(scale=2)\nf = lambda x: x * c.scale", "c.scale = 5"),
    ("c = Config()\nf = lambda x: x * c.scale", "c.scale = 5"),
    ("c = Config()\nf = lambda x: x * c.scale", "c = Config(scale=5)"),
    ("c = Config()\nf = lambda x: x * getattr(c, 'k', 2)", "c.k = 5"),
    ("c = Config(k1=2)\nf = lambda x: x * getattr(c, f'k{x.ndim}')", "c.k1 = 5"),
    ("c = Config(k=2)\nf = lambda x, name='k': x * getattr(c, name, 'a')", "c.k = 5"),
    ("c = Config(k=2)\nf = lambda x: x * vars(c)['k']", "c.k = 5"),
    ("c = Slotted(2)\nf = lambda x: x * c.scale", "c.scale = 5"),
    ("c = Attributes(k=2)\nf = lambda x: x * c.k", "c['k'] = 5"),
    ("c = argparse.Namespace(a=Config(k=2))\nf = lambda x: x * c.a.k", "c.a.k = 5"),
    ("c = namedtuple('Pair', 'a b')(1, Config())\nf = lambda x: x * c.b.scale", "c.b.scale = 5"),
    ("c = Config()\ng = lambda x, given: x * given.scale\nf = lambda x: g(x, c)", "c.scale = 5"),
    ("c = Config()\nf = lambda x, given=c: x * given.scale", "c.scale = 5"),
    ("c = Config()\nf = partial(lambda given, x: x * given.scale, c)", "c.scale = 5"),
    ("f = partial(lambda x, k: x * k, k=2)", "f.keywords['k'] = 5"),
    ("f = lambda x: x * f.k\nf.k = 2", "f.k = 5"),
    ("m = types.ModuleType('m')\nm.k = 2\nf = lambda x: x * m.k", "m.k = 5"),
    ("d = {'k': 2}\nf = lambda x: x * d['k']", "d['k'] = 5"),
    ("d = {'a': {'k': 2}}\nf = lambda x: x * d['a']['k']", "d['a']['k'] = 5"),
    ("d = {}\nf = lambda x: x * d.get('k', 2)", "d['k'] = 5"),
    ("d = {'a': 2}\nf = lambda x: x * sum(d.values())", "d['b'] = 3"),
    ("d = {'k': 2}\ng = lambda x, k: x * k\nf = lambda x: g(x, **d)", "d['k'] = 5"),
    ("d = defaultdict(lambda: 2)\nf = lambda x: x * d['k']", "d['k'] = 5"),
    ("k = [2]\nf = lambda x: x * k[-1]", "k.append(5)"),
    ("k = [1, 1]\nf = lambda x: x * sum(k)", "k[0] = 4"),
    ("k = {1}\nf = lambda x: x * (2 if 1 in k else 5)", "k.clear(); k.add(2)"),
    ("k = np.array(2.0)\nf = lambda x: x * k", "k[...] = 5"),
    ("k = np.full(10**5, 2.0)\nf = lambda x: x * k[:1]", "k = k + 3"),
    ("k = None\ndef f(x):\n global k\n k = k or 2\n return x * k", "k = 5"),
    (SCALER + "f = s", "s.scale = 5"),
    (SCALER + "f = s.__call__", "Scaler.scale = 5"),
    (SCALER + "f = lambda x: Scaler.static(x)", "Scaler.scale = 5"),
]


@pytest.mark.parametrize(("source", "change"), PROGRAMS)
def test_a_change_traces_once_more(source, change):
    namespace = program(source)
    compiled, traces = counted(namespace["f"])
    for factor in (2, 5):
        for x in (X, X[:1], X, X[:1]):
            assert_exact(compiled(x), x * factor)
        exec(change, namespace)
    assert len(traces) <= 4


@pytest.mark.parametrize(
    ("source", "change"),
    [
        ("k = 1000.5\nf = lambda x: x * k", "k = float('1000.5')"),
        ("k = (np.nan, 'a')\nf = lambda x: x * k[0]", "k = (float('nan'), 'a')"),
        ("mean = 0\nf = lambda x: x.mean()", "mean += 1"),
        ("c = Config(step=0)\ng = lambda x, c: x * c.scale\nf = lambda x: g(x, c)", "c.step += 1"),
        ("c = Config(step=0)\nf = lambda x: getattr(c, 'k', 2) * x", "c.step += 1"),
        ("c = Config(step=0, k=2)\nf = lambda x: x * getattr(c, 'k') * 2", "c.step += 1"),
        ("d = {'k': 2, 'step': 0}\nf = lambda x: x * d['k'] * d.get('k')", "d['step'] += 1"),
        ("n = 0\ndef f(x):\n global n\n n += 1\n return x", "pass"),
        ("c = Config(n=0)\ndef f(x):\n c.n += 1\n return x", "pass"),
        ("d = {'n': 0}\ndef f(x):\n d['n'] += 1\n return x", "pass"),
        ("d = {}\ndef f(x):\n d[x.ndim] = x\n return x", "pass"),
        ("log = []\ndef f(x):\n log.append(x)\n return x", "log.clear()"),
        ("c = Config()\nf = lambda x: x if x.ndim else c.absent + absent", "pass"),
    ],
)
def test_what_makes_no_difference_is_not_traced_again(source, change):
    namespace = program(source)
    compiled, traces = counted(namespace["f"])
    for _ in range(3):
        compiled(X)
        compiled(X[:1])
        exec(change, namespace)
    assert len(traces) == 2


def test_the_search_runs_no_property_and_fills_no_dict():
    class Lazy:
        @property
        def value(self):
            pytest.fail("it was run")

    lazy, table, dead = Lazy(), defaultdict(int), weakref.proxy(Config())
    f = nativenn.compile(lambda x: x if x.ndim else lazy.value + table["k"] + dead.scale)
    assert_exact(f(X), X)
    assert table == {}


def test_a_module_that_is_imported_within_the_function(monkeypatch):
    module = types.ModuleType("my_settings")
    monkeypatch.setitem(sys.modules, "my_settings", module)
    f = nativenn.compile(program("def f(x):\n from my_settings import k\n return x * k")["f"])
    for module.k in (2, 5):
        assert_exact(f(X), X * module.k)


def test_a_deleted_global_is_an_error():
    namespace = program("k = 2\nf = lambda x: x * k")
    f = nativenn.compile(namespace["f"])
    f(X)
    del namespace["k"]
    with pytest.raises(NameError, match="'k'"):
        f(X)


def test_a_change_by_another_thread_during_the_trace_counts():
    k = 2

    def change():
        nonlocal k
        k = 5

    thread = threading.Thread(target=change)

    @nativenn.compile
    def f(x):
        y = x * k
        if thread.ident is None:
            thread.start()
            thread.join()
        return y

    assert_exact(f(X), X * 2)
    assert_exact(f(X), X * 5)


@dataclass(unsafe_hash=True)
class HashedByValue:
    scale: float


@pytest.mark.parametrize("config", [Config(), Slotted(2), HashedByValue(2)])
def test_an_argument_that_changes(config, monkeypatch):
    monkeypatch.setattr("nativenn._graph.plan_cache.MAX_BYTES", 0)
    f = nativenn.value_and_grad(lambda x, options: ops.sum(x) * options["config"].scale)
    for config.scale in (2, 5, 6, 7, 2):
        value, grad = f(X, options={"config": config})
        assert (value, grad.tolist()) == (3 * config.scale, [config.scale] * 2)


def test_an_array_within_an_argument_that_changes_in_place():
    config = Config(table=np.zeros(10_000))
    f = nativenn.compile(lambda x, config: x + config.table[-2:])
    for config.table[-1] in (2, 5):
        assert_exact(f(X, config), X + config.table[-2:])


def test_a_function_as_an_argument():
    namespace = program("k = 2\nf = lambda x: x * k")
    apply = nativenn.compile(lambda g, x: g(x))
    for namespace["k"] in (2, 5):
        assert_exact(apply(namespace["f"], X), X * namespace["k"])


def test_a_value_that_changes_on_every_call_leaves_nothing_behind():
    f = nativenn.compile(lambda x: x * k)
    blocks = []
    for k in map(float, range(300)):
        assert_exact(f(X), X * k)
        if k in (99, 299):
            gc.collect()
            blocks.append(sys.getallocatedblocks())
    assert blocks[1] - blocks[0] < 200


def test_a_loss_follows_a_global_at_every_batch_shape():
    namespace = program("beta = 1\nf = lambda output, target: beta * ops.mean(output * 0 + target)")
    trainer = nn.Trainer(nn.Model([nn.Linear(1)], 1), nn.loss(namespace["f"]), optim.Sgd())
    for namespace["beta"], sizes in [(1, [2]), (0, [2, 4]), (3, [4, 2])]:
        for x in (np.ones((size, 1)) for size in sizes):
            assert trainer.step(x, x) == namespace["beta"]
            assert trainer.evaluate(x, x)["loss"] == namespace["beta"]
            assert trainer.loss(trainer.model.backend, x, x)[0] == namespace["beta"]


def test_a_loss_follows_the_trainers_epoch():
    warming_up = nn.loss(lambda output, target: ops.mean(output * 0) + trainer.epoch)
    trainer = nn.Trainer(nn.Model([nn.Linear(1)], 1), warming_up, optim.Sgd())
    assert trainer.fit(np.ones((4, 1)), np.ones((4, 1)), epochs=3)["loss"] == [0, 1, 2]


def test_a_module_follows_its_closure_and_its_attributes():
    class Scaled(nn.Module):
        def __init__(self, config):
            self.config = config

        def forward(self, x):
            return self.helper(x) * self.config.scale

        def helper(self, x):
            return x * k

    k, config, x = 1, Config(), np.ones((2, 1))
    model = nn.Model([nn.ReLU(), Scaled(config)], 1)
    for k, config.scale in [(1, 2), (3, 2), (3, 5)]:
        expected = x * k * config.scale
        assert_exact(model.predict(x), expected)
        assert_exact(model.forward(x, training=True), expected)
        assert_exact(model.backward(x, input_grad=True), expected)


def test_a_model_keeps_no_weights_that_were_scaled_by_an_old_value():
    class Scaled(nn.Module):
        def __init__(self):
            self.weight = nn.Parameter((256, 256), 1.0)

        def forward(self, x):
            return x @ (self.weight * k)

    k, x = 0, np.ones((2, 256))
    model = nn.Model(Scaled(), 256)
    tracemalloc.start()
    try:
        for k in range(2, 42):
            assert_exact(model.predict(x), x * 256 * k)
        gc.collect()
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept < 6 * 256 * 256 * 4


def test_built_in_layers_and_losses_have_nothing_to_compare(monkeypatch):
    monkeypatch.setattr(Watchlist, "has_changed", lambda self: pytest.fail("it compared"))
    model, x = nn.Model([nn.Residual(nn.Linear(2)), nn.LayerNorm()], 2), np.ones((2, 2))
    trainer = nn.Trainer(model, nn.MseLoss(), optim.Sgd())
    for _ in range(2):
        trainer.step(x, model.predict(x))
