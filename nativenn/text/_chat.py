"""Messages as token ids, through a model's chat template.

Only the template may write special tokens. To tell its own from any that a message spells, it is
also rendered with messages in which no special token can begin.
"""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NoReturn

from nativenn._arguments import describe
from nativenn.text._source import Files, check_text

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_OP = "generate"
# Transformers' tag for the assistant's part of a training text. It adds nothing to a prompt.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


def template_source(files: Files) -> str | None:
    """Return the model's chat template, if it has one."""
    source = files.texts.get("chat_template.jinja", files.tokenizer_settings().get("chat_template"))
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}.get("default")
    return source


class ChatTemplate:
    """A template in Jinja's sandbox, with the filters and functions that published ones expect."""

    def __init__(self, files: Files, tokenizer: "Tokenizer") -> None:
        source = template_source(files)
        if source is None:
            raise ValueError(f"{_OP}: the model has no chat template, so give it text or ids")
        self._files, self._tokenizer = files, tokenizer
        self._template = _compiled(source, files.named_tokens())
        named = files.named_tokens().values()
        self._special_ids = {
            token.content: number
            for number, token in tokenizer.get_added_tokens_decoder().items()
            if token.special or token.content in named
        }
        longest_first = sorted(self._special_ids, key=len, reverse=True)
        self._special = re.compile(f"({_any_of(longest_first)})")
        # Hiding a letter everywhere would also change the roles, which a template tests.
        beginnings = {token if token[0].isalnum() else token[0] for token in longest_first}
        self._beginning = re.compile(_any_of(sorted(beginnings)))

    def ids(self, messages: Sequence[Any], variables: Mapping[str, Any]) -> list[int]:
        """Return the prompt for the assistant's next message."""
        given = _plain({**variables, "messages": [_message(message) for message in messages]})
        ids: list[int] = self._tokenizer.encode(self._render(given), add_special_tokens=False).ids

        # Digits pass unchanged through whatever a template does to its text.
        mark = f"{secrets.randbelow(10**20):020}"
        parts = self._special.split(self._render(self._hidden(mark, given)))
        own = [self._special_ids[token] for token in parts[1::2]]
        special = set(self._special_ids.values())
        if own == [number for number in ids if number in special]:
            return ids
        ids = self._text_ids(_revealed(mark, parts[0]))
        for number, text in zip(own, parts[2::2], strict=True):
            ids += [number, *self._text_ids(_revealed(mark, text))]
        return ids

    def _render(self, variables: dict[str, Any]) -> str:
        try:
            return str(self._template.render({"add_generation_prompt": True} | variables))
        except Exception as error:  # A template is a program, and may fail in any way.
            raise ValueError(f"{_OP}: the chat template failed: {error}") from error

    def _hidden(self, mark: str, value: Any) -> Any:
        """Write each character that could begin a special token as ``mark`` and its number."""
        if isinstance(value, dict):
            return {self._hidden(mark, k): self._hidden(mark, v) for k, v in value.items()}
        if isinstance(value, list):
            return [self._hidden(mark, item) for item in value]
        if not isinstance(value, str):
            return value
        return self._beginning.sub(
            lambda found: f"{mark}{ord(found[0][0]):07}{found[0][1:]}", value
        )

    @cached_property
    def _text_tokenizer(self) -> "Tokenizer":
        tokenizer = self._files.new_tokenizer()
        tokenizer.encode_special_tokens = True
        return tokenizer

    def _text_ids(self, text: str) -> list[int]:
        """Some vocabularies also hold special tokens as words. Those are spelled by letters."""
        encode = partial(self._text_tokenizer.encode, add_special_tokens=False)
        encoding, special, ids = encode(text), set(self._special_ids.values()), []
        for number, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if number in special:
                ids += [n for letter in text[start:end] for n in encode(letter).ids]
            else:
                ids.append(number)
        return ids


def _revealed(mark: str, text: str) -> str:
    return re.sub(rf"{mark}(\d{{7}})", lambda found: chr(int(found[1])), text)


def _any_of(texts: Sequence[str]) -> str:
    return "|".join(map(re.escape, texts)) or "(?!)"


def _message(message: object) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise TypeError(f"{_OP}: a message must be a dict, not {describe(message)}")
    given = {key: value for key, value in message.items() if value is not None}
    if "role" not in given or not given.keys() & {"content", "tool_calls"}:
        raise ValueError(f"{_OP}: a message needs a role and a content, but has {list(given)}")
    return given


def _plain(variables: dict[str, Any]) -> dict[str, Any]:
    """Let a template see JSON values alone, since the sandbox would let it call their methods."""
    try:
        text = json.dumps(variables, ensure_ascii=False)
    except TypeError as error:
        raise TypeError(f"{_OP}: messages and variables must hold JSON values: {error}") from None
    return dict(json.loads(check_text(_OP, "a message", text)))


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


def _compiled(source: str, tokens: Mapping[str, str]) -> Any:
    try:
        from jinja2 import TemplateError
        from jinja2.sandbox import ImmutableSandboxedEnvironment
    except ImportError as error:
        raise ImportError(
            "messages need Jinja2, the 'text' extra: pip install 'nativenn[text]'"
        ) from error
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    # Jinja's own filter escapes HTML and sorts the keys.
    sandbox.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    sandbox.globals.update(
        tokens,
        tools=None,
        documents=None,
        raise_exception=_raise_exception,
        strftime_now=lambda form: datetime.now().strftime(form),
    )
    try:
        return sandbox.from_string(_GENERATION_TAG.sub(r"\1\2with\3", source))
    except TemplateError as error:
        raise ValueError(f"{_OP}: the chat template is not valid: {error}") from error
