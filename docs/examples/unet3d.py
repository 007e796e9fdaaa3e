"""A small 3-D U-Net that learns to find balls in noisy volumes.

It trains on volumes of 12 x 12 x 12 and then segments larger ones, which works because none of its
parameters depends on the size. Each length must be a multiple of 4, for the two poolings.
"""

import argparse

import numpy as np

from nativenn import nn, optim


def block(channels):
    return [nn.Conv3d(channels, 3, padding="same", bias=False), nn.BatchNorm(), nn.ReLU()]


def level(channels, *deeper):
    """Return one level of the U. Its empty branch is the skip connection."""
    if not deeper:
        return block(channels)
    below = [nn.MaxPool3d(2), level(*deeper), nn.Interpolate(scale_factor=2, mode="linear")]
    return [block(channels), nn.Concat([[], below]), block(channels)]


def volumes(rng, count, shape, balls):
    """Return volumes ``(N, 1, D, H, W)``, and labels ``(N, D, H, W)`` that are 1 inside a ball.

    The noise is as strong as the signal, so a voxel's own value says little.
    """
    grid = np.stack(np.indices(shape), axis=-1)
    labels = np.zeros((count, *shape), np.uint8)
    for mask in labels:
        for _ in range(balls):
            centre, radius = rng.uniform(2, np.subtract(shape, 3)), rng.uniform(3, 5)
            mask[np.linalg.norm(grid - centre, axis=-1) < radius] = 1
    return (labels + rng.normal(0, 1, labels.shape))[:, None].astype(np.float32), labels


def dice(found, truth):
    """Return the overlap of two masks, from 0 to 1."""
    return 2 * np.sum(found & truth) / (found.sum() + truth.sum())


def main(backend="native", epochs=6):
    rng = np.random.default_rng(0)
    x, y = volumes(rng, 48, (12, 12, 12), balls=1)
    large, truth = volumes(rng, 2, (24, 32, 40), balls=12)

    model = nn.Model([level(4, 8, 8), nn.Conv3d(2, 1)], x.shape[1:], backend=backend, seed=0)
    print(model)
    trainer = nn.Trainer(model, nn.CrossEntropyLoss(), optim.Adam(lr=0.01))
    trainer.fit(x, y, epochs=epochs, batch_size=4, progress=True)

    found = model.predict(large).argmax(axis=1)
    scores = {"U-Net": dice(found, truth), "threshold": dice(large[:, 0] > 0.5, truth)}
    for name, score in scores.items():
        print(f"Dice score on volumes of {found.shape[1:]}, by {name}: {score:.3f}")
    return found, scores


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="native")
    parser.add_argument("--epochs", type=int, default=6)
    main(**vars(parser.parse_args()))
