"""`Trainer`: a model, a loss and an optimizer, and the loop round them."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import describe, flag, integer
from nativenn._dispatch.registry import get_backend
from nativenn._files import Path
from nativenn.nn._checkpoint.file import read
from nativenn.nn._checkpoint.settings import custom_classes
from nativenn.nn._layers.base import Part
from nativenn.nn._model.data import as_batch, check_stream, paired_batch, paired_rows, pairs
from nativenn.nn._model.load import read_model
from nativenn.nn._model.model import Model
from nativenn.nn._training import resume
from nativenn.nn._training.backup import Backup
from nativenn.nn._training.losses import BuiltInLoss, CrossEntropyLoss, Loss
from nativenn.nn._training.objective import Targets, run_forward
from nativenn.nn._training.progress import Progress
from nativenn.nn._training.ranks import Ranks
from nativenn.optim import Optimizer
from nativenn.optim._optimizer import Rate
from nativenn.traits import Unsupported

_CHECKED_AT_ONCE = 2**16


class NonFiniteLoss(FloatingPointError, ValueError):
    """A training loss, or a statistic, was not finite. The model is as it was before that batch."""


class Trainer:
    """Trains ``model`` to lower ``loss``, any ``(backend, output, target) -> (float, grad)``.

    ``epoch`` counts the finished epochs, and ``history`` lists each one's results by name.
    With ``comm``, an mpi4py communicator, every rank takes rank 0's weights and seed, and each
    step averages the ranks' gradients.
    """

    def __init__(self, model: Model, loss: Loss, optimizer: Optimizer, *, comm: Any = None) -> None:
        if not isinstance(model, Model):
            raise TypeError(f"Trainer: model must be an nn.Model, not {describe(model)}")
        if isinstance(loss, type) or not callable(loss):
            raise TypeError(f"Trainer: loss must be a callable such as nn.MseLoss(), not {loss!r}")
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"Trainer: optimizer must be like optim.Adam(), not {optimizer!r}")
        if isinstance(loss, BuiltInLoss) and not isinstance(model.backend, loss._trait):
            raise Unsupported(
                f"Trainer: the {model.backend.name} backend lacks the trait "
                f"{loss._trait.__name__}, which {loss!r} needs"
            )
        optimizer._attach(model)
        self._model, self.loss, self.optimizer = model, loss, optimizer
        self.epoch = 0
        self.history: dict[str, list[float]] = {}
        self._ranks = None if comm is None else Ranks(comm, model._store)
        self._backup: Backup | None = None

    @property
    def model(self) -> Model:
        """The model in training."""
        return self._model

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_backup": None}

    def step(self, x: Any, y: Any) -> float:
        """Update the model from one batch, and return its loss before the update.

        An error, `NonFiniteLoss` among them, leaves the weights and statistics as they were. An
        empty batch changes nothing and gives NaN. With ``comm``, pass this rank's part of a batch.
        """
        return self._step(x, y)[0]

    def _step(self, x: Any, y: Any) -> tuple[float, int]:
        """Return the loss and the number of samples, over all ranks."""
        store, optimizer = self._model._store, self.optimizer
        if self._backup is None:
            self._backup = Backup(self._model._root, store)
        backup, passes, steps, updated = self._backup, store.passes, optimizer.steps, False
        for call in backup.keep:
            call()
        try:
            store.begin_pass()
            loss, samples = self._gradients(x, y) if self._ranks is None else self._joined(x, y)
            if samples and not math.isfinite(loss):
                raise self._stopped(f"the loss is {'NaN' if math.isnan(loss) else loss}")
            if samples:
                optimizer.step(self._model)
                updated = True
        finally:
            # An interrupt that came during the update is raised after all of it.
            if not updated and optimizer.steps == steps:
                store.passes = passes
                for call in backup.restore:
                    call()
        return loss, samples

    def _stopped(self, why: str) -> NonFiniteLoss:
        return NonFiniteLoss(
            f"{why} at step {self.optimizer.steps + 1}, so training stopped before that update; "
            "look for NaN or infinity in the data, scale the inputs, or lower the learning rate"
        )

    def _gradients(self, x: Any, y: Any) -> tuple[float, int]:
        x, y, samples = paired_batch("step", x, y)
        if not samples:
            return math.nan, 0
        model = self._model
        model._store.changes += 1
        replay, loss, _ = run_forward(
            "step", model._network, model._training, self.loss, x, y, True
        )
        if math.isfinite(loss):
            if self._backup and (name := self._backup.spoiled()):
                raise self._stopped(f"{name!r} would not be finite")
            replay.run(1)
        return loss, samples

    def _joined(self, x: Any, y: Any) -> tuple[float, int]:
        assert self._ranks is not None
        try:
            loss, samples = self._gradients(x, y)
        except Exception:
            self._ranks.average(math.nan, 0, failed=True)
            raise
        return self._ranks.average(loss, samples)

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
    ) -> dict[str, list[float]]:
        """Train for ``epochs`` more epochs, and return a copy of `history`.

        ``x`` and ``y`` are array-likes or dicts of them, read a batch at a time in a new order each
        epoch. Without ``y``, ``x`` is a re-iterable of ``(x, y)`` batches. ``validation`` is a
        tuple ``(x, y)`` or such batches. ``history`` gets ``"loss"``, and `evaluate`'s results with
        ``val_`` in front.

        With ``comm``, each rank passes the same arrays and takes its share of every batch of
        ``batch_size``. A stream holds that rank's batches alone.
        """
        op = "fit"
        epochs, size = integer(op, "epochs", epochs), integer(op, "batch_size", batch_size, 1)
        shuffle = flag(op, "shuffle", shuffle)
        shown = flag(op, "progress", progress) and self._is_first_rank()
        rows = self._checked(op, x, y, epochs)
        if validation is not None:
            held_out = _validation_arguments(validation)
            self._checked("fit: validation", *held_out, epochs)
        for _ in range(epochs):
            if rows is None:
                batches, count = self._stream(x), len(x) if hasattr(x, "__len__") else None
            else:
                batches, count = self._batches(*rows, size, shuffle), -(-rows[0].count // size)
            with closing(Progress(f"epoch {self.epoch + 1}", count, shown)) as bar:
                results = {"loss": self._run_epoch(batches, bar)}
                if validation is not None:
                    results |= {f"val_{k}": v for k, v in self.evaluate(*held_out).items()}
                bar.show(results)
            for name, value in results.items():
                self.history.setdefault(name, []).append(value)
            self.epoch += 1
        return {name: list(values) for name, values in self.history.items()}

    def _checked(self, op: str, x: Any, y: Any, epochs: int) -> tuple[Any, Any] | None:
        """Find what is wrong with a data set before any training. Return any rows it has."""
        if y is None:
            check_stream(op, x, epochs)
            return None
        inputs, targets = paired_rows(op, x, y)
        model = self._model
        _, shapes = model._inputs.arrange(op, inputs.between(0, 1))
        output = model._network.output_for(shapes)
        if (whole := Targets.of(self.loss, output).output_shape) is not None:
            shape, every = whole[1:], isinstance(self.loss, CrossEntropyLoss)
            size = _CHECKED_AT_ONCE // max(math.prod(shape), 1) + 1
            for chunk in targets.chunks(size) if every else [targets.between(0, 1)]:
                Targets(self.loss, (as_batch(op, chunk)[1], *shape)).arrays(chunk)
        return inputs, targets

    def _batches(self, x: Any, y: Any, size: int, shuffle: bool) -> Iterator[tuple[Any, Any]]:
        order = np.arange(x.count)
        if shuffle:
            seed = np.random.SeedSequence(self._model._store.seed, spawn_key=(self.epoch,))
            np.random.default_rng(seed).shuffle(order)
        for start in range(0, x.count, size):
            # Ascending rows read faster from a file, and HDF5 accepts no other order.
            rows = np.sort(order[start : start + size])
            if self._ranks is not None:
                rows = self._ranks.share(rows)
            yield (x.take(rows), y.take(rows)) if len(rows) else ([], [])

    def _stream(self, batches: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
        """Yield a stream's batches, and then empty ones while another rank still has some."""
        for x, y in pairs("fit", batches):
            x, samples = as_batch("fit: x", x)
            if samples:
                yield x, y
        while self._ranks is not None:
            yield [], []

    def _run_epoch(self, batches: Iterable[tuple[Any, Any]], bar: Progress) -> float:
        total, seen = 0.0, 0
        for x, y in batches:
            loss, samples = self._step(x, y)
            if not samples:
                break
            total, seen = total + loss * samples, seen + samples
            bar.advance(total / seen)
        if not seen:
            raise ValueError("fit: the batches hold no samples; an iterator serves only one epoch")
        return total / seen

    def evaluate(self, x: Any, y: Any = None, *, batch_size: int | None = None) -> dict[str, float]:
        """Return the mean ``"loss"``, and with `CrossEntropyLoss` the ``"accuracy"`` too.

        The data is given as to `fit`, and run as in `Model.predict`. No other rank takes part.
        """
        op, model = "evaluate", self._model
        if y is None:
            check_stream(op, x, 1)
            batches: Iterable[Any] = pairs(op, x)
        else:
            inputs, targets = paired_rows(op, x, y)
            size = model._batch_size(op, inputs, batch_size)
            batches = zip(inputs.chunks(size), targets.chunks(size), strict=True)
        total, seen, right, labels = 0.0, 0, 0, 0
        space = model._idle.take()
        try:
            for i, pair in enumerate(batches):
                space.source.batch, (x, y, samples) = i, paired_batch(op, *pair)
                if samples:
                    replay, loss, given = run_forward(
                        op, model._network, space, self.loss, x, y, False
                    )
                    total, seen = total + loss * samples, seen + samples
                    if isinstance(self.loss, CrossEntropyLoss):
                        right += _count_right(replay.to_numpy(replay.ports["y"][0]), given[0])
                        labels += given[0].size
        finally:
            model._idle.append(space)
        if not seen:
            raise ValueError(f"{op}: the batches hold no samples")
        return {"loss": total / seen, **({"accuracy": right / labels} if labels else {})}

    def _is_first_rank(self) -> bool:
        return self._ranks is None or self._ranks.rank == 0

    def save(self, path: Path, metadata: Mapping[str, Any] | None = None) -> None:
        """Write what `Model.save` does, and all that `load` needs for an exact resume.

        With ``comm``, only rank 0 writes, and the others return at once.
        """
        if self._is_first_rank():
            state = self.loss, self.optimizer, self.epoch, self.history
            section, tensors = resume.describe(self._model, *state)
            self._model._write(path, {"trainer": section}, tensors, metadata, 1)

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
    ) -> "Trainer":
        """Return the trainer that `save` wrote, ready to go on as if it had never stopped.

        A file holds no code, so pass a schedule again as ``lr``, a custom loss as ``loss``, and
        the classes of custom layers and modules as ``custom``. ``lr`` also replaces a saved
        constant rate.
        """
        backend, classes = get_backend(backend), custom_classes(custom)
        with read(path) as file:
            model = read_model(file, backend, classes)
            loss, optimizer, epoch, history = resume.restore(file, model, lr, loss)
        trainer = cls(model, loss, optimizer, comm=comm)
        trainer.epoch, trainer.history = epoch, history
        return trainer


def _count_right(logits: NDArray[Any], labels: NDArray[Any]) -> int:
    """Count the labels at which the logits are largest. Those that hold NaN pick no class."""
    return int(np.count_nonzero((logits.argmax(1) == labels) & ~np.isnan(logits).any(1)))


def _validation_arguments(validation: Any) -> tuple[Any, Any]:
    """Return ``(x, y)`` for a pair of array-likes, and ``(batches, None)`` for a stream."""
    if isinstance(validation, (tuple, list)) and len(validation) == 2:
        x, y = validation
        if isinstance(validation, tuple) or not isinstance(x, (tuple, list)):
            return x, y
    return validation, None
