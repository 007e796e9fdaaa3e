"""Reading an array whose size comes from a header that may be wrong."""

import io
import math
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import Shape, shape_of

Stream = IO[bytes] | io.BufferedIOBase

_CHUNK = 1 << 18


def read_array(
    source: str, stream: Stream, shape: Shape, dtype: np.dtype[Any], capacity: float
) -> NDArray[Any]:
    """Read the rest of ``stream``, at most ``capacity`` bytes, as an array in native byte order.

    Memory grows only as bytes arrive, so a header alone never causes a large allocation.
    """
    size = math.prod(shape) * dtype.itemsize
    claim = f"its header claims {size:,} bytes ({dtype.name}, shape {shape})"
    if size > capacity:
        raise ValueError(
            f"{source} is cut off or damaged: {claim}, but it holds at most {capacity:,}"
        )
    shape = shape_of(source, "the header's shape", shape)
    data = bytearray()
    while len(data) < size:
        chunk = stream.read(min(_CHUNK, size - len(data)))
        if not chunk:
            raise ValueError(f"{source} is cut off or damaged: {claim}, but it holds {len(data):,}")
        data += chunk
    # Reaching the end is also what makes a compressed stream verify its checksum.
    if stream.read(1):
        raise ValueError(f"{source} is damaged: {claim}, but it holds more")
    array = np.frombuffer(data, dtype).reshape(shape)
    return array if dtype.isnative else array.byteswap(inplace=True).view(dtype.newbyteorder())
