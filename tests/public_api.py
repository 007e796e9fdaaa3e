"""Lists the public interface. ``python -m tests.public_api`` writes it to public_api.txt."""

import argparse
import importlib
import inspect
import pkgutil
from pathlib import Path

import nativenn
from nativenn.cli import _parser
from nativenn.traits import Backend

# Only a model creates these, so their constructors are free to change.
HANDED_OUT = (nativenn.nn.Context, nativenn.nn.InitContext)
PINNED = Path(__file__).with_suffix(".txt")


def public_modules():
    found = [module.name for module in pkgutil.walk_packages(nativenn.__path__, "nativenn.")]
    return [importlib.import_module(name) for name in ["nativenn", *found] if "._" not in name]


def signature(function):
    """Names, kinds and defaults: what a call depends on."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def members(cls):
    """Yield what a class defines itself or takes from private bases, with a trait's hooks."""
    is_trait = issubclass(cls, Backend) and cls.__module__.startswith("nativenn.traits")
    owners = [cls] + [base for base in cls.__mro__[1:] if _is_hidden(base, cls)]
    for name in sorted({name for owner in owners for name in vars(owner)}):
        member = inspect.getattr_static(cls, name)
        function = inspect.isfunction(getattr(member, "__func__", member))
        hook = is_trait and function and not name.startswith("__")
        called = name in ("__init__", "__call__") and cls not in HANDED_OUT
        if called or not name.startswith("_") or hook:
            yield f"{name}{signature(getattr(cls, name))}" if function else name


def _is_hidden(base, cls):
    package = importlib.import_module(cls.__module__.rpartition(".")[0])
    ours = base.__module__.startswith("nativenn") and not base.__module__.startswith(
        "nativenn.traits"
    )
    return ours and base.__name__ not in package.__all__


def commands():
    (action,) = (a for a in _parser()._actions if isinstance(a, argparse._SubParsersAction))
    for name, parser in action.choices.items():
        for option in parser._actions[1:]:
            yield f"command {name} {' '.join(option.option_strings) or option.dest.upper()}"


def lines():
    seen = set()
    for module in public_modules():
        for name in sorted(module.__all__):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            first = id(value) not in seen
            seen.add(id(value))
            yield path + (signature(value) if first and inspect.isfunction(value) else "")
            if first and inspect.isclass(value):
                yield from (f"{path}.{member}" for member in members(value))
    yield from commands()


if __name__ == "__main__":
    PINNED.write_text("\n".join(lines()) + "\n")
