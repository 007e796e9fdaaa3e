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

This page lists every public name with its signature, by module. Python's `help` has the whole
description of a name that is only listed here, or whose entry ends in "(more)":

```python
from nativenn import nn

help(nn.Trainer.fit)
```

`python -m tests.reference` writes the page from the docstrings.
"""
# Only a model or a trace creates these, so their constructors are free to change.
HANDED_OUT = (nativenn.nn.Context, nativenn.nn.InitContext, nativenn.Tensor, nativenn.Length)
# No other page explains the arguments of these, so they get their whole docstrings.
IN_FULL = """
    nn.BCEWithLogitsLoss nn.Context nn.ConvTranspose2d nn.CrossEntropyLoss nn.CTCLoss nn.HuberLoss
    ops.affine_grid ops.attention ops.cross_entropy ops.dft ops.grid_sample ops.pad ops.roi_align
    ops.rotary_embedding ops.stft traits.Window
""".split()  # noqa: SIM905
# A family is listed with signatures alone, after one sentence that describes all of it.
TRAITS_FAMILY = "These are the traits, whose contracts are in [operations.md](operations.md):"
RUNTIME_FAMILY = "The rest is [ONNX Runtime's interface](onnx.md#in-place-of-onnx-runtime):"
AXES_FAMILY = "These are like their `2d` namesakes, but for lines and for volumes:"
OPS_FAMILY = "These layers apply the [functions of `ops`](#nativennops) with matching names:"
NUMPY_FAMILY = "These are modelled on NumPy's functions of the same names:"
LIKE_OPS = """
    Dropout ELU GELU GroupNorm Hardsigmoid Hardswish Interpolate LayerNorm LeakyReLU LogSoftmax
    ReLU RMSNorm Sigmoid SiLU Tanh
""".split()  # noqa: SIM905
LIKE_NUMPY = """
    abs sign floor ceil round exp expm1 log log1p sqrt square maximum minimum where clip
    sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh
    sum prod mean max min argmax var std cumsum matmul einsum
    reshape transpose swapaxes squeeze expand_dims broadcast_to concat stack split
    flip roll tile repeat take take_along_axis nonzero tril triu eye zeros_like ones_like
""".split()  # noqa: SIM905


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


def description(value, in_full=False):
    """Return a docstring on one line, or only its first paragraph."""
    doc = own_doc(value)
    summary, _, rest = doc.partition("\n\n")
    if rest and not in_full:
        doc = f"{summary} (more)"
    return " ".join(doc.split())


def members(cls):
    """Yield the signature and the function of each method and property that a class adds."""
    if not inspect.isclass(cls) or issubclass(cls, Backend):
        return
    for name in dir(cls):
        member = inspect.getattr_static(cls, name, None)
        function = getattr(member, "fget", getattr(member, "__func__", member))
        ours = inspect.isfunction(function) and function.__module__.startswith("nativenn")
        if not ours or name.startswith("_"):
            continue
        if (name in vars(cls) and function.__doc__) or not is_inherited(cls, name):
            arguments = "" if isinstance(member, property) else call(getattr(cls, name))
            yield f"`{name}{arguments}`", function


def is_inherited(cls, name):
    """Say whether a public base class has it too, and is the place to read about it."""
    public = {id(getattr(module, n)) for module in public_modules() for n in module.__all__}
    return any(id(base) in public and hasattr(base, name) for base in cls.__mro__[1:])


def title(name, value):
    """Return a name with the arguments that a user calls it with."""
    if inspect.isfunction(value):
        return f"`{name}{call(value)}`"
    made = inspect.isfunction(value.__init__) and value not in HANDED_OUT
    if made and value.__init__.__module__.startswith("nativenn"):
        return f"`{name}{call(value.__init__)}`"
    return f"`{name}`"


def family_of(module, name, value):
    """Return the sentence that describes a name with others, if it needs none of its own."""
    if value in TRAITS:
        return TRAITS_FAMILY
    if module is nativenn.onnx and name not in ("export", "load", "load_module"):
        return RUNTIME_FAMILY
    if module is nativenn.ops and name in LIKE_NUMPY:
        return NUMPY_FAMILY
    if module is nativenn.nn and name in LIKE_OPS:
        return OPS_FAMILY
    if module is nativenn.nn and name.endswith(("1d", "3d")) and not any(members(value)):
        return AXES_FAMILY
    return None


def names_of(module):
    """Return a module's names in alphabetical order, with the aliases last."""

    def order(name):
        is_alias = getattr(getattr(module, name), "__name__", name) != name
        return is_alias, name.lower()

    return sorted(module.__all__, key=order)


def public_names(module):
    """Yield the name and the value of each class and function of a module."""
    for name in names_of(module):
        value = getattr(module, name)
        if inspect.isclass(value) or inspect.isfunction(value):
            yield name, value


def listing(sentence, signatures):
    """Return one paragraph. Each signature has a line of its own, so that a change shows."""
    return sentence + "\n" + ",\n".join(signatures) + "."


def section(module, homes):
    """Return a module's paragraphs: its list, its families, and then its classes with methods.

    ``homes`` has the path under which each value was first listed.
    """
    items, families, classes = [], {}, []
    for name, value in public_names(module):
        path = f"{module.__name__}.{name}"
        home = homes.setdefault(id(value), path)
        if home != path:
            if value.__name__ != name:
                items.append(f"- `{name}`: The same as `{home}`.")
            continue
        heading, methods = title(name, value), dict(members(value))
        text = description(value, in_full=path.removeprefix("nativenn.") in IN_FULL)
        family = family_of(module, name, value)
        if family and methods:
            classes += [f"### {heading}", listing("Its methods are:", methods)]
        elif family:
            families.setdefault(family, []).append(heading)
        elif methods:
            lines = [f"- {method}: {description(f)}" for method, f in methods.items()]
            classes += [f"### {heading}", text, "\n".join(lines)]
        else:
            items.append(f"- {heading}: {text}")
    lists = [listing(family, names) for family, names in families.items()]
    return list(filter(None, ["\n".join(items), *lists, *classes]))


def page():
    parts, homes = [INTRODUCTION.strip()], {}
    for module in public_modules():
        paragraphs = section(module, homes)
        if paragraphs:
            summary = own_doc(module).partition("\n\n")[0]
            parts += [f"## `{module.__name__}`", summary, *paragraphs]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
