"""Attention that keeps a matrix for each head in place of the keys and the values."""

from collections.abc import Iterator
from typing import Any, Literal

from nativenn import ops
from nativenn.onnx._operators.attention import split_heads
from nativenn.onnx._operators.table import Value, operator

_TIME_FIRST = (2, 0, 1, 3)


@operator(results=3)
def LinearAttention(
    q: Value,
    k: Value,
    v: Value,
    state: Value = None,
    decay: Value = None,
    rate: Value = None,
    *,
    chunk_size: int = 64,
    kv_num_heads: int,
    q_num_heads: int,
    scale: float = 0.0,
    update_rule: Literal["linear", "gated", "delta", "gated_delta"] = "gated_delta",
    v_num_heads: int = 0,
) -> Iterator[Any]:
    if ("gated" in update_rule, "delta" in update_rule) != (decay is not None, rate is not None):
        raise ValueError(f"its decay and its beta do not fit the rule {update_rule!r}")
    (batch, steps, _), heads = q.shape, v_num_heads or kv_num_heads

    def by_step(x: Value, own_heads: int) -> Any:
        """Return ``(steps, N, heads, 1, width)``, with a head for each of the state's."""
        x = split_heads(x, own_heads).transpose(_TIME_FIRST)[:, :, :, None]
        return ops.tile(x, (heads // own_heads, 1)).reshape(steps, batch, heads, 1, x.shape[-1])

    k, v = by_step(k, kv_num_heads), by_step(v, heads)
    # Where there are more heads of queries, each of the state's serves a run of them.
    q, width = by_step(q, min(q_num_heads, heads)), k.shape[-1]
    q = q.reshape(steps, batch, heads, q.shape[-1] // width, width)
    kept = None if decay is None else ops.exp(by_step(decay, heads)).mT
    rate = None if rate is None else rate.transpose(1, 0, 2)[..., None, None]
    if state is None:
        state = ops.zeros((batch, heads, width, v.shape[-1]), q.dtype)

    def step(state: Value, inputs: tuple[Value, ...]) -> Any:
        q, k, v, kept, rate = inputs
        state = state if kept is None else kept * state
        state = state + k.mT * (v if rate is None else rate * (v - k @ state))
        return state, (q @ state, state)

    state, (y, states) = ops.scan(step, state, (q, k, v, kept, rate))
    y = ops.swapaxes(y, 0, 1).reshape(batch, steps, heads * y.shape[3] * y.shape[4])
    yield from (y * (scale or width**-0.5), state)
    yield ops.swapaxes(states, 0, 1)
