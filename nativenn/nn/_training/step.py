"""One batch of training, which takes effect whole or not at all."""

import math
from typing import Any

from nativenn import traits
from nativenn._arguments import integer, numpy_type, real
from nativenn._interrupts import uninterrupted
from nativenn.nn._model.model import Model
from nativenn.nn._training.backup import Backup
from nativenn.nn._training.batches import RawBatch, checked_batch
from nativenn.nn._training.gradients import Gathered, Norm, clipping_factor, scale
from nativenn.nn._training.losses import Loss
from nativenn.nn._training.objective import load_batch
from nativenn.nn._training.ranks import Ranks
from nativenn.optim import Optimizer

Tally = tuple[float, float, float, int]
"""A batch's mean loss, that mean's divisor, the batch's weight, and its number of samples."""


class NonFiniteLoss(FloatingPointError, ValueError):
    """A training loss, a statistic or a clipped gradient was not finite.

    The model is as it was before that batch.
    """


class _NotFinite(Exception):
    """Says what is not finite. `Stepper.step` adds the rest of the message."""


def require(backend: Any, needed: tuple[type, ...], user: str) -> None:
    """Name a trait that is missing."""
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
        self.gathered = Gathered()
        self._backup: Backup | None = None
        self._norm: Norm | None = None

    def configure(self, clip_norm: float | None, accumulate: int) -> None:
        """Check and set both settings."""
        if clip_norm is not None:
            if not (clip_norm := real("Trainer", "clip_norm", clip_norm)) > 0:
                raise ValueError(f"Trainer: clip_norm is {clip_norm}, but must be above 0 or None")
            require(self.model.backend, (traits.Scale, traits.Mse), "clip_norm")
        if (accumulate := integer("Trainer", "accumulate", accumulate, 1)) > 1:
            require(self.model.backend, (traits.Scale, traits.Axpy), "accumulate")
        self.clip_norm, self.accumulate = clip_norm, accumulate

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_backup": None, "_norm": None}

    def step(
        self, loss: Loss, optimizer: Optimizer, given: RawBatch, in_fit: bool, flush: bool = False
    ) -> Tally:
        """Return the tally over all ranks. ``flush`` makes an update due.

        Within `fit`, the ranks keep their gradients apart until the update. Outside it they join
        them for each batch, since `save` may come next, and sees only rank 0's.
        """
        store, gathered = self.model._store, self.gathered
        if self._backup is None:
            self._backup = Backup(self.model._root, store)
        passes, before = store.passes, (optimizer.steps, gathered.count)
        due = flush or gathered.count + 1 >= self.accumulate
        for call in self._backup.keep:
            call()
        divisor, updated = 0.0, False
        try:
            store.begin_pass()
            if self.ranks is None:
                tally, own = self._gradients(loss, given), None
                if gathered.count:
                    gathered.blend(store, tally[1], 1)
            else:
                tally, own = self._joined(self.ranks, loss, given, apart=in_fit and not due)
            value, divisor, weight, samples = tally
            if divisor and not math.isfinite(value):
                raise _NotFinite(f"the loss is {'NaN' if math.isnan(value) else value}")
            if not (samples or flush):
                return tally
            if due:
                updated = self._update(optimizer, divisor, weight)
            else:
                if self.clip_norm and divisor and own is None:
                    self._finite_norm()
                uninterrupted(gathered.keep, store, divisor, weight, own)
            return tally
        except _NotFinite as why:
            raise NonFiniteLoss(
                f"{why} at step {optimizer.steps + 1}, so training stopped before that update; "
                "look for NaN or infinity in the data, scale the inputs, or lower the learning rate"
            ) from None
        finally:
            # An interrupt that came during the update is raised after all of it.
            if not (divisor and (updated or (optimizer.steps, gathered.count) != before)):
                store.passes = passes
                for call in self._backup.restore:
                    call()
            store.touch()

    def _gradients(self, loss: Loss, given: RawBatch) -> Tally:
        """Run both passes on this rank's samples, unless none of them counts."""
        model, batch = self.model, checked_batch("step", *given)
        if not (samples := batch[3]):
            return math.nan, 0, 0, 0
        model._store.changes += 1
        replay, _, divisor, weight = load_batch(
            "step", model._network, model._training, loss, batch, True
        )
        if not divisor:
            return math.nan, 0, 0, samples
        replay.run(0)
        if math.isfinite(value := replay.ports["loss"][0].value):
            if self._backup and (name := self._backup.spoiled()):
                raise _NotFinite(f"{name!r} would not be finite")
            replay.run(1)
        return value, divisor, weight, samples

    def _joined(
        self, ranks: Ranks, loss: Loss, given: RawBatch, apart: bool
    ) -> tuple[Tally, float | None]:
        """Average over the ranks. Also return the divisor of any gradients that stay ``apart``.

        A rank that fails takes part too, so that the others raise an error and never hang.
        """
        store = self.model._store
        grads = [] if apart else [grad for _, _, grad in store.trainable()]
        state = [t for name, t in store.state.items() if name not in store.frozen]
        state = [t for t in state if numpy_type(t.dtype).kind == "f"]
        try:
            value, divisor, weight, samples = self._gradients(loss, given)
            own = self.gathered.blend(store, divisor, ranks.size)
            if apart and self.clip_norm and divisor and math.isfinite(value):
                self._finite_norm()
        except Exception as error:
            ranks.reduce([0, 0, 0, 0, 1, isinstance(error, _NotFinite)], [(grads, 0), (state, 0)])
            raise
        total, divisor, weight, samples, failures, not_finite = ranks.reduce(  # type: ignore[assignment]
            [divisor and value * divisor, divisor, weight, samples, 0, 0],
            [(grads, own), (state, samples * bool(divisor))],
        )
        if not_finite:
            raise _NotFinite("a gradient or a statistic is not finite on another rank")
        if failures:
            raise ValueError("step: another rank failed on its part of this batch")
        value = total / divisor if divisor else math.nan
        return (value, divisor, weight, round(samples)), own if apart else None

    def _update(self, optimizer: Optimizer, divisor: float, weight: float) -> bool:
        """Clip the gradients and apply them, unless they weigh nothing. Say whether they did."""
        gathered, model = self.gathered, self.model
        if not (weight := weight + gathered.weight):
            gathered.clear()
            return False
        factor = (divisor + gathered.divisor) / weight
        if self.clip_norm:
            factor *= clipping_factor(factor * self._finite_norm(), self.clip_norm)
        if factor != 1:
            scale(model._store, factor)
        if gathered.count:
            uninterrupted(self._spend, optimizer)
        else:
            optimizer.step(model)
        return True

    def _spend(self, optimizer: Optimizer) -> None:
        optimizer.step(self.model)
        self.gathered.clear()

    def _finite_norm(self) -> float:
        store = self.model._store
        if self._norm is None or self._norm.frozen != store.frozen:
            self._norm = Norm(store)
        if not math.isfinite(norm := self._norm()):
            raise _NotFinite("a gradient is not finite")
        return norm
