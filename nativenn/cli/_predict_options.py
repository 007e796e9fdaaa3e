"""Run a checkpoint or an ONNX file on images, or on arrays in .npy and .npz files."""

import argparse

from nativenn.cli._option_types import non_empty, whole
from nativenn.cli._pixels import add_normalize


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    add = parser.add_argument
    add("model", help="a .safetensors checkpoint, or an .onnx file")
    add("files", nargs="+", help="images, folders of images, or .npy and .npz files")
    add("--top", type=whole(1), default=3, metavar="K", help="classes to show (default: 3)")
    add(
        "--classes",
        type=non_empty,
        metavar="FILE",
        help="their names, one a line or in JSON (default: the model's own)",
    )
    add_normalize(parser, "the model's own, else none")
    add(
        "--output",
        type=non_empty,
        metavar="FILE",
        help="for one file of arrays (default: NAME.outputs.npy or .npz)",
    )
    add("--backend", default="native", metavar="NAME", help="(default: native)")
    add("--json", action="store_true", help="print the results as JSON")


def run(args: argparse.Namespace) -> int:
    """Print each file's result."""
    from nativenn.cli._predict_files import predict

    return predict(args)
