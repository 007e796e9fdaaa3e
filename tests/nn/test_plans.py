"""The work that a pass does: what is fused, skipped, checked and allocated."""

import gc
import math
import weakref
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nativenn
from nativenn import models, nn, optim, traits
from nativenn._graph import memory, passes
from nativenn._graph.passes.dead_code import remove_dead_code
from nativenn._graph.workspace import MAX_UNSHARED
from nativenn.backends.numpy import NumpyBackend
from nativenn.traits._call import CheckedCall
from nativenn.traits._kernel import TRAITS
from tests.bounds import assert_within
from tests.graph.backends import Checked
from tests.graph.test_random_graphs import assert_alike
from tests.nn.support import SAME_FORMULA, Gain, assert_same_state, every_layer


class Counting(NumpyBackend):
    """Keeps a weak reference to each tensor that it allocates."""

    def __init__(self):
        self.made = []

    def _empty(self, shape, dtype):
        tensor = super()._empty(shape, dtype)
        self.made.append(weakref.ref(tensor))
        return tensor

    def live_elements(self):
        return sum(ref().size for ref in self.made if ref() is not None)


def _step(model, batch=2):
    trainer = nn.Trainer(model, nn.CrossEntropyLoss(), optim.Adam())
    x, y = np.ones((batch, *model.input_shape), np.float32), np.zeros(batch, np.int64)
    trainer.step(x, y)
    return trainer, x, y


def test_a_step_does_no_needless_work():
    backend = Checked()
    _step(models.small_cnn(backend=backend))
    stage = ["relu_grad", "max_pool2d_backprop", "conv2d_backward_filter", "bias_grad"]
    assert [op for op, _ in backend.log] == [
        *["conv2d_forward", "max_pool2d"] * 2,
        *["linear", "cross_entropy", "matmul_tn", "bias_grad", "matmul"],
        *[*stage, "conv2d_backward_input", *stage],
        *["reduce_sum"] * 6,
        *["adam_step"] * 6,
    ]
    masks = [(given["d"], given["out"]) for op, given in backend.log if op == "relu_grad"]
    assert [dy.shape for dy, _ in masks] == [(2, 8, 5, 5), (2, 8, 13, 13)]
    assert all(dy is out for dy, out in masks)


def test_backward_stops_at_the_lowest_layer_that_learns():
    backend = Checked()
    model = models.small_cnn(backend=backend)
    model.freeze("0", "3")
    _step(model)
    assert [op for op, _ in backend.log][5:] == [
        *["cross_entropy", "matmul_tn", "bias_grad"],
        *["reduce_sum", "reduce_sum", "adam_step", "adam_step"],
    ]


class Hashing(NumpyBackend):
    """Has a `dropout` of its own, which a model must call in both passes."""

    calls = 0

    def _dropout(self, *args):
        self.calls += 1
        super()._dropout(*args)


@pytest.mark.parametrize("backend", ["native", "numpy", "reference"])
def test_a_kept_mask_gives_what_a_second_hash_does(backend, rng):
    x, hashing = rng.normal(size=(3, 5)), Hashing()
    layers = [nn.Linear(7), nn.Dropout(0.5), nn.Linear(2)]
    kept, hashed = (nn.Model(layers, 5, backend=b, dtype="float64") for b in (backend, hashing))
    for model in kept, hashed:
        nn.Trainer(model, nn.MseLoss(), optim.Adam()).step(x, x[:, :2])
    assert hashing.calls == 2
    assert_same_state(kept.gradients(), hashed.gradients(), SAME_FORMULA)
    kernels = [row.kernel for row in kept.profile(x, training=True).rows]
    assert [k for k in kernels if "dropout" in k] == ["dropout_with_mask", "dropout_by_mask"]


def test_predict_works_in_place():
    backend = Checked()
    models.resnet18(backend=backend).predict(np.ones((1, 3, 32, 32)))
    assert "copy" not in {op for op, _ in backend.log}
    assert all(
        given["out"] is given["x"] for op, given in backend.log if op in ("relu", "batch_norm")
    )


def test_predict_needs_two_buffers_for_any_depth():
    backend = Counting()
    model = nn.Model([nn.Linear(16), nn.Tanh()] * 10, 16, backend=backend)
    parameters = backend.live_elements()
    model.predict(np.ones((5, 16)))
    assert backend.live_elements() - parameters == 2 * 5 * 16


def test_a_steady_step_allocates_no_tensors():
    backend = Counting()
    trainer, x, y = _step(nn.Model(every_layer(), (2, 6, 6), backend=backend))
    trainer.model.predict(x)
    before = len(backend.made)
    trainer.step(x, y), trainer.model.predict(x)
    assert len(backend.made) == before


def test_a_steady_step_repeats_no_checks(monkeypatch):
    trainer, x, y = _step(models.small_cnn(backend="numpy"))
    trainer.model.predict(x)
    monkeypatch.setattr(CheckedCall, "__init__", None)
    assert math.isfinite(trainer.step(x, y))
    assert trainer.model.predict(x).shape == (2, 10)


def test_memory_is_bounded_over_many_batch_sizes_without_the_collector():
    backend = Counting()
    layers = [nn.Linear(4), nn.Dropout(), Gain(), nn.Linear(4)]
    trainer, _, _ = _step(nn.Model(layers, 4, backend=backend))
    sizes = []
    gc.disable()
    try:
        for batch in [*range(1, 3 * MAX_UNSHARED)] * 3:
            trainer.step(np.ones((batch, 4)), np.zeros(batch))
            trainer.model.predict(np.ones((batch, 4)))
            sizes.append(backend.live_elements())
    finally:
        gc.enable()
    third = len(sizes) // 3
    assert sizes[third : 2 * third] == sizes[2 * third :]
    assert max(sizes) < 2 * sizes[third - 1]


@contextmanager
def plain_plans():
    """Plan with no passes, and with a buffer of its own for every value."""
    find_lifetimes = memory.Memory._find_lifetimes

    def for_ever(self, repeatable):
        find_lifetimes(self, repeatable)
        for buffer in self.buffers.values():
            buffer.last = len(self.graph)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(passes, "PASSES", [remove_dead_code])
        patch.setattr(memory.Memory, "_find_lifetimes", for_ever)
        yield


_leaves = st.sampled_from(
    [
        *[nn.ReLU(), nn.ReLU(), nn.Tanh(), nn.Softmax(), nn.BatchNorm(), Gain(0.7)],
        *[nn.Linear(4), nn.Conv1d(2, 3, padding=1), nn.MaxPool1d(3, 1, 1), nn.Dropout(0.3)],
        nn.Sequential([nn.Flatten(), nn.ReLU(), nn.Reshape((2, 4))]),
    ]
)
_blocks = st.recursive(
    _leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=4).map(nn.Sequential),
        st.builds(nn.Residual, inner),
        # In a list, a body that is a Residual too cannot have a second shortcut of the same name.
        st.builds(nn.Residual, inner.map(lambda body: [body]), inner),
        st.lists(inner, min_size=1, max_size=3).map(lambda b: [nn.Concat(b), nn.Conv1d(2, 1)]),
    ),
    max_leaves=8,
)


@given(st.lists(_blocks, min_size=1, max_size=5), st.randoms(use_true_random=False))
def test_passes_and_shared_buffers_change_no_result(layers, random):
    x, y = np.random.default_rng(0).normal(size=(2, 3, 2, 4))
    planned, plain = (nn.Model(layers, (2, 4), backend="numpy", dtype="float64") for _ in range(2))
    for name in planned.parameters():
        if random.random() < 0.3:
            planned.freeze(name), plain.freeze(name)

    def results(model):
        trainer, found = nn.Trainer(model, nn.MseLoss(), optim.Sgd(lr=0.01)), []
        for _ in range(2):
            found += [trainer.step(x, y), model.predict(x), model.forward(x, training=True)]
            # Each backward pass must leave what the forward pass saved for the next.
            found.append(model.backward(y, input_grad=True))
            model.backward(x)
            found.append(model.backward(x, input_grad=True))
            found += [np.array(gradient) for gradient in model.gradients().values()]
        return [*found, *model.state_dict().values()]

    with plain_plans():
        expected = results(plain)
    assert_alike(results(planned), expected)


class Boxed:
    """A tensor that offers a shape, a type and reshape, and nothing else."""

    def __init__(self, array):
        self._array, self.shape, self.dtype = array, array.shape, array.dtype

    def reshape(self, shape):
        return Boxed(self._array.reshape(shape))


def _unbox(value):
    if isinstance(value, tuple):
        return tuple(map(_unbox, value))
    return value._array if isinstance(value, Boxed) else value


def _boxed_backend():
    inner = NumpyBackend()

    def forwarded(name):
        def method(self, *args):
            result = getattr(inner, name)(*_unbox(args))
            return Boxed(result) if name in ("_empty", "_asarray", "_clone") else result

        return method

    names = {name for kind in [traits.Backend, *TRAITS] for name in vars(kind)}
    hooks = {n: forwarded(n) for n in names if n[0] == "_" != n[1] and callable(getattr(inner, n))}
    hooks["_is_tensor"] = lambda self, value: isinstance(value, Boxed)
    return type("BoxedBackend", (NumpyBackend,), hooks)()


@pytest.mark.parametrize("kind", [optim.Adam, optim.RmsProp])
@pytest.mark.parametrize("make", [_boxed_backend, Checked, lambda: nativenn.Chain("numpy")])
def test_other_kinds_of_backend_train_alike(make, kind, rng, tmp_path):
    x, y = rng.normal(size=(5, 2, 6, 6)), rng.integers(3, size=5)
    results = []
    for backend in (make(), "numpy"):
        model = nn.Model(every_layer(), (2, 6, 6), backend=backend, dtype="float64")
        trainer = nn.Trainer(model, nn.CrossEntropyLoss(), kind(weight_decay=0.1))
        trainer.fit(x, y, batch_size=3, validation=(x, y))
        trainer.save(tmp_path / "run")
        trainer = nn.Trainer.load(tmp_path / "run", backend=backend)
        trainer.fit(x, y, batch_size=3)
        results.append(trainer.model.predict(x))
    assert_within(*results, SAME_FORMULA)
