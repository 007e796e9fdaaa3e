"""Any other callable as a loss: one node of the graph, which runs its Python on each pass."""

from typing import Any

from nativenn._arguments import describe, numpy_type
from nativenn._graph.node import Calls
from nativenn._graph.tensor import PYTHON, Spec, Tensor
from nativenn._graph.trace import operation
from nativenn._graph.trees import Structure, flatten, leaves_like, unflatten
from nativenn.nn._training.losses.traced import Loss, is_column_of
from nativenn.traits import Backend


@operation(name="loss", several=True, effect=True)
def call_loss(*leaves: Tensor, loss: Loss, structure: Structure, grads: int) -> list[Spec | Tensor]:
    """The value of ``loss``, and the gradients of the first ``grads`` of ``leaves``.

    Those are the leaves of ``(output, target)``, which has this ``structure``.
    """
    return [Spec((), PYTHON), *leaves[:grads]]


@call_loss.lowering
def _lower_call_loss(
    backend: Backend[Any], out: Any, *leaves: Any, loss: Loss, structure: Structure, grads: int
) -> Calls:
    value, *gradients = out
    output, target = unflatten(structure, leaves)
    output_structure = flatten(output)[1]
    is_one_pair = output_structure is None and not isinstance(target, dict)
    may_broadcast = is_one_pair and is_column_of(output.shape, target.shape)

    def run() -> None:
        nonlocal may_broadcast, target
        if may_broadcast:
            may_broadcast = False
            target = _fitting_target(backend, loss, output, target)
        result = loss(backend, output, target)
        if not (isinstance(result, (tuple, list)) and len(result) == 2):
            raise TypeError(f"a loss must return (value, gradient), not {describe(result)}")
        if gradients:
            returned = leaves_like("a loss's gradient", output_structure, result[1])
            for dst, gradient in zip(gradients, returned, strict=True):
                _load_gradient(backend, dst, gradient)
        value.value = float(result[0])

    yield run


def _load_gradient(backend: Backend[Any], dst: Any, gradient: Any) -> None:
    if numpy_type(dst.dtype).kind != "f":
        return
    array = backend.to_numpy(backend.asarray(gradient))
    if array.shape != dst.shape:
        raise ValueError(
            f"the loss returned a gradient of shape {array.shape}, but the output has {dst.shape}"
        )
    backend.load(dst, array)


def _fitting_target(backend: Backend[Any], loss: Loss, output: Any, target: Any) -> Any:
    """Return a vector of targets for a column of outputs, or the reverse, as the loss needs it.

    A loss that broadcasts the two against each other fails or returns a square gradient, and gets
    the targets in the output's shape. Any other is written for the targets as they are.
    """
    try:
        result = loss(backend, backend._clone(output), backend._clone(target))
        fits = getattr(result[1], "shape", output.shape) == output.shape
    except (ValueError, TypeError):
        fits = False
    return target if fits else target.reshape(output.shape)
