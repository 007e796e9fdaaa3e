"""Named error bounds. A comparison in a test is exact, or uses one of these."""

import numpy as np

ROUNDING = 32
"""Rounding units for one formula or a sum of a few hundred terms, relative to the terms' size.

Each step loses at most half a unit and the losses mostly cancel; ``exp`` and its kin add a few.
"""

LONG_SUM = 256
"""Rounding units for a sum of up to 2**17 equal terms, whose errors do not cancel.

A block of ``b`` terms loses up to ``b / 4`` units, and blocks hold up to about a thousand. A plain
running sum in float32 loses thousands.
"""

WINOGRAD = 128
"""Rounding units for Winograd's algorithm on ordinary values, relative to the largest result.

Its transforms magnify the rounding of the direct sum about tenfold, and more for 5x5 filters.
"""

PRINTED = 1e-6
"""For known answers that are written with six or seven digits: a unit in the last of them."""

FINITE_STEP = 1e-5
FINITE_DIFFERENCE = 1e-7
"""For a central difference in float64, relative to the size of the terms.

It errs by ``FINITE_STEP**2`` times the third derivative plus ``eps / FINITE_STEP``, which are each
near 1e-10 for inputs of order 1. A wrong gradient errs by order 1.
"""


def assert_exact(actual, expected):
    """Require equal shapes and equal elements, with NaN equal to NaN."""
    assert np.shape(actual) == np.shape(expected)
    if not np.array_equal(actual, expected):  # which is far quicker, and usually enough
        np.testing.assert_array_equal(actual, expected)


def assert_within(actual, expected, bound):
    """Require each element within ``bound``, and NaN and infinities in the same places."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    finite = np.isfinite(expected)
    assert_exact(actual[~finite], expected[~finite])
    errors = np.abs(actual[finite] - expected[finite])
    bounds = np.broadcast_to(bound, expected.shape)[finite]
    wrong = np.flatnonzero(~(errors <= bounds))
    assert not wrong.size, (
        f"{wrong.size} of {expected.size} elements differ, the first at "
        f"{np.argwhere(finite)[wrong[0]].tolist()}: {actual[finite][wrong[0]]} should be "
        f"{expected[finite][wrong[0]]} within {bounds[wrong[0]]:.3g}"
    )


def assert_rounded(actual, expected, *, scale=None, units=ROUNDING, dtype=None):
    """Require each element within ``units`` rounding units of ``dtype``, by default its own.

    ``scale`` is the size of the terms that make an element, such as the sum of their absolute
    values. It defaults to the expected element, which suits results without cancellation.
    Subnormal results may be flushed to zero.
    """
    limits = np.finfo(np.asarray(actual).dtype if dtype is None else dtype)
    size = np.abs(np.asarray(expected if scale is None else scale, np.float64))
    assert_within(actual, expected, units * float(limits.eps) * size + float(limits.tiny))
