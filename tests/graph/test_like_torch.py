"""The functions of `ops` that are made of others have PyTorch's values and gradients."""

import re

import numpy as np
import pytest

import nativenn
from nativenn import ops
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
