"""Printing text that comes from users' files."""

import sys


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey, and the bytes that are not text."""
    return "".join(c if _is_shown(c) else ascii(c)[1:-1] for c in text)


def _is_shown(character: str) -> bool:
    is_control = character < " " or "\x7f" <= character <= "\x9f"
    return not is_control and not "\ud800" <= character <= "\udfff"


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
