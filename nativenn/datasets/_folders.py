"""A folder of class folders of images."""

import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

SUFFIXES = (".png", ".jpg", ".jpeg")

_TRAIN, _TEST = ("train", "training"), ("val", "valid", "validation", "test", "testing")
_ONE_IN = 5  # images of a class is held out, where no folder holds those for testing

Classes = dict[str, list[str]]
"""The paths of each class's images."""


class Split(NamedTuple):
    train: Classes
    test: Classes


def _is_stray(name: str) -> bool:
    return name.startswith((".", "__MACOSX", "@eaDir"))


def subfolders(folder: Path) -> list[Path]:
    """List the folders in one by name, without hidden ones."""
    with os.scandir(folder) as entries:
        return sorted(Path(e.path) for e in entries if e.is_dir() and not _is_stray(e.name))


def images_below(folder: Path) -> Iterator[str]:
    """Yield the image files in a folder and in those within it, by name."""
    for parent, folders, names in os.walk(folder, onerror=_fail):
        folders[:] = sorted(name for name in folders if not _is_stray(name))
        images = (name for name in names if name.lower().endswith(SUFFIXES) and not _is_stray(name))
        yield from (os.path.join(parent, name) for name in sorted(images))


def _fail(error: OSError) -> None:
    raise error


def _classes(folder: Path) -> Classes:
    return {sub.name: paths for sub in subfolders(folder) if (paths := list(images_below(sub)))}


def find_images(folder: Path) -> Split | None:
    """Return the images for training and for testing, or ``None`` if no folder within has any."""
    named = {sub.name.lower(): sub for sub in subfolders(folder)}
    train, test = (
        next(filter(None, (_classes(named[name]) for name in names if name in named)), {})
        for names in (_TRAIN, _TEST)
    )
    if not train:  # "train" may be a class among others, with no classes within it.
        train, test = _classes(folder), {}
        if train.keys() and {name.lower() for name in train} <= {*_TRAIN, *_TEST}:
            raise ValueError(
                f"{folder} has {', '.join(train)}, but those need a folder for each class"
            )
    if len(train) == 1:
        (name,) = train
        if len(_classes(folder / name) if name.lower() in named else ()) > 1:
            return find_images(folder / name)  # as an archive unpacks
        raise ValueError(
            f"{folder} has images of only one class, {name!r}; it needs a folder for each"
        )
    if unknown := test.keys() - train.keys():
        raise ValueError(
            f"{folder} has test images of the class {min(unknown)!r}, but none to train on"
        )
    if test or not train:
        return Split(train, test) if train else None
    split = Split({}, {})
    for name, paths in train.items():
        # By name, so that the choice is the same on every machine, and hardly moves as files come.
        order = sorted(paths, key=lambda path: zlib.crc32(os.fsencode(os.path.basename(path))))
        count = max(len(paths) // _ONE_IN, len(paths) > 1)
        split.train[name], split.test[name] = sorted(order[count:]), sorted(order[:count])
    if not any(split.test.values()):
        raise ValueError(f"{folder} has one image of each class, which leaves none to test on")
    return split
