"""What ``nativenn predict`` does."""

import itertools
import json
import os
import sys
import zipfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._files import expanded, replacing
from nativenn._graph.trees import flatten
from nativenn.cli._model_file import METADATA_KEY, metadata_of, open_model
from nativenn.cli._outputs import check_output
from nativenn.cli._pixels import AS_IS, USUAL_SIDE, Prepared, image_input, recorded
from nativenn.datasets._dataset import as_images
from nativenn.datasets._folders import images_below
from nativenn.datasets._npz import read_arrays
from nativenn.nn._names import listed

_BATCH = 16
_UNKNOWN_SCALING = (
    "records no scaling, so pixels go from 0 to 1; ImageNet's need --normalize imagenet"
)
_SAMPLES = ("x_test", "test_images", "x")  # in an archive that holds other arrays too


def predict(args: Namespace) -> int:
    """Run the command and return its exit status."""
    files = [file for given in args.files for file in _files(given)]
    if args.output and sum(map(_holds_arrays, files)) != 1:
        raise ValueError("--output is for the results of one .npy or .npz file")
    predictor, rows = _Predictor(args, files), []
    for arrays, group in itertools.groupby(files, _holds_arrays):
        for row in map(predictor.write, group) if arrays else predictor.classify(list(group)):
            rows.append(row)
            if not args.json:
                print(_line(row), flush=True)
    if args.json:
        print(json.dumps(rows, indent=2))
    return 0


def _files(given: str) -> list[str]:
    if not os.path.isdir(path := expanded(given)):
        os.stat(path)
        return [path]
    if images := list(images_below(Path(path))):
        return images
    raise ValueError(f"{given} holds no PNG or JPEG file")


def _holds_arrays(path: str) -> bool:
    return path.lower().endswith((".npy", ".npz"))


def _line(row: dict[str, Any]) -> str:
    if "top" in row:
        found = ", ".join(f"{entry['class']} {entry['probability']:.1%}" for entry in row["top"])
    else:
        found = f"wrote {row['output']}, of shape {' and '.join(map(str, row['shapes']))}"
    return f"{row['file']}: {found}"


class _Predictor:
    def __init__(self, args: Namespace, files: list[str]) -> None:
        self._args, self._model = args, open_model(args.model, args.backend)
        metadata = metadata_of(args.model)
        known = recorded(args.model, metadata)
        self._divides = known is not None and known[0]
        # Before it kept a record, `train` always scaled integers and did nothing else.
        self._known = known is not None or METADATA_KEY in metadata or args.normalize is not None
        self._scaled, normalisation = known or (True, AS_IS)
        self._normalisation = args.normalize or normalisation
        self._names = metadata.get("classes") if args.classes is None else _lines(args.classes)
        self._inputs = {"the command": [args.model, args.classes, *files]}
        self._written: list[str] = []

    def classify(self, paths: list[str]) -> Iterator[dict[str, Any]]:
        """Yield the top classes of each image."""
        from nativenn.datasets._images import ImageFiles

        channels, size, _ = image_input(self._args.model, self._model.input_shape)
        if not self._scaled:
            raise ValueError(
                f"{self._args.model} was trained on floats; give it .npy or .npz files"
            )
        if not (self._known or self._model._inputs.dtypes[0]):
            print(f"note: {self._args.model} {_UNKNOWN_SCALING}", file=sys.stderr)
        for start in range(0, len(paths), _BATCH):
            some = paths[start : start + _BATCH]
            images = ImageFiles(some, (channels, *(size or (USUAL_SIDE,) * 2)))
            scores = flatten(self._model.predict(self._prepared(images)))[0][0]
            for path, row in zip(some, scores, strict=True):
                yield {"file": path, "top": self._top(row)}

    def _prepared(self, images: Any) -> Any:
        shape, whole = self._model.input_shape, self._model._inputs.dtypes[0]
        if len(shape or ()) != 3 or (
            images.shape[1:] == shape and self._normalisation == AS_IS and not whole
        ):
            return images
        channels, _, last = image_input(self._args.model, shape)
        if whole:  # Such a graph does its own scaling.
            x = np.rint(Prepared(images, channels, AS_IS)[:] * 255)
        else:
            x = Prepared(images, channels, self._normalisation)[:]
        return np.moveaxis(x, 1, 3) if last else x

    def _top(self, scores: NDArray[Any]) -> list[dict[str, Any]]:
        if scores.squeeze().ndim != 1:
            raise ValueError(
                f"{self._args.model} gives {scores.shape} for an image, and no classes"
            )
        scores = scores.astype(np.float64).reshape(-1)
        if not np.isfinite(scores.max()):
            raise ValueError(f"{self._args.model} gives scores that are not finite")
        if scores.min() < 0 or abs(scores.sum() - 1) > 1e-4:  # or they are probabilities already
            scores = np.exp(scores - np.logaddexp.reduce(scores))
        names = range(scores.size) if self._names is None else self._names
        if not isinstance(names, (list, range)) or len(names) != scores.size:
            raise ValueError(
                f"the model has {scores.size} classes, but not as many names are given"
            )
        best = np.argsort(-scores, kind="stable")[: self._args.top].tolist()
        return [{"label": i, "class": str(names[i]), "probability": scores[i]} for i in best]

    def write(self, path: str) -> dict[str, Any]:
        """Write the outputs for a file of arrays."""
        single = not isinstance(self._model.output_shape, dict) and not any(
            isinstance(entry, tuple) for entry in self._model.output_shape or ()
        )
        default = f"{os.path.splitext(path)[0]}.outputs.{'npy' if single else 'npz'}"
        target = self._args.output or default
        check_output("the output", target, self._inputs | {"earlier outputs": self._written})
        results = self._model.predict(self._batch(path))
        arrays = flatten(results)[0]
        with replacing(target) as file:
            if single and not target.lower().endswith(".npz"):
                np.save(file, results)
            else:
                named = results if isinstance(results, dict) else dict(enumerate(arrays))
                _save_archive(file, named)
        self._written.append(target)
        return {"file": path, "output": target, "shapes": [array.shape for array in arrays]}

    def _batch(self, path: str) -> Any:
        arrays, names = read_arrays(path), self._model._inputs.names
        if names:
            if missing := [name for name in names if name not in arrays]:
                raise ValueError(f"{path} lacks {listed(missing)}, which the model takes by name")
            return {name: arrays[name] for name in names}
        keys = list(arrays) if len(arrays) == 1 else [key for key in _SAMPLES if key in arrays]
        if not keys:
            raise ValueError(f"{path} holds {listed(arrays)}; give one array, or name it x")
        x, shape = arrays[keys[0]], self._model.input_shape
        forms = [shape]
        if self._known and len(shape or ()) == 3:
            forms += [(*shape[1:], shape[0]), *[shape[1:]] * (shape[0] == 1)]
        x = x[None] if x.shape in forms and self._model._inputs.batched else x
        if not self._known:
            return x
        if x.dtype.kind == "f" and self._divides and x.max(initial=0) > 1 and (x % 1 == 0).all():
            x = x.astype(np.int64)  # raw pixels that were stored as floats
        return self._prepared(as_images(path, x if self._scaled else x.astype(np.float32)))


def _lines(path: str) -> list[str]:
    try:
        text = Path(expanded(path)).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not text in UTF-8") from None
    return [line.strip() for line in text.splitlines() if line.strip()]


def _save_archive(file: Any, arrays: dict[Any, NDArray[Any]]) -> None:
    """As `numpy.savez`, for which an output must not be named ``file``."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
