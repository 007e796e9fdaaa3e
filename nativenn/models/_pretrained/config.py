"""The settings in a ``config.json``. Each is checked, and an error gives the file's name for it."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from nativenn import Tensor, ops
from nativenn._arguments import choice, flag, integer, non_negative

_FILE = "config.json"
_MAX_DEPTH = 500

_TANH_GELU = partial(ops.gelu, approximate="tanh")
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": ops.gelu,
    "gelu_fast": _TANH_GELU,
    "gelu_new": _TANH_GELU,
    "gelu_pytorch_tanh": _TANH_GELU,
    "relu": ops.relu,
    "silu": ops.silu,
    "swish": ops.silu,
    "tanh": ops.tanh,
}


class Config:
    """A setting that is absent or null takes its default, and is required if it has none."""

    def __init__(self, values: dict[str, Any]) -> None:
        if not isinstance(values, dict):
            raise ValueError(f"{_FILE}: expected an object of settings, not {values!r:.60}")
        self._values = values

    def get(self, name: str, default: Any = None) -> Any:
        """Return a setting unchecked."""
        value = self._values.get(name)
        return default if value is None else value

    def is_null(self, name: str) -> bool:
        """Say whether a setting is turned off by null, and not just absent."""
        return name in self._values and self._values[name] is None

    def _checked(self, check: Callable[..., Any], name: str, default: Any, *rules: Any) -> Any:
        value = self.get(name, default)
        if value is None:
            raise ValueError(f"{_FILE} lacks the setting {name}")
        try:
            return check(_FILE, name, value, *rules)
        except TypeError as error:
            raise ValueError(str(error)) from None

    def count(self, name: str, default: int | None = None, low: int = 1) -> int:
        """Return a whole number."""
        return int(self._checked(integer, name, default, low))

    def depth(self, name: str) -> int:
        """Return a number of layers."""
        return int(self._checked(integer, name, None, 1, _MAX_DEPTH))

    def number(self, name: str, default: float | None = None) -> float:
        """Return a number that is not negative."""
        return float(self._checked(non_negative, name, default))

    def dropout(self, name: str, default: float) -> float:
        """Return a share of values to drop."""
        return float(self._checked(non_negative, name, default, 1))

    def flag(self, name: str, default: bool) -> bool:
        """Return a setting that is on or off."""
        return bool(self._checked(flag, name, default))

    def choice(self, name: str, default: str | None, options: Collection[str]) -> str:
        """Return one of ``options``."""
        self._checked(choice, name, default, options)
        return str(self.get(name, default))

    def divisor(self, name: str, whole: int, default: int | None = None) -> int:
        """Return a number of equal parts of ``whole``."""
        parts = self.count(name, default)
        if whole % parts:
            raise ValueError(f"{_FILE}: {name} is {parts}, but must divide {whole}")
        return parts

    def padding_id(self, default: int | None = None) -> int | None:
        """Return the id of padding, if the vocabulary has one."""
        given = self._values.get("pad_token_id", default)
        return given if type(given) is int and 0 <= given < self.count("vocab_size") else None

    def require(self, **supported: Any) -> None:
        """Refuse any other value than these."""
        for name, value in supported.items():
            given = self.get(name, value)
            if given != value:
                raise ValueError(f"{_FILE}: {name} is {given!r:.80}, which is not supported")
