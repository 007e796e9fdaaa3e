"""Printing text that comes from users' files."""

import re
import sys

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey, and those that it cannot encode."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    escaped = _CONTROL_CHARACTER.sub(lambda found: ascii(found[0])[1:-1], text)
    return escaped.encode(encoding, "backslashreplace").decode(encoding)


def warn(text: str) -> None:
    """Print one line on standard error."""
    print(printable(text), file=sys.stderr, flush=True)


def one_line(error: BaseException) -> str:
    """Return an error's cause in the user's terms."""
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    text = " ".join(str(error).split())
    if isinstance(error, MemoryError):
        return f"out of memory: {text}" if text else "out of memory"
    return text or type(error).__name__
