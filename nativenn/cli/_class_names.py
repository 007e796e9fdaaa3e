"""The file of ``predict --classes``."""

import ast
import json
import re
from pathlib import Path
from typing import Any

from nativenn._files import expanded

# A name such as "[UNK]" starts with a bracket too, but no quote follows it.
_START_OF_A_LITERAL = re.compile(r"""\s*(\[\s*["'\]]|\{\s*["'\d])""")


def read_class_names(path: str) -> list[str]:
    """Return the names in a file, one a line, or as a list or a mapping in JSON or Python."""
    try:
        text = Path(expanded(path)).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not text in UTF-8; save it in that encoding") from None
    if "\0" in text:
        raise ValueError(f"{path} is not text in UTF-8; save it in that encoding")
    if not (path.lower().endswith(".json") or _START_OF_A_LITERAL.match(text)):
        return [line.strip() for line in text.splitlines() if line.strip()]
    names = _parse(path, text)
    if isinstance(names, dict):
        names = _in_label_order(path, names.get("id2label", names))
    if not isinstance(names, list) or not all(isinstance(n, (str, int, float)) for n in names):
        raise ValueError(f"{path} must hold a list of names, or a mapping from labels to names")
    return [str(name) for name in names]


def _parse(path: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        problem = error
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, TypeError, SyntaxError, RecursionError):
        raise ValueError(f"{path} is not valid JSON: {problem}") from None


def _in_label_order(path: str, mapping: Any) -> list[Any] | None:
    """Return the names of ``{label: name}``, ``{label: [id, name]}`` or ``{name: label}``."""
    if not isinstance(mapping, dict):
        return None
    if all(type(value) is int for value in mapping.values()):
        by_label = {label: name for name, label in mapping.items()}
    elif all(str(key).isdecimal() for key in mapping):
        by_label = {int(label): name for label, name in mapping.items()}
    else:
        return None
    for label in range(len(mapping)):
        if label not in by_label:
            raise ValueError(f"{path} has no name for the label {label}; labels count from 0")
    names = [by_label[label] for label in range(len(mapping))]
    return [name[-1] if isinstance(name, list) and name else name for name in names]
