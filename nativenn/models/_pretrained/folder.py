"""A published model's files, in a folder or on the Hugging Face Hub. None of them is ever run."""

import errno
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from nativenn._files import Path, expanded
from nativenn._hub import Snapshot, is_hub_name
from nativenn.nn._checkpoint.reader import TensorFile, opened

_CONFIG, _WEIGHTS, _INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_TEXT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
    "modules.json",
)
_EMBEDDER_FILES = ("sentence_bert_config.json", "config_sentence_transformers.json")


def parsed(name: str, text: str, kind: type = dict) -> Any:
    """Return the contents of a JSON file."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(value, kind):
        raise ValueError(f"{name} holds a {type(value).__name__}, but must hold a {kind.__name__}")
    return value


class Folder:
    """The files of one model. Those on the hub all come from one commit, each when it is needed."""

    def __init__(self, op: str, given: Path, revision: str | None) -> None:
        self._op, self.name = op, expanded(given)
        self._hub: Snapshot | None = None
        if isinstance(given, str) and is_hub_name(given):
            self._hub = Snapshot(op, given, _CONFIG, revision)
        elif not os.path.exists(self.name):
            raise FileNotFoundError(errno.ENOENT, "there is no such folder", self.name)
        elif not os.path.isdir(self.name):
            raise ValueError(
                f"{op}: {self.name} is a file; give the folder that has {_CONFIG} and the weights, "
                "or open a checkpoint with nn.load"
            )
        elif revision is not None:
            raise ValueError(f"{op}: {self.name} is a folder, which has no revisions")

    def _find(self, file: str) -> str | None:
        if os.path.isabs(file) or ".." in file.replace("\\", "/").split("/"):
            raise ValueError(f"{self._op}: {self.name} names {file!r:.80}, which is outside it")
        if self._hub is not None:
            return self._hub.find(file)
        path = os.path.join(self.name, file)
        return path if os.path.isfile(path) else None

    def _texts(self, *files: str) -> dict[str, str]:
        texts = {}
        for file in files:
            path = self._find(file)
            if path is not None:
                try:
                    with open(path, encoding="utf-8-sig") as stream:
                        texts[file] = stream.read()
                except UnicodeDecodeError as error:
                    raise ValueError(f"{self._op}: {path} is not UTF-8 text: {error}") from None
        return texts

    def config(self) -> dict[str, Any]:
        """Return the settings of the network."""
        texts = self._texts(_CONFIG)
        if not texts:
            raise ValueError(f"{self._op}: {self.name} has no {_CONFIG}")
        return dict(parsed(_CONFIG, texts[_CONFIG]))

    def text_files(self) -> dict[str, str]:
        """Return the tokenizer, and the settings for generating and for embedding."""
        texts = self._texts(*_TEXT_FILES)
        if "modules.json" in texts:
            modules = parsed("modules.json", texts["modules.json"], list)
            poolings = [
                m for m in modules if isinstance(m, dict) and "Pooling" in str(m.get("type"))
            ]
            texts |= self._texts(
                *_EMBEDDER_FILES, *(f"{m.get('path')}/{_CONFIG}" for m in poolings)
            )
        return texts

    def _weight_files(self) -> list[str]:
        whole = self._find(_WEIGHTS)
        if whole is not None:
            return [whole]
        texts = self._texts(_INDEX)
        if not texts:
            if self._hub is not None and self._hub.is_offline:
                raise ValueError(
                    f"{self._op}: the weights of {self.name} are not cached, and the hub is out of "
                    "reach"
                )
            raise ValueError(
                f"{self._op}: {self.name} has no {_WEIGHTS}. Pickled weights, such as "
                "pytorch_model.bin, can run code and are never read: convert them to safetensors"
            )
        shards = parsed(_INDEX, texts[_INDEX]).get("weight_map")
        if not isinstance(shards, dict):
            raise ValueError(f"{self._op}: {_INDEX} has no weight_map")
        paths = []
        for shard in sorted(set(map(str, shards.values()))):
            path = self._find(shard)
            if path is None:
                raise ValueError(
                    f"{self._op}: {self.name} lacks the shard {shard!r:.80}, which {_INDEX} lists"
                )
            paths.append(path)
        return paths

    @contextmanager
    def weights(self) -> Iterator[dict[str, TensorFile]]:
        """Open the weights, and yield the file of each tensor by its name."""
        failure = None
        with ExitStack() as stack:
            files = [stack.enter_context(opened(path)) for path in self._weight_files()]
            try:
                yield {name: file for file in files for name in file.entries}
            except (ValueError, TypeError) as error:
                failure = error  # Each open file would put its own name before the message.
        if failure is not None:
            raise failure
