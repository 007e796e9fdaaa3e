"""One case of `check_kernel`."""

import math
from dataclasses import dataclass

from nativenn._arguments import Shape, choice, integer, seed_of, shape_of
from nativenn.check._cases._draw import VALUES as _TRAIT_VALUES

VALUES = _TRAIT_VALUES | {
    "example": "the example's own",
    "in range": "drawn within the example's range",
    "narrow": "close to one positive number, which makes a sum in few bits drift",
    "rising": "rising along the last two axes, so that a running maximum keeps changing",
    "wide": "normal draws times 8",
    "large": "normal draws times 200",
    "tiny": "normal draws times 0.001",
    "minute": "normal draws times 1e-6",
    "zeros": "zeros",
    "raised": "normal draws around 30",
    "high": "normal draws around 300, or around 10,000 in float32 and float64",
    "low": "normal draws around -300",
}
LAYOUTS = {
    "plain": "the axes lie in memory as the example's do, with no gaps",
    "shifted": "one element into a larger tensor",
    "fenced": "tensors end where memory that cannot be read begins",
    "edited": "the previous call had the same tensors, and one other element in each",
    "padded": "a slice of a tensor that is longer on every axis",
    "strided": "every other element of a larger tensor",
    "transposed": "the two innermost axes have changed places in memory",
    "broadcast": "the outermost axis has a stride of 0",
}
FIRST_LONG = (259, 256)
"""The lengths at which a case also measures how large the reference's steps are."""


@dataclass(frozen=True)
class KernelCase:
    """One call that `check_kernel` makes. Its ``repr`` is Python that makes it again."""

    shapes: tuple[Shape, ...]
    """The shape of each tensor among the arguments."""
    values: str = "normal"
    layout: str = "plain"
    only: tuple[int, ...] | None = None
    """The tensors that have these values or, if it is not plain, this layout. ``None`` is all."""
    example: int = 0
    """The example that gives its types, its devices and its other arguments."""
    seed: int = 0

    def __post_init__(self) -> None:
        shapes = tuple(shape_of("KernelCase", "a shape", shape) for shape in self.shapes)
        object.__setattr__(self, "shapes", shapes)
        if self.only is not None:
            object.__setattr__(self, "only", tuple(self.only))
        choice("KernelCase", "values", self.values, VALUES)
        choice("KernelCase", "layout", self.layout, LAYOUTS)
        integer("KernelCase", "example", self.example, 0)
        seed_of("KernelCase", self.seed)

    @property
    def effort(self) -> int:
        """The elements of its inputs."""
        return sum(map(math.prod, self.shapes))

    def values_of(self, tensor: int) -> str:
        """Return the kind of values in one tensor."""
        chosen = self.only is None or self.layout != "plain" or tensor in self.only
        return self.values if chosen else "in range"

    def layout_of(self, tensor: int) -> str:
        """Return the layout of one tensor."""
        return self.layout if self.only is None or tensor in self.only else "plain"

    def _in_words(self) -> tuple[str, str]:
        values, layout = VALUES[self.values], LAYOUTS[self.layout]
        if self.only is None:
            return values, layout
        inputs = f"input {' and '.join(map(str, self.only))}"
        if self.layout == "plain":
            return f"{inputs}: {values}; the others are within the example's range", layout
        return values, f"{inputs}: {layout}"
