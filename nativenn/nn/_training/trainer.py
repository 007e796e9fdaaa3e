"""`Trainer`: a model, a loss and an optimizer, and the training loop."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from typing import Any

import numpy as np

from nativenn._arguments import describe, flag, integer
from nativenn._dispatch.registry import get_backend
from nativenn._files import Path
from nativenn._interrupts import expecting_updates
from nativenn.nn._checkpoint.file import read
from nativenn.nn._checkpoint.settings import custom_classes
from nativenn.nn._layers.base import Part
from nativenn.nn._model.load import read_model
from nativenn.nn._model.model import Model
from nativenn.nn._training import resume
from nativenn.nn._training.batches import (
    EMPTY_BATCH,
    AnyBatch,
    DataSet,
    holds_samples,
    no_targets,
    training_stream,
    validation_data,
)
from nativenn.nn._training.evaluation import Evaluator, Metrics, checked_metrics
from nativenn.nn._training.losses import BuiltInLoss, Loss
from nativenn.nn._training.losses.traced import FunctionLoss
from nativenn.nn._training.objective import checked_data
from nativenn.nn._training.parts import PartSums
from nativenn.nn._training.progress import Progress
from nativenn.nn._training.ranks import Ranks
from nativenn.nn._training.step import Stepper, require
from nativenn.nn._training.stopping import Best
from nativenn.optim import Optimizer
from nativenn.optim._settings import Groups, Rate


class Trainer:
    """Trains ``model`` to lower ``loss``, any ``(backend, output, target) -> (float, grad)``.

    ``epoch`` counts the finished epochs, and ``history`` lists each one's results by name.
    With ``comm``, an mpi4py communicator, every rank takes rank 0's weights and seed, and each
    update averages the ranks' gradients.
    """

    def __init__(
        self,
        model: Model,
        loss: Loss,
        optimizer: Optimizer,
        *,
        comm: Any = None,
        metrics: Metrics | None = None,
        clip_norm: float | None = None,
        accumulate: int = 1,
    ) -> None:
        if not isinstance(model, Model):
            raise TypeError(f"Trainer: model must be an nn.Model, not {describe(model)}")
        if isinstance(loss, type) or not callable(loss):
            raise TypeError(f"Trainer: loss must be a callable such as nn.MseLoss(), not {loss!r}")
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"Trainer: optimizer must be like optim.Adam(), not {optimizer!r}")
        self._model, self.loss, self.optimizer = model, loss, optimizer
        if isinstance(loss, BuiltInLoss):
            require(model.backend, loss._traits(), repr(loss))
        self._stepper, self._evaluator = Stepper(model), Evaluator(model)
        self._metrics = checked_metrics(metrics)
        self._stepper.configure(clip_norm, accumulate)
        optimizer._attach(model)
        self.epoch = 0
        self.history: dict[str, list[float]] = {}
        self._best: Best | None = None
        self._join(comm)

    def _join(self, comm: Any) -> None:
        """Connect to the other ranks, all of which must call this."""
        self._ranks = self._stepper.ranks = None if comm is None else Ranks(comm, self._model)

    @property
    def model(self) -> Model:
        """The model in training."""
        return self._model

    @property
    def metrics(self) -> Metrics:
        """Functions ``f(y_true, output)`` by name, which `evaluate` applies to all of its data."""
        return self._metrics

    @metrics.setter
    def metrics(self, metrics: Metrics | None) -> None:
        self._metrics = checked_metrics(metrics)

    @property
    def clip_norm(self) -> float | None:
        """The largest 2-norm of all gradients together. Larger gradients are scaled down to it."""
        return self._stepper.clip_norm

    @clip_norm.setter
    def clip_norm(self, limit: float | None) -> None:
        self._stepper.configure(limit, self._stepper.accumulate)

    @property
    def accumulate(self) -> int:
        """How many batches make one update, which is that of the joined batch."""
        return self._stepper.accumulate

    @accumulate.setter
    def accumulate(self, batches: int) -> None:
        self._stepper.configure(self._stepper.clip_norm, batches)

    def step(self, x: Any, y: Any = None, *, sample_weight: Any = None) -> float:
        """Update the model from one batch, or gather it for an update. Return its loss before.

        An error, `NonFiniteLoss` among them, leaves everything as it was. A batch that is empty or
        has no weight adds nothing and gives NaN. With ``comm``, pass this rank's part of a batch.
        """
        may_have_columns = type(x) is not np.ndarray
        if may_have_columns:
            x = self._model._columns.aligned("step", x)
        if y is None and isinstance(self.loss, FunctionLoss):
            y = no_targets("step", x)
        batch = x, y, sample_weight
        loss, divisor, weight, _ = self._stepper.step(self.loss, self.optimizer, batch, False)
        if may_have_columns:
            self._model._columns.learn(x)
        return loss * (divisor / weight) if weight else math.nan

    def fit(
        self,
        x: Any,
        y: Any = None,
        *,
        epochs: int = 1,
        batch_size: int = 64,
        validation: Any = None,
        shuffle: bool = True,
        progress: bool = False,
        sample_weight: Any = None,
        patience: int | None = None,
        on_epoch: Callable[["Trainer"], object] | None = None,
    ) -> dict[str, list[float]]:
        """Train for ``epochs`` more epochs, and return a copy of `history`.

        ``x`` and ``y`` are array-likes or dicts of them, read a batch at a time in a new order each
        epoch. Without ``y``, ``x`` is a re-iterable of ``(x, y)`` or ``(x, y, sample_weight)``
        batches. ``validation`` is one such tuple, or such batches. ``history`` gets ``"loss"``, and
        `evaluate`'s results with ``val_`` in front. Then ``on_epoch(trainer)`` is called.

        A loss of ``@nn.loss`` may do without targets, and ``history`` gets the parts of its dict.

        With ``patience``, it stops once that many epochs in a row have not lowered the validation
        loss, and whenever it ends, the model gets the tensors of the best epoch back.

        With ``comm``, each rank passes the same arrays and takes its share of every batch of
        ``batch_size``. A stream holds that rank's batches alone.
        """
        op, model = "fit", self._model
        epochs, size = integer(op, "epochs", epochs), integer(op, "batch_size", batch_size, 1)
        shuffle = flag(op, "shuffle", shuffle)
        shown = flag(op, "progress", progress) and self._is_first_rank()
        if not (on_epoch is None or callable(on_epoch)):
            raise TypeError(f"{op}: on_epoch must be a function, not {describe(on_epoch)}")
        if patience is not None:
            patience = integer(op, "patience", patience, 1)
            if validation is None:
                raise ValueError(f"{op}: patience watches the validation loss; pass validation=")
        y = self._targets(op, x, y)
        if y is not None:
            x = model._columns.aligned(op, x)
        data = checked_data(op, model._network, self.loss, (x, y, sample_weight), epochs)
        held_out = None if validation is None else validation_data(validation)
        if held_out:
            held_out = held_out[0], self._targets("fit: validation", *held_out[:2]), held_out[2]
            checked_data("fit: validation", model._network, self.loss, held_out, epochs)
        if data is not None:
            model._columns.learn(x)
            if epochs > 1:
                for rows in data.x.columns.values():
                    rows.lay_out_by_rows()
        self._best = (self._best or Best()) if patience else None
        for _ in range(epochs):
            if patience and self._best and self._best.epochs_since >= patience:
                break
            batches, count = self._epoch_batches(x if data is None else data, size, shuffle)
            with closing(Progress(f"epoch {self.epoch + 1}", count, shown)) as bar:
                results = expecting_updates(self._train, batches, bar)
                if held_out:
                    results |= self._validate(*held_out)
                bar.show(results)
            self._record(results)
            if on_epoch is not None:
                on_epoch(self)
        if self._best and self._best.tensors:
            model._store.assign(self._best.tensors, strict=False)
        self._best = None
        return {name: list(values) for name, values in self.history.items()}

    def _targets(self, op: str, x: Any, y: Any) -> Any:
        """Return ``y``, or empty targets if the loss needs none. A stream keeps ``None``."""
        if y is None and isinstance(self.loss, FunctionLoss) and holds_samples(x):
            return no_targets(op, x)
        return y

    def _epoch_batches(
        self, data: DataSet | Iterable[Any], size: int, shuffle: bool
    ) -> tuple[Iterable[AnyBatch], int | None]:
        """Return the batches of the next epoch, and their number if it is known."""
        if not isinstance(data, DataSet):
            batches = training_stream(data, self._model._columns, self.loss, self._ranks)
            return batches, operator.length_hint(data) or None
        seed = None
        if shuffle:
            seed = np.random.SeedSequence(self._model._store.seed, spawn_key=(self.epoch,))
        return data.x.ahead(data.epoch(size, seed, self._ranks)), math.ceil(data.count / size)

    def _train(self, batches: Iterable[AnyBatch], bar: Progress) -> dict[str, float]:
        """Return an epoch's mean loss and its parts. Accumulated gradients are applied last."""
        stepper = self._stepper
        total, weights, seen = 0.0, 0.0, 0
        parts = stepper.parts = PartSums() if isinstance(self.loss, FunctionLoss) else None
        try:
            for batch in batches:
                loss, divisor, weight, samples = stepper.step(
                    self.loss, self.optimizer, batch, in_fit=True
                )
                if not samples:
                    break
                if divisor:
                    total += loss * divisor
                weights += weight
                seen += samples
                bar.advance(total, weights)
            if stepper.accumulator.count:
                stepper.step(self.loss, self.optimizer, EMPTY_BATCH, in_fit=True, flush=True)
        finally:
            stepper.accumulator.clear()
            stepper.parts = None
        if not seen:
            raise ValueError("fit: the batches hold no samples; an iterator serves only one epoch")
        if not weights:
            raise ValueError("fit: no sample counts: each has a weight of 0, or is ignored")
        if parts is None:
            return {"loss": total / weights}
        if self._ranks is not None:
            parts = PartSums.joined(self._ranks.comm.allgather(parts))
        return {"loss": total / weights, **parts.means()}

    def _validate(self, x: Any, y: Any, sample_weight: Any) -> dict[str, float]:
        results = self.evaluate(x, y, sample_weight=sample_weight)
        return {f"val_{name}": value for name, value in results.items()}

    def _record(self, results: dict[str, float]) -> None:
        if self._best:
            loss = results["val_loss"]
            # Rank 0 decides, so that all stop together even if they validate on different data.
            loss = loss if self._ranks is None else self._ranks.comm.bcast(loss, root=0)
            self._best = self._best.after(loss, self._model)
        for name, value in results.items():
            self.history.setdefault(name, []).append(value)
        self.epoch += 1

    def evaluate(
        self, x: Any, y: Any = None, *, batch_size: int | None = None, sample_weight: Any = None
    ) -> dict[str, float]:
        """Return the mean ``"loss"``, a classification loss's ``"accuracy"``, and the metrics.

        The data is given as to `fit`, and run as in `Model.predict`. No other rank takes part.
        """
        y = self._targets("evaluate", x, y)
        batches = self._evaluator.batches(self.loss, x, y, sample_weight, batch_size)
        return self._evaluator.score(self.loss, self._metrics, batches)

    def _is_first_rank(self) -> bool:
        return self._ranks is None or self._ranks.rank == 0

    def save(self, path: Path, metadata: Mapping[str, Any] | None = None) -> None:
        """Write what `Model.save` does, and all that `load` needs for an exact resume.

        With ``comm``, only rank 0 writes, and the others return at once.
        """
        if self._is_first_rank():
            run = resume.TrainingState(
                self.epoch, self.history, self._best, self._stepper, self._metrics
            )
            section, tensors = resume.to_section(self.loss, self.optimizer, run)
            self._model._write(path, {"trainer": section}, tensors, metadata)

    @classmethod
    def load(
        cls,
        path: Path,
        *,
        backend: Any = "native",
        comm: Any = None,
        lr: Rate | None = None,
        loss: Loss | None = None,
        custom: Iterable[type[Part]] = (),
        metrics: Metrics | None = None,
        groups: Groups | None = None,
    ) -> "Trainer":
        """Return the trainer that `save` wrote, ready to go on as if it had never stopped.

        A file holds no code, so pass a schedule of your own again as ``lr`` or in ``groups``, a
        custom loss as ``loss``, the ``metrics``, and the classes of custom layers and modules as
        ``custom``. ``lr`` and ``groups`` also replace saved settings.
        """
        backend, classes = get_backend(backend), custom_classes(custom)
        metrics = checked_metrics(metrics)
        with read(path) as file:
            model = read_model(file, backend, classes)
            loss, run = resume.read_loss(file, loss), resume.read_state(file, model, metrics)
            optimizer = resume.read_optimizer(file, model, lr, groups)
        trainer = cls(model, loss, optimizer, comm=comm)
        trainer.epoch, trainer.history, trainer._best = run.epoch, run.history, run.best
        trainer._metrics, trainer._stepper.accumulator = metrics, run.stepper.accumulator
        trainer._stepper.configure(run.stepper.clip_norm, run.stepper.accumulate)
        return trainer
