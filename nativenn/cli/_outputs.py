"""Making sure, before the work, that a command's files can be written and destroy no input."""

import importlib.util
import os
import tempfile
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress

from nativenn._files import Path, check_replaceable, expanded

Inputs = Mapping[str, Iterable[Path | None]]
"""The files that a command reads, under the names of the options that lead to them."""


def check_outputs(outputs: Sequence[tuple[str, str | None]], inputs: Inputs) -> None:
    """Refuse an output, given with its option, that is an input, another output or unwritable."""
    taken = {_identity(file): option for option, files in inputs.items() for file in files if file}
    for option, path in outputs:
        if path is None:
            continue
        identity = _identity(path)
        if identity in taken:
            raise ValueError(f"{option} {path} would overwrite a file of {taken[identity]}")
        taken[identity] = option
        _check_writable(option, path)


def backend_files(*names: str | None) -> list[str | None]:
    """Return the source files of the backends that are named as ``pkg.module:Class``."""
    files = []
    for name in names:
        if name and ":" in name:
            with suppress(ImportError, ValueError):  # Loading the backend reports these.
                spec = importlib.util.find_spec(name.partition(":")[0].strip())
                files.append(spec.origin if spec else None)
    return files


def _identity(path: Path) -> Hashable:
    """Return what all paths to one file have in common, be they links or hard links."""
    target = os.path.realpath(expanded(path))
    try:
        status = os.stat(target)
    except OSError:
        return target
    return status.st_dev, status.st_ino


def _check_writable(option: str, path: str) -> None:
    folder, name = os.path.split(os.path.realpath(expanded(path)))
    try:
        check_replaceable(expanded(path))
        with tempfile.TemporaryDirectory(dir=folder) as trial:
            open(os.path.join(trial, name), "xb").close()
    except OSError as error:
        raise ValueError(
            f"{option} {path}: cannot write there: {error.strerror or error}"
        ) from error
