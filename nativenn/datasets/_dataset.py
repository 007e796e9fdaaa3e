"""Turning arrays as people store them into images and labels that a model can train on."""

import os
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import Shape, per_axis
from nativenn._files import expanded
from nativenn.datasets._folders import subfolders
from nativenn.datasets._idx import FILE_NAME, find_files, named_like_idx, read_idx
from nativenn.datasets._layout import Classes, Layout, find_layout
from nativenn.datasets._npz import read_npz
from nativenn.datasets._scaled import ScaledImages

_CHANNEL_COUNTS = (1, 3, 4)
# A larger label is an identifier or damage, and would size an output layer of gigabytes.
_MAX_LABEL = 99_999
_LARGEST_SIDE = 224
_DEEPEST = 2  # torchvision keeps its files two folders down, in MNIST/raw.
_QMNIST_COLUMNS = 8  # The class comes first, and then who wrote the digit.
_TABLE_SUFFIXES = {".csv", ".tsv", ".xls", ".xlsx", ".ods", ".parquet", ".feather", ".arff"}
TABLE_ADVICE = "tables go to the Classifier and the Regressor of nativenn.sklearn"

Source = Path | list[Path] | Layout
"""Where a data set lies: in an archive, in four IDX files, or in image files."""

SAMPLE = Path(__file__).with_name("sample")
_FASHION = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)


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

    @property
    def class_names(self) -> list[str]:
        """The name of each label: its folder's, or else its number."""
        return list(getattr(self.x_train, "_classes", ()) or map(str, range(self.num_classes)))


def load(path: str | os.PathLike[str], *, size: int | Shape | None = None) -> Dataset:
    """Read a folder of class folders of images, one of MNIST-style IDX files, or an ``.npz`` file.

    Integer images are scaled from [0, 255] to [0, 1], batch by batch; float images stay as they
    are. ``(N, H, W)`` gains a channel axis, and ``(N, H, W, C)`` with 1, 3 or 4 channels becomes
    ``(N, C, H, W)``. Labels are whole numbers from 0, of any type, flat or in one column.
    Anything else raises a `ValueError` that names the file and the cause.

    Image files are scaled and cut to ``size``, a side or ``(height, width)``. By default that is
    their own if they share one, and else their usual shorter side, and never more than 224.
    A warning counts any images below the folder that are not used.
    """
    source = locate(path)
    for left_out in source.passed_over if isinstance(source, Layout) else ():
        if left_out.may_be_images:
            warnings.warn(f"load: {left_out}", stacklevel=2)
    return read(source, size)


def read(source: Source, size: int | Shape | None) -> Dataset:
    """Return the data set that `locate` found."""
    if isinstance(source, Layout):
        sides = None if size is None else per_axis("load", "size", size, 2, 1)
        return _of_image_files(source, sides)
    if size is not None:
        holder = source[0].parent if isinstance(source, list) else source
        raise ValueError(f"load: size is for image files, but {holder} holds arrays")
    if isinstance(source, list):
        names, arrays = [str(file) for file in source], [read_idx(file) for file in source]
    else:
        names = [f"{key} in {source}" for key in Dataset._fields]
        arrays = read_npz(source, Dataset._fields)
    x_train, y_train = _labelled(names[0], arrays[0], names[1], arrays[1])
    x_test, y_test = _labelled(names[2], arrays[2], names[3], arrays[3])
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
    data = load(SAMPLE)
    data.x_train._classes = _FASHION  # type: ignore[union-attr]
    return data


def files_of(source: Source) -> list[str | Path]:
    """List the files of a data set, with those that are not read, such as gzipped twins."""
    if isinstance(source, Layout):
        groups = [*source.train.values(), *source.test.values()]
        groups += [left_out.paths for left_out in source.passed_over if left_out.may_be_images]
        return [path for paths in groups for path in paths]
    if isinstance(source, list):
        return [*named_like_idx(source[0].parent)]
    return [source]


def is_table(path: str | Path) -> bool:
    """Say whether a file's name is that of a table, which may be compressed."""
    name = re.sub(r"\.(gz|bz2|xz|zip|zst)$", "", os.fspath(path).lower())
    return os.path.splitext(name)[1] in _TABLE_SUFFIXES


def locate(given: str | os.PathLike[str]) -> Source:
    """Find the files of the data set at a path."""
    if not os.fspath(given):
        raise ValueError("the path of the data set is empty")
    path = Path(expanded(given))
    if not path.is_dir():
        if path.is_file() and FILE_NAME.fullmatch(path.name):
            return find_files(path)
        if is_table(path):
            raise ValueError(f"{path} is a table, and not a set of images; {TABLE_ADVICE}")
        return path
    level = [path]
    for _ in range(_DEEPEST + 1):
        if found := [folder for folder in level if named_like_idx(folder)]:
            if len(found) > 1:
                raise ValueError(
                    f"{path} holds several data sets; give one of {', '.join(map(str, found))}"
                )
            return find_files(found[0])
        level = [sub for folder in level for sub in subfolders(folder) if os.access(sub, os.R_OK)]
    if subfolders(path) and (layout := find_layout(path)):
        return layout
    if tables := sorted(filter(is_table, os.listdir(path))):
        raise ValueError(
            f"{path} has no class folders of images, but the table {tables[0]}; {TABLE_ADVICE}"
        )
    return find_files(path)


def _of_image_files(layout: Layout, size: Shape | None) -> Dataset:
    from nativenn.datasets._images import ImageFiles, shape_on_disk

    names = tuple(layout.train)
    train_paths, y_train = _paths_and_labels(layout.train, names)
    test_paths, y_test = _paths_and_labels(layout.test, names)
    shapes = np.array([shape_on_disk(path) for path in train_paths + test_paths])
    shape = (int(shapes[:, 0].max()), *(size or _usual_size(shapes[:, 1:])))
    x_train = ImageFiles(train_paths, shape)
    x_train._classes = names
    return Dataset(x_train, y_train, ImageFiles(test_paths, shape), y_test)


def _paths_and_labels(
    classes: Classes, names: tuple[str, ...]
) -> tuple[list[str], NDArray[np.int64]]:
    paths = [path for members in classes.values() for path in members]
    labels = np.array([names.index(name) for name in classes], np.int64)
    return paths, labels.repeat([len(members) for members in classes.values()])


def _usual_size(sizes: NDArray[Any]) -> Shape:
    """Return the size that all images share, or else a square of their usual shorter side."""
    if (sizes == sizes[0]).all() and sizes.max() <= _LARGEST_SIDE:
        return tuple(sizes[0].tolist())
    side = min(int(np.median(sizes.min(1))), _LARGEST_SIDE)
    return side, side


def _labelled(
    x_name: str, x: NDArray[Any], y_name: str, y: NDArray[Any]
) -> tuple[ScaledImages | NDArray[Any], NDArray[np.int64]]:
    images, labels = as_images(x_name, x), _labels(y_name, y)
    if len(images) != len(labels):
        raise ValueError(
            f"{x_name} has {len(images):,} images, but {y_name} has {len(labels):,} labels"
        )
    return images, labels


def as_images(name: str, x: NDArray[Any]) -> ScaledImages | NDArray[Any]:
    """Return stored images with channels on axis 1, and scaled if they are integers."""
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
    qmnist = y.shape[1:] == (_QMNIST_COLUMNS,) and y.dtype.kind in "iu" and y.max(initial=0) > 1
    if y.shape[1:] == (1,) or qmnist:
        y = y[:, 0]
    if y.ndim != 1:
        one_hot = y.ndim == 2 and (np.count_nonzero(y, axis=1) == 1).all()
        hint = "; for one-hot rows, store y.argmax(axis=1)" if one_hot else ""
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
