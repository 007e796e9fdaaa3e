"""Products of floats with a file's quantised matrix, which stays in 4 or 8 bits between calls."""

from typing import NamedTuple

import numpy as np

from nativenn._dispatch.kernel_call import KernelCall
from nativenn._graph.lower import Backend, BackendTensor
from nativenn._graph.node import Calls
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import current, operation
from nativenn.ops._integer_products import kept
from nativenn.ops._levels import Array, unpacked
from nativenn.ops._padding import pad
from nativenn.ops._products import _matrix, matmul
from nativenn.ops._quantized import int4_values, quantized_linear
from nativenn.traits._epilogue import NO_CLIP
from nativenn.traits._formats import BLOCK, blocks_of, pack_weight


class BlockWeight(NamedTuple):
    """A matrix as `dequantize_op` reads it. ``block`` is a multiple of the formats' own."""

    levels: Array
    scale: Array
    zero: Array
    filters_last: bool
    block: int
    bits: int
    terms: int


class _Packed(NamedTuple):
    format: str
    filters: int
    w: Array
    scales: Array
    shifts: Array | None
    """What each block of each filter lacks, since the formats have no zero points."""


def _packed(
    levels: Array, scale: Array, zero: Array, filters_last: bool, block: int, bits: int, terms: int
) -> _Packed:
    levels = unpacked(levels, bits, terms) if bits else levels
    if filters_last:
        levels, scale, zero = levels.T, scale.T, zero.T
    format, middle = _format_of(int(levels.min()), int(levels.max()), int(zero.flat[0]))
    values = (levels.astype(np.int16) - middle).astype(np.int8, order="C")
    if format == "int4":
        values = int4_values(values)
    scale = np.broadcast_to(scale, (len(levels), -(-terms // block)))
    each = scale.take(np.arange(blocks_of(terms)) * BLOCK // block, 1).astype(np.float32)
    w, scales = pack_weight(values, each, format)
    assert scales is not None
    shifts = scale * (middle - zero.astype(scale.dtype)) if np.any(zero != middle) else None
    return _Packed(format, len(levels), w, scales.astype(scale.dtype, copy=False), shifts)


def _format_of(low: int, high: int, zero: int) -> tuple[str, int]:
    """Return the least format that holds these levels, and the one nearest ``zero`` to be its 0."""
    format, half = ("int4", 8) if high - low < 16 else ("int8", 128)
    return format, min(max(zero, high - half + 1), low + half)


@operation(several=True)
def widened_linear(
    x: Tensor, w: Tensor, scales: Tensor, every_filter: Tensor, format: str
) -> list[Spec]:
    """The product in floats, and the scratch memory that holds the weight for it."""
    (filters,) = every_filter.shape
    return [Spec((*x.shape[:-1], filters), x.dtype), Spec((filters, x.shape[-1]), x.dtype)]


@widened_linear.lowering
def _lower_widened_linear(
    backend: Backend,
    out: tuple[BackendTensor, BackendTensor],
    x: BackendTensor,
    *weight: BackendTensor,
    format: str,
) -> Calls:
    y, wide = out
    yield KernelCall("_quantized_take", wide, *weight, format)
    yield KernelCall("_gemm", y, x, wide, False, True, 1.0, 0.0, operation="matmul_nt")


def block_product(x: Tensor, weight: BlockWeight, bias: Tensor | None, *, coarse: bool) -> Tensor:
    """Return ``x`` times the matrix, plus the bias. ``coarse`` lets ``x`` be rounded to int8."""
    packed, constant = kept(_packed, *weight), current().constant
    rows, w, scales = _matrix(x), constant(packed.w), constant(packed.scales)
    if coarse:
        layout = {"format": packed.format, "filters": packed.filters}
        y = quantized_linear(None, rows, w, scales, None, **layout, by_row=False, clip=NO_CLIP)
    else:
        every_filter = constant(np.arange(packed.filters))
        y, _ = widened_linear(rows, w, scales, every_filter, format=packed.format)
    if bias is not None:
        y = y + bias
    if packed.shifts is not None:
        y = y + matmul(_block_sums(rows, weight.block), constant(packed.shifts).T)
    return y.reshape(*x.shape[:-1], packed.filters)


def _block_sums(rows: Tensor, block: int) -> Tensor:
    count, terms = rows.shape
    if terms % block:
        rows = pad(rows, [(0, 0), (0, -terms % block)])
    return rows.reshape(count, rows.shape[1] // block, block).sum(-1)
