"""Cases as people type them: ``m=64,k=784``, and waivers such as ``matmul:k=8192``."""

import ast
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from nativenn._arguments import describe, plain
from nativenn.check._cases._case import Case, find_operation
from nativenn.check._cases._operation import Params

_FIELDS = ("dtype", "values", "layout")


def parse_settings(text: str) -> Params:
    """Read ``name=value`` pairs. A value is a Python literal, or a word that stands for itself."""
    try:
        call = ast.parse(f"_({text.strip()})", mode="eval").body
        if not isinstance(call, ast.Call) or call.args or not all(k.arg for k in call.keywords):
            raise ValueError
        return {
            str(k.arg): k.value.id if isinstance(k.value, ast.Name) else ast.literal_eval(k.value)
            for k in call.keywords
        }
    except (SyntaxError, ValueError, TypeError):
        raise ValueError(
            f"cannot read {text!r}: write names and values, as in 'm=64,size=(28,28),padding=same'"
        ) from None


def parse_case(operation: str, text: str, dtype: str) -> Case:
    """Return the case with these settings. ``dtype`` serves unless they have their own."""
    params = {name: plain(value) for name, value in parse_settings(text).items()}
    fields = {"dtype": dtype} | {name: params.pop(name) for name in _FIELDS if name in params}
    find_operation(operation).check_names(params)
    case = Case(operation, params, **fields)  # type: ignore[arg-type]
    with suppress(TypeError):
        if case.effort >= 0:
            return case
    raise ValueError(f"{operation} cannot take {text!r}: its sizes are counts, or tuples of them")


class Waiver(NamedTuple):
    """Excuses the cases of an operation that have all of ``settings``."""

    text: str
    operation: str
    settings: Params

    def covers(self, case: Case) -> bool:
        """Say whether this is one of them."""
        known = case.params | {name: getattr(case, name) for name in _FIELDS} | {"case": case.seed}
        return case.operation == self.operation and all(
            name in known and known[name] == value for name, value in self.settings.items()
        )


def waiver_for(case: Case) -> str:
    """Return what waives just this case. Its seed tells it from others, also once it is shrunk."""
    return f"{case.operation}:case={case.seed}"


def parse_waivers(given: str | Case | Iterable[str | Case]) -> list[Waiver]:
    """Read each of ``given``, and refuse one that could never apply."""
    entries = [given] if isinstance(given, (str, Case)) else given
    return [_waiver(waiver_for(entry) if isinstance(entry, Case) else entry) for entry in entries]


def _waiver(text: str) -> Waiver:
    if not isinstance(text, str):
        raise TypeError(f"check: a waiver is a string or a Case, not {describe(text)}")
    name, _, rest = text.partition(":")
    op, settings = find_operation(name.strip()), parse_settings(rest)
    known = [*op.parameters, *_FIELDS, "case"]
    if not settings or settings.keys() - known:
        raise ValueError(
            f"check: the waiver {text!r} must go on as '{op.name}:NAME=VALUE,...', with names "
            f"from {', '.join(known)}"
        )
    return Waiver(text, op.name, {name: plain(value) for name, value in settings.items()})
