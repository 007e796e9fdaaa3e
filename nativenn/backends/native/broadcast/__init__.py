"""Element-wise functions that broadcast, alone or in chains."""

from nativenn import traits
from nativenn.backends.native._base import Array, Native
from nativenn.backends.native.broadcast import _chains
from nativenn.backends.native.broadcast._programs import one_step, program
from nativenn.traits.broadcast import Steps


class NativeBroadcast(Native, traits.Elementwise[Array]):
    def _elementwise(self, out: Array, function: str, inputs: tuple[Array, ...]) -> None:
        _chains.run(self._engine, one_step(function), (out,), inputs)

    def _elementwise_chain(
        self, out: tuple[Array, ...], steps: Steps, inputs: tuple[Array, ...], keep: tuple[int, ...]
    ) -> None:
        _chains.run(self._engine, program(steps, len(inputs), keep), out, inputs)
