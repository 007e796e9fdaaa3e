"""A trainer with many options at once, and data whose batches differ in weight."""

import numpy as np

from nativenn import nn, optim
from tests.nn.support import labelled

IGNORED = -100


def tuned(backend="numpy", between=(), **options):
    """Return a trainer for `padded`. Class 0 has no weight, so only smoothing makes it count."""
    layers = [nn.Linear(5), *between, nn.Tanh(), nn.Linear(3)]
    model = nn.Model(layers, 4, backend=backend, dtype="float64")
    loss = nn.CrossEntropyLoss(weight=[0, 2, 0.5], ignore_index=IGNORED, label_smoothing=0.1)
    groups = {"0": {"lr": optim.cosine(0.03, 30), "amsgrad": True}, "0.bias": {"weight_decay": 0}}
    optimizer = optim.AdamW(optim.cosine(0.05, 40, warmup=3), groups=groups)
    return nn.Trainer(model, loss, optimizer, **{"clip_norm": 0.5, **options})


def padded(count):
    """Return samples, labels and sample weights. In fours, some have no label that weighs."""
    x, y = labelled(count)
    y[:6], y[12:16], y[20:] = IGNORED, 0, IGNORED
    return x, y, np.random.default_rng(2).integers(4, size=count) / 2


def mean_output(y_true, output):
    return output.mean()
