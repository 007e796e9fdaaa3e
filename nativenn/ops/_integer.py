"""The kernels of `IntegerProduct` as nodes. Only quantised ONNX files make them.

On a backend without that trait NumPy computes them, and gives the same bits.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from nativenn._arguments import Shape, numpy_type
from nativenn._dispatch.binding import bind
from nativenn._dispatch.kernel_call import KernelCall
from nativenn._dispatch.owners import owner
from nativenn._dispatch.registry import get_backend
from nativenn._graph.lower import Backend, BackendTensor
from nativenn._graph.node import Calls, Node, Operation
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import current, operation
from nativenn.traits import Window
from nativenn.traits._epilogue import NO_CLIP, Clip
from nativenn.traits.integer import Quantizer, integer_linear_shape

BYTES = (np.dtype(np.uint8), np.dtype(np.int8))
UNSCALED: Quantizer = (1.0, 0)

_CallMaker = Callable[..., KernelCall]


def _call_of(op: Operation) -> Callable[[_CallMaker], _CallMaker]:
    """Lower an operation to the one call that ``make(out, *inputs, **options)`` returns."""

    def enter(make: _CallMaker) -> _CallMaker:
        def lower(
            backend: Backend, out: BackendTensor, *inputs: BackendTensor | None, **options: object
        ) -> Calls:
            call = make(out, *inputs, **options)
            if owner(backend, call.hook) is None:
                yield partial(_run_in_numpy, backend, partial(make, **options), out, *inputs)
            else:
                yield call

        op.lowering(lower)
        return make

    return enter


def _run_in_numpy(
    backend: Backend, make: _CallMaker, out: BackendTensor, *inputs: BackendTensor | None
) -> None:
    result = np.empty(out.shape, numpy_type(out.dtype))
    arrays = [None if t is None else backend._to_numpy(t) for t in inputs]
    bind(get_backend("numpy"), make(result, *arrays))()
    backend._load(out, result)


@operation()
def requantize(*terms: Tensor, dtype: np.dtype[Any], **rest: object) -> Spec:
    """One term, or the sum of two. ``quantizers`` has one for each, and last the result's."""
    return Spec(terms[0].shape, dtype)


@_call_of(requantize)
def _requantize_call(
    out: BackendTensor,
    *terms: BackendTensor,
    dtype: np.dtype[Any],
    quantizers: tuple[Quantizer, ...],
    clip: Clip,
) -> KernelCall:
    other, its_quantizer = (terms[1], quantizers[1]) if len(terms) > 1 else (None, UNSCALED)
    first, last = quantizers[0], quantizers[-1]
    return KernelCall("_requantize", out, terms[0], other, first, its_quantizer, last, clip)


def to_bytes(x: Tensor, quantizer: Quantizer, dtype: np.dtype[Any]) -> Tensor:
    """Quantise floats."""
    return requantize(x, dtype=dtype, quantizers=(UNSCALED, quantizer), clip=NO_CLIP)


def from_bytes(x: Tensor, quantizer: Quantizer, dtype: np.dtype[Any]) -> Tensor:
    """Return the floats that bytes stand for."""
    return requantize(x, dtype=dtype, quantizers=(quantizer, UNSCALED), clip=NO_CLIP)


def conversion(node: Node) -> tuple[Tensor, Quantizer] | None:
    """Return the operand and the quantizer of a node, if it is `to_bytes` or `from_bytes`."""
    if node.op is not requantize or len(node.inputs) > 1 or node.options["clip"] != NO_CLIP:
        return None
    (x,), (y,), (before, after) = node.inputs, node.outputs, node.options["quantizers"]
    if (x.dtype in BYTES) == (y.dtype in BYTES):
        return None
    return x, after if y.dtype in BYTES else before


def converted_from(t: Tensor) -> tuple[Tensor, Quantizer] | None:
    """As `conversion`, for the node that made ``t``."""
    return conversion(current().producers[t])


@operation()
def dynamic_quantizer(x: Tensor) -> Spec:
    return Spec((2,), x.dtype)


dynamic_quantizer.gradient(lambda dy, y, x: [None])


@_call_of(dynamic_quantizer)
def _dynamic_quantizer_call(out: BackendTensor, x: BackendTensor) -> KernelCall:
    return KernelCall("_dynamic_quantizer", out, x)


# The products' inputs are a residual, x, its quantizer, w, offsets, scales and a bias. Their
# options include ``clip``, ``out_zero`` and ``dtype``. Floats in x become uint8.


@operation(in_place=1)
def integer_linear(
    residual: Tensor | None,
    x: Tensor,
    quantizer: Tensor,
    w: Tensor,
    offsets: Tensor,
    *others: Tensor | None,
    dtype: np.dtype[Any],
    **rest: object,
) -> Spec:
    return Spec(integer_linear_shape("integer_linear", x.shape, w.shape, offsets.shape), dtype)


@_call_of(integer_linear)
def _linear_call(
    out: BackendTensor,
    residual: BackendTensor | None,
    *inputs: BackendTensor | None,
    clip: Clip,
    out_zero: int,
    dtype: np.dtype[Any],
) -> KernelCall:
    return KernelCall("_integer_linear", out, *inputs, residual, False, clip, out_zero)


@operation(in_place=1)
def integer_conv(*inputs: Tensor | None, size: Shape, dtype: np.dtype[Any], **rest: object) -> Spec:
    """Over images with channels last. ``size`` is the shape of one sample's result."""
    assert inputs[1] is not None
    return Spec((inputs[1].shape[0], *size), dtype)


@_call_of(integer_conv)
def _conv_call(
    out: BackendTensor,
    residual: BackendTensor | None,
    *inputs: BackendTensor | None,
    clip: Clip,
    out_zero: int,
    window: Window,
    groups: int,
    **rest: object,
) -> KernelCall:
    settings = False, clip, out_zero, window, groups
    return KernelCall("_integer_conv2d", out, *inputs, residual, *settings)


def is_usable_scale(scale: float) -> bool:
    """Say whether multiplying a byte by a scale and dividing again gives that byte back."""
    return math.isfinite(scale) and 2.0**-60 <= scale <= 2.0**60
