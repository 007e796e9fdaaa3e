"""Train an image classifier, by default on the included sample of Fashion-MNIST."""

import argparse
from collections.abc import Callable

from nativenn._threads import MAX_THREADS
from nativenn.cli._model_file import MODELS
from nativenn.cli._option_types import non_empty, rate, whole
from nativenn.cli._pixels import add_normalize

# Options that a resumed run takes from its checkpoint, so the parser leaves them unset.
_DEFAULTS = {"model": "small_cnn", "batch_size": 64, "lr": 1e-3, "seed": 0}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""

    def add(flag: str, metavar: str, text: str, kind: Callable[[str], object] = non_empty) -> None:
        default = _DEFAULTS.get(flag[2:].replace("-", "_"), parser.get_default(flag[2:]))
        if default is not None:
            text += f" (default: {default})"
        parser.add_argument(flag, metavar=metavar, type=kind, help=text)

    parser.set_defaults(backend="native", epochs=10)
    parser.add_argument(
        "--model", choices=MODELS, help=f"the network (default: {_DEFAULTS['model']})"
    )
    add("--data", "PATH", "a folder of class folders or of MNIST-style IDX files, or an .npz file")
    add("--size", "N", "the side that image files are scaled and cut to", whole(1, 2**14))
    add("--pretrained", "FILE", "fine-tune a .safetensors or .onnx file, or a hub's OWNER/NAME")
    add_normalize(parser, "imagenet for pretrained colour networks, else none")
    parser.add_argument(
        "--augment",
        action=argparse.BooleanOptionalAction,
        help="flip and crop the training images at random",
    )
    add("--backend", "NAME", "a backend's name, or pkg.module:Class")
    add("--epochs", "N", "passes over the data; with --resume, that many more", whole(1))
    add("--batch-size", "N", "images per step, over all ranks", whole(1))
    add("--lr", "RATE", "Adam's learning rate", rate)
    add("--seed", "N", "decides the first weights, shuffling and dropout", whole(0))
    add("--threads", "N", "threads of the native backend", whole(1, MAX_THREADS))
    add("--save", "FILE", "write a checkpoint after every epoch")
    add("--resume", "FILE", "continue from a checkpoint, with its model and settings")
    add("--plot", "FILE", "draw the learning curves, as .png, .svg or .pdf")
    add("--cross-check", "BACKEND", "first compare one small training step with this backend")
    parser.add_argument("--mpi", action="store_true", help="share each batch among MPI ranks")
    parser.add_argument(
        "--progress",
        action=argparse.BooleanOptionalAction,
        help="show a progress bar (default: on a terminal)",
    )


def run(args: argparse.Namespace) -> int:
    """Train, and print a row for each epoch."""
    from nativenn.cli._train_loop import train

    return train(args, _DEFAULTS)
