"""One batch of training, which takes effect whole or not at all."""

import math
from typing import Any, NamedTuple

from nativenn import traits
from nativenn._arguments import integer, numpy_type, real
from nativenn._interrupts import uninterrupted
from nativenn.nn._model.model import Model
from nativenn.nn._training.backup import Backup
from nativenn.nn._training.batches import AnyBatch, CheckedBatch, checked_batch
from nativenn.nn._training.diagnosis import diagnose
from nativenn.nn._training.gradients import Accumulator, LiveGradients, clipping_factor
from nativenn.nn._training.losses import Loss
from nativenn.nn._training.objective import load_batch
from nativenn.nn._training.parts import PartSums
from nativenn.nn._training.ranks import Ranks
from nativenn.optim import Optimizer

BatchResult = tuple[float, float, float, int]
"""A batch's mean loss, that mean's divisor, the batch's weight, and its number of samples."""


class NonFiniteLoss(FloatingPointError, ValueError):
    """A training loss, a gradient or a running variance was not finite.

    The message names the operation, the layer and the line that made the first such value. The
    model is as it was before that batch.
    """


class _NotFinite(Exception):
    """Says what is not finite. `Stepper.step` adds the rest of the message."""


class _RankSums(NamedTuple):
    """The numbers that the ranks add up for each batch."""

    loss: float = 0
    divisor: float = 0
    weight: float = 0
    samples: float = 0
    failures: float = 0
    not_finite: float = 0


def require(backend: traits.Backend[Any], needed: tuple[type, ...], user: str) -> None:
    """Refuse a backend that lacks one of the ``needed`` traits."""
    for trait in needed:
        if not isinstance(backend, trait):
            raise traits.Unsupported(
                f"Trainer: the {backend.name} backend lacks the trait {trait.__name__}, "
                f"which {user} needs"
            )


class Stepper:
    """Takes a model from a batch to gradients, and from those to an update when one is due."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.ranks: Ranks | None = None
        self.clip_norm: float | None = None
        self.accumulate = 1
        self.accumulator = Accumulator()
        self.parts: PartSums | None = None
        """If set, it gets the parts of the loss for this rank's batches."""
        # These hold bound calls, so they are made on first need and never pickled.
        self._backup: Backup | None = None
        self._gradients: LiveGradients | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_backup": None, "_gradients": None}

    def configure(self, clip_norm: float | None, accumulate: int) -> None:
        """Check and set both settings."""
        if clip_norm is not None:
            clip_norm = real("Trainer", "clip_norm", clip_norm)
            if not clip_norm > 0:
                raise ValueError(f"Trainer: clip_norm is {clip_norm}, but must be above 0 or None")
            require(self.model.backend, (traits.Scale, traits.Mse), "clip_norm")
        accumulate = integer("Trainer", "accumulate", accumulate, 1)
        if accumulate > 1:
            require(self.model.backend, (traits.Scale, traits.Axpy), "accumulate")
        self.clip_norm, self.accumulate = clip_norm, accumulate

    def step(
        self, loss: Loss, optimizer: Optimizer, batch: AnyBatch, in_fit: bool, flush: bool = False
    ) -> BatchResult:
        """Train on a batch, and return its result over all ranks. ``flush`` makes an update due.

        Within `fit`, each rank accumulates its own gradients until the update. Outside it they are
        averaged for each batch, since `save` may come next, and sees only those of rank 0.
        """
        store, accumulator = self.model._store, self.accumulator
        gradients = self._gradients
        if gradients is None or gradients.frozen is not store.frozen:
            gradients = self._gradients = LiveGradients(store)
        if self._backup is None and store.state:
            self._backup = Backup(self.model._root, store)
        if self._backup is not None:
            self._backup.save()
        passes, steps, count = store.passes, optimizer.steps, accumulator.count
        due = flush or count + 1 >= self.accumulate
        divisor, updated, local_divisor = 0.0, False, None
        try:
            store.begin_pass()
            if self.ranks is None:
                result = self._run_passes(loss, batch)
                if count:
                    accumulator.blend_into(gradients, result[1], 1)
            else:
                keep_local = in_fit and not due
                result, local_divisor = self._run_on_ranks(
                    self.ranks, gradients, loss, batch, keep_local
                )
            value, divisor, weight, samples = result
            if divisor and not math.isfinite(value):
                raise _NotFinite(f"the loss is {'NaN' if math.isnan(value) else value}")
            if not (samples or flush):
                return result
            if due:
                updated = self._update(optimizer, gradients, divisor, weight)
            else:
                if divisor and local_divisor is None:
                    _require_finite(gradients)
                uninterrupted(accumulator.add, gradients, divisor, weight, local_divisor)
            return result
        except _NotFinite as why:
            message = (
                f"{why} at step {optimizer.steps + 1}, so training stopped before that update; "
                "look for NaN or infinity in the data, scale the inputs, or lower the learning rate"
            )
            cause = self._cause(loss, batch)
            raise NonFiniteLoss(f"{message}. {cause}" if cause else message) from None
        finally:
            # An interrupt during the update is raised after all of it, which the counters show.
            took_effect = updated or optimizer.steps != steps or accumulator.count != count
            if not (divisor and took_effect):
                store.passes = passes
                if self._backup is not None:
                    uninterrupted(self._backup.restore)
            store.touch()

    def _cause(self, loss: Loss, batch: AnyBatch) -> str:
        """Run a failed batch again, to say what first made a value that is not finite."""
        if self._backup is not None:
            self._backup.restore()
        try:
            checked = _checked(batch)
            return diagnose(self.model._network, loss, checked) if checked[3] else ""
        except Exception as error:  # Such as a lack of memory, which must not hide the failure.
            return f"The search for its cause failed: {error!r}"

    def _run_passes(self, loss: Loss, batch: AnyBatch) -> BatchResult:
        """Run the forward and the backward pass on this rank's samples, if any has a weight."""
        model = self.model
        # A raw batch is checked here, so that the other ranks learn of its errors.
        checked = _checked(batch)
        samples = checked[3]
        if not samples:
            return math.nan, 0, 0, 0
        model._store.changes += 1
        replay, _, divisor, weight = load_batch(
            "step", model._network, model._training, loss, checked, True
        )
        if not divisor:
            return math.nan, 0, 0, samples
        replay.run(0)
        value = replay.ports["loss"][0].value
        if self.parts is not None:
            self.parts.add(replay, divisor)
        if math.isfinite(value):
            spoiled = self._backup and self._backup.spoiled_variance()
            if spoiled:
                raise _NotFinite(f"{spoiled!r} would not be finite")
            replay.run(1)
        return value, divisor, weight, samples

    def _run_on_ranks(
        self, ranks: Ranks, gradients: LiveGradients, loss: Loss, batch: AnyBatch, keep_local: bool
    ) -> tuple[BatchResult, float | None]:
        """Run both passes, and average over the ranks.

        With ``keep_local`` the gradients stay this rank's, and their divisor is returned too. A
        rank that fails still takes part, so that the others raise an error and never hang.
        """
        store = self.model._store
        grads = [] if keep_local else list(gradients.tensors.values())
        statistics = [
            tensor
            for name, tensor in store.state.items()
            if name not in store.frozen
            and name not in ranks.module_buffers
            and numpy_type(tensor.dtype).kind == "f"
        ]
        try:
            value, divisor, weight, samples = self._run_passes(loss, batch)
            local_divisor = self.accumulator.blend_into(gradients, divisor, ranks.size)
            if keep_local and divisor and math.isfinite(value):
                _require_finite(gradients)
        except Exception as error:
            failure = _RankSums(failures=1, not_finite=isinstance(error, _NotFinite))
            ranks.reduce(failure, [(grads, 0), (statistics, 0)])
            raise
        mine = _RankSums(value * divisor if divisor else 0, divisor, weight, samples)
        groups = [(grads, local_divisor), (statistics, samples if divisor else 0)]
        sums = _RankSums(*ranks.reduce(mine, groups))
        if sums.not_finite:
            raise _NotFinite("a gradient or a statistic is not finite on another rank")
        if sums.failures:
            raise ValueError("step: another rank failed on its part of this batch")
        if ranks.module_buffers and self._backup is not None:
            ranks.align(self._backup.saved(ranks.module_buffers), samples if divisor else 0)
        value = sums.loss / sums.divisor if sums.divisor else math.nan
        result = value, sums.divisor, sums.weight, round(sums.samples)
        return result, local_divisor if keep_local else None

    def _update(
        self, optimizer: Optimizer, gradients: LiveGradients, divisor: float, weight: float
    ) -> bool:
        """Check, clip and apply the gradients. Return false if their batches had no weight."""
        accumulator = self.accumulator
        weight += accumulator.weight
        if not weight:
            accumulator.clear()
            return False
        factor = (divisor + accumulator.divisor) / weight
        if self.clip_norm is None:
            _require_finite(gradients)
        else:
            norm = gradients.norm()
            if not math.isfinite(norm):
                raise _NotFinite("a gradient is not finite")
            factor *= clipping_factor(factor * norm, self.clip_norm)
        if factor != 1:
            gradients.scale(factor)
        if accumulator.count:
            uninterrupted(self._apply_accumulated, optimizer)
        else:
            optimizer.step(self.model)
        return True

    def _apply_accumulated(self, optimizer: Optimizer) -> None:
        optimizer.step(self.model)
        self.accumulator.clear()


def _checked(batch: AnyBatch) -> CheckedBatch:
    return batch if len(batch) == 4 else checked_batch("step", batch[0], batch[1], batch[2])


def _require_finite(gradients: LiveGradients) -> None:
    failures = gradients.finite.failures()
    if failures:
        raise _NotFinite(f"a gradient is not finite (that of {failures[0]!r})")
