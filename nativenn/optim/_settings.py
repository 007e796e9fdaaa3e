"""The checks of an optimizer's settings, and of those of its groups."""

from collections.abc import Callable, Mapping
from typing import Any

from nativenn._arguments import describe, flag, non_negative, probability, sequence

Rate = float | Callable[[int], float]
Groups = Mapping[str, Mapping[str, Any]]


def _rate(op: str, name: str, value: Any) -> Rate:
    return value if callable(value) else non_negative(op, name, value)


def _betas(op: str, name: str, value: Any) -> tuple[float, ...]:
    return tuple(non_negative(op, name, beta, 1.0) for beta in sequence(op, name, value, 2))


CHECKS: dict[str, Callable[[str, str, Any], Any]] = {
    "lr": _rate,
    "betas": _betas,
    "alpha": probability,
    **dict.fromkeys(("eps", "momentum", "weight_decay"), non_negative),
    **dict.fromkeys(("amsgrad", "centered", "nesterov"), flag),
}


def checked_groups(optimizer: Any, groups: Any) -> dict[str, dict[str, Any]]:
    """Return a copy of ``{prefix: {setting: value}}``."""
    op = type(optimizer).__name__
    if not (isinstance(groups, Mapping) and all(isinstance(g, Mapping) for g in groups.values())):
        raise TypeError(f"{op}: groups must be like {{'head': {{'lr': 0.1}}}}, a dict of dicts")
    known = optimizer.__dataclass_fields__
    for prefix, settings in groups.items():
        if not isinstance(prefix, str):
            raise TypeError(f"{op}: a prefix in groups must be a string, not {describe(prefix)}")
        if prefix + "." in groups:
            raise ValueError(f"{op}: groups has {prefix!r} twice, once with a final '.'")
        for name in settings:
            if not (name in CHECKS and name in known):
                raise ValueError(
                    f"{op}: the group {prefix!r} has the setting {describe(name)}, but there are "
                    f"only {', '.join(name for name in known if name in CHECKS)}"
                )
    return {
        prefix: {name: CHECKS[name](f"{op}, group {prefix!r}", name, v) for name, v in own.items()}
        for prefix, own in groups.items()
    }
