"""`bind` goes straight to a hook."""

import numpy as np
import pytest

from nativenn import Chain, Unsupported, traits
from nativenn._dispatch.binding import bind
from nativenn._dispatch.kernel_call import Cell, KernelCall
from nativenn.check import CrossCheck
from tests.bounds import assert_exact


def test_bound_call_runs_later_on_the_current_values_with_no_checks(backend, monkeypatch):
    x, out = np.zeros(2), np.full(2, 7.0)
    call = bind(backend, KernelCall("_relu", out, x))
    assert_exact(out, [7, 7])
    monkeypatch.setattr(backend, "_is_tensor", None)
    for values, expected in [([-1, 2], [0, 2]), ([3, -4], [3, 0])]:
        x[:] = values
        call()
        assert_exact(out, expected)


@pytest.mark.parametrize("wrap", [lambda backend: backend, Chain, CrossCheck])
def test_cells_are_read_and_written_on_each_call(backend, wrap):
    x, factor, error = np.ones(2), Cell(), Cell()
    scale = bind(wrap(backend), KernelCall("_scale", x, factor))
    measure = bind(wrap(backend), KernelCall("_mse", x, np.zeros(2), result=error))
    for factor.value, expected in [(2.0, 4.0), (3.0, 36.0)]:
        scale()
        measure()
        assert error.value == expected


def test_missing_trait_is_named():
    with pytest.raises(Unsupported, match="lacks the trait ReLU"):
        bind(traits.Backend(), KernelCall("_relu", None, None))
