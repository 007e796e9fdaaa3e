"""Turning arrays as people store them into images and labels that a model can train on."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import Shape
from nativenn.datasets._idx import FILE_NAME, find_files, read_idx
from nativenn.datasets._npz import read_npz
from nativenn.datasets._scaled import ScaledImages

_CHANNEL_COUNTS = (1, 3, 4)
# A larger label is an identifier or damage, and would size an output layer of gigabytes.
_MAX_LABEL = 99_999


class Dataset(NamedTuple):
    """Images, with channels on axis 1, and their int64 labels, for training and for testing."""

    x_train: ScaledImages | NDArray[Any]
    y_train: NDArray[np.int64]
    x_test: ScaledImages | NDArray[Any]
    y_test: NDArray[np.int64]

    @property
    def input_shape(self) -> Shape:
        """The shape of one image, as `nativenn.nn.Model` takes it."""
        return self.x_train.shape[1:]

    @property
    def num_classes(self) -> int:
        """One more than the largest label."""
        return int(max(self.y_train.max(), self.y_test.max())) + 1


def load(path: str | os.PathLike[str]) -> Dataset:
    """Read a folder of four MNIST-style IDX files, or an ``.npz`` file with `Dataset`'s fields.

    Integer images are scaled from [0, 255] to [0, 1], batch by batch; float images stay as they
    are. ``(N, H, W)`` gains a channel axis, and ``(N, H, W, C)`` with 1, 3 or 4 channels becomes
    ``(N, C, H, W)``. Labels are whole numbers from 0, of any type, flat or in one column.
    Anything else raises a `ValueError` that names the file and the cause.
    """
    if not os.fspath(path):
        raise ValueError("the path of the data set is empty")
    path = Path(path).expanduser()
    if path.is_dir() or (path.is_file() and FILE_NAME.fullmatch(path.name)):
        files = find_files(path)
        names, arrays = [str(file) for file in files], [read_idx(file) for file in files]
    else:
        names = [f"{key} in {path}" for key in Dataset._fields]
        arrays = read_npz(path, Dataset._fields)
    x_train, y_train = _split(names[0], arrays[0], names[1], arrays[1])
    x_test, y_test = _split(names[2], arrays[2], names[3], arrays[3])
    if x_train.shape[1:] != x_test.shape[1:]:
        raise ValueError(
            f"{names[0]} has images of shape {x_train.shape[1:]}, but {names[2]} has "
            f"{x_test.shape[1:]}"
        )
    if type(x_train) is not type(x_test):
        raise ValueError(
            f"{names[0]} has type {arrays[0].dtype}, but {names[2]} has {arrays[2].dtype}; only "
            "integer images are scaled, so store both the same way"
        )
    return Dataset(x_train, y_train, x_test, y_test)


def load_sample() -> Dataset:
    """Return 2,000 training and 500 test images of Fashion-MNIST, equally many of each class.

    The images and labels are Zalando SE's, under the MIT licence; see ``sample/LICENSE``.
    """
    return load(Path(__file__).with_name("sample"))


def _split(
    x_name: str, x: NDArray[Any], y_name: str, y: NDArray[Any]
) -> tuple[ScaledImages | NDArray[Any], NDArray[np.int64]]:
    images, labels = _images(x_name, x), _labels(y_name, y)
    if len(images) != len(labels):
        raise ValueError(
            f"{x_name} has {len(images):,} images, but {y_name} has {len(labels):,} labels"
        )
    return images, labels


def _images(name: str, x: NDArray[Any]) -> ScaledImages | NDArray[Any]:
    if x.ndim < 2:
        raise ValueError(f"{name} has shape {x.shape}, but images have a shape such as (N, H, W)")
    if x.size == 0:
        raise ValueError(f"{name} is empty: its shape is {x.shape}")
    if x.ndim == 3:
        x = x[:, None]
    elif x.ndim > 3 and x.shape[-1] in _CHANNEL_COUNTS and x.shape[1] not in _CHANNEL_COUNTS:
        x = np.moveaxis(x, -1, 1)
    if x.dtype == np.uint8:
        return ScaledImages(x)
    # The extremes reveal NaN and infinity too, and need no array of the data's size.
    low, high = x.min(), x.max()
    if x.dtype.kind in "iu":
        if low < 0 or high > 255:
            raise ValueError(
                f"{name} has integers from {low} to {high}, but integer pixels must be from 0 to "
                "255; scale them yourself, and store them as floats"
            )
        return ScaledImages(x)
    if not (np.isfinite(low) and np.isfinite(high)):
        first = next(i for i, image in enumerate(x) if not np.isfinite(image).all())
        raise ValueError(f"{name} has NaN or infinity, first in image {first}")
    return x


def _labels(name: str, y: NDArray[Any]) -> NDArray[np.int64]:
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    if y.ndim != 1:
        hint = "; for one-hot rows, store y.argmax(axis=1)" if y.ndim == 2 else ""
        raise ValueError(f"{name} has shape {y.shape}, but labels have shape (N,) or (N, 1){hint}")
    with np.errstate(invalid="ignore", over="ignore"):
        values = y.astype(np.float64)
        valid = (values >= 0) & (values <= _MAX_LABEL) & (values == np.floor(values))
    if not valid.all():
        first = int(valid.argmin())
        raise ValueError(
            f"{name} has the label {y[first]} at index {first}, but a label must be a whole "
            f"number from 0 to {_MAX_LABEL:,}"
        )
    return values.astype(np.int64)
