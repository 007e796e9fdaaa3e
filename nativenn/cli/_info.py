"""Show what a model's file holds, or else versions and how each backend runs here."""

import argparse
import platform
from collections.abc import Mapping

import nativenn
from nativenn.cli._terminal import printable
from nativenn.traits._kernel import TRAITS

_PACKAGES = (
    "numpy",
    "safetensors",
    "tqdm",
    "huggingface_hub",
    "matplotlib",
    "mpi4py",
    "onnx",
    "pillow",
    "scikit-learn",
    "tokenizers",
    "torch",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    parser.add_argument("file", nargs="?", help="a .safetensors checkpoint, or an .onnx file")


def run(args: argparse.Namespace) -> int:
    """Print the facts."""
    if args.file is not None:
        from nativenn.cli._contents import contents

        facts, layers = contents(args.file)
        _section(args.file, facts)
        print("", *map(printable, layers.split("\n")), sep="\n")
        return 0
    _section(
        f"nativenn {nativenn.__version__}",
        {
            "Python": f"{platform.python_version()} ({platform.python_implementation()})",
            "system": f"{platform.system()} {platform.machine()}",
            **{package: _version(package) for package in _PACKAGES},
        },
    )
    for name in nativenn.list_backends():
        print()
        _section(f"backend {name}", _describe(name))
    return 0


def _version(package: str) -> str:
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _describe(name: str) -> Mapping[str, str]:
    try:
        backend = nativenn.get_backend(name)
        facts = dict(backend.info())
    except (Exception, SystemExit) as error:  # Someone else's code, which may raise anything.
        return _unavailable(error)
    present = [trait.__name__ for trait in TRAITS if isinstance(backend, trait)]
    complete = len(present) == len(TRAITS)
    return {**facts, "traits": f"all {len(TRAITS)}" if complete else ", ".join(present) or "none"}


def _unavailable(error: BaseException) -> Mapping[str, str]:
    return {"unavailable": " ".join(f"{type(error).__name__}: {error}".split())}


def _section(title: str, facts: Mapping[str, str]) -> None:
    print(printable(title))
    for key, value in facts.items():
        first, *others = map(printable, str(value).split("\n"))
        print(f"  {printable(str(key)):<17} {first}")
        for line in others:
            print(f"{'':20}{line}")
