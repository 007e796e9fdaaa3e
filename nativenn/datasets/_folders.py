"""Finding the image files below a folder, and accounting for every file that is not used."""

import os
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

# Archivers and file servers make these folders.
_HIDDEN_PREFIXES = (".", "__MACOSX", "@eaDir")
_UNREADABLE_SUFFIXES = (
    *(".heic", ".heif", ".avif", ".jxl", ".svg", ".eps", ".exr", ".dcm"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"),
)

_HIDDEN = "hidden"
_NOT_AN_IMAGE = "not an image"
_UNREADABLE = "in an image format that Pillow does not read"
_BROKEN_LINK = "a link to nothing"
_REPEATED = "a link to a folder that is already read, or that holds it"


class PassedOver(NamedTuple):
    """Files or folders that are not used, all for one reason."""

    reason: str
    paths: list[str]
    unit: str = "file"

    @property
    def may_be_images(self) -> bool:
        """Whether the user may have meant these to be part of the data."""
        return self.reason not in (_HIDDEN, _NOT_AN_IMAGE, _REPEATED)

    def __str__(self) -> str:
        count, first = len(self.paths), self.paths[0]
        if count == 1:
            return f"passed over 1 {self.unit} ({self.reason}): {first}"
        return f"passed over {count:,} {self.unit}s ({self.reason}), such as {first}"


class Listing(NamedTuple):
    """What lies directly in a folder, sorted by name."""

    folders: list[Path]
    images: list[str]
    others: dict[str, list[str]]
    """The remaining files, by the reason why they are not read."""


class Scanner:
    """Walks folders, through links too. It lists each one only once."""

    def __init__(self) -> None:
        self._listings: dict[Path, Listing] = {}

    def listing(self, folder: Path) -> Listing:
        """Return what lies directly in a folder."""
        if folder not in self._listings:
            self._listings[folder] = _read_listing(folder)
        return self._listings[folder]

    def walk(self, tops: Sequence[Path]) -> Iterator[tuple[Path, Path, bool]]:
        """Yield each folder at or below ``tops``: its top, its path, and whether it is a repeat.

        Links wait until all real folders are done, so a folder belongs to the top that holds it.
        A link to a folder above a top counts as a repeat, since it would lead in a circle.
        """
        seen = {top.resolve() for top in tops}.union(*map(_above, tops))
        waiting = deque((top, top) for top in tops)
        while waiting:
            top, folder = waiting.popleft()
            if folder != top and folder.resolve() in seen:
                yield top, folder, True
                continue
            seen.add(folder.resolve())
            yield top, folder, False
            for inner in reversed(self.listing(folder).folders):
                if inner.is_symlink():
                    waiting.append((top, inner))
                else:
                    waiting.appendleft((top, inner))

    def folders(self, tops: Sequence[Path]) -> dict[Path, list[Path]]:
        """Return the folders at or below each of ``tops``, without repeats."""
        found: dict[Path, list[Path]] = {top: [] for top in tops}
        for top, folder, is_repeat in self.walk(tops):
            if not is_repeat:
                found[top].append(folder)
        for top, folders in found.items():
            # A top whose only images lie behind links into another top keeps them too.
            if len(tops) > 1 and not any(self.listing(folder).images for folder in folders):
                found[top] = self.folders([top])[top]
        return found

    def images(self, tops: Sequence[Path]) -> dict[Path, list[str]]:
        """Return the images below each of ``tops``."""
        return {
            top: [path for folder in folders for path in self.listing(folder).images]
            for top, folders in self.folders(tops).items()
        }

    def folders_with_images(self, folder: Path) -> list[Path]:
        """List the folders in ``folder`` that have an image anywhere below them."""
        above = {folder.resolve(), *_above(folder)}
        inner = [path for path in self.listing(folder).folders if path.resolve() not in above]
        return [path for path, images in self.images(inner).items() if images]

    def passed_over(self, top: Path, used: Collection[Path] = ()) -> list[PassedOver]:
        """Account for what is no image below ``top``, and for repeats that are not ``used``."""
        files: dict[str, list[str]] = defaultdict(list)
        repeats = []
        for _, folder, is_repeat in self.walk([top]):
            if not is_repeat:
                for reason, paths in self.listing(folder).others.items():
                    files[reason] += paths
            elif folder not in used:
                repeats.append(str(folder))
        found = [PassedOver(reason, paths) for reason, paths in files.items() if paths]
        if repeats:
            found.append(PassedOver(_REPEATED, repeats, "folder"))
        return found


def subfolders(folder: Path) -> list[Path]:
    """List the folders in one by name, without hidden ones."""
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not entry.name.startswith(_HIDDEN_PREFIXES)]
    return sorted(Path(entry.path) for entry in visible if _is_folder(entry))


def _above(folder: Path) -> set[Path]:
    """Return the real paths of the folders that hold one, as it is named and as it is stored."""
    named = Path(os.path.abspath(folder))
    return {*folder.resolve().parents, *(parent.resolve() for parent in named.parents)}


def _is_folder(entry: os.DirEntry[str]) -> bool:
    # `DirEntry.is_dir` raises for a link that points to itself.
    return os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()


def _read_listing(folder: Path) -> Listing:
    from nativenn.datasets._images import is_image

    listing = Listing([], [], defaultdict(list))
    with os.scandir(folder) as found:
        entries = sorted(found, key=lambda entry: entry.name)
    for entry in entries:
        if entry.name.startswith(_HIDDEN_PREFIXES):
            listing.others[_HIDDEN] += _files_in(entry)
        elif _is_folder(entry):
            listing.folders.append(Path(entry.path))
        elif entry.is_symlink() and not os.path.exists(entry.path):
            listing.others[_BROKEN_LINK].append(entry.path)
        elif entry.is_file() and is_image(entry.path):
            listing.images.append(entry.path)
        elif entry.name.lower().endswith(_UNREADABLE_SUFFIXES):
            listing.others[_UNREADABLE].append(entry.path)
        else:
            listing.others[_NOT_AN_IMAGE].append(entry.path)
    return listing


def _files_in(entry: os.DirEntry[str]) -> list[str]:
    if not entry.is_dir(follow_symlinks=False):
        return [entry.path]
    walk = os.walk(entry.path)
    return sorted(os.path.join(parent, name) for parent, _, names in walk for name in names)
