"""Low-rank adapters: two thin matrices beside a weight, whose product is added to it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from nativenn._arguments import Shape, flag, integer, real
from nativenn._graph.tensor import Tensor
from nativenn.ops._products import plus_product


class Adapter(NamedTuple):
    """The settings of one weight's adapter, which adds ``alpha / rank * B @ A``."""

    rank: int
    alpha: float
    by_columns: bool
    """Whether the weight is ``(inputs, outputs)``, so that the product is transposed."""

    @classmethod
    def checked(cls, op: str, saved: Mapping[str, Any]) -> "Adapter":
        """Return the adapter for settings that a user or a file gave."""
        rank = integer(op, "rank", saved["rank"], 1)
        alpha = real(op, "alpha", saved["alpha"])
        if not 0 < alpha < float("inf"):
            raise ValueError(f"{op}: alpha is {alpha}, but must be positive and finite")
        return cls(rank, alpha, flag(op, "by_columns", saved["by_columns"]))

    def shapes(self, weight: Shape) -> tuple[Shape, Shape]:
        """Return the shapes of ``A`` and ``B``."""
        outputs, inputs = weight[::-1] if self.by_columns else weight
        return (self.rank, inputs), (outputs, self.rank)

    def factors(self, name: str, read: Callable[[str], Any]) -> tuple[Any, Any]:
        """Return the two matrices whose product is added to the weight ``name``."""
        a, b = map(read, factor_names(name))
        if self.alpha != self.rank:
            b = b * (self.alpha / self.rank)
        return (a.T, b.T) if self.by_columns else (b, a)

    def applied(self, name: str, weight: Tensor, read: Callable[[str], Tensor]) -> Tensor:
        """Return the weight as every reader sees it."""
        return plus_product(weight, *self.factors(name, read))


def factor_names(weight: str) -> tuple[str, str]:
    """Return the names of ``A`` and ``B``: ``fc.weight`` has ``fc.lora_A`` and ``fc.lora_B``."""
    stem = weight.removesuffix("weight") if weight.endswith("weight") else f"{weight}_"
    return f"{stem}lora_A", f"{stem}lora_B"
