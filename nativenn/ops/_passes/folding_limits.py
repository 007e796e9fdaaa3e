"""Which scales and shifts can move into a layer's weights and leave its results as they are."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# Scaled filters make terms that may overflow and then cancel to NaN, although the scaled sum is
# finite or only infinite. Under this limit that takes terms above 1e33.
_LARGEST_SCALE = 2.0**16
# A much smaller scale makes filters that underflow, and lose their digits.
_SMALLEST_SCALE = 2.0**-80

# Adding a number rounds to its last place, and some networks add a huge one for just that effect.
# Under this limit, a shift that is added earlier, or with another, moves a result by about 1e-5.
_LARGEST_SHIFT = 2.0**8


def is_moderate_scale(scale: NDArray[Any]) -> bool:
    """Say whether filters can take in this scale. NaN is not moderate."""
    sizes = np.abs(scale[scale != 0])
    return bool(sizes.max(initial=1) <= _LARGEST_SCALE and sizes.min(initial=1) >= _SMALLEST_SCALE)


def are_moderate_shifts(*shifts: NDArray[Any]) -> bool:
    """Say whether these shifts can become one bias."""
    return all(np.abs(shift).max(initial=0) <= _LARGEST_SHIFT for shift in shifts)
