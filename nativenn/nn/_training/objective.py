"""A model and a loss as one graph."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from nativenn._arguments import INT64, Shape
from nativenn._graph.plan import Plan
from nativenn._graph.replay import Replay
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import current
from nativenn._graph.trees import flatten, unflatten
from nativenn._lengths import comes_from_values
from nativenn.nn._layers.opaque import private_copy
from nativenn.nn._model.data import Batch, as_batch
from nativenn.nn._model.network import (
    ForwardTrace,
    ModelWorkspace,
    Network,
    Outputs,
    Shapes,
    only_output,
    spec_of,
)
from nativenn.nn._training.batches import (
    CheckedBatch,
    DataSet,
    RawBatch,
    check_stream,
    is_no_targets,
)
from nativenn.nn._training.losses.base import Array, BuiltInLoss
from nativenn.nn._training.losses.opaque import call_loss
from nativenn.nn._training.losses.traced import FunctionLoss, Loss, TracedLoss
from nativenn.ops._base import filled
from nativenn.ops._losses import as_number
from nativenn.ops._transforms import deliver_gradients

_CHECKED_AT_ONCE = 2**16

Seeds = list[tuple[Tensor, Tensor]]
"""Where the backward pass starts: values, each with its gradient."""

_Evaluate = Callable[[Any], Any]
"""Gives a length of the trace as it is for the present batch."""

_Prepared = tuple[Any, list[Array], float, float]


def _is_traced(loss: Loss) -> bool:
    """Say whether a loss joins the graph. A subclass with a ``__call__`` of its own does not."""
    if isinstance(loss, BuiltInLoss):
        return type(loss).__call__ is BuiltInLoss.__call__
    return isinstance(loss, TracedLoss)


def _check_takes_weights(op: str, loss: Loss) -> None:
    """Refuse sample weights for a loss that returns only the mean of its terms."""
    if not (isinstance(loss, BuiltInLoss) and _is_traced(loss)):
        raise TypeError(
            f"{op}: sample_weight needs a built-in loss, since a custom one takes its own mean; "
            "pass it the weights in a dict of targets"
        )


def _output_shape(loss: BuiltInLoss, output: Spec | None) -> Shape:
    if output is None or output.dtype.kind != "f":
        raise TypeError(
            f"{type(loss).__name__} takes one output of floats, which the model does not have; "
            "write a loss with @nn.loss"
        )
    return output.shape


def _one_array(loss: BuiltInLoss, y: Batch) -> Array:
    if isinstance(y, dict):
        raise TypeError(f"{type(loss).__name__} takes one array of targets, and no dict")
    return y


class Objective:
    """How a plan gets the targets of a custom loss. ``targets`` has their traced shapes.

    The plan's key has the loss's ``id``, which no other object can get while this holds the loss.
    """

    outputs: Outputs
    """The model's outputs, which only a plan for evaluation keeps."""

    def __init__(self, loss: Loss, y: Batch, targets: list[Spec]) -> None:
        self.loss = loss
        self._samples = targets[0].shape[0]
        self._structure, self._targets = flatten(y)[1], targets

    def prepare(self, evaluated: _Evaluate, y: Any, weights: Array | None) -> _Prepared:
        """Return the checked targets, the plan's ``target`` inputs, the divisor and the weight."""
        samples = evaluated(self._samples)
        return y, list(y.values()) if isinstance(y, dict) else [y], samples, samples

    def trace_targets(self) -> Any:
        """Add the ``target`` inputs to the trace, and return them as the loss takes them."""
        if self._structure is None and is_no_targets(self._targets[0]):
            return None
        tensors = [
            _target_input(i, shape, dtype.kind in "iu")
            for i, (shape, dtype) in enumerate(self._targets)
        ]
        return unflatten(self._structure, tensors)


class _BuiltInObjective(Objective):
    """How a plan gets the targets of a built-in loss, which checks and weighs each batch's."""

    loss: BuiltInLoss

    def __init__(self, loss: BuiltInLoss, output: object, y: Spec, is_weighted: bool) -> None:
        self.loss, self._is_traced = loss, _is_traced(loss)
        self._check, self._target = loss._target_check(y, _output_shape(loss, spec_of(output)))
        if comes_from_values(self._target.shape):
            shape = _in_lengths_of(y.shape, self._target.shape)
            self._target = Spec(shape, self._target.dtype)
        self._factor_shapes = loss._factor_shapes(self._target, is_weighted)
        self._count = None if self._factor_shapes else loss._count(self._target)

    def prepare(self, evaluated: _Evaluate, y: Any, weights: Array | None) -> _Prepared:
        y = self._check(y)
        if self._count is not None:
            count = evaluated(self._count)
            return y, [y], count, count
        arrays, divisor, weight = self.loss._with_factors(y, weights)
        return y, arrays if self._is_traced else [y], divisor, weight

    def trace_targets(self) -> Any:
        target = _target_input(0, self._target.shape, self.loss._is_labels(self._target))
        if not self._is_traced:
            return target
        factors = enumerate(self._factor_shapes, 1)
        return [target, *(_target_input(i, shape, False) for i, shape in factors)]


def _in_lengths_of(given: Shape, checked: Shape) -> Shape:
    """Return the shape of checked targets in lengths that are known when those are fed.

    Checking only adds a last axis of length 1, or drops one such axis.
    """
    if len(given) <= len(checked):
        return given + (1,) * (len(checked) - len(given))
    shorter = (given[:i] + given[i + 1 :] for i, n in enumerate(given) if n == 1)
    return next(shape for shape in shorter if shape == checked)


def _target_input(number: int, shape: Shape, as_integers: bool) -> Tensor:
    trace = current()
    return trace.input(("target", number), Spec(shape, INT64 if as_integers else trace.dtype))


def checked_data(
    op: str, network: Network, loss: Loss, given: RawBatch, epochs: int
) -> DataSet | None:
    """Find what is wrong with data before any training. Return it, unless it is a stream."""
    x, y, sample_weight = given
    if y is None:
        check_stream(op, x, sample_weight, epochs)
        return None
    data = DataSet(op, x, y, sample_weight)
    if sample_weight is not None:
        _check_takes_weights(op, loss)
    _, shapes = network.inputs.arrange(op, data.x.between(0, 1))
    output = network.output_for(shapes)
    if isinstance(loss, BuiltInLoss):
        sample_shape = _output_shape(loss, output)[1:]
        # Only a classification loss restricts the targets' values. For others, one sample tells.
        size = _CHECKED_AT_ONCE // max(data.y.sample_size(), 1) + 1
        for chunk in data.y.chunks(size) if loss._classifies else [data.y.between(0, 1)]:
            targets = _one_array(loss, as_batch(op, chunk)[0])
            loss._target_check(targets, (len(targets), *sample_shape)).apply(targets)
    return data


def load_batch(
    op: str,
    network: Network,
    workspace: ModelWorkspace,
    loss: Loss,
    batch: CheckedBatch,
    training: bool,
) -> tuple[Replay, Any, float, float]:
    """Return a replay that is ready to run, the checked targets, the divisor and the weight.

    Stage 0 finds the loss. In training, stage 1 may follow, and finds the gradients.
    """
    x, y, weights, _ = batch
    inputs, shapes = network.inputs.arrange(op, x)
    if isinstance(y, dict):
        kinds: Hashable = tuple([(name, array.dtype.kind) for name, array in y.items()])
        shapes += tuple([array.shape for array in y.values()])
    else:
        kinds = y.dtype.kind
        shapes += (y.shape,)
    key = id(loss), kinds, weights is None
    replay = workspace.get(key, shapes)
    if replay is None:
        make = partial(_plan, op, network, loss, batch, training)
        replay = workspace.bind(key, shapes, make, network.frees_batch)
        if replay.plan.is_partial:  # Only a custom loss reads targets, and takes them unchecked.
            replay.feed("x", inputs)
            replay.feed("target", flatten(y)[0])
            replay.complete()
    y, targets, divisor, weight = replay.interface.prepare(replay.evaluated, y, weights)
    replay.feed("x", inputs)
    replay.feed("target", targets)
    return replay, y, divisor, weight


def _plan(
    op: str, network: Network, loss: Loss, batch: CheckedBatch, training: bool, shapes: Shapes
) -> Plan:
    with traced_objective(op, network, loss, batch, training, shapes) as objective:
        graph, store = current().graph, network.store
        if training:
            return Plan(store.packed.widened_in(graph), store.backend, objective)
        return network.preparation.plan(graph, objective)


@contextmanager
def traced_objective(
    op: str, network: Network, loss: Loss, batch: CheckedBatch, training: bool, shapes: Shapes
) -> Iterator[Objective]:
    """Trace the loss, and in training its gradients, and leave the trace open.

    ``shapes`` has those of the inputs, and then those of the targets.
    """
    _, y, weights, _ = batch
    if weights is not None:
        _check_takes_weights(op, loss)
    arrays = flatten(y)[0]
    input_shapes, target_shapes = shapes[: -len(arrays)], shapes[-len(arrays) :]
    targets = [Spec(shape, a.dtype) for shape, a in zip(target_shapes, arrays, strict=True)]
    with network.tracing(input_shapes, training=training, backward=training) as traced:
        trace = current()
        objective: Objective
        if isinstance(loss, BuiltInLoss):
            _one_array(loss, y)
            traced.output = only_output(traced.output)
            objective = _BuiltInObjective(loss, traced.output, targets[0], weights is not None)
        else:
            objective = Objective(loss, y, targets)
        target = objective.trace_targets()
        with traced.scope.entered("the loss"):
            number, seeds = _trace_loss(loss, traced, target, training)
            trace.output(("loss", 0), number)
        if training:
            params = network.learning(traced)
            trace.stage = 1
            deliver_gradients(seeds, params)
        else:
            objective.outputs = Outputs.deliver(traced.output)
        yield objective


def _trace_loss(
    loss: Loss, traced: ForwardTrace, target: Any, training: bool
) -> tuple[Tensor, Seeds]:
    """Return the loss as a Python float of the trace, and where its backward pass starts."""
    if isinstance(loss, TracedLoss) and _is_traced(loss):
        if isinstance(loss, FunctionLoss):
            parts = loss._parts(traced.output, target)
            value = parts.pop("loss")
            for name, part in parts.items():
                current().output(("part", name), as_number(part))
        else:
            value = loss._value(traced.output, target)
        return as_number(value), [(value, filled((), 1, value.dtype))]
    outputs = flatten(traced.output)[0] if training else []
    leaves, structure = flatten((traced.output, target))
    copies = [private_copy(t, traced.scope.runtime) for t in leaves]
    number, *grads = call_loss(*copies, loss=loss, structure=structure, grads=len(outputs))
    return number, list(zip(outputs, grads, strict=True))
