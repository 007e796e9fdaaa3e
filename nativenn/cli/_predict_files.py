"""``nativenn predict`` goes through its files. One that is bad does not stop the others."""

import itertools
import json
import os
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from nativenn._files import expanded
from nativenn._threads import get_num_threads
from nativenn.cli._model_file import model_files
from nativenn.cli._outputs import backend_files, check_outputs
from nativenn.cli._predictor import Predictor
from nativenn.cli._terminal import one_line, printable, warn
from nativenn.datasets._dataset import TABLE_ADVICE, is_table
from nativenn.datasets._folders import PassedOver, Scanner

_BATCH = 16
_BAD_FILE = (ValueError, TypeError, OSError)

Result = dict[str, Any]
"""One file's entry in the JSON output."""


def predict(args: Namespace) -> int:
    """Run the command and return its exit status."""
    files, passed_over = _find_files(args.files)
    if args.output and sum(map(_holds_arrays, files)) != 1:
        raise ValueError("--output is for the results of one .npy or .npz file")
    predictor = Predictor(args)
    targets = _targets(args, predictor, files, passed_over)
    for left_out in passed_over:
        warn(f"note: {left_out}")

    results, failures = [], 0
    for arrays, group in itertools.groupby(files, _holds_arrays):
        paths = list(group)
        outcomes = _write(predictor, paths, targets) if arrays else _classify(predictor, paths)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                warn(f"nativenn predict: error: {one_line(outcome)}")
                failures += 1
            elif args.json:
                results.append(outcome)
            else:
                print(printable(_line(outcome)), flush=True)
    if args.json:
        print(json.dumps(results, indent=2))
    if failures and len(files) > 1:
        warn(f"nativenn predict: {failures:,} of {len(files):,} files gave no result")
    return 2 if failures else 0


def _find_files(given: list[str]) -> tuple[list[str], list[PassedOver]]:
    """Replace each folder by its images, and account for its other files."""
    files, passed_over, scanner = [], [], Scanner()
    for path in map(expanded, given):
        if not os.path.isdir(path):
            if is_table(path):
                raise ValueError(f"{path} is a table, and not an image or an array; {TABLE_ADVICE}")
            files.append(path)
            continue
        folder = Path(path)
        images, others = scanner.images([folder])[folder], scanner.passed_over(folder)
        if not images:
            raise ValueError("; ".join([f"{path} holds no image", *map(str, others)]))
        files += images
        passed_over += others
    return files, passed_over


def _holds_arrays(path: str) -> bool:
    return path.lower().endswith((".npy", ".npz"))


def _targets(
    args: Namespace, predictor: Predictor, files: list[str], passed_over: list[PassedOver]
) -> dict[str, str]:
    """Return where the outputs for each file of arrays go, once that is known to be safe."""
    suffix = ".outputs.npy" if predictor.has_one_output else ".outputs.npz"
    targets = {
        path: args.output or os.path.splitext(path)[0] + suffix
        for path in filter(_holds_arrays, files)
    }
    if targets:
        unread = [path for group in passed_over if group.may_be_images for path in group.paths]
        check_outputs(
            [(f"the output for {path}", target) for path, target in targets.items()],
            {
                "the model": model_files(args.model),
                "--classes": [args.classes],
                "--backend": backend_files(args.backend),
                "the inputs": files + unread,
            },
        )
    return targets


def _classify(predictor: Predictor, paths: list[str]) -> Iterator[Result | Exception]:
    from nativenn.datasets._images import read_image

    shape = predictor.image_shape

    def read(path: str) -> Any:
        try:
            return read_image(path, shape)
        except _BAD_FILE as error:
            return error

    for start in range(0, len(paths), _BATCH):
        batch = paths[start : start + _BATCH]
        with ThreadPoolExecutor(get_num_threads()) as pool:
            images = list(pool.map(read, batch))
        good = [image for image in images if not isinstance(image, Exception)]
        rows = iter(predictor.scores(np.stack(good)) if good else ())
        for path, image in zip(batch, images, strict=True):
            if isinstance(image, Exception):
                yield image
                continue
            scores = next(rows)
            if np.isfinite(scores.max()):
                yield {"file": path, "top": predictor.top_classes(scores)}
            else:
                yield ValueError(f"the model's scores for {path} are not finite")


def _write(
    predictor: Predictor, paths: list[str], targets: dict[str, str]
) -> Iterator[Result | Exception]:
    for path in paths:
        try:
            shapes = predictor.write_outputs(path, targets[path])
        except _BAD_FILE as error:
            cause = one_line(error)
            yield ValueError(cause if path in cause else f"{path}: {cause}")
        else:
            yield {"file": path, "output": targets[path], "shapes": shapes}


def _line(result: Result) -> str:
    if "top" in result:
        found = ", ".join(f"{entry['class']} {entry['probability']:.1%}" for entry in result["top"])
    else:
        found = f"wrote {result['output']}, of shape {' and '.join(map(str, result['shapes']))}"
    return f"{result['file']}: {found}"
