import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.bounds import LONG_SUM, PRINTED, ROUNDING, assert_exact, assert_rounded, assert_within
from tests.ops.examples import REFERENCE
from tests.ops.helpers import (
    INF,
    NAN,
    assert_adjoint,
    assert_all_rounded,
    assert_gradient,
    counting,
    differentiate,
    generators,
    integers,
)

MODES = ["nearest", "linear", "cubic", "lanczos3"]
every_mode = pytest.mark.parametrize("mode", MODES)


def resizings(fewest=1, most=3):
    """Draw the spatial lengths before and after."""
    pairs = st.lists(st.tuples(*[st.integers(1, 7)] * 2), min_size=fewest, max_size=most)
    return pairs.map(lambda axes: tuple(zip(*axes, strict=True)))


def both_passes(backend, x, g, **options):
    y = backend.interpolate(x, g.shape[2:], **options)
    return [y, backend.interpolate_backward(g, x.shape, **options)]


@pytest.mark.parametrize(
    ("mode", "aligned", "expected"),
    [
        ("nearest", False, [8, 8, 0, 0, 0, 4]),
        ("nearest", True, [8, 8, 0, 0, 0, 4]),
        ("linear", False, [8, 4, 0, 0, 2, 4]),
        ("linear", True, [8, 3.2, 0, 0, 1.6, 4]),
        ("cubic", False, [8.694444, 4, -0.763889, -0.486111, 2, 4.347222]),
        ("cubic", True, [8, 3.104, -0.864, -0.576, 1.552, 4]),
        ("lanczos3", False, [8.736818, 4.488998, -1.040243, -0.782863, 2.376528, 4.368409]),
        ("lanczos3", True, [8, 3.573460, -1.194789, -0.923246, 1.949160, 4]),
    ],
)
def test_known_answers_along_every_axis(backend, dtype, mode, aligned, expected):
    bound = PRINTED + ROUNDING * float(np.finfo(dtype).eps)
    for shape in [(-1,), (1, -1), (-1, 1), (-1, 1, 1), (1, -1, 1), (1, 1, -1)]:
        x, y = (np.reshape(values, (1, 1, *shape)) for values in ([8, 0, 0, 4], expected))
        result = backend.interpolate(x.astype(dtype), y.shape[2:], mode=mode, align_corners=aligned)
        assert_within(result, y, bound)


def test_nearest_uses_the_integer_rule_and_copies_exactly(backend, dtype):
    for n in range(1, 50):
        for m in (n, 14, 41, 46, 74, 82):
            x = counting(0, (1, 1, n), dtype)
            assert_exact(backend.interpolate(x, m)[0, 0], np.arange(m) * n // m)
    x = np.array([[[INF, 1, NAN, -INF]]], dtype)
    assert_exact(backend.interpolate(x, 8), x.repeat(2, -1))


@every_mode
@pytest.mark.parametrize("aligned", [False, True])
def test_same_size_and_constants_are_kept(backend, dtype, mode, aligned, rng):
    x, options = (
        rng.normal(size=(1, 2, 3, 9)).astype(dtype),
        {"mode": mode, "align_corners": aligned},
    )
    assert_all_rounded([backend.interpolate(x, (3, 9), **options)], [x], dtype)
    assert_rounded(backend.interpolate(np.ones_like(x), (7, 2), **options), np.ones((1, 2, 7, 2)))


@every_mode
@given(sizes=resizings(), aligned=st.booleans(), rng=generators)
def test_passes_match_the_reference_and_are_adjoint(backend, dtype, mode, sizes, aligned, rng):
    x, g = (rng.normal(size=(2, 1, *size)).astype(dtype) for size in sizes)
    y, dx = both_passes(backend, x, g, mode=mode, align_corners=aligned)
    expected = both_passes(REFERENCE, x, g, mode=mode, align_corners=aligned)
    assert_all_rounded([y, dx], expected, dtype)
    assert_adjoint(y, g, x, dx)


@pytest.mark.parametrize(
    ("mode", "axes", "theirs"),
    [
        *(("nearest", axes, "nearest") for axes in (1, 2, 3)),
        ("linear", 1, "linear"),
        ("linear", 2, "bilinear"),
        ("linear", 3, "trilinear"),
        ("cubic", 2, "bicubic"),
    ],
)
@given(data=st.data(), aligned=st.booleans(), rng=generators)
def test_passes_match_pytorch(backend, torch, mode, axes, theirs, data, aligned, rng):
    # Its nearest leaves the integer rule only at greater lengths than these.
    x, g = (rng.normal(size=(1, 2, *size)) for size in data.draw(resizings(axes, axes)))
    oracle = torch.nn.Upsample(g.shape[2:], None, theirs, None if mode == "nearest" else aligned)
    results = both_passes(backend, x, g, mode=mode, align_corners=aligned)
    assert_all_rounded(results, differentiate(torch, oracle, g, x), "float64")


@every_mode
def test_gradient_along_random_directions(backend, mode, rng):
    x = rng.normal(size=(2, 2, 4, 7))
    assert_gradient(
        lambda x: backend.interpolate(x, (9, 3), mode=mode),
        lambda g: backend.interpolate_backward(g, x.shape, mode=mode),
        x,
        rng,
    )


@every_mode
@pytest.mark.parametrize(("source", "target"), [("float32", "float64"), ("float64", "float32")])
def test_gradient_of_the_other_type_is_worked_out_in_float64(backend, mode, source, target, rng):
    dy, out = rng.normal(size=(1, 2, 9, 4)).astype(source), np.full((1, 2, 4, 7), NAN, target)
    assert backend.interpolate_backward(dy, out.shape, mode=mode, out=out) is out
    expected = REFERENCE.interpolate_backward(dy.astype("float64"), out.shape, mode=mode)
    assert_all_rounded([out], [expected], target)


@pytest.mark.parametrize("size", [(2**16,), (2**16, 1)])
def test_long_gradient_does_not_drift(backend, size):
    dy = np.full((1, 1, *size), 0.1, "float32")
    dx = backend.interpolate_backward(dy, (1,) * dy.ndim)
    assert_rounded(dx.ravel(), [2**16 * dy.item(0)], units=LONG_SUM)


def test_coordinates_stay_exact_along_a_long_axis(backend):
    x = np.resize(np.array([0, 1], "float32"), (1, 1, 2**16 + 1))
    # The outputs fall a third of the way between inputs, or on one.
    y = backend.interpolate(x, 4, mode="linear", align_corners=True)
    assert_rounded(y[0, 0], [0, 2 / 3, 2 / 3, 0], scale=1)


@pytest.mark.parametrize(
    ("shape", "size", "mode", "message"),
    [
        ((1, 1, 2, 2), (2**40, 2**40), "nearest", "too large"),
        ((0, 1, 2, 2), (2**40, 2**40), "nearest", "too large"),
        ((1, 1, 2, 2), (2, 0), "nearest", "size is 0, but must be at least 1"),
        ((1, 1, 2, 2), (2,), "nearest", "size has 1 entries, but needs 2"),
        ((1, 1, 2, 2), 2, "bilinear", "'bilinear', but must be one of 'nearest', 'linear'"),
        ((1, 1, 0), 2, "nearest", "none of length 0"),
        ((1, 2), 2, "nearest", "1, 2 or 3 spatial axes"),
    ],
)
def test_interpolation_refusals(backend, shape, size, mode, message):
    with pytest.raises(ValueError, match=f"^interpolate: .*{message}"):
        backend.interpolate(np.ones(shape), size, mode=mode)


def test_known_padding_and_cropping(backend, dtype):
    small, dst = counting(1, (3, 3), dtype), np.zeros((5, 5), dtype)
    backend.copy_with_padding2d(dst, small, dst_offset=(1, 1))
    assert_exact(dst, np.pad(small, 1))
    backend.copy_with_padding2d(small, counting(1, (5, 5), dtype), src_offset=(1, 1))
    assert_exact(small, [[7, 8, 9], [12, 13, 14], [17, 18, 19]])


def test_padding_copy_stops_at_the_end_of_its_source(backend, dtype):
    dst = np.full((3, 3), -1, dtype)
    backend.copy_with_padding2d(dst, counting(1, (3, 3), dtype), src_offset=(1, 1))
    assert_exact(dst, [[5, 6, -1], [8, 9, -1], [-1, -1, -1]])


@given(
    sizes=resizings(2, 2),
    offsets=st.tuples(*[st.sampled_from([0, 0, 1, 1, 2, 3, 2**40])] * 4),
    rng=generators,
)
def test_padding_copy_matches_slices_and_is_undone_by_its_adjoint(backend, sizes, offsets, rng):
    src, g = (integers(rng, (2, 2, *size)) for size in sizes)
    (top, left), (i, j) = to, start = offsets[:2], offsets[2:]
    y, dx, expected = np.zeros_like(g), np.zeros_like(src), np.zeros_like(g)
    backend.copy_with_padding2d(y, src, to, start)
    backend.copy_with_padding2d(dx, g, start, to)
    room, block = expected[..., top:, left:], src[..., i:, j:]
    room[..., : block.shape[2], : block.shape[3]] = block[..., : room.shape[2], : room.shape[3]]
    assert_exact(y, expected)
    assert_adjoint(y, g, src, dx)


def test_negative_offset_is_refused(backend):
    with pytest.raises(ValueError, match="src_offset is -1, but must be at least 0"):
        backend.copy_with_padding2d(np.ones((2, 2)), np.ones((2, 2)), src_offset=(0, -1))
