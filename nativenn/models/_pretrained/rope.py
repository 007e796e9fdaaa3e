"""Rotary positions: each pair of a head's channels turns further with each token."""

import math

import numpy as np
from numpy.typing import NDArray

from nativenn import Tensor, ops
from nativenn.models._pretrained.config import Config

# "dynamic" changes the angles only past the longest length, and such a text is refused.
_KINDS = ("default", "dynamic", "linear", "llama3", "yarn")


class Rope:
    """The angles that ``rope_parameters`` asks for, or the older ``rope_scaling``."""

    def __init__(self, settings: Config, width: int, max_length: int) -> None:
        rope = Config(settings.get("rope_scaling") or settings.get("rope_parameters", {}))
        settings.require(partial_rotary_factor=1)
        rope.require(partial_rotary_factor=1, full_attention={}, sliding_attention={})
        if width % 2:
            raise ValueError(f"config.json: head_dim is {width}, but must be even")
        kind = rope.choice("rope_type", rope.get("type", "default"), _KINDS)
        theta = rope.number("rope_theta", settings.number("rope_theta", 10000))
        name = "original_max_position_embeddings"
        trained_length = settings.count(name, rope.count(name, max_length))
        # Models are trained with float32 frequencies, whose rounding shows at distant positions.
        exponents = np.arange(0, width, 2, dtype=np.float32) / width
        self.frequencies = 1 / (np.float32(theta) ** exponents.astype(float)).astype(np.float32)
        self.amplitude = 1.0
        if kind == "linear":
            self._slow_down(rope.number("factor"), kept=0)
        elif kind == "llama3":
            low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            turns = self.frequencies * trained_length / (2 * math.pi)
            self._slow_down(rope.number("factor"), np.interp(turns, (low, high), (0, 1)))
        elif kind == "yarn":
            factor = rope.number("factor", max_length / trained_length)
            self._slow_down(factor, _kept_by_yarn(rope, width, theta, trained_length))
            self.amplitude = rope.number("attention_factor", _yarn_amplitude(rope, factor))

    def _slow_down(self, factor: float, kept: NDArray[np.float64] | float) -> None:
        """Divide the frequencies by ``factor``, but for the share of each that is ``kept``."""
        if factor < 1:
            raise ValueError(f"config.json: the rope's factor is {factor}, but must be at least 1")
        self.frequencies = (self.frequencies * (kept + (1 - kept) / factor)).astype(np.float32)

    def tables(self, positions: Tensor, dtype: np.dtype[np.floating]) -> tuple[Tensor, Tensor]:
        """Return what `rotate_halves` needs for positions ``(T,)`` or ``(N, T)``."""
        # The first channel of a pair is in the first half of a head, and turns the other way.
        signed = np.concatenate([-self.frequencies, self.frequencies])
        angles = positions.astype(dtype)[..., None, None] * signed
        return ops.cos(angles) * self.amplitude, ops.sin(angles) * self.amplitude


def _kept_by_yarn(rope: Config, width: int, theta: float, length: int) -> NDArray[np.float64]:
    def pair_with(turns: float) -> float:
        return width / 2 * math.log(length / (2 * math.pi * turns), theta)

    first = pair_with(rope.number("beta_fast", 0) or 32)
    last = pair_with(rope.number("beta_slow", 0) or 1)
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, width - 1)
    return np.interp(np.arange(width // 2), (first, max(last, first + 0.001)), (1, 0))


def _yarn_amplitude(rope: Config, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    above, below = rope.number("mscale", 0), rope.number("mscale_all_dim", 0)
    return (1 + growth * above) / (1 + growth * below) if above and below else 1 + growth
