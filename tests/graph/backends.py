"""Each way that an operation with a decomposition can run."""

import pytest

import nativenn
from nativenn import traits
from nativenn._dispatch.composite import Composite
from nativenn.backends.numpy import NumpyBackend
from nativenn.check import CrossCheck
from nativenn.traits._kernel import TRAITS

FUSED = (
    *(traits.LayerNorm, traits.RmsNorm, traits.GroupNorm),
    *(traits.Attention, traits.Lstm, traits.Gru),
)


class Decomposing(*(base for base in NumpyBackend.__bases__ if not issubclass(base, FUSED))):
    """The numpy backend without the traits that have decompositions."""


class Checked(Composite):
    """Makes each call of a plan through the numpy backend's public method, and lists it."""

    def __init__(self):
        super().__init__((NumpyBackend(),), TRAITS)
        self.log = []

    def _intercept(self, call):
        def checked():
            arguments = call.public_arguments()
            if not call.kernel.storage:
                self.log.append((call.kernel.name, arguments))
            return call.kernel.invoke(self._members[0], arguments)

        return checked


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
