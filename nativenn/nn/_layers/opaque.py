"""Custom layers as nodes. They may branch on values or draw numbers, so they run on each pass.

The forward node makes the layer's `Context`, and the two backward nodes take it from there.
"""

from collections.abc import Callable
from typing import Any

from nativenn._arguments import Shape
from nativenn._dispatch.bind import unchecked
from nativenn._graph.lower import copier
from nativenn._graph.node import Calls
from nativenn._graph.tensor import PYTHON, Spec, Tensor
from nativenn._graph.trace import operation
from nativenn.nn._layers.tree import LayerInfo


@operation(name="copy", in_place=1)
def _own_copy(x: Tensor, runtime: Tensor, owner: object) -> Tensor:
    """A tensor that its one reader may overwrite. Nothing is copied if ``x`` is not read again."""
    return x


_own_copy.gradient(lambda dy, y, x, runtime, owner: [dy])


@_own_copy.lowering
def _(backend: Any, out: Any, x: Any, runtime: Any, owner: object) -> Calls:
    if out is not x:
        yield copier(backend, out, x)


def private_copy(x: Tensor, runtime: Tensor) -> Any:
    """Return a copy of ``x`` for users' code, which no pass shares with another or folds."""
    return _own_copy(x, runtime, owner=object())


lend = private_copy


@operation(name="forward", several=True, effect=True)
def custom(x: Tensor, runtime: Tensor, *params: Tensor, shape: Shape, **use: Any) -> list[Spec]:
    """A layer's output, and its context. ``params`` are those of its info, in order."""
    return [Spec(shape, x.dtype), Spec((), PYTHON)]


# Both backward nodes read the forward input, which the layer may have saved, to keep its memory.


@operation(several=True)
def _backward_params(dy: Tensor, ctx: Tensor, x: Tensor, runtime: Tensor, info: LayerInfo) -> Any:
    return info.parameters().values()


@operation()
def _backward_input(dy: Tensor, ctx: Tensor, x: Tensor, info: LayerInfo) -> Tensor:
    return x


@custom.gradient
def _(
    dy: Any, y: Any, x: Tensor, runtime: Tensor, *params: Tensor, info: LayerInfo, **use: Any
) -> Any:
    grads = _backward_params(private_copy(dy[0], runtime), y[1], x, runtime, info=info)
    return _backward_input(private_copy(dy[0], runtime), y[1], x, info=info), None, *grads


@custom.lowering
def _(
    backend: Any, out: Any, x: Any, runtime: Any, *params: Any, shape: Shape, **use: Any
) -> Calls:
    (y, cell), info, ctx = out, use["info"], runtime.value.context(**use)
    deliver = _delivery(backend, info, "forward", y)

    def run() -> None:
        ctx.saved, cell.value = {}, ctx
        ctx._inherited.begin_pass()
        deliver(ctx._call(info.layer.forward, x))

    yield run


@_backward_params.lowering
def _(backend: Any, out: Any, dy: Any, ctx: Any, x: Any, runtime: Any, info: Any) -> Calls:
    yield lambda: ctx.value._call(info.layer.backward_params, dy)
    # The layer writes the model's gradients. Where those are sums, this term is set aside.
    for name, term in zip(info.parameters(), out, strict=True):
        if (live := runtime.value.grad(name)) is not None and live is not term:
            yield copier(backend, term, live)


@_backward_input.lowering
def _(backend: Any, out: Any, dy: Any, ctx: Any, x: Any, info: Any) -> Calls:
    deliver = _delivery(backend, info, "backward_input", out)
    yield lambda: deliver(ctx.value._call(info.layer.backward_input, dy))


def _delivery(backend: Any, info: LayerInfo, method: str, dst: Any) -> Callable[[Any], None]:
    """Return a function that checks what a layer's method returned, and copies it to ``dst``."""
    load, to_numpy = unchecked(backend, "load"), unchecked(backend, "to_numpy")

    def deliver(result: Any) -> None:
        shape = getattr(result, "shape", None)
        if shape != dst.shape:
            found = f"{type(result).__name__}, not a tensor" if shape is None else f"shape {shape}"
            raise (TypeError if shape is None else ValueError)(
                f"{type(info.layer).__name__}.{method} of layer {info.name!r} returned {found}; "
                f"the model expects shape {dst.shape}"
            )
        load(dst, to_numpy(backend.asarray(result)))

    return deliver
