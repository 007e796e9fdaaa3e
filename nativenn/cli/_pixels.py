"""From pixels to what a model takes, in training and in prediction alike."""

import argparse
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import Shape

USUAL_SIDE = 224
"""The side of the images that a model gets if it takes any size."""

_LUMA = np.array([0.299, 0.587, 0.114], np.float32).reshape(3, 1, 1)
_SHIFT = 8  # A crop moves an image by up to this fraction of its side.


class Normalisation(NamedTuple):
    """``(x - mean) / std``, with one entry for all channels or one for each."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)


AS_IS = Normalisation()
IMAGENET = Normalisation((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def add_normalize(parser: argparse.ArgumentParser, default: str) -> None:
    """Declare ``--normalize``."""
    parser.add_argument(
        "--normalize",
        type=_normalisation,
        metavar="HOW",
        help=f"after scaling to 0..1: imagenet, none, or MEAN,...:STD,... (default: {default})",
    )


def _normalisation(text: str) -> Normalisation:
    named = {"imagenet": IMAGENET, "none": AS_IS}
    if text.lower() in named:
        return named[text.lower()]
    try:
        means, deviations = text.split(":")
        return _checked(means.split(","), deviations.split(","))
    except ValueError:
        message = f"{text!r} is not imagenet, none, or means and deviations such as 0.5:0.25"
        raise argparse.ArgumentTypeError(message) from None


def _checked(means: Iterable[Any], deviations: Iterable[Any]) -> Normalisation:
    mean, std = tuple(map(float, means)), tuple(map(float, deviations))
    if not (mean and std and all(map(math.isfinite, mean + std)) and min(std) > 0):
        raise ValueError("the means must be finite, and the deviations above 0")
    return Normalisation(mean, std)


class Scaling(NamedTuple):
    """How the pixels were prepared that a model was trained on."""

    scaled: bool
    """Whether they were integers, and so were divided by 255."""
    normalisation: Normalisation

    def record(self) -> dict[str, Any]:
        """Return the metadata ``pixels``: the model takes ``(x / divisor - mean) / std``."""
        return {"divisor": 255 if self.scaled else 1, **self.normalisation._asdict()}


def recorded(path: str, metadata: Mapping[str, Any]) -> Scaling | None:
    """Return the scaling in a file's metadata, if it has any."""
    saved = metadata.get("pixels")
    if saved is None:
        return None
    try:
        scaled = {255: True, 1: False}[saved["divisor"]]
        return Scaling(scaled, _checked(saved["mean"], saved["std"]))
    except (ValueError, TypeError, KeyError):
        raise ValueError(
            f"{path}: the metadata 'pixels' needs a divisor of 255 or 1, a mean and a std"
        ) from None


class ImageInput(NamedTuple):
    """How a model takes an image."""

    channels: int
    size: tuple[int, int] | None
    """``None`` if it takes any."""
    channels_last: bool


def image_input(path: str, shape: Any) -> ImageInput:
    """Make sense of one sample's shape, whose free lengths are ``None``."""
    if isinstance(shape, tuple) and len(shape) == 3:
        last = shape[0] not in (1, 3) and shape[2] in (1, 3)
        channels, height, width = (shape[2], *shape[:2]) if last else shape
        if channels in (1, 3, None):
            return ImageInput(channels or 3, (height, width) if height and width else None, last)
    raise ValueError(f"{path} takes samples of shape {shape}, which are no grey or colour images")


class PreparedImages:
    """Images with a model's channels and normalisation, made a batch at a time.

    With a ``seed``, each is also flipped and shifted at random: alike whatever batch it is in.
    """

    def __init__(
        self, images: Any, channels: int, normalisation: Normalisation, seed: Shape | None = None
    ) -> None:
        count, given, *size = images.shape
        self._images, self.shape = images, (count, channels, *size)
        self._from_files = getattr(images, "_from_files", False)
        if len(size) != 2:
            raise ValueError(
                f"the data has samples of shape {images.shape[1:]}, which are no images"
            )
        if given != channels and {given, channels} != {1, 3}:
            raise ValueError(f"the images have {given} channels, but the model takes {channels}")
        if not {*map(len, normalisation)} <= {1, channels}:
            raise ValueError(
                f"--normalize has {max(map(len, normalisation))} channels, but the model takes "
                f"{channels}"
            )
        self._mean, self._std = (np.array(v, np.float32).reshape(-1, 1, 1) for v in normalisation)
        self._draws = None if seed is None else np.random.default_rng(seed).random((count, 3))

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getitem__(self, rows: Any) -> NDArray[np.float32]:
        x = np.array(self._images[rows], np.float32)
        if x.shape[1] > self.shape[1]:
            x = (x * _LUMA).sum(1, keepdims=True)
        if self._draws is not None:
            for image, draws in zip(x, self._draws[rows], strict=True):
                image[...] = _flipped_and_shifted(image, *draws)
        return (np.broadcast_to(x, (len(x), *self.shape[1:])) - self._mean) / self._std


def _flipped_and_shifted(
    image: NDArray[np.float32], flip: float, down: float, across: float
) -> NDArray[np.float32]:
    """Augment an image, given three draws between 0 and 1."""
    rows, columns = _shifted(image.shape[1], down), _shifted(image.shape[2], across)
    if flip < 0.5:
        columns = columns[::-1]
    return image[:, rows][:, :, columns]


def _shifted(length: int, draw: float) -> NDArray[np.intp]:
    """Return the indices of a crop of an axis whose ends are repeated."""
    most = length // _SHIFT
    return np.clip(np.arange(length) + int(draw * (2 * most + 1)) - most, 0, length - 1)
