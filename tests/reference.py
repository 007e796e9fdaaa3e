"""The reference of public names. ``python -m tests.reference`` writes it from their docstrings."""

import importlib
import inspect
import pkgutil
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import nativenn
from nativenn.traits import Backend
from nativenn.traits._kernel import TRAITS

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
INTRODUCTION = """# Reference

This page lists every public name, by module. The traits' operations and their contracts are in
[operations.md](operations.md). `python -m tests.reference` writes the page from the docstrings.
"""
# Only a model or a trace creates these, so their constructors are free to change.
HANDED_OUT = (nativenn.nn.Context, nativenn.nn.InitContext, nativenn.Tensor)


def is_installed(name):
    """Say whether a dotted name has the extra that it needs."""
    extras = {"nativenn.backends.torch": "torch", "nativenn.sklearn": "sklearn"}
    return all(find_spec(extra) for package, extra in extras.items() if name.startswith(package))


@cache
def public_modules():
    """Return the modules that list their names. One without ``__all__`` is private."""
    found = [module.name for module in pkgutil.walk_packages(nativenn.__path__, "nativenn.")]
    found = [name for name in found if "._" not in name and is_installed(name)]
    modules = [importlib.import_module(name) for name in ["nativenn", *found]]
    return [module for module in modules if hasattr(module, "__all__")]


def signature(function):
    """Names, kinds and defaults: what a call depends on."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def own_doc(value):
    """Return a docstring that somebody wrote, and not one that a dataclass made up or inherited."""
    doc = inspect.cleandoc(value.__doc__ or "")
    return "" if doc.startswith(f"{getattr(value, '__name__', '')}(") else doc


def call(function):
    return re.sub(r"^\(self(, /)?(, |(?=\)))", "(", signature(function))


def members(cls):
    for name in dir(cls):
        member = inspect.getattr_static(cls, name, None)
        function = getattr(member, "fget", getattr(member, "__func__", member))
        ours = inspect.isfunction(function) and function.__module__.startswith("nativenn")
        if not ours or name.startswith("_"):
            continue
        if (name in vars(cls) and function.__doc__) or not is_inherited(cls, name):
            arguments = "" if isinstance(member, property) else call(getattr(cls, name))
            doc = " ".join(own_doc(function).split())
            item = f"- `{name}{arguments}`"
            yield f"{item}: {doc}" if doc else item


def is_inherited(cls, name):
    """Say whether a public base class has it too, and is the place to read about it."""
    public = {id(getattr(module, n)) for module in public_modules() for n in module.__all__}
    return any(id(base) in public and hasattr(base, name) for base in cls.__mro__[1:])


def entry(name, value):
    if inspect.isfunction(value):
        return [f"### `{name}{call(value)}`", own_doc(value)]
    if value in TRAITS:
        # Only the first sentence, since operations.md has the contract.
        return [f"### `{name}`", re.split(r"(?<=\.)\s", own_doc(value))[0]]
    made = inspect.isfunction(value.__init__) and value not in HANDED_OUT
    made = made and value.__init__.__module__.startswith("nativenn")
    methods = () if issubclass(value, Backend) else members(value)
    return [
        f"### `{name}{call(value.__init__) if made else ''}`",
        own_doc(value),
        "\n".join(methods),
    ]


def names_of(module):
    """Return a module's names in alphabetical order, with the aliases last."""

    def order(name):
        is_alias = getattr(getattr(module, name), "__name__", name) != name
        return is_alias, name.lower()

    return sorted(module.__all__, key=order)


def page():
    parts, homes = [INTRODUCTION.strip()], {}
    for module in public_modules():
        entries = []
        for name in names_of(module):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if not (inspect.isclass(value) or inspect.isfunction(value)):
                continue
            if (home := homes.setdefault(id(value), path)) == path:
                entries += entry(name, value)
            elif value.__name__ != name:
                entries += [f"### `{name}`", f"The same as `{home}`."]
        if entries:
            parts += [f"## `{module.__name__}`", own_doc(module), *entries]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
