"""The functions of `ops` that are made of others have PyTorch's values and gradients."""

import math
import re
from functools import partial

import numpy as np
import pytest

import nativenn
from nativenn import ops
from nativenn.ops._running_products import cumprod
from tests.bounds import assert_exact, assert_rounded, assert_within
from tests.nn.support import SAME_FORMULA

torch = pytest.importorskip("torch")
F = torch.nn.functional


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def assert_like_torch(ours, theirs, *arrays):
    """Compare the first result's value, and its gradient for each array of floats."""
    tensors = [torch.tensor(a, requires_grad=a.dtype.kind == "f") for a in arrays]
    wanted, y = theirs(*tensors), nativenn.compile(ours)(*arrays)
    assert y.shape == wanted.shape
    assert_within(y, wanted.detach().numpy(), SAME_FORMULA)
    dy = np.random.default_rng(0).normal(size=y.shape)
    floats = tuple(i for i, t in enumerate(tensors) if t.requires_grad)
    found = nativenn.grad(lambda *xs: ops.sum(ours(*xs) * dy), floats)(*arrays)
    slopes = torch.autograd.grad(wanted, [tensors[i] for i in floats], torch.tensor(dy))
    for slope, its_wanted in zip(found, slopes, strict=True):
        assert_within(slope, its_wanted.numpy(), SAME_FORMULA)


ELEMENTWISE = (
    *("floor", "ceil", "round", "sign", "expm1", "tan", "sinh", "cosh"),
    *("asin", "acos", "atan", "asinh", "acosh", "atanh"),
)


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise(name):
    x = {"acosh": 1.1 + abs(normal(50)), "round": np.arange(-9, 9) / 2}.get(name, 2 * normal(50))
    x = 0.9 * np.tanh(x) if name in ("tan", "asin", "acos", "atanh") else x
    assert_like_torch(getattr(ops, name), getattr(torch, name), x)


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise_keeps_its_digits_over_the_whole_range(name, dtype):
    info = np.finfo(dtype)
    top = np.log(info.max)
    sizes = [0, 1, 1 - info.epsneg, 1 + info.eps, top + 0.5, top + 1, info.max, np.inf, np.nan]
    sizes = np.concatenate([sizes, np.geomspace(1e-30, 1e30, 200), np.linspace(0, 3, 100)])
    x = np.concatenate([sizes, -sizes]).astype(dtype)
    x = x[abs(x) < 1.5] if name == "tan" else x
    in_numpy = getattr(np, re.sub("^a", "arc", name))
    with np.errstate(all="ignore"):
        wanted = in_numpy(x.astype(float))
        assert_rounded(getattr(ops, name)(x), wanted.astype(dtype))


def test_rounding_keeps_integers():
    x = np.array([-3, 0, 2**62 + 1])
    for f in ops.floor, ops.ceil, ops.round:
        assert (f(x).dtype, f(x).tolist()) == (x.dtype, x.tolist())
    assert_exact(ops.sign(x), [-1, 0, 1])


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("parts", [1, 2])
def test_dft(parts, inverse):
    def theirs(x):
        signal = x[..., 0] if parts == 1 else torch.view_as_complex(x)
        spectrum = (torch.fft.ifft if inverse else torch.fft.fft)(signal, dim=1)
        return torch.stack([spectrum.real, spectrum.imag], -1)

    assert_like_torch(lambda x: ops.dft(x, 1, inverse=inverse), theirs, normal(2, 7, 3, parts))


def test_stft():
    def theirs(x, window):
        spectra = torch.stft(x, 10, 3, window=window, center=False, return_complex=True)
        return torch.view_as_real(spectra.mT)

    assert_like_torch(lambda x, window: ops.stft(x, window, 3), theirs, normal(2, 41), normal(10))


def integers(high, *shape):
    return np.random.default_rng(shape).integers(high, size=shape)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bij,bjk->bik", [(2, 3, 4), (2, 4, 5)]),
        ("...ij, ...kj -> ...ki", [(2, 1, 3, 4), (5, 2, 4)]),
        ("ij,jK,Kl", [(2, 3), (3, 4), (4, 5)]),
        ("i,j,ij->", [(3,), (4,), (3, 4)]),
        ("iij,jkk->ki", [(3, 3, 2), (2, 4, 4)]),
        ("iii->i", [(3, 3, 3)]),
        ("ij,ij->ij", [(3, 1), (3, 4)]),
        ("ab,->b", [(3, 2), ()]),
        ("ij,jk", [(3, 0), (0, 2)]),
    ],
)
def test_einsum(equation, shapes):
    arrays = [normal(*shape) + i for i, shape in enumerate(shapes)]
    assert_like_torch(partial(ops.einsum, equation), partial(torch.einsum, equation), *arrays)
    whole = [(np.asarray(a) * 2**17).astype(np.int64) for a in arrays]
    assert_exact(ops.einsum(equation, *whole), np.einsum(equation, *whole))


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("axis", [0, -1])
def test_sorting_is_stable(axis, descending):
    x = integers(9, 40, 50).astype(float)

    def theirs(x):
        return torch.sort(x, dim=axis, descending=descending, stable=True)

    assert_like_torch(lambda x: ops.sort(x, axis, descending=descending), lambda x: theirs(x)[0], x)
    for keys in x, x.astype(np.uint8), np.where(x == 3, np.nan, x), x + normal(40, 50):
        values, order = (t.numpy() for t in theirs(torch.tensor(keys)))
        assert_exact(ops.argsort(keys, axis, descending=descending), order)
        for k in 0, 1, 7, 40:
            found = ops.top_k(keys, k, axis, largest=descending)
            assert_exact(found, [t.take(range(k), axis) for t in (values, order)])


def test_top_k():
    assert_like_torch(lambda x: ops.top_k(x, 2)[0], lambda x: x.topk(2)[0], normal(3, 20))


@pytest.mark.parametrize(
    ("axis", "indices", "shape"),
    [
        (0, (7, 4, 5), (7, 4, 5)),
        (1, (3, 9, 1), (3, 9, 5)),
        (-1, (3, 4, 2), (3, 4, 2)),
        (1, (1, 9, 1), (3, 9, 5)),
        (1, (1, 1, 1), (3, 2, 5)),
    ],
)
def test_scatter_add(axis, indices, shape):
    def theirs(x, indices, updates):
        return x.scatter_add(axis, indices.expand(shape), updates)

    arrays = normal(3, 4, 5), integers(3, *indices), normal(*shape)
    assert_like_torch(partial(ops.scatter_add, axis=axis), theirs, *arrays)


def test_scatter_add_counts_and_one_hot_marks():
    labels = integers(5, 3, 7)
    counts = ops.scatter_add(np.zeros(5, np.int64), labels.ravel(), 1)
    assert (counts.dtype, counts.tolist()) == (np.int64, np.bincount(labels.ravel()).tolist())
    assert_exact(ops.one_hot(labels, 6), F.one_hot(torch.tensor(labels), 6))


MOVES = {
    "roll": (lambda x: ops.roll(x, -7, 1), lambda x: x.roll(-7, 1)),
    "roll along two": (lambda x: ops.roll(x, (1, 2), (0, -1)), lambda x: x.roll((1, 2), (0, -1))),
    "roll all": (lambda x: ops.roll(x, 5), lambda x: x.roll(5)),
    "tile": (lambda x: ops.tile(x, (2, 3)), lambda x: x.tile((2, 3))),
    "tile wider": (lambda x: ops.tile(x, (2, 1, 1, 2)), lambda x: x.tile((2, 1, 1, 2))),
}


@pytest.mark.parametrize("name", MOVES)
def test_moves(name):
    assert_like_torch(*MOVES[name], normal(3, 4, 5))


def with_zeros():
    """Its lines along the last axis hold only zeros, or two, one or none of them."""
    x = normal(3, 4, 5)
    x[0, 0], x[0, 1, 1::2], x[0, 2, 2] = 0, 0, 0
    return x


@pytest.mark.parametrize("axis", [None, -1, (0, 2)])
def test_std_and_norms(axis):
    x = with_zeros()
    assert_like_torch(lambda x: ops.std(x, axis, ddof=1), lambda x: x.std(axis), x)
    for p in 1, 2, 3, 0.5, np.inf, -np.inf:
        theirs = partial(torch.linalg.vector_norm, ord=p, dim=axis, keepdim=True)
        assert_like_torch(partial(ops.norm, ord=p, axis=axis, keepdims=True), theirs, x)
    assert_exact(ops.norm(x, 0, axis), np.count_nonzero(x, axis))
    assert_like_torch(partial(ops.norm, ord=-2), partial(torch.linalg.vector_norm, ord=-2), x + 9)


def test_products_have_gradients_at_zeros():
    x = with_zeros()
    assert_like_torch(lambda x: ops.prod(x, -1), lambda x: x.prod(-1), x)
    assert_like_torch(lambda x: ops.prod(x, (0, 1)), lambda x: x.prod(0).prod(0), x)
    assert_like_torch(lambda x: cumprod(x, axis=2), lambda x: x.cumprod(2), x)
    second = nativenn.grad(lambda x: nativenn.grad(ops.prod)(x) @ np.array([1.0, 10, 100]))
    assert_exact(second(np.array([0.0, 2, 3])), [230, 3, 2])
    assert_exact(ops.prod(np.zeros((2, 0)), 1), [1, 1])
    assert ops.prod(np.array([100, 100], np.int8)) == 10_000


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("mode", "theirs", "spatial"),
    [
        ("linear", "bilinear", (4, 5)),
        ("nearest", "nearest", (4, 5)),
        ("cubic", "bicubic", (4, 5)),
        ("linear", "bilinear", (3, 1, 2)),
    ],
)
def test_grid_sample(mode, theirs, spatial, padding, aligned):
    settings = {"padding_mode": padding, "align_corners": aligned}
    x, grid = normal(2, 3, *spatial), 1.5 * normal(2, *[3] * len(spatial), len(spatial))
    ours = partial(ops.grid_sample, mode=mode, **settings)
    assert_like_torch(ours, partial(F.grid_sample, mode=theirs, **settings), x, grid)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_wild_points_read_no_memory_outside_the_image(padding):
    grid = np.array([np.nan, np.inf, -1e30, 0])[None, None, :, None].repeat(2, -1)
    y = ops.grid_sample(np.ones((1, 1, 3, 3)), grid, padding_mode=padding).ravel()
    assert np.isnan(y[0])
    assert_exact(y[2:], [padding != "zeros", 1])


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("size", [(2, 1, 3, 4), (2, 1, 2, 3, 4)])
def test_affine_grid(size, aligned):
    ours, theirs = (partial(m.affine_grid, size=size, align_corners=aligned) for m in (ops, F))
    assert_like_torch(ours, theirs, normal(2, len(size) - 2, len(size) - 1))


@pytest.mark.parametrize("ratio", [0, 2])
def test_roi_align_is_the_mean_of_samples(ratio):
    boxes, images = np.array([[1.2, 2.0, 17.0, 9.5], [3.0, 1.0, 6.0, 15.0]]), np.array([1, 0])

    def theirs(x):
        pooled = []
        for box, image in zip(boxes / 2, images, strict=True):
            counts = [ratio or math.ceil((box[i + 2] - box[i]) / (3, 2)[i]) for i in (0, 1)]
            lines = [
                np.linspace(box[i], box[i + 2], 2 * counts[i] * (3, 2)[i] + 1)[1::2] for i in (0, 1)
            ]
            grid = torch.tensor(np.stack(np.meshgrid(*lines), -1) / (9, 8) * 2 - 1)[None]
            samples = F.grid_sample(
                x[image, None], grid, padding_mode="border", align_corners=False
            )
            pooled.append(F.avg_pool2d(samples, counts[::-1]))
        return torch.cat(pooled)

    def ours(x):
        return ops.roi_align(x, boxes, images, (2, 3), spatial_scale=0.5, sampling_ratio=ratio)

    assert_like_torch(ours, theirs, normal(2, 3, 8, 9))


def test_a_wild_box_takes_no_longer_and_gives_zeros():
    boxes = np.array([[-1e15, -1e15, 1e15, 1e15], [0, 0, np.inf, np.nan], [3, 3, 1, 1]])
    assert_within(ops.roi_align(np.ones((1, 1, 4, 4)), boxes, [0, 0, 0], 1).ravel(), [0] * 3, 1e-20)


def test_fold():
    window = {"kernel_size": (2, 3), "stride": (1, 2), "padding": 1, "dilation": (2, 1)}
    ours, theirs = (partial(m.fold, output_size=(4, 6), **window) for m in (ops, F))
    assert_like_torch(ours, theirs, normal(2, 18, 12))


def test_max_pool_indices():
    x = np.where(normal(2, 3, 8, 9) < 0, -np.inf, integers(3, 2, 3, 8, 9))
    _, wanted = F.max_pool2d(torch.tensor(x), 3, 2, 1, (1, 2), ceil_mode=True, return_indices=True)
    assert_exact(ops.max_pool_indices(x, 3, 2, 1, dilation=(1, 2), ceil_mode=True), wanted)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embedding(interleaved):
    def ours(x, angles):
        return ops.rotary_embedding(x, ops.cos(angles), ops.sin(angles), interleaved=interleaved)

    def theirs(x, angles):
        pairs = (x[..., :6:2], x[..., 1:6:2]) if interleaved else (x[..., :3], x[..., 3:6])
        turned = torch.view_as_real(torch.complex(*pairs) * torch.exp(1j * angles))
        return torch.cat([(turned if interleaved else turned.mT).flatten(-2), x[..., 6:]], -1)

    assert_like_torch(ours, theirs, normal(2, 5, 8), normal(5, 3))


X = np.ones((2, 3))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: ops.einsum("ij,jk", X), "other numbers of axes"),
        (lambda: ops.einsum("ij->ik", X), "has a new one"),
        (lambda: ops.einsum("ii", X), "must be equal"),
        (lambda: ops.einsum("ij,ij", X, X.T), "do not broadcast"),
        (lambda: ops.top_k(X, 4), "k is 4"),
        (lambda: ops.one_hot(np.array([-1]), 3), "index -1 is out of range"),
        (lambda: ops.scatter_add(X, [[3]], 1), "index 3 is out of range"),
        (lambda: ops.scatter_add(X, [0], 1), "as many axes"),
        (lambda: ops.roll(X, (1, 2, 3), (0, 1)), "has 3 entries"),
        (lambda: ops.tile(X, -1), "at least 0"),
        (lambda: ops.dft(X), "1 or 2 parts"),
        (lambda: ops.stft(X, np.ones(4), 1), "at most 3"),
        (lambda: ops.roi_align(X[None, None], np.ones((1, 4)), [1], 2), "index 1 is out of range"),
        (lambda: ops.fold(X[None], (3, 3), 2), r"must be \(N, C \* 4, 4\)"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(ValueError, match=words):
        call()
