"""Each way that an operation with a decomposition can run."""

import pytest

import nativenn
from nativenn import traits
from nativenn.backends.numpy import NumpyBackend
from nativenn.check import CrossCheck

FUSED = (
    *(traits.LayerNorm, traits.RmsNorm, traits.GroupNorm),
    *(traits.Attention, traits.Lstm, traits.Gru),
)


class Decomposing(*(base for base in NumpyBackend.__bases__ if not issubclass(base, FUSED))):
    """The numpy backend without the traits that have decompositions."""


BACKENDS = {
    "reference": lambda: nativenn.get_backend("reference"),
    "numpy": lambda: nativenn.get_backend("numpy"),
    "native": lambda: nativenn.get_backend("native"),
    "decomposing": Decomposing,
    "chain": lambda: nativenn.Chain(Decomposing, "numpy"),
    "cross": lambda: CrossCheck("native", "numpy"),
}


def on(*names):
    """Run a test with each of these as its ``backend``, or with all."""
    backends = [pytest.param(BACKENDS[name](), id=name) for name in names or BACKENDS]
    return pytest.mark.parametrize("backend", backends)
