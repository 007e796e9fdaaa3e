"""Tensors whose data lies in other files than the model's."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nativenn.onnx._protobuf import proto


def external_data(name: str, tensor: Any, model_path: str | None, size: int) -> bytes:
    """Return the ``size`` bytes of a tensor, from a file in the model's folder."""
    entries = _entries(tensor)
    location = entries.get("location", "")
    where = f"the tensor {name!r} lies in the file {location!r}"
    if model_path is None:
        raise ValueError(f"{where}, so open the model by its path, and not from bytes")
    path = _resolved(model_path, location)
    leaves = os.path.isabs(location) or os.path.normpath(location).split(os.sep)[0] == os.pardir
    if leaves or not any(map(path.is_relative_to, _own_folders(model_path))):
        raise ValueError(f"{where}, which is outside the model's own folder")
    if not os.path.isfile(path):
        folder = os.path.dirname(os.path.abspath(model_path))
        raise ValueError(f"{where}, which is missing from {folder!r}; copy it along with the model")
    offset = int(entries.get("offset", 0))
    # Some writers give a length of 0 where they do not know it.
    length = int(entries.get("length", 0)) or size
    if length != size or not 0 <= offset <= os.path.getsize(path) - size:
        raise ValueError(f"{where}, which is truncated, or belongs to another model")
    with open(path, "rb") as file:
        file.seek(offset)
        return file.read(size)


def files_named_in(model: Any, model_path: str) -> list[str]:
    """Return the real path of each file that a tensor names, whether or not it may be read."""
    locations = {_entries(tensor).get("location") for tensor in _tensors_in(model)}
    # No file has a name that is not text, or that holds a null character.
    names = [name for name in locations if isinstance(name, str) and name and "\0" not in name]
    return sorted({str(_resolved(model_path, name)) for name in names})


def _entries(tensor: Any) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _resolved(model_path: str, location: str) -> Path:
    return Path(os.path.realpath(os.path.join(os.path.dirname(model_path), location)))


def _own_folders(model_path: str) -> list[Path]:
    """Return the folders into which a link beside the model may lead."""
    folder, target = _resolved(model_path, os.curdir), Path(os.path.realpath(model_path))
    # A model hub's cache holds only links. They lead into a folder named "blobs", which is the
    # repository's own, or one that all repositories share and that has subfolders.
    stores = [parent / "blobs" for parent in (folder, *folder.parents, *target.parents)]
    if target.parent != folder and any(map(target.is_relative_to, stores)):
        return [folder, target.parent, *stores]
    return [folder, target.parent]


def _tensors_in(message: Any) -> Iterator[Any]:
    """Yield all tensors within a message: those of attributes, inner graphs and functions too."""
    if isinstance(message, proto.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            is_single = hasattr(value, "ListFields")
            for part in [value] if is_single else value:
                yield from _tensors_in(part)
