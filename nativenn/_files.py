"""Writing a file whole or not at all."""

import os
import shutil
from contextlib import suppress

Path = str | os.PathLike[str]


def replace(path: Path, data: bytes) -> None:
    """Make ``path`` hold ``data``, keeping its permissions and any link to it."""
    path = os.fspath(path)
    target = os.path.realpath(path)
    if os.path.exists(target) and not os.path.isfile(target):
        raise OSError(f"cannot save to {path!r}: it exists, and is not a regular file")
    temporary = os.path.join(os.path.dirname(target), f".nativenn-{os.urandom(8).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            with suppress(OSError):
                shutil.copymode(target, temporary)
            file.write(data)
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
