"""Fitting the new last layer of a pretrained network, before anything else learns.

A head with random weights sends large, meaningless gradients into the layers below it. A head that
is already the best linear classifier of their features lets fine-tuning start from its accuracy.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn import nn, optim

_MOST_IMAGES = 20_000  # Their features are all in memory at once.
_IMAGES_AT_ONCE = 64
_STEPS, _BATCH, _RATE = 300, 1024, 0.02


def head_of(model: nn.Model) -> str:
    """Return the prefix of the last layer that has parameters."""
    return list(model.parameters())[-1].rpartition(".")[0] + "."


def fit_head(
    model: nn.Model, images: Any, labels: NDArray[np.int64], seed: int
) -> dict[str, NDArray[Any]]:
    """Return the head's tensors: a logistic regression on the features of ``images``."""
    rows = np.sort(np.random.default_rng(seed).permutation(len(labels))[:_MOST_IMAGES])
    features = _features(model, images, rows)
    mean, variance = features.mean(0), features.var(0)
    # The added mean keeps a feature that is nearly constant from being magnified into noise.
    scale = np.sqrt(variance + (variance.mean() or 1))

    (classes,) = model.output_shape
    probe = nn.Model([nn.Linear(classes)], features.shape[1:], backend=model.backend, seed=seed)
    probe.load_state_dict({name: np.zeros_like(a) for name, a in probe.state_dict().items()})
    batches = math.ceil(len(rows) / _BATCH)
    epochs = math.ceil(_STEPS / batches)
    optimizer = optim.Adam(optim.cosine(_RATE, epochs * batches), weight_decay=1 / len(rows))
    trainer = nn.Trainer(probe, nn.CrossEntropyLoss(), optimizer)
    trainer.fit((features - mean) / scale, labels[rows], epochs=epochs, batch_size=_BATCH)

    fitted, head = probe.state_dict(), head_of(model)
    weight = fitted["0.weight"] / scale
    bias = fitted["0.bias"] - weight @ mean
    return {f"{head}weight": weight, f"{head}bias": bias}


def _features(model: nn.Model, images: Any, rows: NDArray[np.intp]) -> NDArray[Any]:
    """Return the outputs of the last layer but one."""
    layers = model.layers
    name = list(layers)[-2] if isinstance(layers, dict) else str(len(layers) - 2)
    batches = (rows[i : i + _IMAGES_AT_ONCE] for i in range(0, len(rows), _IMAGES_AT_ONCE))
    return np.concatenate([model.features(images[batch], name)[name] for batch in batches])
