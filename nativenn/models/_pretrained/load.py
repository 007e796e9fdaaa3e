"""`from_pretrained`: choosing a folder's head, and matching its tensors to the network's."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn import nn
from nativenn._arguments import choice, describe, integer, seed_of
from nativenn._files import Path
from nativenn.models._pretrained.base import CausalBackbone, packed_files
from nativenn.models._pretrained.config import Config
from nativenn.models._pretrained.folder import Folder
from nativenn.models._pretrained.heads import (
    CausalLM,
    SequenceClassifier,
    TokenClassifier,
    WithHead,
    family_of,
    label_count,
)
from nativenn.nn._checkpoint.file import read_weight
from nativenn.nn._checkpoint.reader import TensorFile
from nativenn.nn._layers.tree import layer_tree
from nativenn.nn._model.quantize import assemble

_OP = "from_pretrained"
_WEIGHTS = ("float32", "bfloat16", "float16", "int8", "int4")
_HALVES = {"BF16": "bfloat16", "F16": "float16"}
_HEADS = {"next_token": CausalLM, "classes": SequenceClassifier, "tokens": TokenClassifier}
# How an architecture's name ends. The heads that only serve to pretrain an encoder are dropped.
_ENDINGS = {
    "ForCausalLM": "next_token",
    "LMHeadModel": "next_token",
    "ForSequenceClassification": "classes",
    "ForTokenClassification": "tokens",
    "ForMaskedLM": "none",
    "ForPreTraining": "none",
    "Model": "none",
}
_OLD_NAMES = {"gamma": "weight", "beta": "bias"}


def from_pretrained(
    name_or_folder: Path,
    backend: Any = "native",
    weights: str | None = None,
    *,
    head: str | None = None,
    num_labels: int | None = None,
    revision: str | None = None,
    seed: int = 0,
) -> nn.Model:
    """Return a text model from a folder, or from the Hugging Face Hub.

    ``weights`` is ``"float32"``, which lets all of them learn, or a format of `nn.quantize`. By
    default they stay as they are stored. ``head`` replaces the folder's by ``"classes"``,
    ``"tokens"``, ``"next_token"`` or ``"none"``. A head for classes or tokens that the folder
    lacks has ``num_labels`` outputs, and starts at random, as ``seed`` decides.
    """
    choice(_OP, "weights", weights, (None, *_WEIGHTS))
    choice(_OP, "head", head, (None, *_HEADS, "none"))
    seed = seed_of(_OP, seed)
    folder = Folder(_OP, name_or_folder, revision)
    config = folder.config()
    family = family_of(Config(config))
    own_head = _folders_head(config)
    if head is None and own_head is None:
        raise ValueError(
            f"config.json: architectures is {config['architectures']!r:.80}, whose head is not "
            "supported; head='none' loads the network below it"
        )
    head = head or own_head
    is_new = head in ("classes", "tokens") and head != own_head
    if num_labels is not None:
        if head not in ("classes", "tokens"):
            raise ValueError(f"{_OP}: num_labels needs head='classes' or head='tokens'")
        num_labels = integer(_OP, "num_labels", num_labels, 1)
        if is_new or num_labels != label_count(Config(config)):
            is_new = True
            config |= {"id2label": None, "label2id": None, "num_labels": num_labels}
    network: Any = _HEADS.get(str(head), family)
    # This refuses any settings before weights are downloaded.
    unfilled = network(config=config)

    files = packed_files(folder.text_files())
    with folder.weights() as found:
        tensors = _FolderTensors(found, family.prefix)
        if head == "none":
            config["add_pooling_layer"] = "pooler.dense.weight" in tensors
        if head == "next_token" and issubclass(family, CausalBackbone) and unfilled.lm_head is None:
            config["tie_word_embeddings"] = tensors.tie(f"{family.table_name}.weight")
        module = network(config=config, files=files)
        drawn = _new_head(module, tensors, seed) if is_new else {}
        skip = set(drawn)
        if weights is None:
            weights, others = tensors.stored_format()
            skip |= others
        model = assemble(
            _OP,
            module,
            None,
            lambda name: drawn[name] if name in drawn else tensors.read(name),
            None if weights == "float32" else weights,
            backend=backend,
            skip=skip,
        )
    model._store.seed = seed
    return model


def _folders_head(config: dict[str, Any]) -> str | None:
    """Return the head that the folder's weights were saved with, unless it is an unknown one."""
    names = config.get("architectures") or ["Model"]
    if not isinstance(names, list):
        raise ValueError(f"config.json: architectures must be a list, not {describe(names)}")
    return next((head for end, head in _ENDINGS.items() if str(names[0]).endswith(end)), None)


class _FolderTensors:
    """A folder's tensors. Those of the backbone are found with or without their family's prefix."""

    def __init__(self, files: Mapping[str, TensorFile], prefix: str) -> None:
        self._files, self.prefix = files, f"{prefix}."
        self._stored_names = {self._short(name): name for name in files}

    def _short(self, name: str) -> str:
        layer, dot, last = name.removeprefix(self.prefix).rpartition(".")
        return layer + dot + _OLD_NAMES.get(last, last)

    def __contains__(self, name: str) -> bool:
        return self._short(name) in self._stored_names

    def _place(self, name: str) -> tuple[TensorFile, str]:
        if name not in self:
            raise ValueError(f"{_OP}: the weights lack {name!r}, which config.json calls for")
        stored = self._stored_names[self._short(name)]
        return self._files[stored], stored

    def read(self, name: str) -> Any:
        """Return a tensor, which stays in 16 bits if it has those."""
        file, stored = self._place(name)
        kind = file.entries[stored].kind
        if kind not in ("F32", "F64", *_HALVES):
            raise ValueError(f"{_OP}: {stored!r} has type {kind[:20]}, but weights must be floats")
        return read_weight(file, stored)

    def stored_format(self) -> tuple[str | None, set[str]]:
        """Return the 16-bit format of the weights, if any, and the names of those without it."""
        kinds = {}
        for name in self._stored_names:
            file, stored = self._place(name)
            kinds[name] = kinds[self.prefix + name] = file.entries[stored].kind
        half = next((kind for kind in _HALVES if kind in kinds.values()), "")
        return _HALVES.get(half), {name for name, kind in kinds.items() if kind != half}

    def tie(self, table: str) -> bool:
        """Let the embedding serve as the last layer, unless the folder holds one that differs."""
        last = "lm_head.weight"
        if last not in self:
            return True
        if table not in self:  # A file holds a shared tensor once, under either of its names.
            self._stored_names[table] = last
        pieces = (file.pieces(stored) for file, stored in map(self._place, (table, last)))
        return all(bytes(a) == bytes(b) for a, b in zip(*pieces, strict=False))


def _new_head(module: WithHead, tensors: _FolderTensors, seed: int) -> dict[str, NDArray[Any]]:
    """Draw the layers above the backbone, and BERT's pooler if the folder has none."""
    rng, drawn = np.random.default_rng(seed), {}
    for info in layer_tree(module).walk():
        is_lacking = ".pooler." in info.name and f"{info.name}.weight" not in tensors
        is_head = is_lacking or not info.name.startswith(tensors.prefix)
        if is_head and isinstance(info.layer, nn.Linear):
            outputs = info.layer.out_features
            drawn[f"{info.name}.weight"] = rng.normal(0, 0.02, (outputs, module.backbone.width))
            drawn[f"{info.name}.bias"] = np.zeros(outputs)
    return drawn
