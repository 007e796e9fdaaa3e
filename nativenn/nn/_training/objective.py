"""A model and a loss as one graph."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from nativenn._arguments import INT64, Shape, describe
from nativenn._graph.node import Calls
from nativenn._graph.replay import Plan, Replay
from nativenn._graph.tensor import PYTHON, Spec, Tensor
from nativenn._graph.trace import current, operation
from nativenn._graph.trees import Structure, flatten, leaves_like, unflatten
from nativenn.nn._layers.opaque import lend
from nativenn.nn._model.data import Batch
from nativenn.nn._model.network import Network, Pass, Shapes, Space
from nativenn.nn._training.losses import (
    BuiltInLoss,
    CrossEntropyLoss,
    Loss,
    Seeds,
    TracedLoss,
    is_column_of,
)
from nativenn.ops._transforms import deliver_gradients


@dataclass
class Targets:
    """How a plan takes its targets, which are numbered in the group ``target``."""

    loss: Loss
    output_shape: Shape | None
    """Set if the loss is one of ours, which checks the targets against it."""

    @classmethod
    def of(cls, loss: Loss, output: Any) -> "Targets":
        """Return those of a model's output, which may be several tensors."""
        if not isinstance(loss, BuiltInLoss):
            return cls(loss, None)
        if not (isinstance(output, Tensor) and output.dtype.kind == "f"):
            raise TypeError(
                f"{type(loss).__name__} takes one output of floats, which the model does not have; "
                "write a loss with @nn.loss"
            )
        return cls(loss, output.shape)

    def arrays(self, y: Batch) -> list[NDArray[Any]]:
        """Return a batch of targets in order."""
        loss: Any = self.loss
        if not isinstance(y, dict):
            return [y if self.output_shape is None else loss._targets(y, self.output_shape)]
        if self.output_shape is not None:
            raise TypeError(f"{type(loss).__name__} takes one array of targets, and no dict")
        return list(y.values())


def run_forward(
    op: str, network: Network, space: Space, loss: Loss, x: Batch, y: Batch, training: bool
) -> tuple[Replay, float, list[NDArray[Any]]]:
    """Return the replay that has run, the loss and the targets. In training, stage 1 may follow."""
    inputs, shapes = network.inputs.arrange(op, x)
    if isinstance(y, dict):
        layout: Any = tuple([(name, a.shape, a.dtype.kind) for name, a in y.items()])
    else:
        layout = y.shape, y.dtype.kind
    key = (shapes, layout, id(loss))
    replay = space.get(key) or space.bind(key, lambda: _plan(network, loss, shapes, y, training))
    targets = replay.notes.arrays(y)
    replay.feed("x", inputs)
    replay.feed("target", targets)
    replay.run(0)
    return replay, replay.ports["loss"][0].value, targets


def _plan(network: Network, loss: Loss, shapes: Shapes, y: Batch, training: bool) -> Plan:
    with network.tracing(shapes, training=training, backward=training) as traced:
        trace, targets = current(), Targets.of(loss, traced.output)
        given = []
        for i, array in enumerate(targets.arrays(y)):
            whole = loss._labels if isinstance(loss, BuiltInLoss) else array.dtype.kind in "iu"
            given.append(
                trace.input(("target", i), Spec(array.shape, INT64 if whole else trace.dtype))
            )
        with traced.scope.entered("the loss"):
            value, seeds = _apply(loss, traced, unflatten(flatten(y)[1], given), training)
        trace.output(("loss", 0), value)
        if training:
            params = network.learning(traced)
            trace.stage = 1
            deliver_gradients(seeds, params)
        elif isinstance(loss, CrossEntropyLoss):
            trace.output(("y", 0), traced.output)
        return Plan(trace.graph, network.store.backend, targets)


def _apply(loss: Loss, traced: Pass, target: Any, grad: bool) -> tuple[Tensor, Seeds]:
    if isinstance(loss, TracedLoss):
        return loss._trace(traced.output, target)
    outputs, source = flatten(traced.output)[0], traced.scope.source
    if isinstance(loss, BuiltInLoss) and type(loss).__call__ is BuiltInLoss.__call__:
        value, *grads = loss._trace(traced.output, target, grad)
    else:
        leaves, structure = flatten((traced.output, target))
        copies = [lend(t, source) for t in leaves]
        value, *grads = _custom(*copies, loss=loss, structure=structure, grads=len(outputs) * grad)
    return value, list(zip(outputs, grads, strict=False))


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
            if dst.dtype.kind == "f":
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
