"""Predicting for any number of samples, a batch at a time."""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import integer
from nativenn._graph.replay import Replay
from nativenn._graph.tensor import Spec
from nativenn._graph.trees import unflatten
from nativenn.nn._model.data import Table
from nativenn.nn._model.network import ModelWorkspace, Network, Outputs, Shapes

# A batch has as many samples as keep its widest activation within this many elements.
_BATCH_ELEMENTS = 2**22
_MAX_BATCH = 256

Features = tuple[str, ...]
"""The names of the layers whose outputs are wanted. With none, the model's output is."""


def prediction_replay(
    network: Network, workspace: ModelWorkspace, shapes: Shapes, features: Features = ()
) -> Replay:
    """Return the replay that predicts for a batch of these shapes."""
    replay = workspace.get(features, shapes)
    if replay is not None:
        return replay
    # A free length makes a trace slower, which a process that answers once would not gain back.
    # Users' modules see one from the start, so that their faults with it do not wait for traffic.
    batched = network.frees_batch and network.has_users_modules
    return workspace.bind(features, shapes, partial(network.predicting, features=features), batched)


def predict(
    op: str,
    network: Network,
    workspace: ModelWorkspace,
    x: Any,
    batch_size: int | None,
    features: Features = (),
) -> Any:
    """Return the outputs for all samples of ``x``."""
    workspace.runtime.batch = 0
    if network.inputs.has_samples(x):
        table = Table(f"{op}: x", x)
        if not table.count:
            return _empty_outputs(op, network, workspace, table, features)
        size = choose_batch_size(op, network, table, batch_size, features)
        if size < table.count:
            return _predict_in_batches(op, network, workspace, table, size, features)
        x = table.between(0, table.count)
    arrays, shapes = network.inputs.arrange(op, x)
    replay = prediction_replay(network, workspace, shapes, features)
    replay.feed("x", arrays)
    replay.run()
    return replay.interface.fetch(replay)


def _predict_in_batches(
    op: str,
    network: Network,
    workspace: ModelWorkspace,
    table: Table,
    size: int,
    features: Features,
) -> Any:
    results: list[NDArray[Any]] = []
    previous: Shapes = ()
    checked: Replay | None = None
    for i, batch in enumerate(table.chunks(size)):
        arrays, shapes = network.inputs.arrange(op, batch)
        if shapes != previous:
            _check_same_samples(op, network, previous or shapes, shapes)
            previous = shapes
        replay = prediction_replay(network, workspace, shapes, features)
        workspace.runtime.batch = i
        replay.feed("x", arrays)
        replay.run()
        if replay is not checked:
            outputs: Outputs = replay.interface
            specs, checked = outputs.specs(replay), replay
            if not results:
                results = [np.empty((table.count, *t.shape[1:]), t.dtype) for t in specs]
            _check_joinable(op, specs, results, samples=shapes[0][0])
        for number, t in replay.ports["y"].items():
            results[number][i * size : (i + 1) * size] = replay.to_numpy(t)
    return unflatten(outputs.structure, results)


def _check_same_samples(op: str, network: Network, first: Shapes, second: Shapes) -> None:
    earlier, later = [shape[1:] for shape in first], [shape[1:] for shape in second]
    if earlier != later:
        named = network.inputs.named
        raise ValueError(f"{op}: x has samples of shapes {named(earlier)} and {named(later)}")


def _check_joinable(
    op: str, outputs: list[Spec], results: list[NDArray[Any]], samples: int
) -> None:
    """Require the outputs of a batch to be rows of the results for all samples."""
    for t, result in zip(outputs, results, strict=True):
        if t.shape != (samples, *result.shape[1:]):
            raise ValueError(
                f"{op}: an output has shape {t.shape} for {samples} samples, so those of several "
                f"batches cannot be joined; predict with batch_size={len(result)}"
            )


def _empty_outputs(
    op: str, network: Network, workspace: ModelWorkspace, table: Table, features: Features
) -> Any:
    """Return outputs for no samples. An empty list has the shape that the model was built for."""
    inputs = network.inputs
    built_for = dict(zip(inputs.names or [""], inputs.shapes, strict=True))
    arrays = {}
    for name, column in table.columns.items():
        sample = tuple(getattr(column.data, "shape", ()))[1:] or built_for.get(name, ())
        arrays[name] = np.empty((0, *(1 if length is None else length for length in sample)))
    given, shapes = inputs.arrange(op, arrays if table.named else arrays[""])
    one_sample = tuple((1, *shape[1:]) for shape in shapes)
    replay = prediction_replay(network, workspace, one_sample, features)
    if replay.placement.cached.lengths.readings:  # Only a run finds the lengths.
        replay.feed(
            "x", [np.zeros(shape, x.dtype) for shape, x in zip(one_sample, given, strict=True)]
        )
        replay.run()
    outputs: Outputs = replay.interface
    empty = [np.empty((0, *t.shape[1:]), t.dtype) for t in outputs.specs(replay)]
    return unflatten(outputs.structure, empty)


def choose_batch_size(
    op: str, network: Network, table: Table, given: int | None, features: Features = ()
) -> int:
    """Return how many samples to run at a time: all, if one's result may depend on the others."""
    inputs = network.inputs
    if given is None:
        size = _small_batch_size(op, network, table)
    else:
        size = integer(op, "batch_size", given, 1)
        if not inputs.declared:
            return size
    size = max(size - size % inputs.batch, inputs.batch)
    if table.count <= size:
        return size
    _, shapes = inputs.arrange(op, table.between(0, 1))
    whole = tuple((table.count, *shape[1:]) for shape in shapes)
    return size if network.can_split(whole, size, features) else table.count


def _small_batch_size(op: str, network: Network, table: Table) -> int:
    """Return a number of samples whose activations take little memory: a power of two."""
    batch, growth = network.inputs.batch, network.growth
    if table.count <= batch:
        return batch
    if growth is None:
        _, shapes = network.inputs.arrange(op, table.between(0, max(batch, 2)))
        try:
            growth = network.measure_growth(shapes)
        except (ValueError, IndexError):
            # A graph over a sequence may need more rows. Planning names any other fault.
            return table.count
    widest = max(table.sample_size() * growth, 1)
    fitting = min(max(_BATCH_ELEMENTS / widest, 1), _MAX_BATCH)
    return 1 << int(math.log2(fitting))
