"""Matrix products, biases, and the dense layer that fuses them."""

import math
from abc import abstractmethod
from functools import partial

from nativenn._arguments import Shape, axis_of, flag, real
from nativenn.traits._call import CheckedCall, Tensor
from nativenn.traits._epilogue import apply_epilogue, check_epilogue
from nativenn.traits._kernel import kernel
from nativenn.traits.activation import ReLU
from nativenn.traits.backend import Backend, T, Unsupported


def _count_product(a: Tensor, b: Tensor, trans_b: bool = False, **_: object) -> int:
    return math.prod(a.shape) * b.shape[-2 if trans_b else -1]


def _count_linear(x: Tensor, w: Tensor, **_: object) -> int:
    return math.prod(x.shape) * w.shape[0]


class Gemm(Backend[T]):
    """Products of two matrices, or of two equally long stacks of matrices."""

    @kernel(hook="_gemm", multiply_adds=_count_product)
    def matmul(self, a: T, b: T, *, out: T | None = None) -> T:
        """Return ``a @ b``."""
        return _product(self, "matmul", out, a, b, False, False)

    @kernel(hook="_gemm", multiply_adds=partial(_count_product, trans_b=True))
    def matmul_nt(self, a: T, b: T, *, out: T | None = None) -> T:
        """Return ``a @ b.T``."""
        return _product(self, "matmul_nt", out, a, b, False, True)

    @kernel(hook="_gemm", multiply_adds=_count_product)
    def matmul_tn(self, a: T, b: T, *, out: T | None = None) -> T:
        """Return ``a.T @ b``."""
        return _product(self, "matmul_tn", out, a, b, True, False)

    @kernel(hook="_gemm", multiply_adds=partial(_count_product, trans_b=True))
    def matmul_tt(self, a: T, b: T, *, out: T | None = None) -> T:
        """Return ``a.T @ b.T``."""
        return _product(self, "matmul_tt", out, a, b, True, True)

    @kernel(multiply_adds=_count_product)
    def gemm(
        self,
        a: T,
        b: T,
        *,
        trans_a: bool = False,
        trans_b: bool = False,
        alpha: float = 1.0,
        beta: float = 0.0,
        out: T | None = None,
    ) -> T:
        """Return ``alpha * (a @ b) + beta * out``, with either factor transposed on request.

        ``out`` is read only if ``beta`` is not 0, and must then be given.
        """
        op = "gemm"
        trans_a, trans_b = flag(op, "trans_a", trans_a), flag(op, "trans_b", trans_b)
        alpha, beta = real(op, "alpha", alpha), real(op, "beta", beta)
        if beta != 0 and out is None:
            raise ValueError(f"gemm: beta is {beta}, so it needs an out to add to")
        return _product(self, op, out, a, b, trans_a, trans_b, alpha, beta)

    @abstractmethod
    def _gemm(
        self, out: T, a: T, b: T, trans_a: bool, trans_b: bool, alpha: float, beta: float
    ) -> None:
        """All three tensors have two axes, or all have three."""


class Bias(Backend[T]):
    """A vector added along one axis. Its hooks count ``axis`` from 0."""

    @kernel()
    def bias_add(self, dst: T, bias: T, *, axis: int = -1) -> None:
        """Add ``bias[i]`` to every element of ``dst`` whose index along ``axis`` is ``i``."""
        call = CheckedCall(self, "bias_add", dst=dst, bias=bias)
        axis = axis_of(call.op, axis, dst.shape)
        call.shaped("bias", bias, (dst.shape[axis],), "to match that axis of dst")
        call.writable("dst", dst)
        self._bias_add(dst, call.input(bias), axis)

    @kernel(optional=True)
    def bias_grad(self, d: T, *, axis: int = -1, out: T | None = None) -> T:
        """Return the sum of ``d`` over every axis but ``axis``, the batch included."""
        call = CheckedCall(self, "bias_grad", d=d)
        axis = axis_of(call.op, axis, d.shape)
        out = call.output(out, (d.shape[axis],))
        self._bias_grad(out, call.input(d), axis)
        return out

    @abstractmethod
    def _bias_add(self, dst: T, bias: T, axis: int) -> None: ...

    def _bias_grad(self, out: T, d: T, axis: int) -> None:
        raise Unsupported(f"{self.name} has no bias_grad")


class Linear(Gemm[T], Bias[T], ReLU[T]):
    """A dense layer in one call."""

    @kernel(multiply_adds=_count_linear)
    def linear(
        self,
        x: T,
        w: T,
        *,
        bias: T | None = None,
        activation: str | None = None,
        out: T | None = None,
    ) -> T:
        """Return ``x @ w.T + bias``, after ReLU if ``activation`` is ``"relu"``.

        ``x`` is ``(*, in)``, ``w`` is ``(out, in)`` and ``bias`` is ``(out,)``.
        """
        call = CheckedCall(self, "linear", x=x, w=w)
        shape = linear_shape(call.op, x.shape, w.shape)
        check_epilogue(call, bias, activation, w.shape[0])
        out = call.output(out, shape)
        rows = math.prod(x.shape[:-1])
        self._linear(
            out.reshape((rows, w.shape[0])),
            call.input(x).reshape((rows, w.shape[1])),
            call.input(w),
            call.optional_input(bias),
            activation,
        )
        return out

    def _linear(self, out: T, x: T, w: T, bias: T | None, activation: str | None) -> None:
        """``out`` and ``x`` are matrices. The default body calls the simpler hooks."""
        self._gemm(out, x, w, False, True, 1.0, 0.0)
        apply_epilogue(self, out, bias, activation)


def _product(
    backend: Gemm[T],
    op: str,
    out: T | None,
    a: T,
    b: T,
    trans_a: bool,
    trans_b: bool,
    alpha: float = 1.0,
    beta: float = 0.0,
) -> T:
    call = CheckedCall(backend, op, a=a, b=b)
    out = call.output(out, product_shape(op, a.shape, b.shape, trans_a, trans_b))
    backend._gemm(out, call.input(a), call.input(b), trans_a, trans_b, alpha, beta)
    return out


def product_shape(op: str, a: Shape, b: Shape, trans_a: bool, trans_b: bool) -> Shape:
    """Return the shape of a product of two matrices, or of two stacks of them."""
    if len(a) not in (2, 3) or len(b) != len(a) or a[:-2] != b[:-2]:
        raise ValueError(
            f"{op}: a has shape {a} and b has {b}, but they must be two matrices, "
            "or two equally long stacks of them"
        )
    m, k = (a[-1], a[-2]) if trans_a else a[-2:]
    depth, n = (b[-1], b[-2]) if trans_b else b[-2:]
    if k != depth:
        left = f"{a}, transposed," if trans_a else a
        right = f"{b}, transposed," if trans_b else b
        raise ValueError(
            f"{op}: a of shape {left} has {k} columns, but b of shape {right} has {depth} rows; "
            "they must be equal"
        )
    return (*a[:-2], m, n)


def linear_shape(op: str, x: Shape, w: Shape) -> Shape:
    """Return the shape of a dense layer's result."""
    if len(w) != 2 or x[-1:] != w[1:]:
        raise ValueError(
            f"{op}: x has shape {x} and w has {w}, but they must be (*, in) and (out, in)"
        )
    return (*x[:-1], w[0])
