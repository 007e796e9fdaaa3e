"""Today's interface includes the released one, which ``interface.txt`` lists."""

import ast
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import nativenn
from nativenn import nn, traits
from tests import public_api

RELEASED = Path(__file__).with_name("interface.txt").read_text().splitlines()
LINE = re.compile(r"(?P<path>[\w.]+)(?P<signature>\(.*\))?(?: is a (?P<base>\w+)| is abstract)?")
ABSTRACT = {re.search(r"(\w+)\(", line)[1] for line in RELEASED if line.endswith(" is abstract")}


def parameters(signature):
    """Return the positional and the keyword-only parameters, each with its default or ``None``."""
    args = ast.parse(f"def f{signature.replace('<factory>', '...')}: pass").body[0].args
    names = [f"{a.arg}/" for a in args.posonlyargs] + [a.arg for a in args.args]
    defaults = [None] * (len(names) - len(args.defaults)) + list(map(ast.unparse, args.defaults))
    pairs = zip(args.kwonlyargs, args.kw_defaults, strict=True)
    keywords = {a.arg: default and ast.unparse(default) for a, default in pairs}
    keywords |= {stars: "" for stars, rest in (("*", args.vararg), ("**", args.kwarg)) if rest}
    return dict(zip(names, defaults, strict=True)), keywords


def accepts(new, old):
    """Say whether every call that fits the signature ``old`` means the same under ``new``."""
    (positional, keywords), (old_positional, old_keywords) = parameters(new), parameters(old)
    now, before = positional | keywords, old_positional | old_keywords
    kept = list(positional) if "*" in before else list(positional)[: len(old_positional)]
    return (
        kept == list(old_positional)
        and all(name in now and default in (None, now[name]) for name, default in before.items())
        and all(now[name] is not None for name in now.keys() - before.keys())
    )


def holds(line):
    path, signature, base = LINE.fullmatch(line).groups()
    parent, _, name = path.rpartition(".")
    try:
        owner = pkgutil.resolve_name(parent)
    except AttributeError:
        return False
    if inspect.ismodule(owner) and name not in owner.__all__:
        return False
    if not hasattr(owner, name):
        ours = [c for c in getattr(owner, "__mro__", ()) if c.__module__.startswith("nativenn")]
        return not signature and any(name in public_api.attributes(cls) for cls in ours)
    value = getattr(owner, name)
    if base:
        return base in [cls.__name__ for cls in value.__mro__]
    if not signature:
        return getattr(value, "__abstractmethods__", set()) <= ABSTRACT
    # A released backend takes a hook's arguments as they were, and no others.
    is_hook = re.match("_[a-z]", name)
    today = public_api.signature(value)
    return today == signature if is_hook else accepts(today, signature)


def broken():
    commands = set(public_api.commands())
    return [
        line
        for line in RELEASED
        if not (line in commands if line.startswith("command ") else holds(line))
    ]


def test_every_released_name_signature_and_flag_is_there():
    assert broken() == []


def test_released_commands_need_no_new_argument():
    for command in {line.split()[1] for line in RELEASED if line.startswith("command ")}:
        if command != "nativenn":
            assert public_api._parser().parse_args([command]).command == command


def test_native_reports_what_it_did():
    keys = {"instruction set", "threads", "OpenMP", "usable instruction sets"}
    assert keys <= nativenn.get_backend("native").info().keys()


@pytest.mark.parametrize(
    ("owner", "name", "value", "line"),
    [
        (nn, "__all__", ["Model"], "nativenn.nn.ReLU"),
        (nn.Model, "predict", lambda self, x: x, "nativenn.nn.Model.predict(self, x, batch_size"),
        (nn, "Trainer", nn.Model, "nativenn.nn.Trainer.history"),
        (nn, "NonFiniteLoss", ValueError, "nativenn.nn.NonFiniteLoss is a FloatingPointError"),
        (traits.ReLU, "_relu", lambda self, out, x, slope=0: x, "nativenn.traits.ReLU._relu("),
        (traits.Tanh, "__abstractmethods__", frozenset({"_new"}), "nativenn.traits.Tanh"),
        (importlib.import_module("nativenn.cli._train"), "MODELS", ("mlp",), "command train"),
    ],
)
def test_a_break_is_found(monkeypatch, owner, name, value, line):
    monkeypatch.setattr(owner, name, value)
    assert any(found.startswith(line) for found in broken())


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        ("(a, b=1, *, c=2)", True),
        ("(a=0, b=1, c=2, *, d=3, **rest)", True),
        ("(a, d=3, b=1, *, c=2)", False),
        ("(a, *, b=1, c=2)", False),
        ("(a, /, b=1, *, c=2)", False),
        ("(a, b=5, *, c=2)", False),
        ("(a, b=1, *, c)", False),
        ("(a, b=1, *, c=2, d)", False),
        ("(x, b=1, *, c=2)", False),
    ],
)
def test_which_signatures_accept_the_old_calls(new, compatible):
    assert accepts(new, "(a, b=1, *, c=2)") == compatible
