"""An operation for each element-wise function of the traits' table, and one for chains of them."""

from collections.abc import Callable

from nativenn._arguments import Shape, broadcast_shape
from nativenn._dispatch.kernel_call import KernelCall
from nativenn._dispatch.owners import may_take_over, owner
from nativenn._graph.lower import Backend, BackendTensor, copy_call
from nativenn._graph.node import Calls, Gradients, Operation
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import Primitive
from nativenn._lengths import present
from nativenn._lengths.sameness import same
from nativenn.ops._base import Operand, floats
from nativenn.traits._kernel import HOOKS

Slope = Callable[..., Tensor] | None
"""``slope(dy, y, *operands)`` is the gradient of one operand. ``None`` stands for zero."""

FUNCTION_OPS: dict[str, Primitive[Tensor]] = {}
"""The operation of each function, by its name."""

_ANY_FUNCTION = "_elementwise"
# The hooks of small traits, such as `ReLU`, that compute one of the functions on equal shapes.
_SMALL_HOOKS = {hook.kernel.function: hook for hook in HOOKS.values() if hook.kernel.function}


class TableFunction:
    """The table's function ``name``, for any operands, which become float tensors.

    It has one slope for each operand. Sums over broadcast axes are added to those here.
    """

    def __init__(self, name: str, *slopes: Slope) -> None:
        self._name, self._slopes = name, slopes
        self.op = FUNCTION_OPS[name] = Primitive[Tensor](
            name,
            elementwise=True,
            in_place=len(slopes),
            shape_rule=self._result,
            gradient_rule=self._gradients,
            lowering_rule=self._lower,
        )

    def __call__(self, *operands: Operand) -> Tensor:
        return self.op(*floats(self._name, *operands))

    def _result(self, *inputs: Tensor, shape: Shape = ()) -> Spec:
        """The result is broadcast to ``shape`` too."""
        return Spec(broadcast_shape(self._name, *_shapes(inputs, shape)), inputs[0].dtype)

    def _gradients(self, dy: Tensor, y: Tensor, *inputs: Tensor, shape: Shape = ()) -> Gradients:
        return [
            None if slope is None else sum_to(slope(dy, y, *inputs), x.shape)
            for slope, x in zip(self._slopes, inputs, strict=True)
        ]

    def _lower(
        self, backend: Backend, out: BackendTensor, *inputs: BackendTensor, shape: Shape = ()
    ) -> Calls:
        general = KernelCall(_ANY_FUNCTION, out, self._name, inputs)
        small = _SMALL_HOOKS.get(self._name)
        fits = small is not None and all(_fills(t.shape, out.shape) for t in inputs)
        if small is None or not fits or _general_comes_first(backend, small.name):
            yield general
        elif len(small.parameters) > len(inputs):
            yield KernelCall(small.name, out, *inputs)
        # The others update their first tensor, as `add` does, and their operands commute.
        elif out is inputs[0]:
            yield KernelCall(small.name, out, inputs[1])
        elif out is inputs[1]:
            yield KernelCall(small.name, out, inputs[0])
        elif may_take_over(backend, _ANY_FUNCTION, small.name):
            yield general
        else:
            yield copy_call(backend, out, inputs[0])
            yield KernelCall(small.name, out, inputs[1])


def _fills(shape: Shape, result: Shape) -> bool:
    """Say whether an operand has the result's shape, and is not broadcast to it."""
    return len(shape) == len(result) and not any(map(_is_broadcast, shape, result))


def _is_broadcast(own: int, result: int) -> bool:
    """An axis that is always 1 counts as broadcast even at those lengths where the result's is."""
    if same(own, 1):
        return not same(result, 1)
    # Only the equality that holds becomes a condition, so a plan also serves where both do.
    if present(own) == present(result):
        return own != result
    return own == 1


def _shapes(inputs: tuple[Tensor, ...], shape: Shape) -> list[Shape]:
    shapes = [t.shape for t in inputs]
    return [*shapes, shape] if shape else shapes


def _general_comes_first(backend: Backend, small: str) -> bool:
    exists = owner(backend, _ANY_FUNCTION) is not None
    return exists and not may_take_over(backend, small, _ANY_FUNCTION)


CHAIN_HOOK = "_elementwise_chain"
# A longer chain saves nothing more, and its blocks would no longer fit the L1 cache together.
MAX_STEPS = 32

# Only a pass makes these nodes. Their first result may overwrite any of their inputs.
elementwise_chain = Operation("elementwise_chain", several=True, in_place=3 * MAX_STEPS)


@elementwise_chain.lowering
def _lower_chain(
    backend: Backend, out: BackendTensor, *inputs: BackendTensor, steps: object, keep: object
) -> Calls:
    yield KernelCall(CHAIN_HOOK, out, steps, inputs, keep)


def sum_to(dy: Tensor, shape: Shape) -> Tensor:
    """Return the gradient of a value of ``shape`` that was broadcast to that of ``dy``."""
    lengths = zip(padded(shape, dy.ndim), dy.shape, strict=True)
    axes = tuple(
        axis for axis, (own, broadcast) in enumerate(lengths) if _is_broadcast(own, broadcast)
    )
    return (dy.sum(axes) if axes else dy).reshape(shape)


def padded(shape: Shape, ndim: int) -> Shape:
    """Return a shape with the leading axes of length 1 that broadcasting gives it."""
    return (1,) * (ndim - len(shape)) + shape
