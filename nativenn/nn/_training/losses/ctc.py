"""Connectionist temporal classification: the loss of labels whose places in time are unknown."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from nativenn import ops
from nativenn._arguments import INT64, flag, integer
from nativenn._graph.tensor import Tensor
from nativenn.nn._training.losses.traced import FunctionLoss
from nativenn.ops._base import floats, tensor
from nativenn.ops._indexing import in_range, positions

_OP = "CTCLoss"
# This stands for the logarithm of 0, whose gradients would be NaN.
_NEVER = -1e30


class CTCLoss(FunctionLoss):
    """Minus the log-probability of all alignments of the labels, per label, averaged over samples.

    The output is logits or log-probabilities ``(N, T, C)``. The targets are labels ``(N, S)``, in
    which ``blank`` and negative numbers are padding, or ``{"labels": ..., "input_lengths": ...}``
    if the outputs are padded too. Labels that cannot fit their frames give an infinite loss, or 0
    with ``zero_infinity``.
    """

    def __init__(self, *, blank: int = 0, zero_infinity: bool = False) -> None:
        self._options: dict[str, Any] = {
            "blank": integer(_OP, "blank", blank),
            "zero_infinity": flag(_OP, "zero_infinity", zero_infinity),
        }
        super().__init__(partial(_mean_loss, **self._options))

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **self._options), ()

    def __repr__(self) -> str:
        return f"{_OP}({', '.join(f'{name}={value}' for name, value in self._options.items())})"


def _mean_loss(output: Any, target: Any, *, blank: int, zero_infinity: bool) -> Tensor:
    (logits,) = floats(_OP, output)
    if logits.ndim != 3 or blank >= logits.shape[2]:
        raise ValueError(
            f"{_OP}: the output has shape {logits.shape}, but must be (N, T, C), with the blank, "
            f"{blank}, among its C classes"
        )
    labels, lengths = _checked_targets(target, logits)
    is_label = (labels >= 0) & (labels != blank)
    counts = is_label.astype(INT64).sum(1)
    padding_last = ops.argsort((~is_label).astype(INT64), 1)
    labels = ops.take_along_axis(ops.where(is_label, labels, blank), padding_last, 1)
    labels = positions(_OP, labels, logits.shape[2], lowest=0)
    losses = -_log_likelihood(logits, labels, lengths, counts, blank)
    losses = ops.where(losses > -_NEVER / 2, 0 if zero_infinity else math.inf, losses)
    mean: Tensor = ops.mean(losses / ops.maximum(counts, 1))
    return mean


def _checked_targets(target: Any, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the labels, and how many frames each sample has."""
    batch, frames, _ = logits.shape
    given = dict(target) if isinstance(target, Mapping) else {"labels": target}
    if given.get("labels") is None or not given.keys() <= {"labels", "input_lengths"}:
        raise ValueError(
            f"{_OP}: the targets must be labels, or a dict of 'labels' and 'input_lengths'"
        )
    found = {name: tensor(_OP, value) for name, value in given.items()}
    for name, t in found.items():
        if t.dtype.kind not in "iu":
            raise TypeError(f"{_OP}: the {name} are {t.dtype}, but must be integers")
        ndim, form = (2, f"({batch}, S)") if name == "labels" else (1, f"({batch},)")
        if t.ndim != ndim or t.shape[0] != batch:
            raise ValueError(f"{_OP}: the {name} have shape {t.shape}, but must have {form}")
    labels = found["labels"].astype(INT64)
    if "input_lengths" not in found:
        return labels, ops.full((batch,), frames, INT64)
    lengths = found["input_lengths"]
    return labels, in_range(f"{_OP}: input length", lengths, frames + 1, "{last} frames")


def _log_likelihood(
    logits: Tensor, labels: Tensor, lengths: Tensor, counts: Tensor, blank: int
) -> Tensor:
    """Run the forward algorithm. Its states are the labels, with a blank on both sides of each."""
    batch, frames, _ = logits.shape
    pairs = ops.stack([ops.zeros_like(labels) + blank, labels], 2)
    states = ops.pad(
        pairs.reshape(batch, 2 * labels.shape[1]), ((0, 0), (0, 1)), constant_values=blank
    )
    places = ops.arange(states.shape[1])

    def shifted(t: Tensor, steps: int, fill: float) -> Tensor:
        return ops.pad(t, ((0, 0), (steps, 0)), constant_values=fill)[:, :-steps]

    # A path may jump over a blank only between two labels that differ.
    jump = ops.where(states != shifted(states, 2, blank), ops.zeros((), logits.dtype), _NEVER)
    is_real = (ops.arange(frames)[:, None] < lengths)[:, :, None]
    logs = ops.log_softmax(ops.where(is_real, logits.transpose(1, 0, 2), 0))
    emissions = ops.maximum(ops.take_along_axis(logs, states[None], 2), _NEVER)

    def step(alpha: Tensor, frame: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        emission, real = frame
        ways = ops.stack([alpha, shifted(alpha, 1, _NEVER), shifted(alpha, 2, _NEVER) + jump])
        return ops.where(real, ops.logsumexp(ways, 0) + emission, alpha), None

    start = ops.where(places == 0, ops.zeros(states.shape, logits.dtype), _NEVER)
    alpha, _ = ops.scan(step, start, (emissions, is_real))
    last = 2 * counts[:, None]
    total: Tensor = ops.logsumexp(
        ops.where((places == last) | (places == last - 1), alpha, _NEVER), 1
    )
    return total
