"""Telling which folders of images are classes, and which are splits for training or testing."""

import os
import re
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple, NoReturn

from nativenn.datasets._folders import PassedOver, Scanner

_HELD_OUT_ONE_IN = 5

# A split's name is a word for its role, alone or among others: "Train", "seg_test", "validSet".
_ROLES = {
    "train": "training|train",
    "val": "validation|validate|valid|val|dev",
    "test": "testing|test|evaluation|eval|holdout",
}
_FILLER = "dataset|data|set|images|imgs|split|dir|folder"
_WITHOUT_LABELS = r"(single[\W_]?)?pred(ict(ions?)?)?|inference|unlabell?ed|samples?|submission"
# Loaders that need class folders make people put unlabelled test images into one of these.
_PLACEHOLDERS = ("unknown", "unlabeled", "unlabelled", "images", "all", "data")

Classes = dict[str, list[str]]
"""The paths of each class's images."""
ClassFolders = dict[str, Path]


class Layout(NamedTuple):
    """The images of a data set, and what else lies in its folder."""

    train: Classes
    test: Classes
    image_folders: set[Path]
    """The real paths of the class folders, and of those within them."""
    passed_over: list[PassedOver]


class _SplitName(NamedTuple):
    role: str
    """A key of `_ROLES`, or empty."""
    rest: str
    """The other words, without fillers. Those of a data set's splits are the same."""


def _parse(name: str) -> _SplitName:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    words = [word for word in re.findall(r"[^\W\d_]+", spaced) if not re.fullmatch(_FILLER, word)]
    for role, spellings in _ROLES.items():
        rest = [word for word in words if not re.fullmatch(f"({spellings})({_FILLER})?", word)]
        if len(rest) < len(words):
            return _SplitName(role, " ".join(rest))
    return _SplitName("", " ".join(words))


def find_layout(root: Path) -> Layout | None:
    """Return the data set below ``root``, or ``None`` if no folder within it has an image."""
    reader = _FolderReader(root)
    if not reader.children(root):
        return None
    return reader.collect(*reader.choose(root))


class _FolderReader:
    def __init__(self, root: Path) -> None:
        self._root, self._scanner = root, Scanner()
        self._children: dict[Path, ClassFolders] = {}
        self._unused: dict[Path, str] = {}
        """Why the images in a folder are not used."""

    def children(self, folder: Path) -> ClassFolders:
        """Return the folders in ``folder`` that hold images, by name."""
        if folder not in self._children:
            found = self._scanner.folders_with_images(folder)
            self._children[folder] = {path.name: path for path in found}
        return self._children[folder]

    def _classes_in(self, split: Path, known: Collection[str] = ()) -> ClassFolders:
        """Return a split's classes. An archive may have wrapped them, as in ``train/train/``."""
        inner = self.children(split)
        if len(inner) == 1 and inner.keys().isdisjoint(known):
            ((name, only),) = inner.items()
            same_role = _parse(name).role and _parse(name).role == _parse(split.name).role
            if same_role or name == split.name or name.lower() in _PLACEHOLDERS:
                return self._classes_in(only, known)
        return inner

    def choose(self, folder: Path) -> tuple[ClassFolders, ClassFolders]:
        """Return the class folders for training, and those for testing if there are any."""
        children = self.children(folder)
        if len(children) == 1:
            return self._within_only_child(folder)
        data_sets = [path for path in children.values() if self._holds_splits_of_classes(path)]
        if not data_sets and all(_are_split_names(self.children(p)) for p in children.values()):
            return self._splits_within_classes(children)

        inner = {name: self._classes_in(path) for name, path in children.items()}
        roles = {name: _parse(name).role for name in children}
        training = [name for name in children if roles[name] == "train" and len(inner[name]) > 1]
        testing = [name for role in ("val", "test") for name in children if roles[name] == role]
        if training:
            return self._beside_training_split(folder, training, testing)
        if data_sets:
            raise ValueError(
                f"{folder} could mean two things: the classes {_names(children)}, or the data set "
                f"in {data_sets[0]}. For the first, move those folders into a new folder named "
                "train. For the second, give its path"
            )
        if _are_split_names(children):
            raise ValueError(
                f"{folder} has {_names(children)}, but those need a folder for each class, and "
                "the one for training needs at least two"
            )
        others = [name for name in children if name not in testing]
        for name in testing:
            if inner[name] and inner[name].keys() <= set(others):
                return {other: children[other] for other in others}, inner[name]
            if len(others) == 1 and len(inner[name].keys() & inner[others[0]].keys()) > 1:
                return self._splits(folder, others[0], testing)

        labelled = [inner[name] for name in children if not _names_unlabelled_images(name)]
        most = max(inner.values(), key=len)
        if len(labelled) > 1 and all(len(found.keys() & most.keys()) > 1 for found in labelled):
            self._refuse_ambiguous(folder, most)
        return children, {}

    def _holds_splits_of_classes(self, folder: Path) -> bool:
        splits = self.children(folder)
        if len(splits) < 2 or not _are_split_names(splits):
            return False
        return any(len(self._classes_in(split)) > 1 for split in splits.values())

    def _within_only_child(self, folder: Path) -> tuple[ClassFolders, ClassFolders]:
        ((name, only),) = self.children(folder).items()
        inner = self.children(only)
        if _parse(name).role == "train" and len(inner) > 1 and not _are_split_names(inner):
            return inner, {}
        if inner:
            return self.choose(only)
        raise ValueError(
            f"{folder} has images of only one class, {name!r}; it needs a folder for each"
        )

    def _splits_within_classes(self, classes: ClassFolders) -> tuple[ClassFolders, ClassFolders]:
        """Read ``CLASS/train/`` and ``CLASS/test/``."""
        by_role: dict[str, ClassFolders] = defaultdict(dict)
        for name, folder in classes.items():
            for split, path in self.children(folder).items():
                by_role[_parse(split).role][name] = path
                self._unused[path] = "in a further split"
        return by_role["train"], by_role["val"] or by_role["test"]

    def _beside_training_split(
        self, folder: Path, training: list[str], testing: list[str]
    ) -> tuple[ClassFolders, ClassFolders]:
        """Decide whether a folder such as ``train/``, with folders in it, is a split or a class."""
        children = self.children(folder)
        plainest = [name for name in training if not _parse(name).rest] or training
        train = plainest[0]
        classes = self._classes_in(children[train])
        inner = {name: self._classes_in(path, classes) for name, path in children.items()}
        alike = [name for name in children if name != train and inner[name].keys() & classes.keys()]
        if len(plainest) > 1 and plainest[1] in alike:
            raise ValueError(
                f"{folder} has several folders that could be the one for training, "
                f"{_names(plainest)}; give one of them, or merge them"
            )
        partners = [
            name for name in testing if name in alike or _parse(name).rest == _parse(train).rest
        ]
        others = [
            name
            for name in children
            if name not in (train, *partners) and not _names_unlabelled_images(name)
        ]
        if set(partners) & set(alike) or not others:
            return self._splits(folder, train, partners)
        is_only_other = len(others) == 1 and not _parse(others[0]).role
        if is_only_other and inner[others[0]].keys() == classes.keys():
            return self._splits(folder, train, others)
        if not _could_name_a_class(train):
            return self._splits(folder, train, partners)
        if partners or alike or len(others) == 1 or classes.keys() & set(others):
            self._refuse_ambiguous(folder, classes)
        return children, {}

    def _splits(
        self, folder: Path, train: str, testing: list[str]
    ) -> tuple[ClassFolders, ClassFolders]:
        """Return the classes in ``train``, and those in the first labelled one of ``testing``."""
        children = self.children(folder)
        classes = self._classes_in(children[train])
        inner = {name: self._classes_in(path, classes) for name, path in children.items()}
        labelled = [name for name in testing if inner[name]]
        used = [train, *labelled[:1]]
        for name in children.keys() - used:
            if inner[name]:
                self._unused[children[name]] = f"in a split other than {' and '.join(used)}"
            else:
                self._unused[children[name]] = f"in {name}, which has no class folders"
        return classes, inner[labelled[0]] if labelled else {}

    def _refuse_ambiguous(self, folder: Path, inner: ClassFolders) -> NoReturn:
        outer = _names(self.children(folder))
        raise ValueError(
            f"{folder} could mean two things: the classes {outer}, or splits with the classes "
            f"{_names(inner)}. For the first, move those folders into a new folder named train. "
            "For the second, give the path of one split, or name two of them train and val"
        )

    def collect(self, train: ClassFolders, test: ClassFolders) -> Layout:
        """Gather the images of the class folders, and account for all other files."""
        if unknown := test.keys() - train.keys():
            raise ValueError(
                f"{self._root} has test images of the class {min(unknown)!r}, but none to train on"
            )
        folders = [*train.values(), *test.values()]
        images = self._scanner.images(folders)
        training = {name: images[folder] for name, folder in train.items()}
        testing = {name: images[folder] for name, folder in test.items()}
        if not testing:
            training, testing = _hold_out(training)
        if not any(testing.values()):
            raise ValueError(
                f"{self._root} has one image of each class, which leaves none to test on"
            )
        used = {path for paths in self._scanner.folders(folders).values() for path in paths}
        real = {path.resolve() for path in used}
        passed_over = [
            *self._unused_images(real),
            *self._empty_classes(folders),
            *self._scanner.passed_over(self._root, used),
        ]
        return Layout(training, testing, real, passed_over)

    def _unused_images(self, used: set[Path]) -> list[PassedOver]:
        by_reason: dict[str, list[str]] = defaultdict(list)
        for _, folder, is_repeat in self._scanner.walk([self._root]):
            if not is_repeat and folder.resolve() not in used:
                reasons = (self._unused[p] for p in (folder, *folder.parents) if p in self._unused)
                reason = next(reasons, "in no class folder")
                by_reason[reason] += self._scanner.listing(folder).images
        return [PassedOver(reason, paths) for reason, paths in by_reason.items() if paths]

    def _empty_classes(self, class_folders: list[Path]) -> list[PassedOver]:
        empty = [
            str(path)
            for parent in dict.fromkeys(folder.parent for folder in class_folders)
            for path in self._scanner.listing(parent).folders
            if path.name not in self.children(parent)
        ]
        return [PassedOver("no images", empty, "folder")] if empty else []


def _names_unlabelled_images(name: str) -> bool:
    return re.fullmatch(_WITHOUT_LABELS, name.lower()) is not None


def _could_name_a_class(name: str) -> bool:
    """Say whether a name is like "train" or "bullet_train", and unlike "training_set"."""
    words = re.split(r"[\W_]+", name.lower())
    is_a_word = "train" in words or "training" in words
    return is_a_word and not any(re.fullmatch(_FILLER, word) for word in words)


def _are_split_names(names: Iterable[str]) -> bool:
    """Say whether there is one name for training, and at most one of each other role."""
    parsed = [_parse(name) for name in names]
    roles = {name.role for name in parsed}
    alike = len({name.rest for name in parsed}) == 1
    return alike and "train" in roles and "" not in roles and len(roles) == len(parsed)


def _hold_out(classes: Classes) -> tuple[Classes, Classes]:
    """Return each class's images for training, and a fifth of them for testing."""
    train, test = {}, {}
    for name, paths in classes.items():
        # By name, so that the choice is the same on every machine, and hardly moves as files come.
        order = sorted(paths, key=lambda path: zlib.crc32(os.fsencode(os.path.basename(path))))
        count = max(len(paths) // _HELD_OUT_ONE_IN, 1) if len(paths) > 1 else 0
        train[name], test[name] = sorted(order[count:]), sorted(order[:count])
    return train, test


def _names(names: Iterable[str], most: int = 6) -> str:
    quoted = [repr(name) for name in names]
    if len(quoted) > most:
        return f"{', '.join(quoted[:most])} and {len(quoted) - most} more"
    return ", ".join(quoted)
