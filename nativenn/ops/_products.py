"""Matrix products, and the dense layer."""

import math
from typing import Any

from nativenn._arguments import Shape, broadcast_shape
from nativenn._dispatch.bind import bind
from nativenn._graph.layout import from_last, moved_axis, to_last
from nativenn._graph.lower import copier
from nativenn._graph.node import Calls, Steady
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import operation
from nativenn.ops._base import Operand, floats, public
from nativenn.ops._movement import broadcast_to, transposed_from
from nativenn.ops._packing import shifted, with_packed_matrix

_FORMS = {(False, False): "", (False, True): "_nt", (True, False): "_tn", (True, True): "_tt"}


@operation(name="matmul")
def _product(a: Tensor, b: Tensor, trans_a: bool = False, trans_b: bool = False) -> Spec:
    """Two equally long stacks of matrices, or any rows ``(..., k)`` and one matrix."""
    return Spec(_shape(a, b, trans_a, trans_b), a.dtype)


def _shape(a: Any, b: Any, trans_a: bool, trans_b: bool) -> Shape:
    return (*a.shape[:-2], a.shape[-1 if trans_a else -2], b.shape[-2 if trans_b else -1])


@_product.gradient
def _(dy: Tensor, y: Tensor, a: Tensor, b: Tensor, trans_a: bool, trans_b: bool) -> Any:
    if a.ndim > b.ndim:
        rows, dy = _matrix(a), _matrix(dy)
        da = _times(dy, b, False, not trans_b).reshape(a.shape)
        return da, _times(dy, rows, True, False) if trans_b else _times(rows, dy, True, False)
    return (
        _times(b, dy, trans_b, True) if trans_a else _times(dy, b, False, not trans_b),
        _times(dy, a, True, trans_a) if trans_b else _times(a, dy, not trans_a, False),
    )


@_product.lowering
def _(backend: Any, out: Any, a: Any, b: Any, trans_a: bool, trans_b: bool) -> Calls:
    if len(a.shape) > len(b.shape):
        a, out = _matrix(a), _matrix(out)
    flags = {"trans_a": trans_a, "trans_b": trans_b, "alpha": 1.0, "beta": 0.0}
    yield bind(backend, f"matmul{_FORMS[trans_a, trans_b]}", "_gemm", out=out, a=a, b=b, **flags)


@operation(name="matmul_add", in_place=1)
def _added_product(total: Tensor, a: Tensor, b: Tensor, trans_a: bool, trans_b: bool) -> Tensor:
    return total


@_added_product.lowering
def _(backend: Any, out: Any, total: Any, a: Any, b: Any, trans_a: bool, trans_b: bool) -> Calls:
    if out is not total:
        yield copier(backend, out, total)
    a = _matrix(a) if len(a.shape) > len(b.shape) else a
    flags = {"trans_a": trans_a, "trans_b": trans_b, "alpha": 1.0, "beta": 1.0}
    yield bind(backend, "gemm", out=out.reshape(_shape(a, b, trans_a, trans_b)), a=a, b=b, **flags)


def _multiply_adds(y: Tensor, *inputs: Tensor, trans_a: bool, trans_b: bool) -> int:
    return y.size * inputs[-1].shape[-1 if trans_b else -2]


_product.arithmetic(_multiply_adds)
_added_product.arithmetic(_multiply_adds)
_product.adding(_added_product)


@_product.packing
def _(steady: Steady, a: Tensor, b: Tensor, trans_a: bool, trans_b: bool) -> Any:
    return None if trans_a or b.ndim > 2 else with_packed_matrix(steady, a, b, None, not trans_b)


@_product.shifting
def _(steady: Steady, shift: Tensor, a: Tensor, b: Tensor, trans_a: bool, trans_b: bool) -> Any:
    """Only a packed product has a bias."""
    if trans_a or b.ndim > 2:
        return None
    return with_packed_matrix(steady, a, b, shifted(None, shift, b.shape[not trans_b]), not trans_b)


def _times(a: Tensor, b: Tensor, trans_a: bool, trans_b: bool) -> Any:
    return _product(a, b, trans_a=trans_a, trans_b=trans_b)


def _matrix(t: Any) -> Any:
    return t.reshape((math.prod(t.shape[:-1]), t.shape[-1]))


def _untransposed(t: Tensor) -> tuple[Tensor, bool]:
    """Return what ``t`` is the transpose of, if anything, since a product reads that as well."""
    source, axes = transposed_from(t)
    return (source, True) if axes == (*range(t.ndim - 2), t.ndim - 1, t.ndim - 2) else (t, False)


@public
def matmul(a: Operand, b: Operand) -> Any:
    """Return ``a @ b``, broadcasting over all but the last two axes. Either may be a vector."""
    a, b = floats("matmul", a, b)
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError(
            f"matmul: shapes {a.shape} and {b.shape} do not fit; the first needs as many columns "
            "as the second has rows"
        )
    if a.ndim > b.ndim == 2:
        b, trans_b = _untransposed(b)
        return _times(a, b, False, trans_b)
    stack = broadcast_shape("matmul", a.shape[:-2], b.shape[:-2])
    shape = (*stack, *a.shape[-2:-1], *b.shape[-1:] * (b.ndim > 1))
    a, b = a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None]
    (a, trans_a), (b, trans_b) = map(_untransposed, (_matrix(a) if b.ndim == 2 else a, b))
    if b.ndim > 2:
        a, b = (
            broadcast_to(t, stack + t.shape[-2:]).reshape(math.prod(stack), *t.shape[-2:])
            for t in (a, b)
        )
    return _times(a, b, trans_a, trans_b).reshape(shape)


@operation(takes_activation=True)
def _linear(x: Tensor, w: Tensor, bias: Tensor | None) -> Spec:
    if w.ndim != 2 or x.shape[-1:] != w.shape[1:]:
        raise ValueError(
            f"linear: x has shape {x.shape} and weight has {w.shape}, but they must be (*, in) and "
            "(out, in)"
        )
    check_bias("linear", bias, w.shape[0])
    return Spec((*x.shape[:-1], w.shape[0]), x.dtype)


def weight_grad(dy: Tensor, x: Tensor) -> Any:
    """Return the gradient of the weight in ``y = linear(x, weight)``."""
    return _times(_matrix(dy), _matrix(x), True, False)


@_linear.gradient
def _(dy: Tensor, y: Tensor, x: Tensor, w: Tensor, bias: Tensor | None) -> Any:
    dw, dbias = weight_grad(dy, x), bias_grad(dy, axis=dy.ndim - 1)
    return _times(_matrix(dy), w, False, False).reshape(x.shape), dw, dbias


@_linear.lowering
def _(backend: Any, out: Any, x: Any, w: Any, bias: Any, activation: str | None = None) -> Calls:
    yield bind(
        backend, "linear", out=_matrix(out), x=_matrix(x), w=w, bias=bias, activation=activation
    )


_linear.arithmetic(lambda y, x, w, bias, activation=None: y.size * w.shape[1])
_linear.packing(with_packed_matrix)
_linear.shifting(lambda steady, shift, x, w, bias: _linear(x, w, shifted(bias, shift, len(w))))


@public
def linear(x: Operand, weight: Operand, bias: Operand = None) -> Any:
    """Return ``x @ weight.T + bias``. ``weight`` is ``(out, in)``, and ``bias`` is ``(out,)``."""
    return _linear(*with_bias("linear", x, weight, bias))


def with_bias(op: str, x: Operand, weight: Operand, bias: Operand) -> list[Any]:
    """Return the three as float tensors, where the bias may be ``None``."""
    return [*floats(op, x, weight), None] if bias is None else floats(op, x, weight, bias)


def check_bias(op: str, bias: Tensor | None, channels: int) -> None:
    """Require one bias for each channel of the result."""
    if bias is not None and bias.shape != (channels,):
        raise ValueError(f"{op}: bias has shape {bias.shape}, but must have {(channels,)}")


@operation(in_place=1)
def bias_add(x: Tensor, bias: Tensor, axis: int) -> Tensor:
    return x


@operation()
def bias_grad(d: Tensor, axis: int) -> Spec:
    return Spec(d.shape[axis : axis + 1], d.dtype)


bias_add.gradient(lambda dy, y, x, bias, axis: [dy, bias_grad(dy, axis=axis)])


@bias_grad.gradient
def _(dy: Tensor, y: Tensor, d: Tensor, axis: int) -> Any:
    return [broadcast_to(dy.reshape(dy.shape + (1,) * (d.ndim - axis - 1)), d.shape)]


@bias_add.lowering
def _(backend: Any, out: Any, x: Any, bias: Any, axis: int) -> Calls:
    if out is not x:
        yield copier(backend, out, x)
    yield bind(backend, "bias_add", dst=out, bias=bias, axis=axis)


@bias_grad.lowering
def _(backend: Any, out: Any, d: Any, axis: int) -> Calls:
    yield bind(backend, "bias_grad", out=out, d=d, axis=axis)


@bias_add.channels_last
def _(x: Tensor, bias: Tensor, axis: int) -> Any:
    return from_last(bias_add(to_last(x), bias, axis=moved_axis(axis, x)))


bias_grad.channels_last(lambda d, axis: bias_grad(to_last(d), axis=moved_axis(axis, d)))
