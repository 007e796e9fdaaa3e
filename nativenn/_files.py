"""Paths as people type them, and writing a file whole or not at all."""

import errno
import io
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, BinaryIO

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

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
        # A rename ignores the file's permissions, and `os.access` lets the superuser through.
        if not (mode & 0o222 and os.access(path, os.W_OK)):
            raise PermissionError(errno.EACCES, "the file is read-only", path)


@contextmanager
def replacing_by_name(path: Path) -> Iterator[str]:
    """Yield the name of an empty file, which becomes ``path`` unless the block raises.

    The permissions of ``path`` stay, and so does a symbolic link to it.
    """
    path = expanded(path)
    check_replaceable(path)
    target = os.path.realpath(path)
    folder = os.path.dirname(target)
    # A folder also collects the temporary files that a library makes beside the one it writes.
    scratch = os.path.join(folder, f".nativenn-{os.urandom(8).hex()}.tmp")
    new = os.path.join(scratch, "new")
    try:
        os.mkdir(scratch, 0o700)
        open(new, "xb").close()
        mode = os.stat(target if os.path.exists(target) else new).st_mode
        yield new
        _flush_to_disk(new)
        with suppress(OSError):  # some file systems have no permissions
            os.chmod(new, stat.S_IMODE(mode))
        os.replace(new, target)
    except OSError as error:
        if error.errno is None or error.filename not in (None, scratch, new):
            raise
        raise OSError(error.errno, error.strerror, path) from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    # The rename is on disk only once its folder is. Some file systems cannot flush one.
    with suppress(OSError):
        _flush_to_disk(folder)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield an open file, which becomes ``path`` unless the block raises or any write fails."""
    with replacing_by_name(path) as new:
        raw = _CheckedFile(new, "wb")
        with io.BufferedWriter(raw) as file:
            yield file
        if raw.failure is not None:
            raise raw.failure


def replace(path: Path, data: bytes) -> None:
    """Make ``path`` hold ``data``, as `replacing` does."""
    with replacing(path) as file:
        file.write(data)


class _CheckedFile(io.FileIO):
    """A file that sees every write, and remembers a failure that its caller may have ignored."""

    failure: OSError | None = None

    def fileno(self) -> int:
        # Given a descriptor, `np.save` writes through C's buffers and misses a failed last write.
        raise io.UnsupportedOperation("this file is written through its methods only")

    def write(self, data: "ReadableBuffer", /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.failure = error
            raise


def _flush_to_disk(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
