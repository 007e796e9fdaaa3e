from typing import Any

import numpy as np

from nativenn.backends.native._base import Array

def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array: ...
def are_plain(out: object, /, *inputs: object) -> bool: ...
