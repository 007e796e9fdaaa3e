"""Finding what the wrong elements of a result have in common."""

from collections.abc import Iterator

import numpy as np

from nativenn.check._judging.rounding import Array

# With fewer wrong elements than this, a likeness of their values would be chance.
_EVIDENCE = 3


def find_pattern(got: Array, want: Array, wrong: Array) -> str | None:
    """Say where the ``wrong`` elements lie and how they are wrong, if either is plain."""
    got, want = got[wrong].astype(np.float64), want[wrong].astype(np.float64)
    with np.errstate(all="ignore"):
        likeness = next(_likenesses(got, want, float(wrong.mean())), None)
    found = (next(_places(wrong), None), likeness)
    return "; ".join(filter(None, found)) or None


def _places(wrong: Array) -> Iterator[str]:
    if wrong.all() or wrong.size < 4:
        return
    flat = np.flatnonzero(wrong)
    if flat.size == 1 and flat[0] in (0, wrong.size - 1):
        yield f"only the {'last' if flat[0] else 'first'} element"
    for axis in reversed(range(wrong.ndim)):
        length = wrong.shape[axis]
        hit = np.flatnonzero(wrong.any(tuple(i for i in range(wrong.ndim) if i != axis)))
        # The slices that are hit must be mostly wrong, or a few stray elements would fit too.
        if hit.size == length or 3 * flat.size < hit.size * (wrong.size // length):
            continue
        if hit[0] == length - hit.size:
            yield f"only the last {_slices(hit.size, axis, wrong.ndim)}, from index {hit[0]} on"
        elif hit[-1] == hit.size - 1:
            yield f"only the first {_slices(hit.size, axis, wrong.ndim)}"
        elif hit.size >= _EVIDENCE and np.ptp(np.diff(hit)) == 0 and hit[1] - hit[0] > 1:
            yield f"only one in every {_slices(hit[1] - hit[0], axis, wrong.ndim)}"
    if wrong.ndim > 1 and flat[0] == wrong.size - flat.size:
        yield f"only the last {flat.size} elements in memory"
    if wrong.ndim > 2 and flat.size >= _EVIDENCE:
        for width in (1, 2, 3):
            inner = (slice(width, -width) if n > 1 else slice(None) for n in wrong.shape[2:])
            inside = wrong[(slice(None), slice(None), *inner)]
            if inside.size * flat.size >= 4 * wrong.size and not inside.any():
                yield f"only the border, {width} wide"


def _slices(count: int, axis: int, axes: int) -> str:
    if axes == 1 or axis >= axes - 2:
        noun = "element" if axes == 1 else "column" if axis == axes - 1 else "row"
        return noun if count == 1 else f"{count} {noun}s"
    return f"{'slice' if count == 1 else f'{count} slices'} along axis {axis}"


def _likenesses(got: Array, want: Array, share: float) -> Iterator[str]:
    if not np.isfinite(want).any():
        yield "only where the answer is NaN or infinite"
    if np.isnan(got).all():
        yield "the wrong values are NaN"
    if got.size < _EVIDENCE or not np.isfinite(got - want).all() or np.ptp(want) == 0:
        return
    if np.ptp(got) == 0:
        yield f"the wrong values are all {got[0]:.7g}"
    ratio, gap = got / want, got - want
    factor, offset = np.median(ratio), np.median(gap)
    if np.quantile(np.abs(ratio - factor), 0.9) < 0.02 * min(abs(factor - 1), abs(factor)):
        yield f"a constant factor of {factor:.6g}"
    if np.quantile(np.abs(gap - offset), 0.9) < 0.02 * abs(offset):
        yield f"a constant offset of {offset:.6g}"
    relative = np.median(np.abs(gap / want))
    if relative < 2**-7 and share > 0.25:
        yield f"only about {-np.log2(relative):.0f} bits are right, as if precision were lost"
