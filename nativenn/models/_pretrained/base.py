"""What the families share: their inputs, their attention, and the files that travel with them."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from nativenn import Tensor, nn, ops
from nativenn._arguments import Shape
from nativenn.models._pretrained.config import Config
from nativenn.nn._layers.cache import Cache, causal_attention
from nativenn.nn._model.data import Batch
from nativenn.nn._model.inputs import Inputs

_OPTIONAL_INPUTS = {"attention_mask": 1, "token_type_ids": 0}
_EXAMPLE_LENGTH = 8

Attend = Callable[..., Tensor]
"""A layer's attention, on queries, keys and values. Its maker decides which keys a query sees."""


class TokenInputs(Inputs):
    """The arrays that a tokenizer gives. Only the ids are required, and they may come alone."""

    def __init__(self, names: tuple[str, ...], length: int) -> None:
        super().__init__(dict.fromkeys(names, nn.Input((length,), "int64")))
        self.dynamic_axes = {name: {1: "tokens"} for name in names}

    def arrange(self, op: str, x: Batch) -> tuple[list[NDArray[Any]], tuple[Shape, ...]]:
        given = dict(x) if isinstance(x, dict) else {"input_ids": x}
        shape = next(iter(given.values())).shape
        if len(shape) != 2 or any(array.shape != shape for array in given.values()):
            shapes = ", ".join(f"{name} {array.shape}" for name, array in given.items())
            raise ValueError(f"{op}: the inputs need one shape, (texts, tokens), but have {shapes}")
        for name in self.names:
            if name in _OPTIONAL_INPUTS and name not in given:
                given[name] = np.full(shape, _OPTIONAL_INPUTS[name])
        return super().arrange(op, given)

    def given(self) -> None:
        return None

    def encode(self) -> None:
        return None


@dataclass(kw_only=True, eq=False, repr=False)
class Pretrained(nn.Module):
    """A network that a ``config.json`` describes. Its tensors have the names of `transformers`."""

    config: dict[str, Any]
    files: NDArray[np.int64] | None = None
    """The folder's tokenizer and settings, so that a checkpoint is all that `text` needs."""
    input_names: tuple[str, ...] = field(init=False, default=("input_ids", "attention_mask"))
    max_length: int = field(init=False)

    def __post_init__(self) -> None:
        self.set_up(Config(self.config))

    def set_up(self, settings: Config) -> None:
        """Make the layers."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.config['model_type']!r})"

    def _own_inputs(self) -> Inputs:
        return TokenInputs(self.input_names, min(_EXAMPLE_LENGTH, self.max_length))


def packed_files(texts: dict[str, str]) -> NDArray[np.int64]:
    """Return some text files as an array, of the type that a checkpoint holds."""
    data = json.dumps(texts, ensure_ascii=False).encode()
    return np.frombuffer(data + b" " * (-len(data) % 8), np.int64)


def unpacked_files(files: NDArray[np.int64] | None) -> dict[str, str]:
    """Undo `packed_files`."""
    return {} if files is None else dict(json.loads(files.tobytes()))


def to_heads(x: Tensor, heads: int) -> Tensor:
    """Turn ``(N, length, heads * width)`` into ``(N, heads, length, width)``."""
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).transpose(0, 2, 1, 3)


def from_heads(x: Tensor) -> Tensor:
    """Undo `to_heads`."""
    batch, heads, length, width = x.shape
    return x.transpose(0, 2, 1, 3).reshape(batch, length, heads * width)


class Backbone(Pretrained):
    """A family's network without a head. It gives a vector for each token."""

    prefix: ClassVar[str]
    """Its name within a model that has a head."""
    causal: ClassVar[bool]
    width: int
    dropout = 0.0
    attention_dropout: float

    def __post_init__(self) -> None:
        Config(self.config).require(
            add_cross_attention=False,
            is_causal=self.causal,
            pruned_heads={},
            quantization_config={},
        )
        super().__post_init__()

    def states(self, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Return the vectors for ids ``(N, T)``, at positions ``(T,)`` or ``(N, T)``."""
        raise NotImplementedError

    def check_length(self, ids: Tensor) -> None:
        """Refuse texts that are too long."""
        if ids.shape[1] > self.max_length:
            raise ValueError(
                f"a text has {ids.shape[1]} tokens, but the model takes at most {self.max_length}"
            )

    def positions(self, ids: Tensor) -> Tensor:
        """Number the tokens of whole texts."""
        self.check_length(ids)
        positions: Tensor = ops.arange(ids.shape[1])
        return positions

    def attention(self, mask: Tensor | None) -> Attend:
        """Return its attention to the keys that are true in ``mask``, which is ``(N, 1, 1, T)``."""
        return partial(ops.attention, mask=mask, dropout=self.attention_dropout)

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> dict[str, Tensor]:
        attend = self.attention(real_keys(attention_mask))
        return {"last_hidden_state": self.states(input_ids, self.positions(input_ids), attend)}


def real_keys(attention_mask: Tensor | None) -> Tensor | None:
    """Turn a tokenizer's mask into one of attention."""
    return None if attention_mask is None else (attention_mask != 0)[:, None, None]


class CausalBackbone(Backbone):
    """A backbone whose tokens see only those before them."""

    causal = True
    table_name: ClassVar[str]
    """The name of its embedding of tokens."""
    ties_by_default: ClassVar[bool]
    """Whether that table gives the logits too, if ``config.json`` does not say."""

    def attention(self, mask: Tensor | None, cache: Cache | None = None) -> Attend:
        return partial(causal_attention, cache=cache, mask=mask, dropout=self.attention_dropout)
