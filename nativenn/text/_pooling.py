"""From the vectors of a text's tokens to one, as the files of `sentence-transformers` say."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import choice
from nativenn.models._pretrained.folder import parsed
from nativenn.text._source import Files

Array = NDArray[Any]


def _weighted_mean(x: Array) -> Array:
    mean: Array = np.average(x, 0, weights=np.arange(1, len(x) + 1, dtype=x.dtype))
    return mean


# Each has its name in older files too. Several are joined in this order.
_MODES: dict[str, tuple[str, Callable[[Array], Array]]] = {
    "cls": ("cls_token", lambda x: x[0]),
    "max": ("max_tokens", lambda x: x.max(0)),
    "mean": ("mean_tokens", lambda x: x.sum(0) / len(x)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda x: x.sum(0) / len(x) ** 0.5),
    "weightedmean": ("weightedmean_tokens", _weighted_mean),
    "lasttoken": ("lasttoken", lambda x: x[-1]),
}
_CHAINS = (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"])
_SMALLEST_NORM = 1e-12


class Pooling:
    """A folder without ``modules.json`` gets the mean, or a language model's last token."""

    def __init__(self, files: Files, is_language_model: bool) -> None:
        self.modes = ["lasttoken" if is_language_model else "mean"]
        self.normalizes, self.includes_prompt = False, True
        if "modules.json" not in files.texts:
            return
        modules = parsed("modules.json", files.texts["modules.json"], list)
        kinds = [str(dict(module).get("type")).rpartition(".")[2] for module in modules]
        if kinds not in _CHAINS:
            raise ValueError(
                f"Embedder: modules.json lists {', '.join(kinds):.200}, but only Transformer, "
                "Pooling and Normalize are supported, in that order"
            )
        name = f"{modules[1].get('path')}/config.json"
        if name not in files.texts:
            raise ValueError(f"Embedder: the folder lacks {name}, which says how to pool")
        settings = files.settings(name)
        older = [mode for mode, (old, _) in _MODES.items() if settings.get(f"pooling_mode_{old}")]
        modes = settings.get("pooling_mode") or older or "mean"
        self.modes = modes if isinstance(modes, list) else [modes]
        for mode in self.modes:
            choice(name, "pooling_mode", mode, _MODES)
        self.normalizes = "Normalize" in kinds
        self.includes_prompt = settings.get("include_prompt", True)

    def __call__(self, tokens: Array) -> Array:
        """Return the vector of one text."""
        vector = np.concatenate([_MODES[mode][1](tokens) for mode in self.modes])
        if self.normalizes:
            vector /= max(np.linalg.norm(vector), _SMALLEST_NORM)
        return vector
