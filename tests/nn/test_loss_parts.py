"""Losses that report parts, need no targets, or call other losses, and `has_aux`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nativenn
from nativenn import nn, ops, optim

# The same float64 sums in another order, and central differences with a step of 1e-6.
ROUNDING, DIFFERENCES = {"atol": 1e-12}, {"atol": 1e-8}
RNG = np.random.default_rng(0)
X, SHARES = RNG.normal(size=(7, 3)), RNG.dirichlet(np.ones(3), 7)
LABELS = np.array([0, 1, 2, 2, 1, 0, 1])


@nn.loss
def with_parts(output):
    return {"loss": ops.mean(output**2), "mean": output.mean(), "above": ops.mean(output > 0)}


def trainer_of(loss, lr=0.0, **options):
    return nn.Trainer(nn.Model(nn.Linear(3), 3, dtype="float64"), loss, optim.Sgd(lr), **options)


def test_has_aux():
    def f(x):
        return ops.sum(x * x), {"twice": 2 * x}

    grad, aux = nativenn.grad(f, has_aux=True)(np.ones(2))
    (value, same_aux), same_grad = nativenn.value_and_grad(f, has_aux=True)(np.ones(2))
    assert_array_equal([grad, same_grad, aux["twice"], same_aux["twice"]], np.full((4, 2), 2))
    assert value == 2
    with pytest.raises(TypeError, match=r"must return \(value, aux\)"):
        nativenn.grad(ops.sum, has_aux=True)(X)


@pytest.mark.parametrize("data", [X, [X[:5], X[5:]]], ids=["array", "stream"])
def test_parts_are_means_over_all_samples(data, tmp_path):
    trainer = trainer_of(with_parts)
    output = trainer.model.predict(X)
    expected = {"loss": np.mean(output**2), "mean": output.mean(), "above": np.mean(output > 0)}
    history = trainer.fit(data, batch_size=3, validation=X)
    assert list(history) == [*expected, *(f"val_{name}" for name in expected)]
    assert_allclose(np.ravel(list(history.values())), 2 * list(expected.values()), **ROUNDING)
    assert trainer.evaluate(data, batch_size=2) == pytest.approx(expected)
    assert trainer.step(X) == pytest.approx(expected["loss"])
    trainer.save(tmp_path / "run")
    assert nn.Trainer.load(tmp_path / "run", loss=with_parts).history == history


def test_only_the_loss_is_minimised():
    parts, plain = trainer_of(with_parts, 0.1), trainer_of(nn.MseLoss(), 0.1)
    parts.step(X)
    plain.step(X, 0 * X)
    assert_allclose(parts.model.predict(X), plain.model.predict(X), **ROUNDING)


def test_one_loss_serves_with_and_without_targets():
    trainer = trainer_of(nn.loss(lambda output, y: output.sum() * 0 + (1 if y is None else 2)))
    assert [trainer.step(X, y) for y in (X, None, X[:, :2], None)] == [2, 1, 2, 1]


@pytest.mark.parametrize(
    ("f", "y", "error", "message"),
    [
        (lambda output: {"mean": output.mean()}, None, ValueError, "with 'loss' for the part"),
        (lambda output: {"loss": output.sum(), "all": output}, None, ValueError, "under 'all'"),
        (lambda output, y: ops.mean(output - y), None, TypeError, "y is missing"),
        (lambda output: output.mean(), X, TypeError, "takes only the output"),
        (lambda output, y: nn.MseLoss()(output, y), X[:, :2], ValueError, "must be equal"),
        (lambda output, y: nn.CrossEntropyLoss()(output, y), LABELS + 1, ValueError, "index 3"),
    ],
)
def test_mistakes_are_named(f, y, error, message):
    with pytest.raises(error, match=message):
        trainer_of(nn.loss(f)).fit(X, y)


def test_a_metric_cannot_hide_a_part():
    with pytest.raises(ValueError, match="both named 'mean'"):
        trainer_of(with_parts, metrics={"mean": lambda y, output: 0}).evaluate(X)


@pytest.mark.parametrize(
    ("loss", "y"),
    [
        (nn.MseLoss(), SHARES),
        (nn.L1Loss(), SHARES),
        (nn.HuberLoss(0.5), SHARES),
        (nn.BCEWithLogitsLoss(pos_weight=[1, 2, 3]), SHARES),
        (nn.CrossEntropyLoss(), LABELS),
        (nn.CrossEntropyLoss(weight=[1, 2, 3], ignore_index=1, label_smoothing=0.1), LABELS),
        (nn.CrossEntropyLoss(weight=[1, 2, 3], label_smoothing=0.1), SHARES),
    ],
)
def test_a_built_in_loss_within_a_trace_is_the_same_loss(loss, y):
    backend, logits = nativenn.get_backend("native"), X * (X > -1)
    value, grad = nativenn.value_and_grad(lambda a, b: 2 * loss(a, b))(logits, y)
    expected, expected_grad = loss(backend, logits, y)
    assert_allclose(value, 2 * expected, **ROUNDING)
    assert_allclose(grad, 2 * expected_grad, **ROUNDING)
    if y is SHARES:
        step = 1e-6 * X
        up, down = (loss(backend, logits, y + sign * step)[0] for sign in (1, -1))
        slope = np.sum(nativenn.grad(loss, 1)(logits, y) * X)
        assert_allclose(slope, (up - down) / 2e-6, **DIFFERENCES)
