"""Branches and loops in modules: layers, dropout, state, and the tools that take a model."""

import numpy as np
import pytest

import nativenn
from nativenn import nn, ops
from nativenn.check import check_gradients
from nativenn.check._running.model import check_model

# A loop and its unrolled twin add the same float32 terms in other orders.
ROUNDING = {"rtol": 2e-4, "atol": 2e-6}
RNG = np.random.default_rng(0)


def unrolled(f, carry, xs):
    ys = []
    for x in xs:
        carry, y = f(carry, x)
        ys.append(y)
    return carry, ops.stack(ys)


def scanned(f, carry, xs):
    return ops.scan(f, carry, xs)


class Tagger(nn.Module):
    def __init__(self, is_unrolled=False, width=80):
        self.is_unrolled, self.width = is_unrolled, width
        self.embed, self.norm = nn.Embedding(9, 8, padding_idx=0), nn.BatchNorm()
        self.cell, self.out = nn.Linear(width), nn.Linear(9)

    def forward(self, ids):
        def step(h, word):
            h = ops.tanh(self.norm(self.cell(ops.concat([self.embed(word), h], 1))))
            return h, self.out(h)

        loop = unrolled if self.is_unrolled else scanned
        return loop(step, ops.zeros((ids.shape[0], self.width)), ids.T)[1].mean(0)


def tagger(is_unrolled=False, **options):
    return nn.Model(Tagger(is_unrolled), nn.Input((4,), "int64"), seed=0, **options)


def test_a_loop_trains_as_its_unrolled_twin_does_with_its_statistics():
    models = tagger(), tagger(is_unrolled=True)
    trainers = [nn.Trainer(m, nn.CrossEntropyLoss(), nativenn.optim.SGD(0.1)) for m in models]
    for steps in 4, 2, 5:
        ids, labels = RNG.integers(9, size=(16, steps)), RNG.integers(9, size=16)
        for trainer in trainers:
            trainer.step(ids, labels)
        np.testing.assert_allclose(*(model.predict(ids) for model in models), **ROUNDING)
    ours, theirs = (model.state_dict() for model in models)
    assert ours["norm.num_batches_tracked"] == 11
    for name in theirs:
        np.testing.assert_allclose(ours[name], theirs[name], err_msg=name, **ROUNDING)


class Noisy(nn.Module):
    def forward(self, x):
        def inner(carry, row):
            return carry, ops.dropout(row, 0.5) + 0 * ops.random_uniform(row.shape)

        def outer(carry, rows):
            return carry, ops.scan(inner, None, rows)[1]

        return ops.scan(outer, None, x)[1]


@pytest.mark.parametrize("backend", ["native", "numpy"])
def test_each_step_drops_other_elements_and_its_gradient_drops_the_same(backend):
    model, x = nn.Model(Noisy(), (3, 64), seed=0, backend=backend), np.ones((3, 3, 64), "f")
    y = model.forward(x, training=True)
    assert len(np.unique(y.reshape(9, 64), axis=0)) == 9
    np.testing.assert_array_equal(model.backward(x, input_grad=True), y)
    assert not np.array_equal(model.forward(x, training=True), y)
    np.testing.assert_array_equal(model.predict(x), x)


class Either(nn.Module):
    def __init__(self, layer):
        self.layer, self.other = layer, nn.Linear(3)

    def forward(self, x):
        return ops.cond(x.mean() > 0, self.layer, self.other, x)


def test_a_branch_updates_state_and_gets_gradients_only_when_it_is_taken():
    model, x = nn.Model(Either(nn.BatchNorm()), (3,), seed=0), RNG.uniform(1, 2, (8, 3))
    for sign, count in (-1, 0), (1, 1), (-1, 1):
        model.backward(model.forward(sign * x, training=True))
        assert model.state_dict()["layer.num_batches_tracked"] == count
        assert model.gradients()["layer.weight"].any() == (sign > 0)
        assert model.gradients()["other.weight"].any() == (sign < 0)


def test_a_custom_layer_is_refused_by_name():
    class Custom(nn.Layer):
        def forward(self, ctx, x):
            return x

    with pytest.raises(TypeError, match=r"cond: layer 'layer'.* runs Python of its own"):
        nn.Model(Either(Custom()), (3,))


def test_a_users_kernel_runs_in_a_loop():
    class Counting(type(nativenn.get_backend("native"))):
        rows = []  # noqa: RUF012

        def _linear(self, out, x, *args):
            self.rows.append(len(x))
            super()._linear(out, x, *args)

    ids = RNG.integers(9, size=(16, 5))
    y = tagger(backend=Counting()).predict(ids)
    assert Counting.rows == [16] * 5 + [80]
    np.testing.assert_allclose(y, tagger().predict(ids), **ROUNDING)


def test_a_quantised_loop_runs_the_kernels_of_its_twin():
    ids = RNG.integers(9, size=(16, 5))
    models = [nn.quantize(tagger(is_unrolled), "int8") for is_unrolled in (False, True)]
    np.testing.assert_allclose(*(model.predict(ids) for model in models), **ROUNDING)
    rows = [row for row in models[0].profile(ids).rows if row.flops]
    assert [row.kernel for row in rows] == ["quantized_linear"] * 2
    assert [row.flops for row in rows] == [2 * 5 * 16 * 88 * 80, 2 * 5 * 16 * 80 * 9]


def _over_time(step, first=lambda x: x[:, 0]):
    return lambda x: ops.scan(lambda h, x: (step(h, x), h), first(x), x.transpose(1, 0, 2))[0]


def _late_mixing(x):
    def step(carry, row):
        _, b, c = carry
        return (b, c, row.mean(0) + 0 * row), None

    return ops.scan(step, (x[:, 0],) * 3, x.transpose(1, 0, 2))[0][0]


def _while(x, most):
    return ops.while_loop(lambda c: c[0] < most, lambda c: (c[0] + 1, c[1] * 0.9), (0.0, x))[1]


APART = {
    "state": _over_time(lambda h, x: ops.tanh(h + x)),
    "zeros first": _over_time(lambda h, x: h / 2 + x, lambda x: ops.zeros((x.shape[0], 3))),
    "stacks": lambda x: ops.scan(lambda c, t: (c, x[:, t] * t), None, ops.arange(4))[1].sum(0),
    "a fixed count": lambda x: _while(x, 3),
    "a shared condition": lambda x: ops.cond(ops.ones(2).sum() > 0, ops.sin, ops.cos, x),
}
MIXED = {
    "a mean": _over_time(lambda h, x: h + x.mean(0)),
    "late": _late_mixing,
    "over the rows": lambda x: ops.scan(lambda h, x: (h + x, h), x[0] * 0, x)[1],
    "a step for each row": lambda x: ops.scan(lambda h, _: (h * 0.9, None), x, x)[0],
    "a count of rows": lambda x: _while(x, x.shape[0]),
    "a count from data": lambda x: _while(x, abs(x).sum() / 9),
    "a condition on data": lambda x: ops.cond(x[0].sum() > 0, ops.sin, ops.cos, x),
    "one branch": lambda x: ops.cond(ops.ones(2).sum() > 0, lambda: x - x.mean(0), lambda: x),
}


class Applying(nn.Module):
    def __init__(self, f):
        self.f = f

    def forward(self, x):
        return self.f(x)


@pytest.mark.parametrize("name", [*APART, *MIXED])
def test_predict_cuts_its_data_only_if_the_bodies_keep_the_rows_apart(name):
    model = nn.Model(Applying((APART | MIXED)[name]), (4, 3))
    assert model._network.can_split(((11, 4, 3),), 4, ()) == (name in APART)


def test_a_chain_and_the_check_of_a_model_see_each_steps_own_rows():
    ids = RNG.integers(9, size=(3, 4))
    options = {"ops": None, "seed": 0, "bound": "elementwise", "strict": False}
    options["precision"] = None
    report = check_model(
        lambda backend: tagger(backend=backend), lambda *_: ids, "native", "numpy", **options
    )
    assert report.ok
    assert report.outcomes["concat"].passed == 2 * 4
    chained = tagger(backend=nativenn.Chain("numpy", "native"))
    np.testing.assert_allclose(chained.predict(ids), tagger().predict(ids), **ROUNDING)


def test_the_checkers_see_into_a_loop():
    model = nn.Model(Either(nn.Linear(3)), (3,), seed=0, dtype="float64")
    assert check_gradients(model, RNG.normal(size=(4, 3))).ok
    ids = RNG.integers(1, 9, size=(3, 4))
    assert check_gradients(nn.Model(Tagger(width=4), nn.Input((4,), "int64"), dtype="f8"), ids).ok
