"""Write text with a language model, or chat with it on a terminal."""

import argparse
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from nativenn.cli._model_file import add_text_model
from nativenn.cli._option_types import non_empty, whole
from nativenn.cli._terminal import one_line, printable, warn

_OPTIONS = ("max_tokens", "temperature", "top_k", "top_p", "repetition_penalty", "stop", "seed")
_WITHIN_A_LINE = re.compile(r"[^\n\t]+")

_Stream = Callable[[Any], Iterable[str]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    add_text_model(parser)
    add = parser.add_argument
    default = "(default: standard input, or a chat if that is a terminal)"
    # With nargs="?", argparse would refuse a prompt that follows an option.
    add("prompt", metavar="[prompt]", help=default).required = False
    add("--raw", action="store_true", help="continue the prompt, without the chat template")
    add("--system", metavar="TEXT", help="the system's message")
    add = parser.add_argument_group("sampling, by default as the model's folder says").add_argument
    add("--max-tokens", type=whole(0), metavar="N", help="the most tokens to write")
    add("--temperature", type=float, metavar="T", help="0 takes the likeliest token")
    add("--top-k", type=whole(0), metavar="K", help="draw from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="draw from the likeliest that add up to P")
    add("--repetition-penalty", type=float, metavar="X", help="1 is none")
    add("--stop", type=non_empty, action="append", metavar="TEXT", help="may be repeated")
    add("--seed", type=whole(0), metavar="N", help="(default: a fresh one)")


def run(args: argparse.Namespace) -> int:
    """Print the new text as it is written."""
    from nativenn import text

    generator = text.Generator(args.model, backend=args.backend, weights=args.weights)
    options = {name: vars(args)[name] for name in _OPTIONS}
    stream: _Stream = partial(generator.stream, **options)
    messages: list[dict[str, str]] | None = None
    if generator.has_chat_template and not args.raw:
        messages = [] if args.system is None else [{"role": "system", "content": args.system}]
    elif args.system is not None:
        raise ValueError("--system needs a model with a chat template, and no --raw")
    if args.prompt is None and sys.stdin.isatty():
        _chat(stream, messages)
        return 0
    prompt = sys.stdin.read().removeprefix("\ufeff") if args.prompt is None else args.prompt
    _show(stream(_asking(messages, prompt)), [])
    return 0


def _asking(messages: list[dict[str, str]] | None, line: str) -> Any:
    return line if messages is None else [*messages, {"role": "user", "content": line}]


def _show(pieces: Iterable[str], shown: list[str]) -> None:
    """Print the pieces, and add each to ``shown``."""
    try:
        for piece in pieces:
            shown.append(piece)
            print(_WITHIN_A_LINE.sub(lambda found: printable(found[0]), piece), end="", flush=True)
    finally:
        print()


def _chat(stream: _Stream, messages: list[dict[str, str]] | None) -> None:
    """Answer each line. Without a chat template, each is continued by itself."""
    warn("Ctrl-C stops an answer, and Ctrl-D ends the chat.")
    while True:
        try:
            line = input("> ")
        except EOFError:
            print()
            return
        if not line.strip():
            continue
        prompt, answer = _asking(messages, line), list[str]()
        try:
            with suppress(KeyboardInterrupt):
                _show(stream(prompt), answer)
        except ValueError as error:  # A line that is too long does not end the chat.
            warn(f"error: {one_line(error)}")
            continue
        if messages is not None:
            messages = [*prompt, {"role": "assistant", "content": "".join(answer)}]
