"""The file that a chart goes to."""

import io
import os
from typing import Any

from nativenn._files import Path, check_replaceable, expanded, replace

_FORMATS = (".png", ".svg", ".pdf")


def check_drawable(path: Path) -> None:
    """Refuse now what `save` would refuse only after the work that the chart shows."""
    name = expanded(path)
    if _suffix(path) not in _FORMATS:
        raise ValueError(f"{name}: a chart's name must end in one of {', '.join(_FORMATS)}")
    if os.path.isdir(name) or not os.path.isdir(os.path.dirname(name) or "."):
        raise ValueError(f"{name}: a chart needs the name of a file in a folder that exists")
    check_replaceable(name)
    try:
        import matplotlib  # noqa: F401
    except ImportError as error:
        raise ValueError(
            f"a chart needs matplotlib, the 'plot' extra: pip install 'nativenn[plot]' ({error})"
        ) from error


def save(figure: Any, path: Path) -> None:
    """Write a matplotlib figure, whole or not at all."""
    picture = io.BytesIO()
    figure.savefig(picture, format=_suffix(path)[1:], dpi=120)
    replace(path, picture.getvalue())


def _suffix(path: Path) -> str:
    return os.path.splitext(path)[1].lower()
