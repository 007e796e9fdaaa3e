"""The names of layers and tensors."""

import fnmatch
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from nativenn._arguments import describe


def check_name(op: str, name: Any) -> str:
    """Require a name that can be one part of a tensor's full name."""
    if not isinstance(name, str):
        raise TypeError(f"{op}: a name must be a string, not {describe(name)}")
    if not name or not name.isprintable() or "." in name or "/" in name:
        raise ValueError(
            f"{op}: the name {describe(name)} must be printable, not empty, and without '.' or '/'"
        )
    return name


def join(prefix: str, name: str) -> str:
    """Return the full name of something within ``prefix``. Either may be empty."""
    return f"{prefix}.{name}" if prefix and name else prefix or name


def covered(prefix: str, names: Iterable[str]) -> set[str]:
    """Return the names that equal ``prefix`` or lie under it. A ``*`` stands for any characters."""
    start = prefix.removesuffix(".") + "." if prefix else ""
    # The names of an imported graph may hold the other characters that are special to `fnmatch`.
    pattern = re.compile(fnmatch.translate(re.sub(r"[?\[]", r"[\g<0>]", start) + "*"))
    return {name for name in names if pattern.match(f"{name}.")}


def listed(names: Iterable[object], most: int = 8) -> str:
    """Quote the first few of ``names``."""
    quoted = [repr(name)[:80] for name in names]
    if not quoted:
        return "none"
    text = ", ".join(quoted[:most])
    return f"{text} and {len(quoted) - most} more" if len(quoted) > most else text


def mismatch(missing: list[str], unexpected: list[str]) -> str:
    """Say how one set of tensors differs from another."""
    kinds = {"missing": missing, "unexpected": unexpected}
    return "; ".join(f"{kind} tensors {listed(names)}" for kind, names in kinds.items() if names)


def prefix_remedy(missing: list[str], unexpected: list[Any]) -> str:
    """Name a prefix that alone keeps two sets of names apart, such as PyTorch's ``module.``."""
    given = [name for name in unexpected if isinstance(name, str)]
    if prefix := _extra_prefix(given, set(missing)):
        return f"they differ by the prefix {prefix!r}: remove it in the given names"
    if prefix := _extra_prefix(missing, set(given)):
        return f"they differ by the prefix {prefix!r}: add it in the given names"
    return ""


def _extra_prefix(longer: list[str], shorter: set[str]) -> str | None:
    """Return the prefix that turns over half of ``shorter`` into names of ``longer``, if any."""
    counts: Counter[str] = Counter()
    for name in longer:
        for end, character in enumerate(name, 1):
            if character == "." and name[end:] in shorter:
                counts[name[:end]] += 1
    return next((prefix for prefix, n in counts.most_common(1) if 2 * n > len(shorter)), None)
