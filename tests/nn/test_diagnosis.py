"""`NonFiniteLoss` names where the first NaN or infinity comes from."""

import re

import numpy as np
import pytest

from nativenn import nn, ops, optim

X = np.array([[0.0, 1], [2, 3], [4, 5]])
MASK = np.array([0, -np.inf])


def message_of(layers, x=X, y=X, loss=None, **options):
    trainer = nn.Trainer(nn.Model(layers, 2, **options), loss or nn.MseLoss(), optim.Sgd())
    with pytest.raises(nn.NonFiniteLoss) as failure:
        trainer.step(x, y)
    return str(failure.value)


class Applying(nn.Module):
    def __init__(self, f):
        self.f, self.gain = f, nn.Parameter(2, 1.0)

    def forward(self, x):
        return self.f(x * self.gain)


@pytest.mark.parametrize("backend", ["native", "numpy"])
@pytest.mark.parametrize(
    ("f", "cause"),
    [
        (lambda h: ops.tanh(ops.log(h - 1)) * 2, "NaN comes from log"),
        (lambda h: ops.exp(h * 100) * 0, "infinity comes from exp"),
        (lambda h: ops.sqrt(h) + 1, "infinity comes from the gradient of sqrt"),
        (lambda h: ops.where(h > 1, ops.log(h), 0) + ops.sqrt(-h), "NaN comes from sqrt"),
        (lambda h: ops.softmax(h + MASK) + (h + MASK) * 0, "NaN comes from mul"),
        (lambda h: ops.scan(lambda c, row: (c, 1 / row), 0.0, h)[1], "infinity comes from scan"),
    ],
)
def test_the_operation_the_layer_and_the_line(f, cause, backend):
    place = re.escape(f"in layer 'head' (Applying) ({__file__}, line {f.__code__.co_firstlineno})")
    assert re.search(f"{cause}[a-z]*, {place}$", message_of({"head": Applying(f)}, backend=backend))


def test_data_that_is_not_finite():
    layers = [nn.Linear(2), nn.BatchNorm(), nn.Dropout()]
    assert message_of(layers, x=X * np.nan).endswith("The first NaN is in x")
    assert message_of(layers, y=X + np.inf).endswith("The first infinity is in y")


def test_a_built_in_layer_has_no_line():
    message = message_of([nn.Linear(2), nn.BatchNorm()], x=X * 1e30)
    assert message.endswith("in layer '1' (BatchNorm)")


def test_the_second_run_draws_the_same_and_starts_from_the_same_state():
    class Counting(nn.Module):
        def __init__(self):
            self.left, self.out = nn.Buffer((), 1.0), nn.Linear(2)

        def forward(self, x):
            if self.training:
                self.left = self.left - 1
            return ops.dropout(self.out(x), 0.1) + ops.log(self.left)

    assert "infinity comes from log, in Counting" in message_of(Counting())


def test_the_loss():
    loss = nn.loss(lambda output, y: ops.mean(output / y))
    assert re.search("comes from div[a-z]*, in the loss", message_of(nn.Linear(2), loss=loss))
