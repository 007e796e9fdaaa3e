"""A model's file, with the scaling and the class names that go with it."""

import zipfile
from argparse import Namespace
from functools import cached_property
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import Shape
from nativenn._files import replacing
from nativenn._graph.trees import flatten
from nativenn.cli._class_names import read_class_names
from nativenn.cli._metadata import SETTINGS_KEY, metadata_of
from nativenn.cli._model_file import open_model
from nativenn.cli._pixels import AS_IS, USUAL_SIDE, PreparedImages, image_input, recorded
from nativenn.cli._probabilities import ends_in_probabilities, probabilities
from nativenn.cli._terminal import warn
from nativenn.datasets import ScaledImages
from nativenn.datasets._dataset import as_images
from nativenn.datasets._npz import read_arrays
from nativenn.nn._names import listed

# The names of the samples in an archive that holds other arrays too.
_SAMPLE_KEYS = ("x_test", "test_images", "x")


class Predictor:
    """Classifies images, and writes the outputs for files of arrays."""

    def __init__(self, args: Namespace) -> None:
        self._args, self._path = args, args.model
        self._model = open_model(args.model, args.backend)
        metadata = metadata_of(args.model, self._model.layers)
        saved = recorded(args.model, metadata)
        self._trained_on_bytes = saved is not None and saved.scaled
        self._trained_on_floats = saved is not None and not saved.scaled
        # A checkpoint of `train` without the record was trained on pixels from 0 to 1.
        self._knows_scaling = bool(saved or SETTINGS_KEY in metadata or args.normalize)
        self._normalisation = args.normalize or (saved.normalisation if saved else AS_IS)
        self._takes_integers = self._model._inputs.dtypes[0] is not None
        self._names = read_class_names(args.classes) if args.classes else metadata.get("classes")
        self._squashed: bool | None = None

    @cached_property
    def image_shape(self) -> Shape:
        """The channels, height and width at which image files are read."""
        channels, size, _ = image_input(self._path, self._model.input_shape)
        if self._trained_on_floats:
            raise ValueError(f"{self._path} was trained on floats; give it .npy or .npz files")
        if not (self._knows_scaling or self._takes_integers):
            warn(
                f"note: {self._path} records no scaling, so pixels go from 0 to 1; a model that "
                "was trained on ImageNet needs --normalize imagenet"
            )
        return channels, *(size or (USUAL_SIDE, USUAL_SIDE))

    def scores(self, pixels: NDArray[np.uint8]) -> NDArray[Any]:
        """Return a row with the model's first output for each image."""
        x = self._prepared(ScaledImages(pixels))
        scores = flatten(self._model.predict(x))[0][0]
        if self._squashed is None:
            self._squashed = ends_in_probabilities(self._model, x.shape[1:])
        # A single number is the probability of one class only if a sigmoid made it.
        axes = sum(length > 1 for length in scores.shape[1:])
        if axes > 1 or (axes == 0 and not self._squashed):
            raise ValueError(f"{self._path} gives {scores.shape[1:]} for an image, and no classes")
        rows: NDArray[Any] = scores.reshape(len(pixels), -1)
        if self._names is not None:
            self._check_names(rows.shape[1])
        return rows

    def _check_names(self, count: int) -> None:
        source = self._args.classes or f"the metadata of {self._path}"
        if not isinstance(self._names, list):
            raise ValueError(f"the classes in {source} are not a list")
        if len(self._names) != count:
            raise ValueError(
                f"the model has {count} classes, but {source} names {len(self._names)}: "
                f"{listed(self._names, 3)}"
            )

    def top_classes(self, scores: NDArray[Any]) -> list[dict[str, Any]]:
        """Return the likeliest classes, given one image's row of `scores`."""
        found = probabilities(scores, bool(self._squashed))
        names = self._names or range(len(found))
        best = np.argsort(-found, kind="stable")[: self._args.top].tolist()
        return [{"label": i, "class": str(names[i]), "probability": found[i]} for i in best]

    def _prepared(self, images: Any) -> Any:
        """Return images with the model's channels, scaling and order of axes."""
        shape = self._model.input_shape
        if not isinstance(shape, tuple) or len(shape) != 3:
            return images
        if images.shape[1:] == shape and self._normalisation == AS_IS and not self._takes_integers:
            return images
        channels, _, channels_last = image_input(self._path, shape)
        if self._takes_integers:  # Such a graph does its own scaling.
            x = np.rint(PreparedImages(images, channels, AS_IS)[:] * 255)
        else:
            x = PreparedImages(images, channels, self._normalisation)[:]
        return np.moveaxis(x, 1, 3) if channels_last else x

    @property
    def has_one_output(self) -> bool:
        """Whether the outputs are one array, and not a tuple or a dict of them."""
        shape = self._model.output_shape
        return not isinstance(shape, dict) and not any(isinstance(n, tuple) for n in shape or ())

    def write_outputs(self, path: str, target: str) -> list[Shape]:
        """Write the outputs for a file of arrays, and return their shapes."""
        results = self._model.predict(self._read_batch(path))
        arrays = flatten(results)[0]
        with replacing(target) as file:
            if self.has_one_output and not target.lower().endswith(".npz"):
                np.save(file, results)
            else:
                named = results if isinstance(results, dict) else dict(enumerate(arrays))
                _save_archive(file, named)
        return [array.shape for array in arrays]

    def _read_batch(self, path: str) -> Any:
        arrays, names = read_arrays(path), self._model._inputs.names
        if names:
            if missing := [name for name in names if name not in arrays]:
                raise ValueError(f"{path} lacks {listed(missing)}, which the model takes by name")
            return {name: arrays[name] for name in names}
        keys = list(arrays) if len(arrays) == 1 else [key for key in _SAMPLE_KEYS if key in arrays]
        if not keys:
            raise ValueError(f"{path} holds {listed(arrays)}; give one array, or name it x")
        x = arrays[keys[0]]
        if self._model._inputs.batched and x.shape in self._shapes_of_one_sample():
            x = x[None]
        if not self._knows_scaling:
            return x
        if self._trained_on_floats:
            x = x.astype(np.float32)
        elif self._trained_on_bytes and _are_raw_pixels_in_floats(x):
            x = x.astype(np.int64)
        return self._prepared(as_images(path, x))

    def _shapes_of_one_sample(self) -> list[Any]:
        shape = self._model.input_shape
        if not self._knows_scaling or len(shape or ()) != 3:
            return [shape]
        channels, *size = shape
        if channels == 1:
            return [shape, (*size, channels), tuple(size)]
        return [shape, (*size, channels)]


def _are_raw_pixels_in_floats(x: NDArray[Any]) -> bool:
    return bool(x.dtype.kind == "f" and x.max(initial=0) > 1 and (x % 1 == 0).all())


def _save_archive(file: BinaryIO, arrays: dict[Any, NDArray[Any]]) -> None:
    """Do as `numpy.savez` does, which cannot take an array named ``file``."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
