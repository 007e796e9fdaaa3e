"""`bind` goes straight to a hook, unless the backend has a public method of its own."""

import numpy as np
import pytest

from nativenn import Unsupported, traits
from nativenn._dispatch.bind import bind
from tests.bounds import assert_exact
from tests.ops.examples import REFERENCE


def test_bound_call_runs_later_on_the_current_values_with_no_checks(backend, monkeypatch):
    x, out = np.zeros(2), np.full(2, 7.0)
    call = bind(backend, "relu", x=x, out=out)
    assert_exact(out, [7, 7])
    monkeypatch.setattr(backend, "_is_tensor", None)
    for values, expected in [([-1, 2], [0, 2]), ([3, -4], [3, 0])]:
        x[:] = values
        call()
        assert_exact(out, expected)


def test_overridden_method_gets_its_own_arguments():
    class Noting(type(REFERENCE)):
        def matmul_nt(self, *args, **kwargs):
            return args, kwargs

    call = bind(Noting(), "matmul_nt", "_gemm", out="out", a="a", b="b", alpha=1.0)
    assert call() == (("a", "b"), {"out": "out"})


def test_missing_trait_is_named():
    with pytest.raises(Unsupported, match="lacks the trait ReLU"):
        bind(traits.Backend(), "relu", x=None, out=None)
