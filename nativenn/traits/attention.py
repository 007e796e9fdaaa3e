"""Scaled dot-product attention."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from nativenn._arguments import Shape, broadcasts_to, flag, probability, real, seed_of
from nativenn._lengths import larger, present
from nativenn.traits._call import CheckedCall, Tensor
from nativenn.traits._kernel import Arguments, kernel
from nativenn.traits.backend import Backend, T, Unsupported


class Heads(NamedTuple):
    """The sizes and settings of one call of attention, as its hooks get them."""

    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    width: int
    value_width: int
    causal: bool
    scale: float
    dropout: float
    interleaved: bool


def _count_products(
    with_keys: int,
    with_values: int,
    *,
    q: Tensor,
    v: Tensor,
    causal: bool,
    interleaved: bool,
    **_: object,
) -> int:
    """Count the multiply-adds of so many products, over the scores that ``causal`` leaves."""
    batch, heads, queries, width = _in_order(q.shape, interleaved)
    keys, value_width = _in_order(v.shape, interleaved)[2:]
    scores = queries * keys
    if causal:
        seeing = min(queries, keys)
        scores = seeing * keys - seeing * (seeing - 1) // 2
    return batch * heads * scores * (with_keys * width + with_values * value_width)


def _settings(heads: Heads, **_: object) -> Arguments:
    return heads._asdict()


class Attention(Backend[T]):
    """``softmax(scale * q @ k.T + mask) @ v`` for each sample and head.

    ``q`` is ``(N, H, L, D)``, ``k`` is ``(N, G, S, D)`` and ``v`` is ``(N, G, S, E)``. ``G``
    divides ``H``, and query head ``h`` uses head ``h // (H / G)`` of those two. ``scale`` defaults
    to ``1 / sqrt(D)``. With ``interleaved``, these three, the result and their gradients have axes
    1 and 2 swapped, which is how a linear layer gives and takes them.

    ``mask`` has four axes, and broadcasts to the scores ``(N, H, L, S)``. Where it is ``-inf``, the
    key is hidden. ``causal`` also hides key ``j`` from query ``i`` if ``j > i + S - L``. A query
    that sees no key gives zeros. A query and a key that is hidden from it never affect each other's
    results or gradients, even if they hold NaN or an infinity.

    ``dropout`` and ``seed`` drop weights as `Dropout` would in a tensor of the scores' shape.
    """

    @kernel(multiply_adds=partial(_count_products, 1, 1), from_hook=_settings)
    def attention(
        self,
        q: T,
        k: T,
        v: T,
        *,
        mask: T | None = None,
        causal: bool = False,
        scale: float | None = None,
        dropout: float = 0.0,
        seed: int = 0,
        interleaved: bool = False,
        out: tuple[T, T] | None = None,
    ) -> tuple[T, T]:
        """Return the result ``(N, H, L, E)``, and ``(N, H, L, 2)`` statistics for the gradient.

        Those are each query's largest score ``m``, and ``sum(exp(score - m))``. For a query that
        sees no key, both are 0. If a score is NaN, so is the sum, and ``m`` may be anything.
        """
        call = CheckedCall(self, "attention", q=q, k=k, v=v)
        heads = _checked(call, q, k, v, mask, causal, scale, dropout, interleaved)
        seed = seed_of(call.op, seed)
        y, stats = call.outputs(out, *result_shapes(heads))
        mask = call.optional_input(mask)
        self._attention(y, stats, call.input(q), call.input(k), call.input(v), mask, heads, seed)
        return y, stats

    @kernel(optional=True, multiply_adds=partial(_count_products, 3, 2), from_hook=_settings)
    def attention_backward(
        self,
        dy: T,
        q: T,
        k: T,
        v: T,
        y: T,
        stats: T,
        *,
        mask: T | None = None,
        causal: bool = False,
        scale: float | None = None,
        dropout: float = 0.0,
        seed: int = 0,
        interleaved: bool = False,
        out: tuple[T, T, T] | None = None,
    ) -> tuple[T, T, T]:
        """Return ``(dq, dk, dv)``, given both results of `attention` for these arguments.

        With the weights ``p = exp(score - m) / sum`` and ``drop`` for dropout, ``dv`` is
        ``drop(p).T @ dy``, and the scores' gradient is ``p * (drop(dy @ v.T) - sum(dy * y, -1))``.
        """
        inputs = {"dy": dy, "q": q, "k": k, "v": v, "y": y, "stats": stats}
        call = CheckedCall(self, "attention_backward", **inputs)
        heads = _checked(call, q, k, v, mask, causal, scale, dropout, interleaved)
        seed = seed_of(call.op, seed)
        for name, shape in zip(("y", "stats"), result_shapes(heads), strict=True):
            call.shaped(name, inputs[name], shape, "as attention returns it")
        call.alike(y=y, dy=dy)
        dq, dk, dv = call.outputs(out, q.shape, k.shape, v.shape)
        dy, q, k, v, y, stats = map(call.input, inputs.values())
        mask = call.optional_input(mask)
        self._attention_backward(dq, dk, dv, dy, q, k, v, y, stats, mask, heads, seed)
        return dq, dk, dv

    @kernel(optional=True, multiply_adds=partial(_count_products, 1, 1), from_hook=_settings)
    def ragged_attention(
        self,
        q: T,
        k: T,
        v: T,
        key_lengths: T,
        *,
        mask: T | None = None,
        causal: bool = False,
        scale: float | None = None,
        interleaved: bool = False,
        out: tuple[T, T] | None = None,
    ) -> tuple[T, T]:
        """As `attention`, as if the keys, values and mask of sample ``n`` ended at its length.

        ``key_lengths`` is ``(N,)``. No key or value past a length is read, and with ``causal`` the
        last query sees every key before it.
        """
        call = CheckedCall(self, "ragged_attention", q=q, k=k, v=v)
        heads = _checked(call, q, k, v, mask, causal, scale, 0.0, interleaved)
        y, stats = call.outputs(out, *result_shapes(heads))
        lengths = call.positions(
            "key_lengths", key_lengths, (heads.batch,), heads.keys + 1, "the keys"
        )
        q, k, v = map(call.input, (q, k, v))
        self._ragged_attention(y, stats, q, k, v, call.optional_input(mask), lengths, heads)
        return y, stats

    @abstractmethod
    def _attention(
        self, y: T, stats: T, q: T, k: T, v: T, mask: T | None, heads: Heads, seed: int
    ) -> None: ...

    def _ragged_attention(
        self, y: T, stats: T, q: T, k: T, v: T, mask: T | None, key_lengths: T, heads: Heads
    ) -> None:
        """Without it, a model calls `_attention` with a mask."""
        raise Unsupported(f"{self.name} has no ragged_attention")

    def _attention_backward(
        self,
        dq: T,
        dk: T,
        dv: T,
        dy: T,
        q: T,
        k: T,
        v: T,
        y: T,
        stats: T,
        mask: T | None,
        heads: Heads,
        seed: int,
    ) -> None:
        raise Unsupported(f"{self.name} has no attention_backward")


def resolve_heads(
    op: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    dropout: float,
    swapped: bool,
) -> Heads:
    """Check the settings, and the shapes of tensors of any kind. ``swapped`` is ``interleaved``."""
    swapped = flag(op, "interleaved", swapped)
    layout = "(N, length, heads, width)" if swapped else "(N, heads, length, width)"

    def misfit(rule: str) -> ValueError:
        shapes = f"{q.shape}, {k.shape} and {v.shape}"
        return ValueError(f"{op}: q, k and v have shapes {shapes}, but {rule}")

    if any(len(t.shape) != 4 for t in (q, k, v)):
        raise misfit(f"each must be {layout}")
    batch, heads, queries, width = _in_order(q.shape, swapped)
    key_heads, keys = _in_order(k.shape, swapped)[1:3]
    if k.shape[:3] != v.shape[:3] or (k.shape[0], k.shape[3]) != (batch, width):
        raise misfit(
            f"as {layout}, k needs the batch and width of q, and v may differ from k only in its "
            "width"
        )
    left_over = heads % key_heads if key_heads else heads
    if left_over:
        raise misfit(f"the {key_heads} heads of k must divide the {heads} of q")
    scores = (batch, heads, queries, keys)
    if mask is not None and not (
        len(mask.shape) == 4 and all(map(broadcasts_to, mask.shape, scores))
    ):
        raise ValueError(
            f"{op}: mask has shape {mask.shape}, but needs four axes that broadcast to {scores}"
        )
    scale = 1 / larger(width, 1) ** 0.5 if scale is None else real(op, "scale", scale)
    if not math.isfinite(present(scale)):
        raise ValueError(f"{op}: scale is {scale}, but must be finite")
    dropout = probability(op, "dropout", dropout)
    sizes = batch, heads, key_heads, queries, keys, width, v.shape[3]
    return Heads(*sizes, flag(op, "causal", causal), scale, dropout, swapped)


def result_shapes(heads: Heads) -> tuple[Shape, Shape]:
    """Return the shapes of the result and of its statistics."""
    rows = (heads.batch, heads.heads, heads.queries)
    return _in_order((*rows, heads.value_width), heads.interleaved), (*rows, 2)


def each_sample(
    y: Any, stats: Any, q: Any, k: Any, v: Any, mask: Any, key_lengths: Any, heads: Heads
) -> Iterator[tuple[Any, Any, Any, Any, Any, Any, Heads]]:
    """Yield the arguments of plain attention for each sample of ragged attention, as views."""
    for n, length in enumerate(key_lengths.tolist()):
        sample, keys = slice(n, n + 1), slice(length)
        used = (sample, keys) if heads.interleaved else (sample, slice(None), keys)
        shifts = mask
        if mask is not None:
            shifts = mask[sample if mask.shape[0] > 1 else slice(None), :, :, keys]
        sizes = heads._replace(batch=1, keys=length)
        yield y[sample], stats[sample], q[sample], k[used], v[used], shifts, sizes


def _in_order(shape: Shape, swapped: bool) -> Shape:
    return (shape[0], shape[2], shape[1], shape[3]) if swapped else shape


def _checked(call: CheckedCall, q: T, k: T, v: T, mask: T | None, *settings: Any) -> Heads:
    if mask is not None:
        call.floating("mask", mask)
    return resolve_heads(call.op, q, k, v, mask, *settings)
