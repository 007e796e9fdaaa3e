"""Write a vector for each line of a text file, as the rows of an .npy file."""

import argparse
import codecs
import os
from pathlib import Path

import numpy as np

from nativenn._files import expanded, replacing
from nativenn.cli._model_file import add_text_model, model_files
from nativenn.cli._option_types import non_empty, whole
from nativenn.cli._outputs import Inputs, backend_files, check_outputs
from nativenn.cli._terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    add_text_model(parser)
    add = parser.add_argument
    add("file", type=non_empty, help="one text a line, in UTF-8 or UTF-16")
    add("--output", type=non_empty, metavar="FILE", help="(default: the file's name with .npy)")
    add("--batch-size", type=whole(1), default=32, metavar="N", help="(default: 32)")


def run(args: argparse.Namespace) -> int:
    """Embed every line, empty ones too, so that rows and lines have the same numbers."""
    from nativenn import text

    source = expanded(args.file)
    lines = _lines(source)
    output = args.output or f"{os.path.splitext(source)[0]}.npy"
    inputs: Inputs = {
        "the texts": [source],
        "the model": model_files(args.model),
        "--backend": backend_files(args.backend),
    }
    check_outputs([("--output", output)], inputs)
    embedder = text.Embedder(args.model, backend=args.backend, weights=args.weights)
    vectors = embedder.encode(lines, batch_size=args.batch_size)
    with replacing(output) as file:
        np.save(file, vectors)
    print(printable(f"wrote {output}, of shape {vectors.shape}"))
    return 0


def _lines(path: str) -> list[str]:
    data = Path(path).read_bytes()
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    refusal = ValueError(f"{path} is not text in UTF-8 or UTF-16; save it in one of those")
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError:
        raise refusal from None
    if "\0" in text:
        raise refusal
    # `splitlines` would also cut at a form feed and at Unicode's separators.
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.removesuffix("\n").split("\n") if text else []
