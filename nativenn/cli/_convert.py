"""Turn an ONNX file into a checkpoint, or a checkpoint into an ONNX file."""

import argparse
import os

from nativenn._files import expanded
from nativenn.cli._outputs import check_output

_SUFFIXES = {".onnx", ".safetensors"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="an .onnx or a .safetensors file")
    parser.add_argument("target", help="the file to write, with the other suffix")


def run(args: argparse.Namespace) -> int:
    from nativenn import nn, onnx

    source, target = map(expanded, (args.source, args.target))
    suffixes = [os.path.splitext(path)[1].lower() for path in (source, target)]
    if set(suffixes) != _SUFFIXES:
        raise ValueError(
            f"of {source!r} and {target!r}, one must end in .onnx and the other in .safetensors"
        )
    check_output("the target", target, {"the source": [source]})
    if suffixes[0] == ".onnx":
        onnx.load(source).save(target)
    else:
        onnx.export(nn.load(source), target)
    print(f"wrote {target} ({os.path.getsize(target):,} bytes)")
    return 0
