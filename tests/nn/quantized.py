"""Small networks that have every use of a quantized weight, and what their tests share."""

import numpy as np

from nativenn import nn, ops

FORMATS = ("int8", "int4", "bfloat16", "float16")
# A kernel rounds each input to within 1/254 of its block's peak. A few layers stay under 3%.
ROUNDED_INPUTS = 0.03
# Sums of a thousand terms in another order, through a few layers.
FLOAT_SUMS = 1e-4


def images_model(**options):
    """Layers 0 and 3 have too few channels for each filter. No size is a whole block or panel."""
    layers = [
        nn.Conv2d(40, 3, padding=1),
        nn.BatchNorm(),
        nn.GELU(),
        nn.Conv2d(40, 3, padding=1, groups=40),
        nn.Residual([nn.Conv2d(40, 3, padding=1), nn.BatchNorm()]),
        nn.GELU(),
        nn.Conv2d(45, 1, stride=2),
        nn.GlobalAvgPool(),
        nn.Linear(44),
        nn.BatchNorm(),
        nn.Linear(30),
    ]
    model, rng = nn.Model(layers, (3, 5, 5), **options), np.random.default_rng(0)
    vectors = {name: t for name, t in model.state_dict().items() if t.ndim == 1}
    model.load_state_dict({n: rng.uniform(0.5, 1.5, t.shape) for n, t in vectors.items()}, False)
    return model


class Tokens(nn.Module):
    """A tied table, a convolution over lines, and a matrix that is multiplied from the left."""

    def __init__(self):
        rng = np.random.default_rng(0)
        self.table, self.lines = nn.Embedding(47, 40), nn.Conv1d(46, 3, padding=1)
        self.matrix = nn.Parameter((46, 40), rng.normal(size=(46, 40)) / 7)
        self.gain = nn.Parameter(40, rng.uniform(0.5, 1.5, 40))

    def forward(self, ids):
        x = self.table(ids)
        hidden = self.lines(x.mT).mT
        return ops.linear(x + (ops.tanh(hidden) @ self.matrix) * self.gain, self.table.weight)


def tokens_model(**options):
    return nn.Model(Tokens(), nn.Input((5,), "int64"), **options)


def batch_for(model, count=4, length=5):
    rng = np.random.default_rng(count)
    if isinstance(model.layers, Tokens):
        return rng.integers(47, size=(count, length))
    return rng.normal(size=(count, 3, length, length)).astype(np.float32)


def formats_of(model):
    return {name: encoding.format for name, encoding in model._store.packed.items()}


def widened(model, quantized):
    """Return ``model`` with the rounded weights of ``quantized``, in float32."""
    model.load_state_dict(quantized.state_dict())
    return model


def bound_for(format):
    return ROUNDED_INPUTS if format.startswith("int") else FLOAT_SUMS


def assert_near(actual, expected, bound):
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual - expected) <= bound * np.linalg.norm(expected)
