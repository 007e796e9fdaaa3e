"""Inputs and checks that the tests of several families share."""

import math
import subprocess
import sys
from pathlib import Path

import numpy as np
from hypothesis import strategies as st

from tests.bounds import FINITE_DIFFERENCE, FINITE_STEP, assert_exact, assert_rounded, assert_within

NAN, INF = math.nan, math.inf
HUGE = 2**31 - 1
# On both sides of one, two and four vectors of every width.
LENGTHS = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65)

generators = st.integers(0, 2**32).map(np.random.default_rng)


def row(values, dtype="float64"):
    """Return a list as an image of one row."""
    return np.array(values, dtype).reshape(1, 1, 1, -1)


def counting(start, shape, dtype):
    return np.arange(start, start + math.prod(shape), dtype=dtype).reshape(shape)


def integers(rng, shape, dtype="float64"):
    """Return small whole numbers, whose sums and products are exact in any order."""
    return rng.integers(-4, 5, shape).astype(dtype)


def dot(a, b):
    return math.fsum(np.multiply(a, b, dtype=np.float64).ravel().tolist())


def assert_all_exact(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert_exact(a, b)


def assert_all_rounded(actual, expected, dtype):
    """Compare results whose terms are of order 1, or else of the order of the largest result."""
    for a, b in zip(actual, expected, strict=True):
        scale = np.max(np.abs(b), where=np.isfinite(b), initial=1)
        assert_rounded(a, b, scale=scale, dtype=dtype)


def assert_adjoint(y, g, x, dx):
    """Require ``dot(f(x), g) == dot(x, backward(g))``, given ``y = f(x)`` and ``dx``."""
    scale = dot(abs(y), abs(g)) + dot(abs(x), abs(dx))
    assert_rounded(dot(y, g), dot(x, dx), scale=scale, dtype=y.dtype)


def assert_gradient(f, backward, x, rng):
    """Check ``backward(g)`` against the slope of ``dot(f(x), g)``, for random ``g`` and lines."""
    for _ in range(3):
        g, direction = rng.normal(size=np.shape(f(x))), rng.normal(size=x.shape)
        rise = f(x + FINITE_STEP * direction) - f(x - FINITE_STEP * direction)
        gradient = backward(g)
        bound = FINITE_DIFFERENCE * dot(abs(gradient), abs(direction))
        assert bound > 0
        assert_within(dot(gradient, direction), dot(rise, g) / (2 * FINITE_STEP), bound)


def differentiate(torch, f, g, *arrays):
    """Return PyTorch's ``f(*arrays)`` in float64, then its gradients for the upstream ``g``."""
    leaves = [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in arrays]
    y = f(*leaves)
    gradients = torch.autograd.grad(y, leaves, torch.tensor(g, dtype=torch.float64))
    return [t.detach().numpy() for t in (y, *gradients)]


@st.composite
def geometries(draw, *, dilated=True, overhang=False):
    """Draw a spatial size, a kernel, the window's keywords, and the pairs that its padding means.

    The kernel fits the padded input; with ``overhang`` it may be up to a stride too long.
    """
    axes = draw(st.sampled_from([2, 3]))

    def each(values):
        return draw(st.tuples(*[values] * axes))

    kernel, stride = each(st.integers(1, 6 - axes)), each(st.integers(1, 3))
    dilation = each(st.integers(1, 3 if dilated else 1))
    extents = [d * (k - 1) + 1 for k, d in zip(kernel, dilation, strict=True)]
    size, amounts = each(st.integers(1, 13 - 3 * axes)), st.integers(0, 2)
    form = draw(st.sampled_from(["pairs", "same", "per axis", "one", "valid"]))
    if form == "same":
        totals = [
            max(0, (math.ceil(n / s) - 1) * s + e - n)
            for n, s, e in zip(size, stride, extents, strict=True)
        ]
        padding, pairs = form, [(t // 2, t - t // 2) for t in totals]
    elif form == "pairs":
        padding = pairs = each(st.tuples(amounts, amounts))
    else:
        padding = each(amounts) if form == "per axis" else draw(amounts) if form == "one" else form
        pairs = [(p, p) for p in np.broadcast_to(0 if form == "valid" else padding, axes).tolist()]
    least = [
        e - sum(p) - overhang * (s - 1) for e, p, s in zip(extents, pairs, stride, strict=True)
    ]
    keywords = {"stride": stride, "padding": padding} | ({"dilation": dilation} if dilated else {})
    return tuple(map(max, size, least)), kernel, keywords, pairs


def three_passes(backend, x, w, keywords):
    """Return an upstream gradient that depends only on the shapes, and a convolution's results."""
    forward, to_input, to_filter = (
        getattr(backend, f"conv{x.ndim - 2}d_{name}")
        for name in ("forward", "backward_input", "backward_filter")
    )
    y = forward(x, w, **keywords)
    g = integers(np.random.default_rng(0), y.shape, y.dtype)
    return g, [y, to_input(g, w, x.shape, **keywords), to_filter(x, g, w.shape, **keywords)]


def padded(torch, x, pairs, value=0.0):
    return torch.nn.functional.pad(x, [p for pair in pairs[::-1] for p in pair], value=value)


def run_module(module, *args):
    """Run a module of these tests in a process of its own, and require that it ends well."""
    done = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-W", "error::RuntimeWarning", "-m", module, *args],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, f"{done.stdout[-2000:]}\n{done.stderr[-4000:]}"
    return done.stdout
