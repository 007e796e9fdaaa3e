"""The windows of channels-last images, as the rows of a matrix."""

import math
from collections.abc import Iterator

import numpy as np

from nativenn.backends.numpy._arrays import Array
from nativenn.backends.numpy._taps import taps
from nativenn.traits import Window

# Samples are taken in runs whose patches have about this many elements, whatever the batch size.
_ELEMENTS = 2**21


def patches(x: Array, out: Array, window: Window | None, fill: float = 0) -> Array:
    """Return ``(*out.shape[:-1], taps, C)``. With no window, each row of ``x`` is its own."""
    if window is None:
        return x[..., None, :]
    found = np.full((*out.shape[:3], *window.kernel, x.shape[3]), fill, x.dtype)
    for row in taps(window, 0, x.shape[1], out.shape[1]):
        for column in taps(window, 1, x.shape[2], out.shape[2]):
            read = x[:, row.inputs, column.inputs]
            found[:, row.outputs, column.outputs, row.number, column.number] = read
    return found.reshape(*out.shape[:3], math.prod(window.kernel), x.shape[3])


def runs(x: Array, out: Array, window: Window | None) -> Iterator[slice]:
    """Cut a batch into parts whose patches are small."""
    if window is None:
        return iter([slice(None)])
    count = max(1, _ELEMENTS // max(1, math.prod((*out.shape[1:3], *window.kernel, x.shape[3]))))
    return (slice(start, start + count) for start in range(0, len(x), count))
