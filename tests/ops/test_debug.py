"""`ops.debug` shows values on each run."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nativenn
from nativenn import nn, ops, optim


def test_each_run_shows_its_own_values_and_changes_no_result():
    seen = []

    def keep(label, h, more):
        seen.append((label, h.copy(), more["positive"], more["n"]))
        h[:] = 0

    def f(x):
        h = 2 * x
        ops.debug(keep, "h", h, {"positive": x > 0, "n": x.shape[0]})
        return ops.sum(h * h)

    gradient = nativenn.grad(f)
    for n in (2, 3, 4, 4):
        x = np.arange(float(n))
        assert_array_equal(gradient(x), 8 * x)
        ((label, h, positive, length),) = seen
        assert (label, length) == ("h", n)
        assert_array_equal(h, 2 * x)
        assert_array_equal(positive, x > 0, strict=True)
        seen.clear()


def test_between_layers_that_would_be_fused_and_change_their_layout():
    seen = []

    class Block(nn.Module):
        def __init__(self):
            self.first, self.second = nn.Conv2d(16, 1), nn.Conv2d(16, 1)

        def forward(self, x):
            h = self.first(x)
            ops.debug(seen.append, h)
            ops.debug(seen.append, self.first.bias)
            return self.second(ops.relu(h))

    model, x = nn.Model(Block(), (16, 6, 6)), np.zeros((3, 16, 6, 6))
    assert not seen
    bias = model.state_dict()["first.bias"]
    nn.Trainer(model, nn.MseLoss(), optim.Sgd(0)).step(model.predict(x) * 0, x)
    assert len(seen) == 4
    for h, shown_bias in (seen[:2], seen[2:]):
        assert_array_equal(h, np.broadcast_to(bias[:, None, None], x.shape))
        assert_array_equal(shown_bias, bias)


def test_a_loop_refuses_it():
    with pytest.raises(TypeError, match="cannot hold debug"):
        ops.scan(lambda h, x: (h, ops.debug(print, x)), 0.0, np.ones(2))
