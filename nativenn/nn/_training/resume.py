"""The trainer's part of a checkpoint. An option that is not in use is left out."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nativenn import optim
from nativenn._arguments import integer, non_negative, numpy_type, real
from nativenn.nn._checkpoint.file import Checkpoint
from nativenn.nn._model.model import Model
from nativenn.nn._names import listed
from nativenn.nn._training.evaluation import Metrics
from nativenn.nn._training.losses import LOSSES, BuiltInLoss, CTCLoss, Loss
from nativenn.nn._training.step import Stepper
from nativenn.nn._training.stopping import Best
from nativenn.optim._schedules import Cosine
from nativenn.optim._settings import Groups, Rate, checked_groups
from nativenn.optim._update import State

Arrays = dict[str, NDArray[Any]]

_OPTIMIZERS: dict[str, type[optim.Optimizer]] = {
    cls.__name__: cls for cls in (optim.Sgd, optim.RmsProp, optim.Adam, optim.AdamW)
}


class TrainingState(NamedTuple):
    """All that a trainer keeps besides its loss and its optimizer."""

    epoch: int
    history: dict[str, list[float]]
    best: Best | None
    stepper: Stepper
    metrics: Metrics


def to_section(
    loss: Loss, optimizer: optim.Optimizer, run: TrainingState
) -> tuple[dict[str, Any], Arrays]:
    """Return the trainer's section of the description, and its tensors."""
    model, kind = run.stepper.model, type(optimizer)
    optimizer._attach(model)
    if kind not in _OPTIMIZERS.values():
        raise TypeError(f"save: {kind.__name__} is not a built-in optimizer; use model.save")
    names = [field.name for field in dataclasses.fields(kind) if field.name != "groups"]
    # Another thread may be training, and adding to these.
    states = [(name, s.steps, dict(s)) for name, s in list(optimizer._states.items())]
    section: dict[str, Any] = {
        "epoch": run.epoch,
        "history": run.history,
        "loss": type(loss).__name__ if type(loss) in LOSSES.values() else None,
        "optimizer": kind.__name__,
        "settings": _encoded({name: getattr(optimizer, name) for name in names}),
        "steps": optimizer.steps,
        "state": {name: {"steps": steps, "tensors": list(s)} for name, steps, s in states},
    }
    to_numpy = model.backend.to_numpy
    tensors = {
        f"optimizer/{name}/{key}": to_numpy(t) for name, _, s in states for key, t in s.items()
    }
    _add_options(run, section, tensors)
    if optimizer.groups:
        groups = checked_groups(optimizer, optimizer.groups)
        section["groups"] = {prefix: _encoded(settings) for prefix, settings in groups.items()}
    if section["loss"] and isinstance(loss, (BuiltInLoss, CTCLoss)) and loss._options:
        arrays = {name: v for name, v in loss._options.items() if isinstance(v, np.ndarray)}
        references = {name: {"array": f"loss/{name}"} for name in arrays}
        section["loss_settings"] = {**loss._options, **references}
        tensors |= _grouped("loss", arrays)
    return section, tensors


def _add_options(run: TrainingState, section: dict[str, Any], tensors: Arrays) -> None:
    """Add the trainer's options that are in use, and their state."""
    stepper, accumulator = run.stepper, run.stepper.accumulator
    if accumulator.local_divisor is not None:
        raise ValueError("save: the ranks are between two updates of an epoch; save in on_epoch")
    if run.metrics:
        section["metrics"] = list(run.metrics)
    if stepper.clip_norm is not None:
        section["clip_norm"] = stepper.clip_norm
    if stepper.accumulate > 1:
        section["accumulate"] = stepper.accumulate
    if accumulator.count:
        means = accumulator.means if accumulator.divisor else {}
        section["gathered"] = {
            "batches": accumulator.count,
            "divisor": accumulator.divisor,
            "weight": accumulator.weight,
            "tensors": list(means),
        }
        to_numpy = stepper.model.backend.to_numpy
        tensors |= _grouped("gathered", {name: to_numpy(t) for name, t in means.items()})
    if run.best:
        section["best"] = {"loss": run.best.loss, "epochs_since": run.best.epochs_since}
        tensors |= _grouped("best", run.best.tensors)


def _grouped(group: str, arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{group}/{name}": array for name, array in arrays.items()}


def _encoded(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return an optimizer's settings, with ``None`` for a schedule that is the user's code."""
    lr = settings.get("lr")
    if not callable(lr):
        return dict(settings)
    return {**settings, "lr": {"cosine": dataclasses.asdict(lr)} if type(lr) is Cosine else None}


def _decoded(saved: Any, given: Mapping[str, Any], remedy: str) -> dict[str, Any]:
    """Undo `_encoded`. The settings that are ``given`` take the place of the saved ones."""
    settings = dict(saved)
    lr = settings.get("lr", 0)
    if isinstance(lr, dict):
        settings["lr"] = optim.cosine(**lr["cosine"])
    elif lr is None and "lr" not in given:
        raise ValueError(f"it was trained with a learning-rate schedule; pass that again {remedy}")
    return settings | dict(given)


def _section(file: Checkpoint) -> dict[str, Any]:
    if not file.has("trainer"):
        raise ValueError("it holds a model without a trainer; open it with nn.load")
    return file.section("trainer")


def read_loss(file: Checkpoint, given: Loss | None) -> Loss:
    """Return a checkpoint's loss, unless another is given."""
    saved = _section(file)
    if given is not None:
        return given
    if saved["loss"] is None:
        raise ValueError("it was trained with a custom loss; pass that again as loss=")
    settings = dict(saved.get("loss_settings", {}))
    for name, value in settings.items():
        if isinstance(value, dict):
            if value["array"] not in file.names:
                raise ValueError(f"it lacks the array of its loss's {name[:60]}")
            settings[name] = file.tensor(value["array"])
    loss: Loss = _class_named("loss", LOSSES, saved["loss"])(**settings)
    return loss


def read_state(file: Checkpoint, model: Model, metrics: Metrics) -> TrainingState:
    """Return how far a checkpoint's training has come, and how it goes on."""
    op, saved = "trainer", _section(file)
    history = dict(saved["history"])
    if not all(isinstance(values, list) for values in history.values()):
        raise ValueError("its history is not a dict of lists")
    missing = [name for name in saved.get("metrics", ()) if name not in metrics]
    if missing:
        raise ValueError(
            f"it was trained with the metrics {listed(missing)}; pass them as metrics="
        )
    stepper, best = Stepper(model), None
    stepper.configure(saved.get("clip_norm"), saved.get("accumulate", 1))
    if "gathered" in saved:
        accumulator, entry = stepper.accumulator, dict(saved["gathered"])
        accumulator.count = integer(op, "batches", entry["batches"], 1)
        accumulator.divisor = non_negative(op, "divisor", entry["divisor"])
        accumulator.weight = non_negative(op, "weight", entry["weight"])
        if accumulator.weight > accumulator.divisor:
            raise ValueError("its gathered batches weigh more than their divisor")
        for name, array in _read_group(
            file, "gathered", model._store.params, entry["tensors"]
        ).items():
            accumulator.means[name] = model.backend.empty(array.shape, model.dtype)
            model.backend.load(accumulator.means[name], array)
    if "best" in saved:
        entry, tensors = dict(saved["best"]), model._store.tensors
        loss = real(op, "the best loss", entry["loss"])
        if np.isnan(loss):
            raise ValueError("its best loss is NaN")
        since = integer(op, "epochs_since", entry["epochs_since"])
        best = Best(
            loss, since, _read_group(file, "best", tensors, tensors if loss < np.inf else ())
        )
    return TrainingState(integer(op, "epoch", saved["epoch"]), history, best, stepper, metrics)


def _read_group(
    file: Checkpoint, group: str, like: Mapping[str, Any], names: Iterable[Any]
) -> Arrays:
    """Return a group's tensors, which must have these names and match those in ``like``."""
    unknown = [name for name in names if name not in like]
    if unknown:
        raise ValueError(f"it has {group} values for {listed(unknown)}, which the model lacks")
    file.expect(
        group, _grouped(group, {n: (like[n].shape, numpy_type(like[n].dtype)) for n in names})
    )
    return {name: file.tensor(f"{group}/{name}") for name in names}


def read_optimizer(
    file: Checkpoint, model: Model, lr: Rate | None, groups: Groups | None
) -> optim.Optimizer:
    """Return a checkpoint's optimizer with its state. ``lr`` and ``groups`` replace settings."""
    saved = _section(file)
    settings = _decoded(saved["settings"], {} if lr is None else {"lr": lr}, "as lr=")
    optimizer: optim.Optimizer = _class_named("optimizer", _OPTIMIZERS, saved["optimizer"])(
        **settings
    )
    given = {} if groups is None else checked_groups(optimizer, groups)
    kept = {
        prefix: _decoded(own, given.pop(prefix, {}), f"as groups={{{prefix!r}: {{'lr': ...}}}}")
        for prefix, own in dict(saved.get("groups", {})).items()
    }
    optimizer.groups = (kept | given) or None
    optimizer._attach(model)
    optimizer.steps = integer("trainer", "steps", saved["steps"])
    _read_optimizer_states(file, model, optimizer)
    return optimizer


def _read_optimizer_states(file: Checkpoint, model: Model, optimizer: optim.Optimizer) -> None:
    saved = _section(file)
    params, entries = model._store.params, dict(saved["state"])
    unknown = entries.keys() - params.keys()
    if unknown:
        raise ValueError(f"it has optimizer state for {min(unknown)!r}, which is no parameter")
    owners = {
        f"optimizer/{name}/{key}": (name, key)
        for name, entry in entries.items()
        for key in entry["tensors"]
    }
    expected = {full: (params[name].shape, model.dtype) for full, (name, _) in owners.items()}
    file.expect("optimizer", expected)
    for name, entry in entries.items():
        steps = integer("trainer", "steps", entry["steps"])
        optimizer._states[name] = State(model.backend, params[name], steps)
    for full, (name, key) in sorted(owners.items()):
        file.load(model.backend, full, optimizer._states[name][key])


def _class_named(what: str, classes: dict[str, Any], name: Any) -> Any:
    if name not in classes:
        raise ValueError(f"it has an unknown {what}, {str(name)[:60]!r}")
    return classes[name]
