"""Rotary position embeddings."""

from nativenn._arguments import flag
from nativenn._graph.tensor import Tensor
from nativenn.ops._base import Operand, floats, public
from nativenn.ops._indexing import flip
from nativenn.ops._movement import concat, stack


@public
def rotary_embedding(
    x: Operand, cos: Operand, sin: Operand, *, interleaved: bool = False
) -> Tensor:
    """Turn pairs of ``x``'s last axis by the angles that ``cos`` and ``sin`` have along theirs.

    For ``n`` angles, element ``i`` pairs with ``i + n``, or if ``interleaved`` with its neighbour.
    Elements from ``2 * n`` on stay as they are. The other axes of the angles broadcast to ``x``.
    """
    op = "rotary_embedding"
    x, cos, sin = floats(op, x, cos, sin)
    if not (x.ndim and cos.ndim) or cos.shape != sin.shape or 2 * cos.shape[-1] > x.shape[-1]:
        raise ValueError(
            f"{op}: cos and sin have shapes {cos.shape} and {sin.shape}, but need one angle for "
            f"each pair in the last axis of shape {x.shape}, or fewer"
        )
    count = cos.shape[-1]
    rest = [x[..., 2 * count :]] if 2 * count < x.shape[-1] else []
    if flag(op, "interleaved", interleaved):
        a, b = x[..., : 2 * count : 2], x[..., 1 : 2 * count : 2]
        pairs = stack([a * cos - b * sin, b * cos + a * sin], -1)
        return concat([pairs.reshape(*pairs.shape[:-2], 2 * count), *rest], -1)
    # Calls that share their angles share these two tables, as common subexpressions.
    cos, sin = concat([cos, cos], -1), concat([-sin, sin], -1)
    if not rest:
        return rotate_halves(x, cos, sin)
    return concat([rotate_halves(x[..., : 2 * count], cos, sin), *rest], -1)


def rotate_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn the pairs of elements that lie half of the last axis apart, in one copy and one chain.

    The tables have an angle for each element. That of a pair's first element is negated.
    """
    halves = x.reshape(*x.shape[:-1], 2, x.shape[-1] // 2)
    return x * cos + flip(halves, -2).reshape(x.shape) * sin
