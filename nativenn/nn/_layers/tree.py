"""The tree of a model's layers, with the names and shapes of their tensors. It allocates none."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

from nativenn._arguments import Shape, shape_of
from nativenn.nn._layers.base import MAX_LAYERS, Part, check_depth
from nativenn.nn._layers.context import Declared
from nativenn.nn._names import join


@dataclass(eq=False)
class LayerInfo:
    """The place of a layer in a model. Its tensors are known once it has first been traced."""

    name: str
    layer: Part
    children: dict[str, "LayerInfo"]
    index: int
    """Its number in the order of `walk`, which keys its random draws."""
    params: dict[str, Declared]
    state: dict[str, Declared]
    declared: bool = False
    input_shape: Shape | None = None
    output_shape: Any = None

    @property
    def label(self) -> str:
        """Its name in a message."""
        kind = type(self.layer).__name__
        return f"layer {self.name!r} ({kind})" if self.name else kind

    def qualify(self, name: str) -> str:
        """Return the model's name for one of this layer's tensors."""
        return join(self.name, name)

    def walk(self) -> Iterator["LayerInfo"]:
        """Yield this info and all within it."""
        yield self
        for child in self.children.values():
            yield from child.walk()

    def tensors(self) -> dict[str, Declared]:
        """Return the parameters and state of this info and all within it, by full name."""
        found: dict[str, Declared] = {}
        for info in self.walk():
            for name, declared in (*info.params.items(), *info.state.items()):
                if found.setdefault(info.qualify(name), declared) is not declared:
                    raise ValueError(
                        f"Model: two tensors are named {info.qualify(name)!r}; a Residual's body "
                        "adds no prefix, so rename that layer or put the body in a list"
                    )
        return found

    def parameters(self) -> dict[str, Declared]:
        """Return the parameters of this info and all within it, by full name."""
        return {info.qualify(n): p for info in self.walk() for n, p in info.params.items()}

    def running_variances(self) -> list[str]:
        """Return the full names of the variances within it, which a step must leave finite."""
        return [info.qualify(name) for info in self.walk() for name in info.layer._variances]

    def is_frozen(self, frozen: Collection[str]) -> bool:
        """Say whether all its own parameters are frozen, or without any, all its state."""
        own = self.params or self.state
        return bool(own) and all(self.qualify(name) in frozen for name in own)


def lay_out(layer: Part) -> LayerInfo:
    """Return the tree of ``layer``."""
    indices = count()

    def info(name: str, layer: Part, depth: int) -> LayerInfo:
        check_depth("Model", depth)
        if (index := next(indices)) > MAX_LAYERS:
            raise ValueError(f"Model: there are more than {MAX_LAYERS} layers")
        children = {key: info(join(name, key), part, depth + 1) for key, part in layer._parts()}
        return LayerInfo(name, layer, children, index, {}, {})

    return info("", layer, 0)


def sample_shape(op: str, name: str, value: Any) -> Shape:
    """Return ``value`` as the shape of one sample, which holds something."""
    shape = shape_of(op, name, value)
    if 0 in shape:
        raise ValueError(f"{op}: {name} is {shape}, but no length may be 0")
    return shape
