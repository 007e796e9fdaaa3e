"""Run a checkpoint or an ONNX file on images, or on arrays in .npy and .npz files."""

import argparse

from nativenn.cli._pixels import add_normalize
from nativenn.cli._train import whole


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    add = parser.add_argument
    add("model", help="a .safetensors checkpoint, or an .onnx file")
    add("files", nargs="+", help="images, folders of images, or .npy and .npz files")
    add("--top", type=whole(1), default=3, metavar="K", help="classes to show (default: 3)")
    add("--classes", metavar="FILE", help="their names, one a line (default: the checkpoint's)")
    add_normalize(parser, "the checkpoint's, else none")
    add(
        "--output",
        metavar="FILE",
        help="for one file of arrays (default: NAME.outputs.npy or .npz)",
    )
    add("--backend", default="native", metavar="NAME", help="(default: native)")
    add("--json", action="store_true", help="print the results as JSON")


def run(args: argparse.Namespace) -> int:
    """Print each file's result."""
    from nativenn.cli._prediction import predict

    return predict(args)
