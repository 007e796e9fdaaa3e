"""Making sure, before the work, that a command's files can be written and destroy no input."""

import os
import tempfile
from collections.abc import Iterable, Mapping

from nativenn._files import Path, check_replaceable, expanded


def check_output(option: str, path: str, inputs: Mapping[str, Iterable[Path | None]]) -> None:
    """Refuse a file that could not be written, or that is among the ``inputs`` of other options."""
    target = os.path.realpath(expanded(path))
    for other, files in inputs.items():
        if any(_is_same(target, expanded(file)) for file in files if file):
            raise ValueError(f"{option} {path} would overwrite the file of {other}")
    folder, name = os.path.split(target)
    try:
        check_replaceable(expanded(path))
        with tempfile.TemporaryDirectory(dir=folder) as trial:
            open(os.path.join(trial, name), "xb").close()
    except OSError as error:
        raise ValueError(
            f"{option} {path}: cannot write there: {error.strerror or error}"
        ) from error


def _is_same(target: str, other: str) -> bool:
    if os.path.exists(target) and os.path.exists(other):
        return os.path.samefile(target, other)
    return target == os.path.realpath(other)
