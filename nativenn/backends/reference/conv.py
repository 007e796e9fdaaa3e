"""Convolution, for any number of spatial axes.

All three passes sum over the same links: in window ``o``, tap ``t`` meets pixel ``i``. Filter ``f``
sees the channels of its group, and its ``k``-th plane belongs to channel ``c``.
"""

import math
from itertools import product
from typing import Any

from nativenn.backends.reference._ieee import total
from nativenn.backends.reference._storage import Array, chunks, store, values
from nativenn.backends.reference._windows import windows
from nativenn.backends.reference.activation import activate
from nativenn.traits import Conv2d, Conv3d, Im2col, Window


class Conv(Conv2d[Array], Conv3d[Array], Im2col[Array]):
    def _conv3d_forward(self, out: Array, x: Array, w: Array, window: Window, groups: int) -> None:
        convolve(out, x, w, None, None, window, groups)

    def _conv3d_fused(
        self,
        out: Array,
        x: Array,
        w: Array,
        bias: Array | None,
        activation: str | None,
        window: Window,
        groups: int,
    ) -> None:
        convolve(out, x, w, bias, activation, window, groups)

    def _conv3d_backward_input(
        self, out: Array, dy: Array, w: Array, window: Window, groups: int
    ) -> None:
        input_gradient(out, dy, w, window, groups)

    def _conv3d_backward_filter(
        self, out: Array, x: Array, dy: Array, window: Window, groups: int
    ) -> None:
        filter_gradient(out, x, dy, window, groups)

    _conv2d_forward = _conv3d_forward
    _conv2d_fused = _conv3d_fused
    _conv2d_backward_input = _conv3d_backward_input
    _conv2d_backward_filter = _conv3d_backward_filter

    def _im2col(self, out: Array, x: Array, window: Window) -> None:
        if not out.size:
            return
        pixels = [dict(uses) for uses in by_tap(window, x, out.shape[4:])]
        columns = range(math.prod(out.shape[4:]))
        rows = product(chunks(x, 2), pixels)
        store(out, (image[at[o]] if o in at else 0.0 for image, at in rows for o in columns))

    def _col2im(self, out: Array, cols: Array, window: Window) -> None:
        if not out.size:
            return
        links, width = by_pixel(window, out, cols.shape[4:]), math.prod(cols.shape[4:])
        pixels = product(chunks(cols, 2), links)
        store(out, (total([rows[t * width + o] for o, t in uses]) for rows, uses in pixels))


def convolve(
    out: Array,
    x: Array,
    w: Array,
    bias: Array | None,
    activation: str | None,
    window: Window,
    groups: int,
) -> None:
    if not out.size:
        return
    # Without channels there is nothing to read, however large the kernel is.
    links = windows(window, x.shape[2:], out.shape[2:]) if x.size else [[]] * out[0, 0].size
    xs, ws = planes(x), planes(w)
    shifts = [0.0] * len(w) if bias is None else values(bias)
    sums = []
    for n, f in product(range(len(x)), range(len(w))):
        pairs = [(xs[n][c], ws[f][k]) for k, c in enumerate(channels_of(f, w, groups))]
        for reads in links:
            terms = [image[i] * kernel[t] for image, kernel in pairs for t, i in reads]
            sums.append(total([*terms, shifts[f]]))
    store(out, (activate(v, activation) for v in sums))


def input_gradient(out: Array, dy: Array, w: Array, window: Window, groups: int) -> None:
    if not (out.size and dy.size):
        store(out, [0.0] * out.size)
        return
    links = by_pixel(window, out, dy.shape[2:])
    dys, ws = planes(dy), planes(w)
    sums = []
    for n, c in product(range(len(out)), range(out.shape[1])):
        group, k = divmod(c, w.shape[1])
        filters = range(group * len(w) // groups, (group + 1) * len(w) // groups)
        pairs = [(dys[n][f], ws[f][k]) for f in filters]
        for uses in links:
            sums.append(total([d[o] * kernel[t] for d, kernel in pairs for o, t in uses]))
    store(out, sums)


def filter_gradient(out: Array, x: Array, dy: Array, window: Window, groups: int) -> None:
    if not (out.size and dy.size):
        store(out, [0.0] * out.size)
        return
    links = by_tap(window, x, dy.shape[2:])
    xs, dys = planes(x), planes(dy)
    sums = []
    for f in range(len(out)):
        for c in channels_of(f, out, groups):
            pairs = [(dys[n][f], xs[n][c]) for n in range(len(x))]
            for uses in links:
                sums.append(total([d[o] * image[i] for d, image in pairs for o, i in uses]))
    store(out, sums)


def planes(t: Array) -> list[list[list[Any]]]:
    """Return the elements as ``[first axis][second axis][flat spatial position]``."""
    return [chunks(sample, 1) for sample in t]


def channels_of(f: int, w: Array, groups: int) -> range:
    """Return the input channels that filter ``f`` sees."""
    group = f // (len(w) // groups)
    return range(group * w.shape[1], (group + 1) * w.shape[1])


def by_pixel(window: Window, x: Array, outputs: tuple[int, ...]) -> list[list[tuple[int, int]]]:
    """Return, for each pixel, the ``(window, tap)`` pairs that read it."""
    links: list[list[tuple[int, int]]] = [[] for _ in range(math.prod(x.shape[2:]))]
    for o, reads in enumerate(windows(window, x.shape[2:], outputs)):
        for t, i in reads:
            links[i].append((o, t))
    return links


def by_tap(window: Window, x: Array, outputs: tuple[int, ...]) -> list[list[tuple[int, int]]]:
    """Return, for each tap, the ``(window, pixel)`` pairs in which it meets the input."""
    links: list[list[tuple[int, int]]] = [[] for _ in range(math.prod(window.kernel))]
    for o, reads in enumerate(windows(window, x.shape[2:], outputs)):
        for t, i in reads:
            links[t].append((o, i))
    return links
