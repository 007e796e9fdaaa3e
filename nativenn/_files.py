"""Paths as people type them, and writing a file whole or not at all."""

import errno
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

Path = str | os.PathLike[str]


def expanded(path: Path) -> str:
    """Return a path as a string, with the home folder for ``~``."""
    return os.path.expanduser(os.fsdecode(path))


def check_replaceable(path: str) -> None:
    """Refuse a folder, a special file, and a file that is marked read-only."""
    if not os.path.basename(path) or os.path.isdir(path):
        raise IsADirectoryError(errno.EISDIR, "it is a folder, not a regular file", path)
    if os.path.exists(path):
        mode = os.stat(path).st_mode
        if not stat.S_ISREG(mode):
            raise OSError(f"cannot save to {path!r}: it exists, and is not a regular file")
        # A rename would not ask, and the superuser may write to anything.
        if not (mode & 0o222 and os.access(path, os.W_OK)):
            raise PermissionError(errno.EACCES, "the file is read-only", path)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a new file that ends up as ``path``, whose permissions and any link to it stay."""
    check_replaceable(path := expanded(path))
    folder = os.path.dirname(target := os.path.realpath(path))
    temporary = os.path.join(folder, f".nativenn-{os.urandom(8).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            with suppress(OSError):
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, path) from error
    finally:
        with suppress(OSError):
            os.unlink(temporary)
    # The rename is on disk only once its folder is. Some file systems cannot flush one.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def replace(path: Path, data: bytes) -> None:
    """Make ``path`` hold ``data``, as `replacing` does."""
    with replacing(path) as file:
        file.write(data)
