"""Opening a model by its name, its folder or its checkpoint, with the files that came with it."""

import os
from typing import TYPE_CHECKING, Any

from nativenn import models, nn
from nativenn._arguments import choice, describe
from nativenn._files import Path, expanded
from nativenn.models._pretrained.base import Pretrained, unpacked_files
from nativenn.models._pretrained.folder import parsed
from nativenn.traits._formats import FORMATS

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_NAMED_TOKENS = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


def open_model(
    op: str, given: Path | nn.Model, backend: Any, weights: str | None, head: str
) -> nn.Model:
    """Return the model that ``given`` is or names. ``head`` is the one to take from a folder."""
    if isinstance(given, nn.Model):
        model = given
    elif not isinstance(given, (str, os.PathLike)):
        raise TypeError(f"{op}: expected a name, a path or an nn.Model, not {describe(given)}")
    elif os.path.isfile(expanded(given)):
        model = nn.load(given, backend=backend)
    else:
        return models.from_pretrained(given, backend, weights, head=head)
    if not isinstance(model.layers, Pretrained):
        raise ValueError(f"{op}: the model must come from models.from_pretrained")
    choice(op, "weights", weights, (None, *FORMATS))
    return model if weights is None else nn.quantize(model, weights)


def check_text(op: str, name: str, text: object) -> str:
    """Refuse what is no string, or has no spelling in UTF-8."""
    if not isinstance(text, str):
        raise TypeError(f"{op}: {name} must be a string, not {describe(text)}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{op}: {name} is not valid Unicode: {error}") from None
    return text


class Files:
    """The tokenizer and the settings that a model carries."""

    def __init__(self, op: str, module: Pretrained) -> None:
        self._op = op
        self.texts = unpacked_files(module.files)

    def settings(self, name: str) -> dict[str, Any]:
        """Return a JSON file's settings that are not null. An absent file has none."""
        found = parsed(name, self.texts.get(name, "{}"))
        return {key: value for key, value in found.items() if value is not None}

    def tokenizer_settings(self) -> dict[str, Any]:
        """Return the tokenizer's settings, which older folders keep in two files."""
        return self.settings("tokenizer_config.json") | self.settings("special_tokens_map.json")

    def named_tokens(self) -> dict[str, str]:
        """Return the spellings of ``bos_token``, ``eos_token`` and their kin."""
        settings, tokens = self.tokenizer_settings(), {}
        for name in _NAMED_TOKENS:
            token = settings.get(f"{name}_token")
            if token is not None:
                tokens[f"{name}_token"] = token["content"] if isinstance(token, dict) else token
        return tokens

    def new_tokenizer(self) -> "Tokenizer":
        """Return a tokenizer that neither pads nor cuts."""
        try:
            import tokenizers
        except ImportError as error:
            raise ImportError(
                f"{self._op} needs tokenizers, the 'text' extra: pip install 'nativenn[text]'"
            ) from error
        if "tokenizer.json" not in self.texts:
            raise ValueError(
                f"{self._op}: the model's folder has no tokenizer.json; a tokenizer of "
                "transformers writes one with save_pretrained"
            )
        try:
            tokenizer = tokenizers.Tokenizer.from_str(self.texts["tokenizer.json"])
        except Exception as error:  # The package raises no more specific class.
            raise ValueError(f"{self._op}: tokenizer.json cannot be read: {error}") from error
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer
