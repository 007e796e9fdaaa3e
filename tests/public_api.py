"""Lists the public interface. ``python -m tests.public_api`` writes it to public_api.txt."""

import argparse
import ast
import importlib
import inspect
import pkgutil
import textwrap
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import nativenn
from nativenn.cli import _parser
from nativenn.traits import Backend

# Only a model or a trace creates these, so their constructors are free to change.
HANDED_OUT = (nativenn.nn.Context, nativenn.nn.InitContext, nativenn.Tensor)
PROTOCOLS = ("__init__", "__call__", "__len__", "__iter__", "__getitem__")
PINNED = Path(__file__).with_suffix(".txt")


def is_installed(name):
    """Say whether a dotted name has the extra that it needs."""
    extras = {"nativenn.backends.torch": "torch", "nativenn.sklearn": "sklearn"}
    return all(find_spec(extra) for package, extra in extras.items() if name.startswith(package))


@cache
def public_modules():
    found = [module.name for module in pkgutil.walk_packages(nativenn.__path__, "nativenn.")]
    found = [name for name in found if "._" not in name and is_installed(name)]
    return [importlib.import_module(name) for name in ["nativenn", *found]]


def signature(function):
    """Names, kinds and defaults: what a call depends on."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


@cache
def attributes(cls):
    """Return the names that a class annotates, or that its methods assign to on ``self``."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(cls)))
    assigned = {
        node.attr
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and ast.unparse(node.value) == "self"
    }
    return assigned | set(inspect.get_annotations(cls))


def members(cls):
    """Yield what a class defines itself or takes from private bases, with a trait's hooks."""
    is_trait = issubclass(cls, Backend) and cls.__module__.startswith("nativenn.traits")
    owners = [cls] + [base for base in cls.__mro__[1:] if _is_hidden(base, cls)]
    for name in sorted({name for owner in owners for name in (*vars(owner), *attributes(owner))}):
        member = inspect.getattr_static(cls, name, None)
        function = inspect.isfunction(getattr(member, "__func__", member))
        hook = is_trait and function and not name.startswith("__")
        special = name in PROTOCOLS and function and not (cls in HANDED_OUT and name == "__init__")
        if name.startswith("set_") and name.endswith("_request"):  # scikit-learn adds these
            continue
        if special or not name.startswith("_") or hook:
            abstract = " is abstract" * (name in getattr(cls, "__abstractmethods__", ()))
            yield f"{name}{signature(getattr(cls, name))}{abstract}" if function else name


def bases(cls):
    """Return the public and built-in classes that ``isinstance`` and ``except`` find."""
    public = {id(getattr(m, name)) for m in public_modules() for name in m.__all__}
    return sorted(
        base.__name__
        for base in cls.__mro__[1:-1]
        if id(base) in public or base.__module__ == "builtins"
    )


def _is_hidden(base, cls):
    private = "._" in cls.__module__
    name = cls.__module__.partition("._")[0] if private else cls.__module__.rpartition(".")[0]
    package = importlib.import_module(name)
    ours = base.__module__.startswith("nativenn") and not base.__module__.startswith(
        "nativenn.traits"
    )
    return ours and base.__name__ not in package.__all__


def commands():
    """Yield a line for each flag, and one for each fact about it that a script can rely on."""
    (action,) = (a for a in _parser()._actions if isinstance(a, argparse._SubParsersAction))
    for name, parser in {"nativenn": _parser(), **action.choices}.items():
        for option in parser._actions[1:]:
            for flag in option.option_strings or [option.dest.upper()]:
                start = f"command {name} {flag}"
                yield f"{start} takes {'no' if option.nargs == 0 else 'a'} value"
                yield from (f"{start} may be {choice}" for choice in option.choices or ())
                if not option.required:
                    yield f"{start} defaults to {option.default}"


def lines():
    homes = {}
    for module in public_modules():
        for name in sorted(module.__all__):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            first = homes.setdefault(id(value), module) is module
            yield path + (signature(value) if first and inspect.isfunction(value) else "")
            if first and inspect.isclass(value):
                yield from (f"{path} is a {base}" for base in bases(value))
                yield from (f"{path}.{member}" for member in members(value))
    yield from commands()


if __name__ == "__main__":
    PINNED.write_text("\n".join(lines()) + "\n")
