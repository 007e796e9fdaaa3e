"""What a model keeps between predictions: made once, shared, and never stale."""

import copy
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nativenn import nn, optim
from nativenn._graph.tensor import Spec
from nativenn._graph.trace import operation
from tests.bounds import assert_exact, assert_within
from tests.nn.test_plans import Counting

X = np.random.default_rng(0).normal(size=(4, 16, 6, 6)).astype(np.float32)
Y = np.array([0, 1, 2, 0])


class Packing(Counting):
    """Also counts the filters that it packs."""

    packed = 0

    def _pack_filters(self, out, w):
        self.packed += 1
        super()._pack_filters(out, w)


def network(backend="numpy", blocks=2):
    block = [nn.Conv2d(16, 3, padding=1), nn.BatchNorm(), nn.ReLU()]
    return nn.Model(
        [*block * blocks, nn.GlobalAvgPool(), nn.Linear(3)], X.shape[1:], backend=backend
    )


def trainer_of(model, loss=None):
    return nn.Trainer(model, loss or nn.CrossEntropyLoss(), optim.Sgd(0.1))


def assert_current(model):
    """Return a prediction, which is that of a copy with nothing prepared."""
    assert_exact(y := model.predict(X), copy.copy(model).predict(X))
    return y


def by_step(model):
    trainer_of(model).step(X, Y)


def by_gathering(model):
    nn.Trainer(model, nn.CrossEntropyLoss(), optim.Sgd(0.1), accumulate=2).step(X, Y)


def by_optimizer(model):
    model.backward(model.forward(X))
    model.predict(X)
    optim.Sgd(0.1).step(model)


def by_statistics(model):
    model.forward(X, training=True)


def by_load(model):
    model.load_state_dict({"1.running_var": np.full(16, 3)}, strict=False)


def by_parameters(model):
    model.parameters()["0.weight"] *= 2


def by_parameters_of_the_norm(model):
    model.parameters()["4.bias"] += 1


def by_best_epoch(model):
    trainer = nn.Trainer(model, nn.CrossEntropyLoss(), optim.Sgd(1.0))
    losses = trainer.fit(X, Y, epochs=9, validation=(X, (Y + 1) % 3), patience=1)["val_loss"]
    assert losses[-1] > min(losses)


WRITERS = [value for name, value in list(vars().items()) if name.startswith("by_")]


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_a_prediction_follows_every_writer(backend, write):
    model = network(backend)
    before = model.predict(X)
    write(model)
    assert not np.array_equal(assert_current(model), before)


def test_features_and_evaluation_follow_too():
    trainer = trainer_of(model := network())
    for look in (lambda t: t.model.features(X, "2")["2"], lambda t: t.evaluate(X, Y)["loss"]):
        before = look(trainer)
        by_parameters(model)
        assert_exact(after := look(trainer), look(trainer_of(copy.copy(model))))
        assert not np.array_equal(after, before)


def test_a_prediction_within_a_step_that_is_undone_leaves_nothing():
    def failing(backend, output, target):
        within.append(model.predict(X))
        return np.nan, output

    model, within = network(), []
    before = model.predict(X)
    with pytest.raises(nn.NonFiniteLoss):
        trainer_of(model, failing).step(X, Y)
    assert not np.array_equal(within[0], before)
    assert_exact(model.predict(X), before)


def test_a_rank_predicts_from_the_weights_that_it_is_sent(monkeypatch):
    class Second:
        Allreduce, Get_rank, Get_size = None, lambda _: 1, lambda _: 2

        def allgather(self, value):
            return [value]

        def bcast(self, value, root):
            self.sent = iter(first.state_dict().values())
            return value

        def Bcast(self, buffer, root):
            buffer[...] = next(self.sent).reshape(-1)

    monkeypatch.setattr("nativenn.nn._training.ranks.share_machine", lambda cpus: None)
    first, model = network(), network()
    by_step(first)
    model.predict(X)
    nn.Trainer(model, nn.CrossEntropyLoss(), optim.Sgd(0.1), comm=Second())
    assert_exact(model.predict(X), first.predict(X))


HANDLES = {
    "itself": (lambda p: p, np.asarray),
    "view of a view": (lambda p: p.reshape(-1)[::2].T, np.asarray),
    "memoryview": (memoryview, np.asarray),
    "buffer": (lambda p: np.frombuffer(p, p.dtype), np.asarray),
    "DLPack": (lambda p: np.from_dlpack(p), np.asarray),
    "weak reference": (weakref.ref, lambda ref: ref()),
}


@pytest.mark.parametrize("kind", HANDLES)
@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_a_write_through_a_tensor_that_was_given_out_long_ago(backend, kind):
    model, (hold, array) = network(backend), HANDLES[kind]
    handle = hold(model.parameters()["0.weight"])
    if not array(handle).flags.writeable:
        pytest.skip("this NumPy imports DLPack as read-only")
    before = [model.predict(X) for _ in range(3)][-1]
    array(handle)[...] *= 2
    assert not np.array_equal(between := assert_current(model), before)
    array(handle)[...] *= 2
    del handle
    assert not np.array_equal(assert_current(model), between)


def test_a_write_through_pytorch(torch):
    model = network()
    weight = torch.from_numpy(model.parameters()["3.weight"])[1:]
    before = [model.predict(X) for _ in range(3)][-1]
    weight.mul_(2)
    assert not np.array_equal(assert_current(model), before)


def test_a_write_through_a_tensor_that_is_not_numpys():
    class Subclassing(Counting):
        def _empty(self, shape, dtype):
            return np.empty(shape, dtype).view(type("Tensor", (np.ndarray,), {}))

    model = network(Subclassing())
    weight = np.asarray(model.parameters()["0.weight"])
    before = model.predict(X)
    weight *= 2
    assert not np.array_equal(assert_current(model), before)


def test_parameters_are_the_same_objects_each_time():
    model = network()
    known = {name: id(p) for name, p in model.parameters().items()}
    model.predict(X)
    assert {name: id(p) for name, p in model.parameters().items()} == known


def test_filters_are_packed_only_while_they_may_change(tmp_path):
    def packed():
        before = backend.packed
        model.predict(X)
        return backend.packed - before

    trainer = trainer_of(model := network(backend := Packing()))
    assert [packed(), packed()] == [2, 0]
    trainer.step(X, Y)
    assert [packed(), packed()] == [2, 0]
    assert sum(p.size for p in model.parameters().values())
    assert [packed(), packed()] == [2, 0]
    held = model.parameters()["3.weight"]
    assert [packed(), packed(), packed()] == [2, 1, 1]
    del held
    assert [packed(), packed()] == [1, 0]
    trainer.save(tmp_path / "run")
    model.state_dict(), model.gradients(), model.forward(X), repr(model), model.profile(X)
    assert packed() == 0
    model = nn.Trainer.load(tmp_path / "run", backend=backend).model
    assert [packed(), packed()] == [2, 0]


def test_shapes_and_threads_share_one_copy():
    def predict(i):
        start.wait()
        for side in range(6, 12):
            model.predict(np.zeros((1 + i, 16, side, side)))

    model, start = network(backend := Packing()), threading.Barrier(3)
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(predict, range(3)))
    model.features(X, "5"), trainer_of(model).evaluate(X, Y)
    assert backend.packed == 2


def test_threads_agree_while_the_weights_are_held():
    model = network("native")
    expected, held = model.predict(X), model.parameters()
    with ThreadPoolExecutor(3) as threads:
        for y in threads.map(model.predict, [X] * 60):
            assert_exact(y, expected)
    del held


def test_only_the_packed_filters_stay_in_memory_and_none_is_pickled():
    model = network(backend := Packing(), blocks=8)
    weights = backend.live_elements()
    model.predict(X[:1, :, :3, :3])
    gc.collect()
    assert 0.9 * weights < backend.live_elements() - weights < 1.1 * weights

    size = len(pickle.dumps(model := network()))
    model.predict(X)
    assert len(pickle.dumps(model)) == size


class Products(nn.Module):
    """Has a weight in each layout that is packed, and one that is also read as it is."""

    def __init__(self):
        self.conv, self.linear, self.table = nn.Conv2d(40, 3), nn.Linear(70), nn.Embedding(90, 70)
        self.even, self.odd = nn.Parameter((70, 96), 0.0), nn.Parameter((96, 70), 0.0)

    def forward(self, x):
        y = self.linear(self.conv(x).reshape(-1, 128)) @ self.even @ self.odd
        return ((y + self.table(np.array([3]))) @ self.table.weight.T).reshape(len(x), -1)


def drawn(shape):
    return np.random.default_rng(shape).normal(size=shape) / 9


def products(backend="native"):
    model = nn.Model(Products(), X.shape[1:], backend=backend)
    model.load_state_dict({"even": drawn((70, 96)), "odd": drawn((96, 70))}, strict=False)
    return model


def test_a_model_that_only_predicts_keeps_one_copy_of_each_weight():
    model = products(backend := Counting())
    model.predict(X)
    gc.collect()
    assert model._store._released.keys() == {"conv.weight", "linear.weight", "even", "odd"}
    lean, sizes = backend.live_elements(), {k: v.size for k, v in model.state_dict().items()}
    gc.collect()
    assert backend.live_elements() == lean
    model.parameters()
    assert backend.live_elements() - lean == sum(sizes.values()) - 90 * 70 - 40 - 70


def saved_and_loaded(model, tmp_path):
    model.save(tmp_path / "model")
    return nn.load(tmp_path / "model", custom=[Products]).state_dict()


def partly_loaded(model, _):
    model.load_state_dict({"even": np.ones((70, 96))}, strict=False)
    return {"y": model.predict(X), **model.state_dict()}


def trained(model, _):
    nn.Trainer(model, nn.MseLoss(), optim.Sgd(0.01)).step(X, np.zeros((4, 450)))
    return {"y": model.predict(X), **model.state_dict()}


@pytest.mark.parametrize(
    "use",
    [
        lambda model, _: model.state_dict(),
        lambda model, _: model.parameters(),
        lambda model, _: pickle.loads(pickle.dumps(model)).state_dict(),
        lambda model, _: {"y": model.forward(X), "text": np.frombuffer(repr(model).encode(), "u1")},
        lambda model, _: model.features(X[:1], "conv", "linear"),
        *(saved_and_loaded, partly_loaded, trained),
    ],
)
@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_freed_weights_come_back_as_they_were(backend, use, tmp_path):
    (model := products(backend)).predict(X)
    found, expected = use(model, tmp_path), use(products(backend), tmp_path)
    assert list(found) == list(expected)
    for name, array in expected.items():
        assert_exact(found[name], array)
    assert_current(model)


def test_weights_come_back_while_other_threads_predict():
    expected, weights = products().predict(X), products().state_dict()
    for _ in range(5):
        model = products()
        with ThreadPoolExecutor(3) as threads:
            ys = threads.map(model.predict, [X] * 12)
            for found in model.state_dict(), model.parameters():
                assert all(np.array_equal(found[name], w) for name, w in weights.items())
            assert all(np.array_equal(y, expected) for y in ys)


@pytest.mark.parametrize(
    ("formula", "kept"),
    [
        (lambda w: w / (w * w).sum(0), True),
        (lambda w: w[:2].sum(0), False),
        (lambda w: w.reshape(8, 1, 8) * w, False),
    ],
)
def test_what_follows_from_a_whole_weight_is_kept_unless_it_is_larger(formula, kept):
    class Net(nn.Module):
        def __init__(self):
            self.w = nn.Parameter((8, 8), 0.5)

        def forward(self, x):
            return x[:, :, None, None] * formula(self.w)

    model = nn.Model(Net(), 8)
    assert ("prepare" in {row.kernel for row in model.profile(np.ones((2, 8))).rows}) == kept
    for w in drawn((8, 8)), drawn((8, 8)) + 1:
        model.load_state_dict({"w": w})
        expected = np.ones((2, 8, 1, 1)) * formula(w)
        assert_within(model.predict(np.ones((2, 8))), expected, 1e-5 * np.abs(expected).max())


@operation(several=True)
def _multiples(w):
    """Twice the first element and thrice the last, which together are worth keeping."""
    return [Spec((1,), w.dtype)] * 2


@_multiples.lowering
def _lower_multiples(backend, out, w):
    yield lambda: (np.multiply(w[:1], 2, out=out[0]), np.multiply(w[1:], 3, out=out[1]))


def test_values_that_differ_in_a_constant_or_a_result_are_kept_apart():
    class Scaled(nn.Module):
        def __init__(self):
            self.w = nn.Parameter((2,), 1.0)

        def forward(self, x):
            twice, thrice = _multiples(self.w * x.shape[0])
            return x * twice + thrice

    model = nn.Model(Scaled(), 1, backend="numpy")
    assert [model.predict(np.full((n, 1), 10))[0, 0] for n in (1, 2, 3, 2)] == [23, 46, 69, 46]


def test_nothing_is_kept_of_what_a_custom_layer_may_write():
    class Counter(nn.Layer):
        def init(self, ctx, input_shape):
            ctx.add_state("calls", (2,))

        def forward(self, ctx, x):
            ctx.state["calls"] += 1
            return x

    class Reader(nn.Module):
        def __init__(self):
            self.counter = Counter()

        def forward(self, x):
            return self.counter(x) + _multiples(self.counter.calls)[0]

    model = nn.Model(Reader(), 1, backend="numpy")
    assert [model.predict([[0]])[0, 0] for _ in range(3)] == [2, 4, 6]
