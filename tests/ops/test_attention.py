import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nativenn
from nativenn.backends.native import NativeBackend
from tests.bounds import assert_exact, assert_rounded
from tests.ops.helpers import INF, assert_all_exact, assert_all_rounded, differentiate, generators


def level(dtype, values, queries, heads=1):
    """Return ``q``, ``k`` and ``v`` with equal scores, given a list of values for each head."""
    v = np.array(values, dtype)[None, :, :, None]
    return np.zeros((1, heads, queries, 1), dtype), np.zeros_like(v), v


def test_query_that_sees_no_key_gives_zeros(backend, dtype):
    inputs, mask = level(dtype, [[2, 6]], 2), np.array([[[[0, 0], [-INF, -INF]]]], dtype)
    y, stats = backend.attention(*inputs, mask=mask)
    assert_all_exact([y.ravel(), stats[0, 0]], [[4, 0], [[0, 2], [0, 0]]])
    gradients = backend.attention_backward(np.ones_like(y), *inputs, y, stats, mask=mask)
    assert_all_exact([t.ravel() for t in gradients], [[0, 0], [0, 0], [0.5, 0.5]])


@pytest.mark.parametrize(("queries", "expected"), [(2, [4.5, 7]), (4, [0, 3, 4.5, 7])])
def test_causal_mask_is_aligned_at_the_end(backend, dtype, queries, expected):
    y, _ = backend.attention(*level(dtype, [[3, 6, 12]], queries), causal=True)
    assert_rounded(y.ravel(), expected)


def test_neighbouring_heads_share_their_keys(backend, dtype):
    y, _ = backend.attention(*level(dtype, [[5], [9]], 1, heads=4))
    assert_exact(y.ravel(), [5, 5, 9, 9])


@pytest.mark.parametrize("filler", [-1e9, -1e30])
def test_both_passes_have_the_same_weights_under_a_huge_mask(backend, dtype, filler, rng):
    """Each query's weights add up to 1, however few digits its scores have left."""
    q, k, v = rng.normal(size=(3, 1, 1, 5, 4)).astype(dtype)
    mask = np.full((1, 1, 1, 5), filler, dtype)
    y, stats = backend.attention(q, k, v, mask=mask)
    _, _, dv = backend.attention_backward(np.ones_like(y), q, k, v, y, stats, mask=mask)
    assert_rounded(dv[0, 0].sum(0), [5] * 4)


@given(
    rng=generators,
    group=st.integers(1, 2),
    causal=st.booleans(),
    interleaved=st.booleans(),
    dropout=st.sampled_from([0.0, 0.4]),
    scale=st.sampled_from([None, -0.7]),
    spans=st.none() | st.tuples(*[st.booleans()] * 4),
)
def test_both_passes_match_pytorch(
    backend, torch, rng, group, causal, interleaved, dropout, scale, spans
):
    queries, keys, width, value_width = rng.integers(1, 7, 4)
    scores = (2, 2 * group, queries, keys)
    q, g = (rng.normal(size=(*scores[:3], n)) for n in (width, value_width))
    k, v = (rng.normal(size=(2, 2, keys, n)) for n in (width, value_width))
    mask = spans and rng.normal(size=np.where(spans, scores, 1))
    shifts = np.zeros(scores)
    if spans:
        mask[mask < -0.5] = -INF
        shifts += mask
    if causal:
        shifts += np.where(np.tri(queries, keys, keys - queries), 0, -INF)
    kept = torch.tensor(backend.dropout(np.ones(scores), dropout, 3))

    def oracle(q, k, v):
        # Values of the identity give the weights, which dropout then scales as nativenn's does.
        eye = torch.eye(keys, dtype=torch.float64).expand(2, 2, keys, keys)
        attend = torch.nn.functional.scaled_dot_product_attention
        weights = attend(q, k, eye, torch.tensor(shifts), scale=scale, enable_gqa=True)
        return (weights * kept) @ v.repeat_interleave(group, 1)

    def laid_out(*tensors):
        return [t.swapaxes(1, 2) if interleaved else t for t in tensors]

    options = {"mask": mask, "causal": causal, "scale": scale, "interleaved": interleaved}
    options |= {"dropout": dropout, "seed": 3}
    y, stats = backend.attention(*laid_out(q, k, v), **options)
    gradients = backend.attention_backward(*laid_out(g, q, k, v), y, stats, **options)
    expected = differentiate(torch, oracle, g, q, k, v)
    assert_all_rounded(laid_out(y, *gradients), expected, "float64")


def test_numpy_never_holds_all_scores():
    backend, x = nativenn.get_backend("numpy"), np.ones((1, 4, 1500, 1), "float32")
    tracemalloc.start()
    try:
        backend.attention_backward(x, x, x, x, *backend.attention(x, x, x))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 * 1500**2 * x.itemsize


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": np.ones((4, 2, 3))}, r"each must be \(N, heads, length, width\)"),
        ({"k": np.ones((1, 2, 5, 4))}, "k needs the batch and width of q"),
        ({"v": np.ones((1, 2, 4, 3))}, "v may differ from k only in its width"),
        ({"q": np.ones((1, 3, 2, 3))}, "the 2 heads of k must divide the 3 of q"),
        ({"mask": np.ones((2, 5))}, r"four axes that broadcast to \(1, 4, 2, 5\)"),
        ({"mask": np.ones((1, 2, 2, 5))}, r"mask has shape \(1, 2, 2, 5\)"),
        ({"scale": INF}, "scale is inf, but must be finite"),
        ({"dropout": 1.5}, r"dropout is 1\.5, but must be from 0 to 1"),
        ({"seed": -1}, "seed is -1"),
    ],
)
def test_refusals(backend, change, message):
    args = {"q": np.ones((1, 4, 2, 3)), "k": np.ones((1, 2, 5, 3)), "v": np.ones((1, 2, 5, 3))}
    with pytest.raises(ValueError, match=f"^attention: .*{message}"):
        backend.attention(**args | change)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, "largest"])
@pytest.mark.parametrize("by_mask", [False, True])
@pytest.mark.parametrize("name", ["q", "k", "v", "dy"])
def test_hidden_values_reach_nothing(backend, dtype, rng, name, by_mask, value):
    """Query 2 sees keys 0 to 2. Key 3 is seen by queries 3 to 5."""
    tensors = dict(zip(("q", "k", "v", "dy"), rng.normal(size=(4, 1, 2, 6, 3)), strict=True))
    tensors = {key: t.astype(dtype) for key, t in tensors.items()}
    mask = np.where(np.tri(6), 0, -np.inf).astype(dtype)[None, None]
    options = {"mask": mask} if by_mask else {"causal": True}

    def unaffected(q, k, v, dy):
        y, stats = backend.attention(q, k, v, **options)
        dq, dk, dv = backend.attention_backward(dy, q, k, v, y, stats, **options)
        if name in ("k", "v"):
            return [t[:, :, :3] for t in (y, stats, dq)]
        return [t[:, :, 3:] for t in (y, stats, dq, dk, dv)]

    expected = unaffected(**tensors)
    row = 3 if name in ("k", "v") else 2
    tensors[name][:, :, row] = np.finfo(dtype).max if value == "largest" else value
    for result, clean in zip(unaffected(**tensors), expected, strict=True):
        assert_rounded(result, clean, scale=4)


@pytest.mark.parametrize(
    ("heads", "queries", "keys"), [(3, 1, 700), (6, 257, 257), (1, 192, 300), (3, 90, 40)]
)
def test_a_samples_bits_do_not_depend_on_its_batch(heads, queries, keys, rng):
    """A quantized layer after it would magnify any difference."""
    backend = NativeBackend(threads=16)
    q = rng.standard_normal((8, heads, queries, 64), np.float32)
    k, v = rng.standard_normal((2, 8, heads, keys, 64), np.float32)
    assert_exact(backend.attention(q[:1], k[:1], v[:1])[0], backend.attention(q, k, v)[0][:1])
