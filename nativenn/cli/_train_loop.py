"""The epochs of ``nativenn train``, and what it prints."""

import math
import sys
import time
import zlib
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

import numpy as np

from nativenn import _charts, datasets, nn, optim
from nativenn.check import CrossCheck, Mismatch
from nativenn.cli import _curves
from nativenn.cli._head import fit_head
from nativenn.cli._pixels import AS_IS
from nativenn.cli._process_group import FailedElsewhere, ProcessGroup
from nativenn.cli._terminal import printable
from nativenn.cli._train_setup import TrainingSetup
from nativenn.datasets._layout import Layout
from nativenn.nn._names import listed

# The reference backend is plain Python. Two images still reveal a wrong sum over the batch.
_CHECKED_IMAGES = 2
_SLOW_PARAMETERS = 1_000_000
_ERASE_LINE_ABOVE = "\x1b[A\x1b[2K"


def train(args: Namespace, defaults: Mapping[str, Any]) -> int:
    """Run the command and return its exit status. ``defaults`` fill the options left unset."""
    try:
        with ProcessGroup(args.mpi) as group:
            with group.together():
                run = _TrainingRun(args, defaults, group)
            run.join_ranks()
            with group.together():
                if group.leads:
                    run.introduce()
            if args.pretrained:
                run.start_head()
            run.train()
    except Mismatch as mismatch:
        print(f"nativenn train: cross-check failed: {mismatch}", file=sys.stderr)
        return 1
    except FailedElsewhere:
        return 0  # mpiexec then reports the status of rank 0.
    return 0


class _TrainingRun(TrainingSetup):
    """One training run."""

    def join_ranks(self) -> None:
        """Connect the trainers, now that every rank is known to have one."""
        if self.group.comm is None:
            return
        trainer, data = self.trainer, self.data
        schedule = (
            trainer.epoch,
            self.args.epochs,
            self.settings["batch_size"],
            trainer.optimizer.lr,
            bool(self.args.pretrained),
        )
        mine = data.x_train.shape, zlib.crc32(data.y_train.tobytes()), schedule
        everyone = self.group.gather(mine)
        with self.group.together():
            if any(other != mine for other in everyone):
                raise ValueError("the ranks have different data or settings, but need the same")
            trainer._join(self.group.comm)

    def introduce(self) -> None:
        """Say what is about to run, and cross-check it."""
        data, model, optimizer = self.data, self.trainer.model, self.trainer.optimizer
        parameters = sum(math.prod(t.shape) for t in model.parameters().values())
        facts = "".join(f", {key}: {value}" for key, value in model.backend.info().items())
        resumed = f", resumed after epoch {self.trainer.epoch}" if self.args.resume else ""
        ranks = f" over {self.group.size} MPI rank(s)" if self.args.mpi else ""
        _say(
            "data",
            f"{self.args.data or 'Fashion-MNIST sample'}, {len(data.x_train):,} training and "
            f"{len(data.x_test):,} test images of {'x'.join(map(str, data.input_shape))}, "
            f"{data.num_classes} classes",
        )
        if isinstance(self.source, Layout):
            _say("classes", listed(data.class_names))
            for left_out in self.source.passed_over:
                _say("note", str(left_out))
        for note in _notes(data):
            _say("note", note)
        _say("model", f"{self.name}, {parameters:,} parameters{resumed}")
        if self.settings.get("pretrained"):
            head = f"a new head at learning rate {self.settings['lr']}"
            _say("pretrained", f"{self.settings['pretrained']}, under {head}")
        if self.normalisation != AS_IS:
            _say("pixels", "mean {}, std {}".format(*self.normalisation))
        _say(
            "optimizer",
            f"{type(optimizer).__name__}, learning rate {optimizer.lr}, "
            f"batch size {self.settings['batch_size']}{ranks}",
        )
        _say("backend", model.backend.name + facts)
        if self.oracle:
            if self.oracle.name == "reference" and parameters > _SLOW_PARAMETERS:
                _say("note", "reference is slow on a model this large; try --cross-check numpy")
            _say("cross-check", f"in one training step, {self._cross_check()}")

    def start_head(self) -> None:
        """Fit a new head, while the pretrained layers are still as they came."""
        data, model, head = self.data, self.trainer.model, {}
        with self.group.together():
            if self.group.leads:
                x, seed = self.images(data.x_train), self.settings["seed"]
                head = fit_head(model, x, data.y_train, seed)
        model.load_state_dict(self.group.gather(head)[0], strict=False)
        with self.group.together():
            if self.group.leads:
                test = self.trainer.evaluate(self.images(data.x_test), data.y_test)
                _say("head", f"fitted alone, with a test accuracy of {test['accuracy']:.4f}")

    def _cross_check(self) -> str:
        """Take one step with a copy of the model, which leaves the run itself as it was."""
        model, both = self.trainer.model, CrossCheck(self.trainer.model.backend, self.oracle)
        x, y = self.images(self.data.x_train), self.data.y_train
        optimizer = optim.Adam(lr=self.settings["lr"])
        trainer = nn.Trainer(model._copy(backend=both), nn.CrossEntropyLoss(), optimizer)
        trainer.step(x[:_CHECKED_IMAGES], y[:_CHECKED_IMAGES])
        return both.report()

    def train(self) -> None:
        """Run the epochs. However they end, the files show the last one that finished."""
        args, trainer, data = self.args, self.trainer, self.data
        terminal = sys.stderr.isatty()
        progress = self.group.leads and (terminal if args.progress is None else args.progress)
        if self.group.leads:
            print("\nepoch      loss  test loss  test accuracy    images/s", flush=True)
        finished = None
        try:
            for _ in range(args.epochs):
                started = time.perf_counter()
                with self.group.together(nn.NonFiniteLoss):
                    x, size = self.images(data.x_train, True), self.settings["batch_size"]
                    trainer.fit(x, data.y_train, batch_size=size, progress=progress)
                speed = len(data.x_train) / (time.perf_counter() - started)
                with self.group.together():
                    if self.group.leads:
                        row = self._finish_epoch()
                        finished = {k: v[:] for k, v in trainer.history.items()}, trainer.epoch
                        if progress and terminal:
                            print(_ERASE_LINE_ABOVE, end="", file=sys.stderr, flush=True)
                        print(f"{row}{speed:12,.0f}", flush=True)
        finally:
            if finished and args.plot:
                title = f"{self.name} on {trainer.model.backend.name}"
                _charts.save(_curves.figure(title, *finished), args.plot)
                print(printable(f"drew the learning curves in {args.plot}"))
            if finished and args.save:
                saved = printable(args.save)
                print(f"saved the last finished epoch in {saved}; continue it with --resume")

    def _finish_epoch(self) -> str:
        """Test and save the model, and return the start of its row in the table."""
        trainer = self.trainer
        test = trainer.evaluate(self.images(self.data.x_test), self.data.y_test)
        if not math.isfinite(test["loss"]):
            raise nn.NonFiniteLoss(
                f"the test loss is {test['loss']} after epoch {trainer.epoch}, so training "
                "stopped without saving it; scale the inputs, or lower --lr"
            )
        for key, value in test.items():
            trainer.history.setdefault(f"val_{key}", []).append(value)
        if self.args.save:
            trainer.save(self.args.save, metadata=self.metadata)
        loss = trainer.history["loss"][-1]
        return f"{trainer.epoch:5} {loss:9.4f} {test['loss']:10.4f} {test['accuracy']:14.4f}"


def _notes(data: datasets.Dataset) -> list[str]:
    """Point out data that trains, but probably not as its owner means."""
    notes = []
    unseen = np.flatnonzero(np.bincount(data.y_train, minlength=data.num_classes) == 0)
    if unseen.size:
        others = f", nor {unseen.size - 1:,} others" if unseen.size > 1 else ""
        notes.append(f"no training image has the label {unseen[0]}{others}; classes count from 0")
    if isinstance(data.x_train, np.ndarray) and data.x_train.max() > 100:
        top = float(data.x_train.max())
        notes.append(f"float images are not scaled, and these reach {top:g}; 0 to 1 trains better")
    return notes


def _say(topic: str, text: str) -> None:
    print(f"{topic:<12} {printable(text)}", flush=True)
