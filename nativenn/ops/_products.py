"""Matrix products, the dense layer, and biases."""

import math
from typing import TypeVar

from nativenn._arguments import Shape, broadcast_shape
from nativenn._dispatch.kernel_call import KernelCall
from nativenn._graph.lower import Backend, BackendTensor, copy_call
from nativenn._graph.node import Calls, Gradients
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import current, operation
from nativenn.ops._base import Operand, floats, public
from nativenn.ops._elementwise import relu
from nativenn.ops._movement import broadcast_to, transposed_from
from nativenn.traits._epilogue import NO_CLIP, Clip, check_bias_shape
from nativenn.traits.linalg import linear_shape, product_shape

RELU: Clip = (0.0, math.inf)
"""The one clip that `linear_op` and a channels-first convolution can apply."""

_MATMULS = {
    (False, False): "matmul",
    (False, True): "matmul_nt",
    (True, False): "matmul_tn",
    (True, True): "matmul_tt",
}

_Rows = TypeVar("_Rows", Tensor, BackendTensor)


def _matrix(t: _Rows) -> _Rows:
    """Return ``(..., k)`` as one matrix of all its rows."""
    rows: _Rows = t.reshape((math.prod(t.shape[:-1]), t.shape[-1]))
    return rows


@operation()
def matmul_op(a: Tensor, b: Tensor, trans_a: bool, trans_b: bool) -> Spec:
    """Two equally long stacks of matrices, or any rows ``(..., k)`` and one matrix."""
    if a.ndim == b.ndim:
        return Spec(product_shape("matmul", a.shape, b.shape, trans_a, trans_b), a.dtype)
    return Spec(linear_shape("matmul", a.shape, b.shape if trans_b else b.shape[::-1]), a.dtype)


def _product(a: Tensor, b: Tensor, trans_a: bool = False, trans_b: bool = False) -> Tensor:
    return matmul_op(a, b, trans_a=trans_a, trans_b=trans_b)


@matmul_op.gradient
def _matmul_gradients(
    dy: Tensor, y: Tensor, a: Tensor, b: Tensor, trans_a: bool, trans_b: bool
) -> Gradients:
    shape = a.shape
    if a.ndim > b.ndim:
        a, dy = _matrix(a), _matrix(dy)
    da = _product(b, dy, trans_b, True) if trans_a else _product(dy, b, False, not trans_b)
    db = _product(dy, a, True, trans_a) if trans_b else _product(a, dy, not trans_a, False)
    return da.reshape(shape), db


@matmul_op.lowering
def _lower_matmul(
    backend: Backend,
    out: BackendTensor,
    a: BackendTensor,
    b: BackendTensor,
    trans_a: bool,
    trans_b: bool,
) -> Calls:
    if len(a.shape) > len(b.shape):
        a, out = _matrix(a), _matrix(out)
    name = _MATMULS[trans_a, trans_b]
    yield KernelCall("_gemm", out, a, b, trans_a, trans_b, 1.0, 0.0, operation=name)


@operation(in_place=1)
def matmul_add(total: Tensor, a: Tensor, b: Tensor, trans_a: bool, trans_b: bool) -> Tensor:
    """``total`` plus a product of as many elements. Only a pass makes these nodes."""
    return total


@matmul_add.lowering
def _lower_matmul_add(
    backend: Backend,
    out: BackendTensor,
    total: BackendTensor,
    a: BackendTensor,
    b: BackendTensor,
    trans_a: bool,
    trans_b: bool,
) -> Calls:
    if out is not total:
        yield copy_call(backend, out, total)
    if len(a.shape) > len(b.shape):
        a = _matrix(a)
    out = out.reshape(product_shape("matmul", a.shape, b.shape, trans_a, trans_b))
    yield KernelCall("_gemm", out, a, b, trans_a, trans_b, 1.0, 1.0)


def _untransposed(t: Tensor) -> tuple[Tensor, bool]:
    """Return what ``t`` is the transpose of, if anything, since a product reads that as well."""
    source, axes = transposed_from(t)
    return (source, True) if axes == (*range(t.ndim - 2), t.ndim - 1, t.ndim - 2) else (t, False)


def _as_stack(t: Tensor, stack: Shape) -> Tensor:
    return broadcast_to(t, stack + t.shape[-2:]).reshape(math.prod(stack), *t.shape[-2:])


@public
def matmul(a: Operand, b: Operand) -> Tensor:
    """Return ``a @ b``, broadcasting over all but the last two axes. Either may be a vector."""
    left, right = floats("matmul", a, b)
    if not (left.ndim and right.ndim) or left.shape[-1] != right.shape[-min(right.ndim, 2)]:
        raise ValueError(
            f"matmul: shapes {left.shape} and {right.shape} do not fit; the first needs as many "
            "columns as the second has rows"
        )
    if right in current().factored:
        base, first, second = current().factored[right]
        return left @ base + left @ first @ second
    if left.ndim > right.ndim == 2:
        right, trans_b = _untransposed(right)
        return _product(left, right, False, trans_b)
    stack = broadcast_shape("matmul", left.shape[:-2], right.shape[:-2])
    columns = right.shape[-1:] if right.ndim > 1 else ()
    shape = (*stack, *left.shape[-2:-1], *columns)
    if left.ndim == 1:
        left = left[None]
    if right.ndim == 1:
        right = right[:, None]
    left, trans_a = _untransposed(_matrix(left) if right.ndim == 2 else left)
    right, trans_b = _untransposed(right)
    if right.ndim > 2:
        left, right = _as_stack(left, stack), _as_stack(right, stack)
    return _product(left, right, trans_a, trans_b).reshape(shape)


@operation()
def linear_op(x: Tensor, w: Tensor, bias: Tensor | None, clip: Clip = NO_CLIP) -> Spec:
    shape = linear_shape("linear", x.shape, w.shape)
    check_bias("linear", bias, shape[-1])
    return Spec(shape, x.dtype)


def weight_grad(dy: Tensor, x: Tensor) -> Tensor:
    """Return the gradient of the weight in ``y = linear(x, weight)``."""
    return _product(_matrix(dy), _matrix(x), trans_a=True)


@linear_op.gradient
def _linear_gradients(
    dy: Tensor, y: Tensor, x: Tensor, w: Tensor, bias: Tensor | None
) -> Gradients:
    dw, dbias = weight_grad(dy, x), bias_grad(dy, axis=dy.ndim - 1)
    return _product(_matrix(dy), w).reshape(x.shape), dw, dbias


@linear_op.lowering
def _lower_linear(
    backend: Backend,
    out: BackendTensor,
    x: BackendTensor,
    w: BackendTensor,
    bias: BackendTensor | None,
    clip: Clip = NO_CLIP,
) -> Calls:
    yield KernelCall("_linear", _matrix(out), _matrix(x), w, bias, activation_of(clip))


@linear_op.decomposition
def _linear_in_steps(x: Tensor, w: Tensor, bias: Tensor | None, clip: Clip = NO_CLIP) -> Tensor:
    y = _product(_matrix(x), w, trans_b=True).reshape(*x.shape[:-1], w.shape[0])
    return with_epilogue(y, bias, y.ndim - 1, clip)


@public
def linear(x: Operand, weight: Operand, bias: Operand | None = None) -> Tensor:
    """Return ``x @ weight.T + bias``. ``weight`` is ``(out, in)``, and ``bias`` is ``(out,)``."""
    x, weight, bias = with_bias("linear", x, weight, bias)
    if weight in current().factored:
        base, left, right = current().factored[weight]
        return linear_op(x, base, bias) + linear_op(linear_op(x, right, None), left, None)
    return linear_op(x, weight, bias)


def plus_product(base: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Return ``base + left @ right``, which `linear` and `matmul` apply part by part.

    So they never form the sum or its gradient, and a quantized ``base`` keeps its kernels.
    """
    total = base + left @ right
    current().factored[total] = base, left, right
    return total


def activation_of(clip: Clip) -> str | None:
    """Return `RELU` or no clip as the ``activation`` that a fused hook takes."""
    return "relu" if clip == RELU else None


def with_epilogue(y: Tensor, bias: Tensor | None, axis: int, clip: Clip) -> Tensor:
    """Apply a fused operation's bias and activation as nodes of their own."""
    if bias is not None:
        y = bias_add(y, bias, axis=axis)
    return relu(y) if clip == RELU else y


def with_bias(
    op: str, x: Operand, weight: Operand, bias: Operand | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the three as float tensors, where the bias may be ``None``."""
    if bias is None:
        x, weight = floats(op, x, weight)
        return x, weight, None
    x, weight, bias = floats(op, x, weight, bias)
    return x, weight, bias


def check_bias(op: str, bias: Tensor | None, channels: int) -> None:
    """Require one bias for each channel of the result."""
    if bias is not None:
        check_bias_shape(op, bias.shape, channels)


@operation(in_place=1)
def bias_add(x: Tensor, bias: Tensor, axis: int) -> Tensor:
    return x


@bias_add.gradient
def _bias_add_gradients(dy: Tensor, y: Tensor, x: Tensor, bias: Tensor, axis: int) -> Gradients:
    return dy, bias_grad(dy, axis=axis)


@bias_add.lowering
def _lower_bias_add(
    backend: Backend, out: BackendTensor, x: BackendTensor, bias: BackendTensor, axis: int
) -> Calls:
    if out is not x:
        yield copy_call(backend, out, x)
    yield KernelCall("_bias_add", out, bias, axis)


@operation(hook="_bias_grad")
def bias_grad(d: Tensor, axis: int) -> Spec:
    return Spec((d.shape[axis],), d.dtype)


@bias_grad.gradient
def _bias_grad_gradients(dy: Tensor, y: Tensor, d: Tensor, axis: int) -> Gradients:
    return [broadcast_to(dy.reshape(dy.shape + (1,) * (d.ndim - axis - 1)), d.shape)]
