"""Ways in which a model could give a wrong result in silence."""

import signal

import numpy as np
import pytest

from nativenn import nn, ops, optim
from nativenn.backends.numpy import NumpyBackend
from tests.bounds import assert_exact, assert_within
from tests.nn.support import SAME_FORMULA, Gain, assert_same_state, classifier, labelled


def _trained(loss, y, layers=None):
    layers = layers or [nn.Linear(1), nn.Sigmoid()]
    trainer = nn.Trainer(nn.Model(layers, 4, dtype="float64"), loss, optim.Sgd(0.5))
    x = labelled(len(y))[0]
    return trainer.fit(x, y, epochs=2, validation=(x, y)) | trainer.model.state_dict()


def test_a_loss_may_overwrite_what_it_is_given(rng):
    def in_place(backend, output, target):
        output -= target
        target[...] = 0
        return np.mean(output**2), 2 * output / output.size

    y = rng.random((5, 1))
    assert_same_state(_trained(in_place, y), _trained(nn.MseLoss(), y), SAME_FORMULA)


def _squares(error):
    return np.mean(error**2), 2 * error / error.size


def _subtracting_in_place(backend, output, target):
    output -= target
    return _squares(output)


@pytest.mark.parametrize(
    "loss",
    [
        lambda backend, output, target: _squares(output - target),
        lambda backend, output, target: _squares(output - target[:, None]),
        lambda backend, output, target: _squares((output[:, 0] - target)[:, None]),
        _subtracting_in_place,
        nn.loss(lambda output, target: ops.mean((output - target) ** 2)),
        nn.loss(lambda output, target: ops.mean((2 * output - 2 * target) ** 2) / 4),
        nn.loss(lambda output, target: ops.mean((output[:, 0] - target) ** 2)),
        nn.loss(lambda output, target: ops.mean((output - target[:, None]) ** 2)),
    ],
)
@pytest.mark.parametrize("count", [1, 5])
def test_a_column_of_outputs_never_broadcasts_against_a_vector_of_targets(loss, count, rng):
    y = rng.random(count)
    assert_same_state(_trained(loss, y), _trained(nn.MseLoss(), y), SAME_FORMULA)


@pytest.mark.parametrize(
    "change",
    [
        lambda trainer, x, y: trainer.step(x, y),
        lambda trainer, x, y: trainer.optimizer.step(trainer.model),
        lambda trainer, x, y: trainer.model.load_state_dict(trainer.model.state_dict()),
    ],
)
def test_backward_refuses_activations_from_before_a_change_of_weights(change):
    trainer, (x, y) = classifier(), labelled(4)
    output = trainer.model.forward(x)
    trainer.model.backward(output)
    expected = {name: grad.copy() for name, grad in trainer.model.gradients().items()}
    trainer.model.predict(-x), trainer.evaluate(-x, y), trainer.model.profile(-x)
    trainer.model.backward(output)
    assert_same_state(trainer.model.gradients(), expected)
    change(trainer, x, y)
    with pytest.raises(ValueError, match="stale; call forward again"):
        trainer.model.backward(output)


def _merge(ctx, grad):
    ctx.grads |= {"gain": grad}


@pytest.mark.parametrize(
    "write",
    [
        lambda ctx, grad: ctx.grads.update(gain=grad),
        lambda ctx, grad: ctx.grads.update([("gain", grad)]),
        lambda ctx, grad: setattr(ctx, "grads", {"gain": grad}),
        _merge,
    ],
)
def test_every_way_of_assigning_a_gradient_reaches_the_model(write):
    class Writing(Gain):
        def backward_params(self, ctx, dy):
            write(ctx, (dy * ctx.saved).sum(0))

    model = nn.Model([Writing()], 2)
    for x in (1, 2):
        model.forward([[x, 3]])
        model.backward([[10, 100]])
        assert_exact(model.gradients()["0.gain"], [10 * x, 300])


@pytest.mark.parametrize("container", [nn.Sequential, nn.Concat, nn.Residual])
def test_named_layers_in_another_order_are_not_equal(container):
    a, b = {"a": nn.ReLU()}, {"b": nn.Sigmoid()}
    assert container(a | b) != container(b | a)
    assert len({container(a | b), container(a | b), container(b | a)}) == 2


class Troubled(NumpyBackend):
    """Calls ``trouble`` at the call of a hook that ``countdown`` names."""

    def __init__(self, hook, trouble):
        self.countdown = -1
        inherited = getattr(self, hook)

        def counted(*args):
            self.countdown -= 1
            if self.countdown == 0:
                trouble()
            return inherited(*args)

        setattr(self, hook, counted)


def _progress(trainer):
    return trainer.model.state_dict() | {"steps": trainer.optimizer.steps}


@pytest.mark.parametrize(("hook", "whole"), [("_adam_step", True), ("_bias_grad", False)])
def test_ctrl_c_leaves_a_whole_step_or_none(hook, whole):
    backend, data = Troubled(hook, lambda: signal.raise_signal(signal.SIGINT)), labelled()
    trainer, expected = classifier(backend), classifier()
    backend.countdown, before = 2, signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            trainer.step(*data)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    if whole:
        expected.step(*data)
    assert_same_state(_progress(trainer), _progress(expected))
    assert trainer.step(*data) == expected.step(*data)


@pytest.mark.parametrize(
    "make",
    [
        lambda: optim.Sgd(momentum=0.9),
        lambda: optim.Adam(amsgrad=True),
        lambda: optim.RmsProp(momentum=0.5, centered=True, weight_decay=0.1),
    ],
)
def test_running_out_of_memory_anywhere_in_a_first_step_leaves_none_of_it(make):
    def fail():
        raise MemoryError

    data, expected, failures = labelled(), classifier(optimizer=make()), 0
    before = _progress(expected)
    expected.step(*data)
    for countdown in range(1, 80, 3):
        backend = Troubled("_empty", fail)
        trainer = classifier(backend, make())
        backend.countdown = countdown
        try:
            trainer.step(*data)
        except MemoryError:
            failures += 1
            assert_same_state(_progress(trainer), before)
            trainer.step(*data)
        assert_same_state(_progress(trainer), _progress(expected))
    assert 5 < failures < 27


def test_a_variance_that_overflows_stops_the_step(backend):
    model = nn.Model([nn.BatchNorm(), nn.Linear(2)], 1, backend=backend)
    before = model.state_dict()
    with pytest.raises(nn.NonFiniteLoss, match=r"'0\.running_var' would not be finite"):
        nn.Trainer(model, nn.CrossEntropyLoss(), optim.Sgd()).step([[1], [2], [1e20]], [0, 1, 0])
    assert_same_state(model, before)


def test_outputs_that_are_nan_are_never_right():
    trainer = nn.Trainer(nn.Model([], 2), nn.CrossEntropyLoss(), optim.Sgd())
    assert trainer.evaluate(np.full((4, 2), np.nan), [0, 0, 0, 1])["accuracy"] == 0
    assert_within(trainer.evaluate([[1, np.nan], [0, 1]], [1, 1])["accuracy"], 0.5, 0)
