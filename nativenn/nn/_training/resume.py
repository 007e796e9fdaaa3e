"""The trainer's part of a checkpoint."""

import dataclasses
from typing import Any

from numpy.typing import NDArray

from nativenn import optim
from nativenn._arguments import integer
from nativenn.nn._checkpoint.file import Checkpoint
from nativenn.nn._model.model import Model
from nativenn.nn._training.losses import LOSSES, Loss
from nativenn.optim._optimizer import Rate, State

_GROUP = "optimizer"
_OPTIMIZERS: dict[str, type[optim.Optimizer]] = {
    cls.__name__: cls for cls in (optim.Sgd, optim.RmsProp, optim.Adam, optim.AdamW)
}


def describe(
    model: Model, loss: Loss, optimizer: optim.Optimizer, epoch: int, history: Any
) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    """Return the trainer's section of the description, and its optimizer's tensors."""
    optimizer._attach(model)
    kind, backend = type(optimizer), model.backend
    if kind not in _OPTIMIZERS.values():
        raise TypeError(f"save: {kind.__name__} is not a built-in optimizer; use model.save")
    settings = {field.name: getattr(optimizer, field.name) for field in dataclasses.fields(kind)}
    if callable(optimizer.lr):
        settings["lr"] = None
    states = optimizer._states.items()
    section = {
        "epoch": epoch,
        "history": history,
        "loss": type(loss).__name__ if type(loss) in LOSSES.values() else None,
        "optimizer": kind.__name__,
        "settings": settings,
        "steps": optimizer.steps,
        "state": {name: {"steps": s.steps, "tensors": list(s)} for name, s in states},
    }
    tensors = {
        f"{_GROUP}/{name}/{key}": backend.to_numpy(t) for name, s in states for key, t in s.items()
    }
    return section, tensors


def restore(
    file: Checkpoint, model: Model, lr: Rate | None, loss: Loss | None
) -> tuple[Loss, optim.Optimizer, int, dict[str, list[float]]]:
    """Return the loss, the optimizer, the epoch and the history of a checkpoint."""
    if not file.has("trainer"):
        raise ValueError("it holds a model without a trainer; open it with nn.load")
    saved = file.section("trainer")
    if loss is None:
        if saved["loss"] is None:
            raise ValueError("it was trained with a custom loss; pass that again as loss=")
        loss = _named("loss", LOSSES, saved["loss"])()
    history = dict(saved["history"])
    if not all(isinstance(values, list) for values in history.values()):
        raise ValueError("its history is not a dict of lists")
    epoch = integer("trainer", "epoch", saved["epoch"])
    return loss, _optimizer(file, saved, model, lr), epoch, history


def _optimizer(
    file: Checkpoint, saved: dict[str, Any], model: Model, lr: Rate | None
) -> optim.Optimizer:
    settings = dict(saved["settings"])
    if lr is not None:
        settings["lr"] = lr
    elif settings["lr"] is None:
        raise ValueError("it was trained with a learning-rate schedule; pass that again as lr=")
    optimizer: optim.Optimizer = _named("optimizer", _OPTIMIZERS, saved["optimizer"])(**settings)
    optimizer.steps = integer("trainer", "steps", saved["steps"])
    params, entries = model.parameters(), dict(saved["state"])
    if unknown := entries.keys() - params.keys():
        raise ValueError(f"it has optimizer state for {min(unknown)!r}, which is no parameter")
    names = {f"{_GROUP}/{n}/{key}": (n, key) for n, e in entries.items() for key in e["tensors"]}
    file.expect(_GROUP, {full: (params[n].shape, model.dtype) for full, (n, _) in names.items()})
    for name, entry in entries.items():
        state = optimizer._states[name] = State(model.backend, params[name])
        state.steps = integer("trainer", "steps", entry["steps"])
    for full, (name, key) in names.items():
        model.backend.load(optimizer._states[name][key], file.tensor(full))
    return optimizer


def _named(what: str, classes: dict[str, Any], name: Any) -> Any:
    if name not in classes:
        raise ValueError(f"it has an unknown {what}, {str(name)[:60]!r}")
    return classes[name]
