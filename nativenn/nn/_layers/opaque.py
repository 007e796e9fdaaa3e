"""Custom layers as nodes. They may branch on values or draw numbers, so they run on each pass.

The forward node makes the layer's `Context`, and the two backward nodes take it from there. The
input ``runtime`` of each is the model's `Runtime`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nativenn._arguments import Shape
from nativenn._dispatch.kernel_call import Cell
from nativenn._graph.lower import Backend, BackendTensor, copy_call
from nativenn._graph.node import Calls, Gradients
from nativenn._graph.tensor import PYTHON, Spec, Tensor
from nativenn._graph.trace import current, operation
from nativenn.nn._layers.context import Context
from nativenn.nn._layers.tree import LayerInfo


@operation(name="copy", in_place=1)
def _private_copy(x: Tensor, runtime: Tensor, owner: object) -> Tensor:
    """A tensor that its one reader may overwrite. Nothing is copied if ``x`` is not read again."""
    return x


_private_copy.gradient(lambda dy, y, x, runtime, owner: [dy])


@_private_copy.lowering
def _lower_private_copy(
    backend: Backend, out: BackendTensor, x: BackendTensor, runtime: Cell, owner: object
) -> Calls:
    if out is not x:
        yield copy_call(backend, out, x)


def private_copy(x: Tensor, runtime: Tensor) -> Tensor:
    """Return a copy of ``x`` that users' code may overwrite.

    Its unique ``owner`` keeps it from being merged with an equal copy, and ``runtime`` from being
    folded into a constant.
    """
    copy: Tensor = _private_copy(x, runtime, owner=object())
    return copy


def copy_on_entry(x: Tensor, runtime: Tensor) -> None:
    """Make ``x``, an input of the current trace, a copy of what its port holds at the start."""
    trace = current()
    entry, given = trace.producers[x], Tensor(x.shape, x.dtype)
    new_entry = replace(entry, outputs=(given,))
    copy = replace(entry, op=_private_copy, inputs=(given, runtime), options={"owner": object()})
    place = trace.graph.index(entry)
    trace.graph[place : place + 1] = new_entry, copy
    trace.producers |= {given: new_entry, x: copy}


@operation(name="forward", several=True, effect=True)
def opaque_forward(
    x: Tensor, runtime: Tensor, *params: Tensor, shape: Shape, **call: Any
) -> list[Spec]:
    """A layer's output, and its context. ``call`` has the arguments of `Runtime.context`."""
    return [Spec(shape, x.dtype), Spec((), PYTHON)]


# The layer may have saved its input. Both backward nodes read that, so that its memory stays.


@operation(several=True)
def _backward_params(
    dy: Tensor, ctx: Tensor, x: Tensor, runtime: Tensor, info: LayerInfo
) -> list[Spec]:
    return [Spec(param.shape, param.dtype) for param in info.params.values()]


@operation()
def _backward_input(dy: Tensor, ctx: Tensor, x: Tensor, info: LayerInfo) -> Tensor:
    return x


@opaque_forward.gradient
def _opaque_gradient(
    dy: tuple[Tensor, None],
    y: tuple[Tensor, Tensor],
    x: Tensor,
    runtime: Tensor,
    *params: Tensor,
    info: LayerInfo,
    **options: Any,
) -> Gradients:
    ctx = y[1]
    grads = _backward_params(private_copy(dy[0], runtime), ctx, x, runtime, info=info)
    dx = _backward_input(private_copy(dy[0], runtime), ctx, x, info=info)
    return [dx, None, *grads]


@opaque_forward.lowering
def _lower_forward(
    backend: Backend,
    out: tuple[BackendTensor, Cell],
    x: BackendTensor,
    runtime: Cell,
    *params: BackendTensor,
    shape: Shape,
    **call: Any,
) -> Calls:
    y, context_cell = out
    ctx = runtime.value.context(**call)
    run_forward = _method_runner(backend, call["info"], "forward", y)

    def forward() -> None:
        ctx.saved = {}
        context_cell.value = ctx
        run_forward(ctx, x)

    yield forward


@_backward_params.lowering
def _lower_backward_params(
    backend: Backend,
    out: tuple[BackendTensor, ...],
    dy: BackendTensor,
    ctx: Cell,
    x: BackendTensor,
    runtime: Cell,
    info: LayerInfo,
) -> Calls:
    layer: Any = info.layer
    yield lambda: ctx.value._call(layer.backward_params, dy)
    if runtime.value is None:  # A profile is listing the kernels, and no model is bound.
        return
    # The layer writes to the model's gradient. If that is a sum over several calls, this call's
    # term is copied out before the next overwrites it.
    for name, term in zip(info.params, out, strict=True):
        gradient = runtime.value.grad(info.qualify(name))
        if gradient is not None and gradient is not term:
            yield copy_call(backend, term, gradient)


@_backward_input.lowering
def _lower_backward_input(
    backend: Backend,
    out: BackendTensor,
    dy: BackendTensor,
    ctx: Cell,
    x: BackendTensor,
    info: LayerInfo,
) -> Calls:
    run_backward = _method_runner(backend, info, "backward_input", out)
    yield lambda: run_backward(ctx.value, dy)


def _method_runner(
    backend: Backend, info: LayerInfo, method: str, dst: BackendTensor
) -> Callable[[Context, BackendTensor], None]:
    """Return a function that calls a layer's method, checks the result and copies it to ``dst``."""
    what = f"{type(info.layer).__name__}.{method} of layer {info.name!r}"
    expected = f"the model expects shape {dst.shape}"

    def run(ctx: Context, argument: BackendTensor) -> None:
        result = ctx._call(getattr(info.layer, method), argument)
        if not hasattr(result, "shape"):
            raise TypeError(f"{what} returned {type(result).__name__}, not a tensor; {expected}")
        if result.shape != dst.shape:
            raise ValueError(f"{what} returned shape {result.shape}; {expected}")
        backend._load(dst, backend._to_numpy(backend.asarray(result)))

    return run
