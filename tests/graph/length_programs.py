"""Seeded random programs of two inputs whose lengths vary.

Every value is a matrix of `WIDTH` columns, so any step can follow any other. A step is given a
generator for its settings, and returns a function of two earlier values.
"""

import random

import numpy as np

from nativenn import ops

WIDTH = 4
LENGTHS = [(3, 3), (5, 5), (4, 4), (7, 2), (1, 1), (0, 3), (2, 9), (1, 6), (6, 0), (11, 4), (0, 0)]
"""Lengths for the two inputs. The first ones are equal, so that a trace cannot tell them apart."""


def _weights(rng, *shape):
    return np.random.default_rng(rng.randrange(99)).normal(size=shape) / 2


def _as_line(a):
    """Return ``(1, WIDTH, L + 2)``, since a window needs an input that is not empty."""
    return ops.pad(a, ((1, 1), (0, 0)), constant_values=0.25).T[None]


def _as_heads(a):
    return a.reshape(1, a.shape[0], 2, WIDTH // 2).transpose(0, 2, 1, 3)


def _limit(rng):
    """Return a function from two lengths to a slice's limit, which may be negative or too large."""
    k = rng.randint(-4, 4)
    limits = [lambda n, m: None, lambda n, m: k] * 2
    return rng.choice([*limits, lambda n, m: n + k, lambda n, m: m - k, lambda n, m: -m // 2])


def sliced(rng):
    start, stop, step = _limit(rng), _limit(rng), rng.choice([None, None, 2, 3, -1, -2])

    def apply(a, b):
        n, m = a.shape[0], b.shape[0]
        return ops.concat([a[start(n, m) : stop(n, m) : step], b[:1]])

    return apply


def padded(rng):
    mode = rng.choice(["constant", "edge", "reflect", "symmetric", "wrap"])
    before, follows = rng.randint(0, 3), rng.random() < 0.5

    def apply(a, b):
        widths = (before, b.shape[0] // 2 if follows else 2), (0, 0)
        return ops.pad(_as_line(a)[0].T[1:], widths, mode)

    return apply


def convolved(rng):
    w = _weights(rng, WIDTH, WIDTH, rng.randint(1, 3))
    options = {"stride": rng.randint(1, 3), "padding": rng.choice([1, 2, "same"])}
    if rng.random() < 0.3:
        return lambda a, b: ops.conv_transpose(_as_line(a), w, stride=options["stride"])[0].T
    return lambda a, b: ops.tanh(ops.conv(_as_line(a), w, w[0, :, 0], **options))[0].T


def pooled(rng):
    pool, padding = rng.choice([ops.max_pool, ops.avg_pool]), rng.choice([0, 1, "same"])
    stride, ceil_mode = rng.randint(1, 3), rng.random() < 0.5
    return lambda a, b: pool(_as_line(a), 2, stride, padding, ceil_mode=ceil_mode)[0].T


def resampled(rng):
    mode, factor = rng.choice(["nearest", "linear"]), rng.choice([None, 0.5, 1.5, 2.0])
    if factor is None:
        return lambda a, b: ops.interpolate(_as_line(a), b.shape[0] + 1, mode=mode)[0].T
    return lambda a, b: ops.interpolate(_as_line(a), scale_factor=factor, mode=mode)[0].T


def attended(rng):
    causal, is_masked = rng.random() < 0.5, rng.random() < 0.5

    def apply(a, b):
        mask = ops.arange(b.shape[0]) % 3 != 1 if is_masked else None
        y = ops.attention(_as_heads(a), _as_heads(b), _as_heads(b), mask=mask, causal=causal)
        return y.transpose(0, 2, 1, 3).reshape(a.shape)

    return apply


def projected(rng):
    w = _weights(rng, WIDTH, WIDTH)
    return lambda a, b: ops.layer_norm(ops.gelu(ops.linear(a, w, w[0])), eps=0.1)


def _picked(a, b):
    rows = ops.concat([a, ops.ones((1, WIDTH))])
    return rows[ops.arange(b.shape[0]) * 2 % rows.shape[0]] + rows[-1] * rows[a.shape[0] // 2]


def _masked_product(a, b):
    return ops.tanh((ops.tril(a @ b.T, 1) + ops.eye(a.shape[0], b.shape[0])) @ b)


def _without_settings(*functions):
    return [lambda rng, f=f: f for f in functions]


FORMULAS = [
    *(sliced, sliced, sliced, padded, convolved, pooled, resampled, attended, projected),
    *_without_settings(
        _picked,
        _masked_product,
        lambda a, b: ops.concat([a, b]),
        lambda a, b: a[1:] - a[:-1] + ops.flip(a, 0)[1:],
        lambda a, b: a[: b.shape[0]] * b[: a.shape[0]],
        lambda a, b: a + b.sum(0) / (b.shape[0] + 1),
        lambda a, b: a * (a.shape[0] + b.shape[0] + 1) ** -0.5,
        lambda a, b: ops.where(ops.arange(a.shape[0])[:, None] < b.shape[0] - 1, a, b.shape[0] / 8),
        lambda a, b: ops.sin(a + ops.arange(0.5, a.shape[0] / 2 + 0.5, 0.5)[:, None]),
        lambda a, b: ops.full(b.shape, a.shape[0] % 3, a.dtype) + b * ops.ones_like(b),
        lambda a, b: ops.stack([a, ops.cumsum(a, 0) / 2], 1).reshape(-1, WIDTH)[::-3],
        lambda a, b: a.T.reshape(-1, WIDTH) * ops.softmax(a, 0),
        lambda a, b: ops.concat(ops.split(a, [1, 3])[::-1]),
        lambda a, b: a - _as_line(b).mean((0, 2)) * ops.var(_as_line(b)[0], 1, ddof=1),
    ),
]
"""Steps whose shapes are one formula at every length."""

BRANCHES = _without_settings(
    lambda a, b: a + b if a.shape == b.shape else -a,
    lambda a, b: ops.concat([a, b]) if a.shape[0] > b.shape[0] else 2 * b,
    lambda a, b: a[::2] if a.shape[0] % 2 else ops.sin(a),
    lambda a, b: a - b.max(0) if b.size else a,
    lambda a, b: a[: min(a.shape[0], 3)] / max(b.shape[0], 2),
)
"""Steps that compare lengths, so that a plan has conditions."""

FIXING = _without_settings(
    lambda a, b: a * len(b) / 4,
    lambda a, b: a + np.arange(a.shape[0])[:, None] / 8,
    lambda a, b: np.tril(np.ones((b.shape[0], a.shape[0]))) @ a / 4,
    lambda a, b: sum((ops.tanh(b[i]) for i in range(b.shape[0])[:3]), a),
    lambda a, b: a / np.sqrt(b.shape[0] + 1) + {3: 1, 5: 2}.get(a.shape[0], 0),
)
"""Steps that take a length for a plain number."""

KINDS = {"formulas": [], "branches": BRANCHES, "fixing": FIXING}


class LengthProgram:
    """A function of ``(n, WIDTH)`` and ``(m, WIDTH)`` that returns ``(?, WIDTH)`` at any lengths.

    Its steps are `FORMULAS`, and two of the steps that ``kind`` names in `KINDS`.
    """

    def __init__(self, seed, kind="formulas", steps=6):
        rng = random.Random(seed)
        makers = rng.choices(FORMULAS, k=steps)
        if KINDS[kind]:
            makers[:2] = rng.sample(KINDS[kind], 2)
        rng.shuffle(makers)
        self.steps = [(make(rng), rng.randrange(i + 1)) for i, make in enumerate(makers)]

    def __call__(self, x, y):
        values = [y, x]
        for step, other in self.steps:
            values.append(step(values[-1], values[other]))
        return ops.concat([values[-1], values[len(values) // 2], y])


def inputs_of(lengths, dtype="float64"):
    """Return the two inputs at these lengths."""
    draw = np.random.default_rng(lengths)
    return [draw.normal(size=(n, WIDTH)).astype(dtype) for n in lengths]
