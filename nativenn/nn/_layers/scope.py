"""Tracing a tree of layers: their tensors, their random draws, and their errors."""

import inspect
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np

from nativenn._arguments import Shape, describe
from nativenn._graph.node import INPUT, Node, Origin
from nativenn._graph.tensor import PYTHON, Spec, Tensor
from nativenn._graph.trace import current
from nativenn._graph.trees import mapped
from nativenn.nn._layers.base import Layer, Part, SequenceLayer, is_built_in, is_traced
from nativenn.nn._layers.context import InitContext
from nativenn.nn._layers.opaque import custom, private_copy
from nativenn.nn._layers.tree import LayerInfo, lay_out, sample_shape
from nativenn.ops._base import tensor


@lru_cache(maxsize=4096)
def _reading(name: str, shape: Shape, dtype: np.dtype[Any], stage: int) -> Node:
    """Return the input node of a tensor. Plans share it, since it is a third of a plan's size."""
    options = {"port": ("tensor", name), "outside": True}
    return Node(INPUT, (), (Tensor(shape, dtype),), options, Origin(), stage)


class Tracer:
    """One pass through a model's layers, in the current trace.

    Given ``rng``, it builds the model: each layer declares its tensors as it is reached.
    """

    def __init__(
        self,
        *,
        training: bool = False,
        backward: bool = False,
        frozen: Collection[str] = (),
        rng: np.random.Generator | None = None,
    ) -> None:
        self.rng, self.frozen = rng, frozen
        self.training, self.backward = training, backward
        self.runtime = current().input(("runtime", 0), Spec((), PYTHON), outside=True)
        """What gives random generators, and the contexts of custom layers."""
        self.read: dict[str, Tensor] = {}
        self.updated: dict[str, Tensor] = {}
        self.outputs: dict[str, Any] = {}
        """What each layer returned last."""
        self.draws: Counter[int] = Counter()

    def tensor(self, name: str, spec: Any) -> Tensor:
        """Return the present value of a parameter or of some state."""
        if name not in self.read:
            trace = current()
            trace.append(node := _reading(name, spec.shape, spec.dtype, trace.stage))
            self.read[name] = node.outputs[0]
        return self.updated.get(name, self.read[name])

    def store_updates(self) -> None:
        """Make the new state an output."""
        for name, value in self.updated.items():
            current().output(("tensor", name), value, outside=True)


class Scope:
    """A layer at its place in a trace. Calling it traces the layer."""

    def __init__(self, tracer: Tracer, info: LayerInfo, inlined: bool = False) -> None:
        self.tracer, self.info, self._inlined = tracer, info, inlined
        self.runtime = self.source = tracer.runtime
        self.site = info
        self.children = {name: Scope(tracer, s, inlined) for name, s in info.children.items()}
        self.training = tracer.training
        if isinstance(info.layer, Layer) and info.is_frozen(tracer.frozen):
            self.training = False
        self.bound: Any = None
        """A module's copy whose attributes stand for its parts in this trace."""

    def tensor(self, name: str) -> Any:
        """Return one of the layer's own tensors, or ``None`` if it has none of that name."""
        spec = self.info.params.get(name) or self.info.state.get(name)
        return spec and self.tracer.tensor(self.info.qualify(name), spec)

    def update(self, name: str, value: Tensor) -> None:
        """Give some of the layer's state a new value."""
        self.tracer.updated[self.info.qualify(name)] = value

    def next_key(self) -> tuple[int, int]:
        """Return what tells a random draw from all the others of a pass."""
        self.tracer.draws[self.info.index] += 1
        return self.info.index, self.tracer.draws[self.info.index] - 1

    def inline(self, layer: Part) -> "Scope":
        """Return the scope of a layer that is no attribute, and so can have no tensors."""
        root = lay_out(layer)
        for info in root.walk():
            info.name, info.index = self.info.name, self.info.index
        return Scope(self.tracer, root, inlined=True)

    @contextmanager
    def entered(self, label: str = "") -> Iterator[None]:
        """Let the operations within belong to this layer."""
        trace = current()
        outer = trace.scope, trace.origin
        trace.scope, trace.origin = self, Origin(label or self.info.label)
        try:
            yield
        finally:
            trace.scope, trace.origin = outer

    @contextmanager
    def fitting(self, x: Tensor) -> Iterator[None]:
        """Say in a `ValueError` that this layer cannot take ``x``."""
        try:
            yield
        except ValueError as error:
            raise ValueError(
                f"{self.info.label} cannot take samples of shape {x.shape[1:]}: {error}"
            ) from error

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        info, layer = self.info, self.info.layer
        with self.entered():
            if isinstance(layer, SequenceLayer) and is_traced(layer):
                (_, x), *others = self._arguments(args, kwargs).items()
                y = self._apply(layer, self.single((x,), {}), **dict(others))
            elif isinstance(layer, Layer) and not (is_built_in(layer) and layer._holds_parts):
                y = self._apply(layer, self.single(args, kwargs))
            else:
                y = layer._trace(self, *args, **kwargs)
        if self.tracer.rng is not None:
            info.output_shape = mapped(lambda t: getattr(t, "shape", (0,))[1:], y)
        if not self._inlined:
            self.tracer.outputs[info.name] = y
        return y

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments of a call by name, in the order that the layer takes them."""
        _, *taken = inspect.signature(self.info.layer._trace).parameters.values()
        signature = inspect.Signature([p.replace(annotation=p.empty) for p in taken])
        try:
            return signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{self.info.label} is called as {signature}: {error}") from None

    def single(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """Return the one tensor that a layer takes."""
        if kwargs or len(args) != 1 or not isinstance(args[0], (Tensor, np.ndarray)):
            given = ", ".join([*map(describe, args), *(f"{name}=" for name in kwargs)])
            raise TypeError(
                f"{self.info.label} takes one tensor, but got {given or 'nothing'}; an nn.Module "
                "can take several, and pass them to the layers in its attributes"
            )
        return tensor(self.info.label, args[0])

    def floats(self, value: Any) -> Tensor:
        """Return a further argument as a tensor of the model's type."""
        return tensor(self.info.label, value).astype(current().dtype)

    def integers(self, name: str, value: Any) -> Tensor:
        """Return an argument that counts or names things. Floats may have lost its digits."""
        if (t := tensor(self.info.label, value)).dtype.kind not in "iu":
            raise TypeError(
                f"{self.info.label}: the {name} are {t.dtype}, but must be integers; declare that "
                'input as nn.Input(shape, "int64")'
            )
        return t

    def _apply(self, layer: Layer, x: Tensor, /, **others: Any) -> Any:
        tracer, info, ours = self.tracer, self.info, is_traced(layer)
        if not (ours and layer._keeps_integers):
            x = x.astype(current().dtype)
        if info.children and tracer.rng is not None and not ours:
            layer._trace(self, x)  # a subclass of a layer with parts: those declare their tensors
        with self.fitting(x):
            if not x.ndim:
                raise ValueError("it needs a batch axis")
            shape = sample_shape("output_shape", "its result", layer.output_shape(x.shape[1:]))
            self.declare(x.shape[1:])
        if ours:
            return layer._trace(self, x, **others)
        params = [tracer.tensor(name, spec) for name, spec in info.parameters().items()]
        use = {"info": info, "key": self.next_key(), "mode": (tracer.training, tracer.backward)}
        x = private_copy(x, self.runtime)
        return custom(x, self.runtime, *params, shape=(x.shape[0], *shape), **use)[0]

    def declare(self, input_shape: Shape | None = None) -> None:
        """Let the layer declare its tensors, or make sure that those it has suit this input."""
        tracer, info = self.tracer, self.info
        if info.declared and info.input_shape == input_shape:
            return
        first = tracer.rng is not None and not info.declared and not self._inlined
        rng = tracer.rng if first and tracer.rng is not None else np.random.default_rng(0)
        ctx = InitContext(current().backend, current().dtype, rng)
        info.layer._declare(ctx, input_shape)
        params, state = ctx._declared(ctx.params), ctx._declared(ctx.state)
        if first:
            info.params, info.state = params, state
            info.declared, info.input_shape = True, input_shape
        for name, wanted in (*params.items(), *state.items()):
            has = info.params.get(name) or info.state.get(name)
            if self._inlined:
                raise ValueError("it has tensors, so make it an attribute in the module's __init__")
            if has is None or has.shape != wanted.shape:
                found = (
                    "did not exist when the model was built" if has is None else f"has {has.shape}"
                )
                raise ValueError(
                    f"{info.qualify(name)!r} would need shape {wanted.shape}, but {found}"
                )
