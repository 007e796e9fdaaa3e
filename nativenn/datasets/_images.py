"""Image files as arrays. This is the one module that needs Pillow."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import Shape
from nativenn._threads import get_num_threads
from nativenn.datasets._scaled import ScaledImages

try:
    from PIL import ExifTags, Image, ImageOps, JpegImagePlugin, UnidentifiedImageError
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"image files need the 'images' extra: pip install 'nativenn[images]' ({error})",
        name=error.name,
    ) from error

# Pillow recognises these formats but has no decoder for them. For EPS it would run Ghostscript.
_WITHOUT_DECODER = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")
# These have signatures that a file of another kind does not start with by chance.
_WITH_SIGNATURE = ("PNG", "JPEG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "JPEG2000")
# Cameras' raw files pose as TIFF, of which Pillow would read only the thumbnail.
_RAW_SUFFIXES = (".dng", ".cr2", ".nef", ".arw")
_GREY_MODES = ("1", "L", "LA", "F", "I", "I;16", "I;16B", "I;16L", "I;16N")
_WHITE_16_BITS = 65535

# What turns an image upright, by its EXIF orientation. From 5 on, height and width swap.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@cache
def _formats() -> list[str]:
    Image.preinit()  # This puts the common formats first.
    Image.init()
    return [name for name in Image.ID if name not in _WITHOUT_DECODER]


@cache
def _suffixes() -> frozenset[str]:
    formats = {*_formats(), "MPO"}  # Pillow's JPEG reader opens MPO files.
    return frozenset(key for key, name in Image.registered_extensions().items() if name in formats)


def is_image(path: str) -> bool:
    """Say whether a file has an image's suffix, or else an image's contents."""
    suffix = os.path.splitext(path)[1].lower()
    if suffix in _suffixes():
        return True
    if suffix in _RAW_SUFFIXES:
        return False
    try:
        Image.open(path, formats=[name for name in _WITH_SIGNATURE if name in _formats()]).close()
    except Exception as error:  # Pillow raises many kinds for bad bytes.
        return isinstance(error, Image.DecompressionBombError)
    return True


class _JpegWithoutExif(JpegImagePlugin.JpegImageFile):
    """Pillow reads a JPEG's resolution from EXIF, and refuses the file for some wrong values."""

    def getexif(self) -> Image.Exif:
        return Image.Exif()


def _open(file: BinaryIO) -> Image.Image:
    try:
        return Image.open(file, formats=_formats())
    except UnidentifiedImageError:
        file.seek(0)
        if file.read(2) != b"\xff\xd8":
            raise
    file.seek(0)
    image = _JpegWithoutExif(file)
    # This is the limit at which `Image.open` refuses a file.
    if Image.MAX_IMAGE_PIXELS and image.width * image.height > 2 * Image.MAX_IMAGE_PIXELS:
        raise Image.DecompressionBombError
    return image


@contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    with open(path, "rb") as file:
        try:
            yield _open(file)
        except UnidentifiedImageError:
            raise ValueError(f"{path} is damaged, or is no image that Pillow reads") from None
        except Image.DecompressionBombError:
            raise ValueError(f"{path} has too many pixels to read safely") from None
        except MemoryError:
            raise
        except Exception as error:  # Pillow raises many kinds for bad bytes.
            raise ValueError(f"{path} is cut off or damaged: {error}") from None


def _orientation(image: Image.Image) -> int:
    """Return the EXIF orientation that is still to be applied, or 1 if none can be read."""
    if image.format == "TIFF":  # Pillow turns these itself.
        return 1
    try:
        # The PNG class's own method would decode all pixels, to look for EXIF data after them.
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except Exception:  # Junk in the EXIF data says nothing about the pixels.
        return 1


def shape_on_disk(path: str) -> Shape:
    """Return ``(channels, height, width)`` from an image's header."""
    with _opened(path) as image:
        width, height = image.size
        if 5 <= _orientation(image) <= 8:
            width, height = height, width
        return 1 if image.mode in _GREY_MODES else 3, height, width


def read_image(path: str, shape: Shape) -> NDArray[np.uint8]:
    """Return an image as it is shown on white, scaled to cover ``shape`` and cut at its centre."""
    channels, height, width = shape
    with _opened(path) as image:
        image.draft(None, (2 * max(height, width),) * 2)  # A smaller JPEG decodes more quickly.
        image.load()
        turn = _TURNS.get(_orientation(image))
    if turn is not None:
        image = image.transpose(turn)
    if image.mode.startswith(("I", "F")):
        image = _in_8_bits(path, image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    if image.mode == "LAB":  # Pillow cannot turn this mode grey in one step.
        image = image.convert("RGB")
    image = image.convert("L" if channels == 1 else "RGB")
    if image.size != (width, height):
        image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)


def _in_8_bits(path: str, image: Image.Image) -> Image.Image:
    """Scale pixels of 16 bits, or floats, which Pillow would clip."""
    white = 1 if image.mode == "F" else _WHITE_16_BITS
    pixels = np.asarray(image)
    if not 0 <= pixels.min() <= pixels.max() <= white:
        raise ValueError(
            f"{path} has pixels from {pixels.min()} to {pixels.max()}, but those of its type must "
            f"be from 0 to {white}; scale them yourself"
        )
    if "transparency" in image.info:
        pixels = np.where(pixels == image.info["transparency"], white, pixels)
    return Image.fromarray(np.rint(pixels * (255 / white)).astype(np.uint8))


class _Pixels:
    """Indexing this reads the files that it selects."""

    def __init__(self, paths: Sequence[str], shape: Shape) -> None:
        self.paths, self.shape, self.ndim = np.array(paths, object), (len(paths), *shape), 4

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: Any) -> Any:
        first, *rest = index if isinstance(index, tuple) else (index,)
        chosen, shape = np.asarray(self.paths[first], object), self.shape[1:]
        with ThreadPoolExecutor(get_num_threads()) as pool:
            images = list(pool.map(lambda path: read_image(path, shape), chosen.flat))
        pixels = np.array(images, np.uint8).reshape(chosen.shape + shape)
        # The first index has been applied, so the others go to the axes after those it left.
        applied = [...] if first is ... else [slice(None)] * chosen.ndim
        return pixels[(*applied, *rest)]


class ImageFiles(ScaledImages):
    """Images of one ``shape`` that stay in their files until they are indexed."""

    _from_files = True

    def __init__(self, paths: Sequence[str], shape: Shape) -> None:
        self.pixels = _Pixels(paths, shape)  # type: ignore[assignment]
