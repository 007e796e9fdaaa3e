"""A model and a loss as one graph."""

from dataclasses import dataclass
from typing import Any

from nativenn import ops
from nativenn._arguments import INT64, Shape, describe, numpy_type
from nativenn._dispatch.bind import unchecked
from nativenn._graph.node import Calls
from nativenn._graph.replay import Plan, Replay
from nativenn._graph.tensor import PYTHON, Spec, Tensor
from nativenn._graph.trace import current, operation
from nativenn._graph.trees import Structure, flatten, leaves_like, unflatten
from nativenn.nn._layers.opaque import private_copy
from nativenn.nn._model.data import Batch, as_batch
from nativenn.nn._model.network import ForwardTrace, ModelWorkspace, Network, Outputs, Shapes
from nativenn.nn._training.batches import DataSet, Examples, Given, check_stream
from nativenn.nn._training.losses.base import Array, BuiltInLoss, Loss, is_column_of
from nativenn.nn._training.losses.traced import TracedLoss
from nativenn.ops._base import filled
from nativenn.ops._transforms import deliver_gradients

_CHECKED_AT_ONCE = 2**16

Seeds = list[tuple[Tensor, Tensor]]
"""Where the backward pass starts: values, each with its gradient."""


def _is_in_graph(loss: Loss) -> bool:
    """Say whether a loss is one of ours, and no subclass that computes something else."""
    return isinstance(loss, BuiltInLoss) and type(loss).__call__ is BuiltInLoss.__call__


def _check_takes_weights(op: str, loss: Loss) -> None:
    """Refuse sample weights for a loss that returns only the mean of its terms."""
    if not _is_in_graph(loss):
        raise TypeError(
            f"{op}: sample_weight needs a built-in loss, since a custom one takes its own mean; "
            "pass it the weights in a dict of targets"
        )


@dataclass
class Objective:
    """The notes of a plan that ends in a loss. Its targets are numbered in the group ``target``."""

    loss: Any
    output_shape: Shape | None
    """Set if the loss is one of ours, which checks the targets against it."""
    in_graph: bool = False
    results: Outputs | None = None
    """The model's outputs, which a plan for evaluation keeps."""

    @classmethod
    def of(cls, loss: Loss, output: Any) -> "Objective":
        """Return that of a model's output, which may be several tensors."""
        if not isinstance(loss, BuiltInLoss):
            return cls(loss, None)
        if not (isinstance(output, Tensor) and output.dtype.kind == "f"):
            raise TypeError(
                f"{type(loss).__name__} takes one output of floats, which the model does not have; "
                "write a loss with @nn.loss"
            )
        return cls(loss, output.shape, _is_in_graph(loss))

    def checked(self, y: Batch) -> Batch:
        """Return a batch of targets as the loss takes them."""
        if self.output_shape is None:
            return y
        if isinstance(y, dict):
            raise TypeError(f"{type(self.loss).__name__} takes one array of targets, and no dict")
        return self.loss._targets(y, self.output_shape)  # type: ignore[no-any-return]

    def weigh(
        self, y: Any, weights: Array | None, samples: int
    ) -> tuple[list[Array], float, float]:
        """Return the plan's inputs for checked targets, with the batch's divisor and weight."""
        if self.output_shape is None:
            return list(y.values()) if isinstance(y, dict) else [y], samples, samples
        arrays, divisor, weight = self.loss._weigh(y, self.output_shape, weights)
        return arrays if self.in_graph else [y], divisor, weight


def checked_data(
    op: str, network: Network, loss: Loss, given: Given, epochs: int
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
    if (shape := Objective.of(loss, network.output_for(shapes)).output_shape) is not None:
        size = _CHECKED_AT_ONCE // max(data.y.sample_size(), 1) + 1
        every = isinstance(loss, BuiltInLoss) and loss._classifies
        for chunk in data.y.chunks(size) if every else [data.y.between(0, 1)]:
            Objective(loss, (as_batch(op, chunk)[1], *shape[1:])).checked(chunk)
    return data


def load_batch(
    op: str, network: Network, space: ModelWorkspace, loss: Loss, batch: Examples, training: bool
) -> tuple[Replay, Any, float, float]:
    """Return a replay that is ready to run, the checked targets, the divisor and the weight.

    Stage 0 finds the loss. In training, stage 1 may follow.
    """
    x, y, weights, samples = batch
    inputs, shapes = network.inputs.arrange(op, x)
    if isinstance(y, dict):
        layout: Any = tuple([(name, a.shape, a.dtype.kind) for name, a in y.items()])
    else:
        layout = y.shape, y.dtype.kind
    key = (shapes, layout, id(loss), weights is None)
    replay = space.get(key) or space.bind(
        key, lambda: _plan(op, network, loss, shapes, batch, training)
    )
    y = replay.notes.checked(y)
    arrays, divisor, weight = replay.notes.weigh(y, weights, samples)
    replay.feed("x", inputs)
    replay.feed("target", arrays)
    return replay, y, divisor, weight


def _plan(
    op: str, network: Network, loss: Loss, shapes: Shapes, batch: Examples, training: bool
) -> Plan:
    _, y, weights, samples = batch
    if weights is not None:
        _check_takes_weights(op, loss)
    with network.tracing(shapes, training=training, backward=training) as traced:
        trace, objective, given = current(), Objective.of(loss, traced.output), []
        for i, a in enumerate(objective.weigh(objective.checked(y), weights, samples)[0]):
            whole = loss._is_labels(a) if isinstance(loss, BuiltInLoss) else a.dtype.kind in "iu"
            given.append(trace.input(("target", i), Spec(a.shape, INT64 if whole else trace.dtype)))
        with traced.scope.entered("the loss"):
            value, seeds = _apply(loss, traced, given, flatten(y)[1], training)
            trace.output(("loss", 0), value if value.dtype == PYTHON else _as_float(value))
        if training:
            params = network.learning(traced)
            trace.stage = 1
            deliver_gradients(seeds, params)
            return Plan(trace.graph, network.store.backend, objective)
        objective.results = Outputs.deliver(traced.output)
        return network.preparation.plan(trace.graph, objective)


def _apply(
    loss: Any, traced: ForwardTrace, given: list[Tensor], layout: Structure, grad: bool
) -> tuple[Tensor, Seeds]:
    outputs, target = flatten(traced.output)[0], unflatten(layout, given)
    if isinstance(loss, TracedLoss):
        value = loss._value(traced.output, target)
        return value, [(value, filled((), 1, value.dtype))]
    if _is_in_graph(loss):
        value, *grads = loss._trace(traced.output, given, grad)
        if grad and len(given) > 1:
            # A factor of 0 hides a NaN output from the loss, but not from the weights' gradients.
            value = value + ops.minimum(abs(ops.max(traced.output)), 0)
    else:
        leaves, structure = flatten((traced.output, target))
        copies = [private_copy(t, traced.scope.runtime) for t in leaves]
        value, *grads = _custom(*copies, loss=loss, structure=structure, grads=len(outputs) * grad)
    return value, list(zip(outputs, grads, strict=False))


@operation(name="float")
def _as_float(value: Tensor) -> Spec:
    return Spec((), PYTHON)


@_as_float.lowering
def _(backend: Any, out: Any, value: Any) -> Calls:
    to_numpy = unchecked(backend, "to_numpy")
    yield lambda: setattr(out, "value", float(to_numpy(value)))


@operation(name="loss", several=True, effect=True)
def _custom(*leaves: Tensor, loss: Loss, structure: Structure, grads: int) -> list[Any]:
    """A callable's loss, and the gradients of the outputs, which are the first of ``leaves``."""
    return [Spec((), PYTHON), *leaves[:grads]]


@_custom.lowering
def _(backend: Any, out: Any, *leaves: Any, loss: Loss, structure: Structure, grads: int) -> Calls:
    output, target = unflatten(structure, leaves)
    layout = flatten(output)[1]
    in_doubt = len(leaves) == 2 and layout is None and not isinstance(target, dict)
    in_doubt = in_doubt and is_column_of(output.shape, target.shape)

    def run() -> None:
        nonlocal in_doubt, target
        if in_doubt:
            in_doubt, target = False, _fitting_target(backend, loss, output, target)
        result = loss(backend, output, target)
        if not (isinstance(result, (tuple, list)) and len(result) == 2):
            raise TypeError(f"a loss must return (value, gradient), not {describe(result)}")
        found = leaves_like("a loss's gradient", layout, result[1]) if grads else []
        for dst, gradient in zip(out[1:], found, strict=True):
            if numpy_type(dst.dtype).kind == "f":
                array = backend.to_numpy(backend.asarray(gradient))
                if array.shape != dst.shape:
                    raise ValueError(
                        f"the loss returned a gradient of shape {array.shape}, "
                        f"but the output has {dst.shape}"
                    )
                backend.load(dst, array)
        out[0].value = float(result[0])

    yield run


def _fitting_target(backend: Any, loss: Loss, output: Any, target: Any) -> Any:
    """Return a vector of targets for a column of outputs, or the reverse, as the loss needs it.

    One that broadcasts the two against each other fails or returns a square gradient, and gets the
    output's shape. Any other is written for the targets as they are.
    """
    try:
        result = loss(backend, backend._clone(output), backend._clone(target))
        fits = getattr(result[1], "shape", output.shape) == output.shape
    except (ValueError, TypeError):
        fits = False
    return target if fits else target.reshape(output.shape)
