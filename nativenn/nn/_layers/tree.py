"""The tree of a model's layers, with the names and shapes of their tensors. It allocates none."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any

from nativenn._arguments import Shape, shape_of
from nativenn.nn._layers.adapter import Adapter
from nativenn.nn._layers.base import MAX_LAYERS, Part, check_depth
from nativenn.nn._layers.context import Declared
from nativenn.nn._names import join


@dataclass(eq=False)
class LayerInfo:
    """A layer at its place in a model. Its tensors are known once it has first been traced."""

    name: str
    layer: Part
    children: dict[str, "LayerInfo"]
    index: int
    """Its number in the order of `walk`, which keys its random draws."""
    params: dict[str, Declared] = field(default_factory=dict)
    state: dict[str, Declared] = field(default_factory=dict)
    buffers: set[str] = field(default_factory=set)
    """The names of the state that a module declares as a `Buffer`."""
    adapted: dict[str, Adapter] = field(default_factory=dict)
    """The adapters of its own weights. Their matrices are among the ``params``."""
    sizes: Shape | None = None
    """The input's lengths that it declared its tensors for, once it has done so."""
    output_shape: Any = None
    """The shape of one sample's output, or a tuple or a dict of those."""

    @cached_property
    def label(self) -> str:
        """Its name in a message."""
        kind = type(self.layer).__name__
        return f"layer {self.name!r} ({kind})" if self.name else kind

    def qualify(self, name: str) -> str:
        """Return the model's name for one of this layer's tensors."""
        return join(self.name, name)

    def walk(self) -> Iterator["LayerInfo"]:
        """Yield this layer and all within it."""
        yield self
        for child in self.children.values():
            yield from child.walk()

    def tensors(self) -> dict[str, Declared]:
        """Return the parameters and state of this layer and all within it, by full name."""
        found: dict[str, Declared] = {}
        for info in self.walk():
            for name, declared in (*info.params.items(), *info.state.items()):
                full_name = info.qualify(name)
                if full_name in found:
                    raise ValueError(
                        f"Model: two tensors are named {full_name!r}; a Residual's body adds no "
                        "prefix, so rename that layer or put the body in a list"
                    )
                found[full_name] = declared
        return found

    def parameters(self) -> dict[str, Declared]:
        """Return the parameters of this layer and all within it, by full name."""
        return {info.qualify(n): p for info in self.walk() for n, p in info.params.items()}

    def adapters(self) -> dict[str, Adapter]:
        """Return the adapters of this layer and all within it, by their weights' full names."""
        return {info.qualify(n): a for info in self.walk() for n, a in info.adapted.items()}

    def buffer_names(self) -> list[str]:
        """Return the full names of the `Buffer`s within it."""
        return [info.qualify(name) for info in self.walk() for name in sorted(info.buffers)]

    def running_variances(self) -> list[str]:
        """Return the full names of the variances within it, which a step must leave finite."""
        return [
            info.qualify(name)
            for info in self.walk()
            for name in info.layer._variances
            if name in info.state
        ]

    def is_frozen(self, frozen: Collection[str]) -> bool:
        """Say whether all its own parameters are frozen, or all its state if it has none."""
        own = self.params or self.state
        return bool(own) and all(self.qualify(name) in frozen for name in own)


def layer_tree(root: Part) -> LayerInfo:
    """Return the tree of ``root`` and the layers within it."""
    indices = count()

    def visit(name: str, layer: Part, depth: int) -> LayerInfo:
        check_depth("Model", depth)
        index = next(indices)
        if index > MAX_LAYERS:
            raise ValueError(f"Model: there are more than {MAX_LAYERS} layers")
        children = {}
        for key, part in layer._parts():
            if key in children:
                raise ValueError(f"{type(layer).__name__}: two of its layers are named {key!r}")
            children[key] = visit(join(name, key), part, depth + 1)
        return LayerInfo(name, layer, children, index)

    return visit("", root, 0)


def sample_shape(op: str, name: str, value: Any) -> Shape:
    """Return ``value`` as the shape of one sample, which may not be empty."""
    shape = shape_of(op, name, value)
    if 0 in shape:
        raise ValueError(f"{op}: {name} is {shape}, but no length may be 0")
    return shape
