"""Turn an ONNX file into a checkpoint or the reverse, or give a model's weights fewer bits."""

import argparse
import os

from nativenn._files import expanded
from nativenn.cli._model_file import FORMATS, is_onnx, is_published, model_files, open_model
from nativenn.cli._outputs import check_outputs
from nativenn.cli._terminal import printable

_SUFFIXES = {".onnx", ".safetensors"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    parser.add_argument("source", help="an .onnx or a .safetensors file, or a published text model")
    parser.add_argument("target", help="the file to write, with the other suffix")
    parser.add_argument(
        "--weights",
        choices=FORMATS,
        metavar="FORMAT",
        help=f"quantize to {', '.join(FORMATS)}; the target may then have either suffix",
    )


def run(args: argparse.Namespace) -> int:
    """Write the model in the other format, with its class names and its scaling."""
    from nativenn import models, nn, onnx
    from nativenn.cli._metadata import metadata_of, onnx_properties

    source, target = map(expanded, (args.source, args.target))
    suffixes = [os.path.splitext(path)[1].lower() for path in (source, target)]
    if is_published(source):
        if suffixes[1] not in _SUFFIXES:
            raise ValueError(f"{target!r} must end in .onnx or in .safetensors")
    elif args.weights and not _SUFFIXES.issuperset(suffixes):
        raise ValueError(f"{source!r} and {target!r} must each end in .onnx or in .safetensors")
    elif not args.weights and set(suffixes) != _SUFFIXES:
        raise ValueError(
            f"of {source!r} and {target!r}, one must end in .onnx and the other in .safetensors"
        )
    check_outputs([("the target", target)], {"the source": model_files(source)})
    if is_published(source):
        model, metadata = models.from_pretrained(source, weights=args.weights), {}
    else:
        model = open_model(source, "native")
        metadata = metadata_of(source, model.layers)
        if args.weights:
            model = nn.quantize(model, args.weights)
    if is_onnx(target):
        onnx.export(model, target, metadata=onnx_properties(metadata))
    else:
        model.save(target, metadata)
    print(printable(f"wrote {target} ({os.path.getsize(target):,} bytes)"))
    return 0
