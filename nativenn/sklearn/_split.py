"""Choosing the samples that early stopping holds out."""

import math

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.intp]


def split(
    rows: Indices, labels: Indices, share: float, rng: np.random.RandomState
) -> tuple[Indices, Indices]:
    """Return the rows to train on and those to validate on, with about ``share`` of each class.

    ``labels`` numbers the class of each row. Every class keeps a row for training, which
    scikit-learn's stratified split neither promises nor allows for a class of one. If no row can
    be spared, the training rows serve for validation too.
    """
    shuffled = rng.permutation(len(rows))
    rows, labels = rows[shuffled], labels[shuffled]
    class_sizes = np.bincount(labels)
    by_class = np.argsort(labels, kind="stable")
    class_starts = np.cumsum(class_sizes) - class_sizes
    rank_in_class = np.empty(len(rows), np.intp)
    rank_in_class[by_class] = np.arange(len(rows)) - class_starts[labels[by_class]]

    # Each class is spread evenly from 0 to 1, so the lowest positions hold all in proportion.
    position = (rank_in_class + 0.5) / class_sizes[labels]
    spare = np.flatnonzero(rank_in_class < class_sizes[labels] - 1)
    held_out = spare[np.argsort(position[spare], kind="stable")[: math.ceil(share * len(rows))]]
    if not len(held_out):
        return rows, rows
    return np.delete(rows, held_out), rows[held_out]
