"""Image files as arrays. This is the one module that needs Pillow."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import Shape
from nativenn._threads import get_num_threads
from nativenn.datasets._scaled import ScaledImages

try:
    from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"image files need the 'images' extra: pip install 'nativenn[images]' ({error})",
        name=error.name,
    ) from error

# What files that are named .png or .jpg turn out to be.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_GREY = ("1", "L", "LA", "I", "I;16", "I;16B")
_TURNED = (5, 6, 7, 8)  # the EXIF orientations that swap height and width


@contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    with open(path, "rb") as file:
        try:
            yield Image.open(file, formats=_FORMATS)
        except UnidentifiedImageError:
            raise ValueError(f"{path} is damaged, or no PNG or JPEG image") from None
        except Image.DecompressionBombError:
            raise ValueError(f"{path} has too many pixels to read safely") from None
        except MemoryError:
            raise
        except Exception as error:  # Pillow raises many kinds for bad bytes.
            raise ValueError(f"{path} is cut off or damaged: {error}") from None


def shape_on_disk(path: str) -> Shape:
    """Return ``(channels, height, width)`` from an image's header."""
    with _opened(path) as image:
        # For a PNG file without EXIF data so far, Pillow would decode all pixels to look further.
        exif = image.getexif() if "exif" in image.info else {}
        size = image.size if exif.get(ExifTags.Base.Orientation) in _TURNED else image.size[::-1]
        return (1 if image.mode in _GREY else 3, *size)


def read_image(path: str, shape: Shape) -> NDArray[np.uint8]:
    """Return an image as it is shown on white, scaled to cover ``shape`` and cut at its centre."""
    channels, height, width = shape
    with _opened(path) as image:
        image.draft(None, (2 * max(height, width),) * 2)  # JPEG decodes a smaller size quickly
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # Pillow would clip 16 bits, and not scale them.
            deep = np.asarray(image)
            deep = np.where(deep == image.info.get("transparency", -1), 65535, deep)
            image = Image.fromarray(np.rint(deep / 257).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("L" if channels == 1 else "RGB")
        if image.size != (width, height):
            image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
        return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)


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
        return pixels[(*([...] if first is ... else [slice(None)] * chosen.ndim), *rest)]


class ImageFiles(ScaledImages):
    """Images of one ``shape`` that stay in their files until they are indexed."""

    _from_files = True

    def __init__(self, paths: Sequence[str], shape: Shape) -> None:
        self.pixels = _Pixels(paths, shape)  # type: ignore[assignment]
