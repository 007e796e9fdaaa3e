"""Working out a model's names, shapes and tensors, without allocating any."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nativenn.nn._containers import Container, check_depth, check_name
from nativenn.nn._data import real_array
from nativenn.nn._layer import Layer
from nativenn.traits import Unsupported
from nativenn.traits._values import INT64, Shape, shape_of, storage_type

MAX_LAYERS = 10_000


@dataclass(frozen=True)
class Declared:
    """A tensor that a layer asks for."""

    shape: Shape
    dtype: np.dtype[Any]
    fill: Any

    def values(self) -> NDArray[Any]:
        """Make the initial values."""
        fill = self.fill(self.shape) if callable(self.fill) else self.fill
        return np.broadcast_to(fill, self.shape)


class InitContext:
    """What `Layer.init` gets: ``backend``, ``dtype``, a NumPy generator ``rng``, and two methods.

    Assigning an array to ``params[name]`` or ``state[name]`` declares it too.
    """

    def __init__(self, backend: Any, dtype: np.dtype[Any], rng: np.random.Generator) -> None:
        self.backend = backend
        self.dtype = dtype
        self.rng = rng
        self.params: dict[str, Any] = {}
        self.state: dict[str, Any] = {}

    def add_param(self, name: str, shape: int | Shape, fill: Any = 0.0) -> None:
        """Declare a trained tensor. ``fill`` is a number, an array or a function of the shape."""
        self.params[name] = Declared(shape_of("add_param", "shape", shape), self.dtype, fill)

    def add_state(
        self, name: str, shape: int | Shape, fill: Any = 0, dtype: DTypeLike | None = None
    ) -> None:
        """Declare a tensor that is saved but not trained: int64 if ``dtype`` is an integer type."""
        whole = dtype is not None and storage_type("add_state", dtype).kind != "f"
        shape = shape_of("add_state", "shape", shape)
        self.state[name] = Declared(shape, INT64 if whole else self.dtype, fill)

    def _declared(self, tensors: dict[str, Any]) -> dict[str, Declared]:
        for name, value in tensors.items():
            check_name("init", name)
            if not isinstance(value, Declared):
                array = real_array(name, self.backend.to_numpy(self.backend.asarray(value)))
                whole = tensors is self.state and array.dtype.kind != "f"
                tensors[name] = Declared(array.shape, INT64 if whole else self.dtype, array)
        return tensors


@dataclass(frozen=True)
class Node:
    """One use of a layer in a model."""

    name: str
    layer: Layer
    children: tuple["Node", ...]
    output_shape: Shape
    params: dict[str, Declared]
    state: dict[str, Declared]
    index: int

    def qualify(self, name: str) -> str:
        """Return the model's name for one of this layer's tensors."""
        return _join(self.name, name)

    def walk(self) -> Iterator["Node"]:
        """Yield this node and all within it, in the order that they run."""
        yield self
        for child in self.children:
            yield from child.walk()

    def tensors(self) -> dict[str, Declared]:
        """Return the parameters and state of this node and all within it, by full name."""
        found: dict[str, Declared] = {}
        for node in self.walk():
            for name, declared in (*node.params.items(), *node.state.items()):
                if found.setdefault(node.qualify(name), declared) is not declared:
                    raise ValueError(
                        f"Model: two tensors are named {node.qualify(name)!r}; a Residual's body "
                        "adds no prefix, so rename that layer or put the body in a list"
                    )
        return found


def build(layer: Layer, input_shape: Shape, backend: Any, dtype: np.dtype[Any], seed: int) -> Node:
    """Return the tree of ``layer`` for samples of ``input_shape``, or say which layer fails."""
    root = _Builder(backend, dtype, np.random.default_rng(seed)).node("", layer, input_shape, 0)
    missing: dict[str, str] = {}
    for node in root.walk():
        for trait in node.layer.requires:
            if not isinstance(backend, trait):
                missing.setdefault(trait.__name__, label(node.name, node.layer))
    if missing:
        needs = "; ".join(f"{trait}, which {user} needs" for trait, user in missing.items())
        raise Unsupported(
            f"Model: the {backend.name} backend lacks the trait{'s' * (len(missing) > 1)} {needs}. "
            "nativenn.Chain completes a partial backend"
        )
    return root


def label(name: str, layer: Layer) -> str:
    """Name a layer in a message."""
    return f"layer {name!r} ({type(layer).__name__})"


@dataclass
class _Builder:
    backend: Any
    dtype: np.dtype[Any]
    rng: np.random.Generator
    count: int = 0

    def node(self, name: str, layer: Layer, input_shape: Shape, depth: int) -> Node:
        index = self.count
        self.count += 1
        check_depth("Model", depth)
        if index > MAX_LAYERS:
            raise ValueError(f"Model: there are more than {MAX_LAYERS} layers")
        children, shape = [], input_shape
        if isinstance(layer, Container):
            for part, child in layer._parts():
                children.append(self.node(_join(name, part), child, shape, depth + 1))
                if layer._in_series:
                    shape = children[-1].output_shape
        ctx = InitContext(self.backend, self.dtype, self.rng)
        try:
            shape = sample_shape("output_shape", "its result", layer.output_shape(input_shape))
            layer.init(ctx, input_shape)
        except ValueError as error:
            raise ValueError(
                f"{label(name, layer)} cannot take samples of shape {input_shape}: {error}"
            ) from error
        params, state = ctx._declared(ctx.params), ctx._declared(ctx.state)
        return Node(name, layer, tuple(children), shape, params, state, index)


def sample_shape(op: str, name: str, value: Any) -> Shape:
    """Return ``value`` as the shape of one sample, which holds something."""
    shape = shape_of(op, name, value)
    if 0 in shape:
        raise ValueError(f"{op}: {name} is {shape}, but no length may be 0")
    return shape


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name
