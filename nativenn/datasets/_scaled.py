"""Pixels that stay bytes until a batch of them is needed."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from nativenn._arguments import FLOAT32, Shape, real_array

_WHITE = np.float32(255)


class ScaledImages:
    """Integer ``pixels`` from 0 to 255, read as float32 from 0 to 1.

    Indexing converts only what it selects, and returns a new array, so a data set takes a quarter
    of the memory that floats would. ``pixels``, which may be a memory map, is not copied.
    """

    _classes: tuple[str, ...] = ()

    def __init__(self, pixels: ArrayLike) -> None:
        self.pixels: NDArray[Any] = real_array("ScaledImages: pixels", pixels)
        if self.pixels.dtype.kind not in "iu":
            raise TypeError(f"ScaledImages: pixels must be integers, not {self.pixels.dtype}")

    @property
    def shape(self) -> Shape:
        """The shape of ``pixels``."""
        return self.pixels.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self.pixels.ndim

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type that indexing returns, which is float32."""
        return FLOAT32

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, index: Any) -> NDArray[np.float32]:
        values = np.array(self.pixels[index], FLOAT32, order="C")
        values /= _WHITE
        return values

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("ScaledImages: scaled pixels cannot be had without a copy")
        return np.asarray(self[...], dtype)

    def __repr__(self) -> str:
        return f"<ScaledImages of shape {self.shape}>"
