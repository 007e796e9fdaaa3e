"""Turn an ONNX file into a checkpoint, or a checkpoint into an ONNX file."""

import argparse
import os

from nativenn._files import expanded
from nativenn.cli._model_file import is_onnx, model_files, open_model
from nativenn.cli._outputs import check_outputs
from nativenn.cli._terminal import printable

_SUFFIXES = {".onnx", ".safetensors"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    parser.add_argument("source", help="an .onnx or a .safetensors file")
    parser.add_argument("target", help="the file to write, with the other suffix")


def run(args: argparse.Namespace) -> int:
    """Write the model in the other format, with its class names and its scaling."""
    from nativenn import onnx
    from nativenn.cli._metadata import metadata_of, onnx_properties

    source, target = map(expanded, (args.source, args.target))
    suffixes = [os.path.splitext(path)[1].lower() for path in (source, target)]
    if set(suffixes) != _SUFFIXES:
        raise ValueError(
            f"of {source!r} and {target!r}, one must end in .onnx and the other in .safetensors"
        )
    check_outputs([("the target", target)], {"the source": model_files(source)})
    model = open_model(source, "native")
    metadata = metadata_of(source, model.layers)
    if is_onnx(source):
        model.save(target, metadata)
    else:
        onnx.export(model, target, metadata=onnx_properties(metadata))
    print(printable(f"wrote {target} ({os.path.getsize(target):,} bytes)"))
    return 0
