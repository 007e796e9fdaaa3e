"""An operation for each function of the traits' table."""

from collections.abc import Callable
from typing import Any

from nativenn._arguments import Shape, broadcast_shape
from nativenn._dispatch.bind import bind, replaces
from nativenn._graph.layout import from_last, moved, to_last
from nativenn._graph.lower import copier
from nativenn._graph.node import Calls
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import Primitive, operation
from nativenn.ops._base import Operand, floats
from nativenn.traits._catalog import OPERATIONS

Function = Callable[..., Any]
Slope = Callable[..., Any] | None

# The functions that another trait has too, for equal shapes, with its names for their operands.
# The built-in layers need no others, so they run on backends that lack `Elementwise`.
_IN_OTHER_TRAITS = {
    "add": ("dst", "a"),
    **dict.fromkeys(("relu", "sigmoid", "tanh"), ("x",)),
    **dict.fromkeys(("relu_grad", "sigmoid_grad", "tanh_grad"), ("z", "d")),
}


def function(name: str, *slopes: Slope) -> Function:
    """Return the table's function ``name`` for any operands, which become float tensors.

    Each of ``slopes`` is ``(dy, y, *operands) -> gradient`` for one operand, or ``None`` if the
    function is flat along it. Sums over broadcast axes are added here.
    """

    def rule(*inputs: Tensor, shape: Shape = (), trait_op: str = "") -> Spec:
        shapes = [t.shape for t in inputs] + [shape] * bool(shape)
        return Spec(broadcast_shape(name, *shapes), inputs[0].dtype)

    op: Primitive = operation(name=name, elementwise=True, in_place=len(slopes))(rule)

    @op.gradient
    def _(dy: Tensor, y: Tensor, *inputs: Tensor, **options: Any) -> list[Tensor | None]:
        pairs = zip(slopes, inputs, strict=True)
        return [slope and sum_to(slope(dy, y, *inputs), x.shape) for slope, x in pairs]

    @op.lowering
    def _(backend: Any, out: Any, *inputs: Any, shape: Shape = (), trait_op: str = "") -> Calls:
        if not (trait_op and isinstance(backend, OPERATIONS[name])):
            yield _broadcasting(backend, name, out, inputs)
        elif name == "add":
            yield from _add(backend, out, *inputs)
        else:
            named = dict(zip(_IN_OTHER_TRAITS[name], inputs, strict=True))
            yield bind(backend, name, out=out, **named)

    @op.channels_last
    def _(*inputs: Tensor, **options: Any) -> Any:
        ndim = len(rule(*inputs, **options).shape)
        if "shape" in options:
            options["shape"] = moved(options["shape"])
        operands = (to_last(t.reshape(_padded(t.shape, ndim))) if t.ndim else t for t in inputs)
        return from_last(op(*operands, **options))

    def apply(*operands: Operand, **options: Any) -> Any:
        inputs = floats(name, *operands)
        if name in _IN_OTHER_TRAITS and len({t.shape for t in inputs}) == 1:
            options["trait_op"] = name
        return op(*inputs, **options)

    return apply


def _broadcasting(backend: Any, name: str, out: Any, inputs: tuple[Any, ...]) -> Any:
    return bind(backend, "elementwise", out=out, function=name, inputs=inputs, shape=out.shape)


def _add(backend: Any, out: Any, a: Any, b: Any) -> Calls:
    if out is a or out is b:
        yield bind(backend, "add", dst=out, a=b if out is a else a)
    elif replaces(backend, "elementwise_chain", "add"):
        yield _broadcasting(backend, "add", out, (a, b))
    else:
        yield copier(backend, out, a)
        yield bind(backend, "add", dst=out, a=b)


def sum_to(dy: Tensor, shape: Shape) -> Tensor:
    """Return the gradient of a value of ``shape`` that was broadcast to that of ``dy``."""
    padded = _padded(shape, dy.ndim)
    axes = tuple(axis for axis, length in enumerate(padded) if length != dy.shape[axis])
    return (dy.sum(axes) if axes else dy).reshape(shape)


def _padded(shape: Shape, ndim: int) -> Shape:
    return (1,) * (ndim - len(shape)) + shape
