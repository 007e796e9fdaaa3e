"""Tracing a tree of layers: their tensors, their random draws, and their errors."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from nativenn._arguments import Shape, describe
from nativenn._graph.node import INPUT, Node, Origin
from nativenn._graph.tensor import PYTHON, Spec, Tensor
from nativenn._graph.trace import current
from nativenn._graph.trees import mapped
from nativenn.nn._layers.base import Part
from nativenn.nn._layers.context import Declared, GeneratorSource, InitContext, seeded
from nativenn.nn._layers.mutation import MutationGuard, failed_assignment, state_error
from nativenn.nn._layers.opaque import copy_on_entry
from nativenn.nn._layers.tree import LayerInfo, layer_tree
from nativenn.ops._base import stop_gradient, tensor
from nativenn.ops._movement import broadcast_to

DrawKey = tuple[int, ...]
"""A layer's index, how many draws it has made before in this pass, and the step of each loop."""


@lru_cache(maxsize=4096)
def _input_node(name: str, shape: Shape, dtype: np.dtype[Any], stage: int) -> Node:
    """Return the input node of a tensor. Plans share it, since it is a third of a plan's size."""
    options = {"port": ("tensor", name), "external": True}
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
        rng: GeneratorSource | None = None,
        runtime: Tensor | None = None,
    ) -> None:
        self.training, self.backward, self.frozen = training, backward, frozen
        self.building = rng is not None
        self._rng = rng
        if runtime is None:
            runtime = current().input(("runtime", 0), Spec((), PYTHON), external=True)
        self.runtime = runtime
        """The input that gives random seeds, and the contexts of custom layers."""
        self.outputs: dict[str, Any] = {}
        """What each layer returned last, by its name."""
        self.draws: Counter[int] = Counter()
        self.key_prefix: DrawKey = ()
        """What tells its draws from those of a model that calls this one."""
        self.mutations = MutationGuard(thorough=self.building)
        self.attributes: dict[str, tuple[dict[str, Any], str]] = {}
        """For each buffer, the `vars` of the stand-in that shows its value, and the key there."""
        self._inputs: dict[str, Tensor] = {}
        self._updated: dict[str, Tensor] = {}

    @cached_property
    def _spare_rng(self) -> GeneratorSource:
        return seeded(0)

    def init_context(self, first: bool) -> InitContext:
        """Return a context for declaring tensors. Only a ``first`` declaration keeps its values."""
        rng = self._rng if first and self._rng is not None else self._spare_rng
        return InitContext(current().backend, current().dtype, rng)

    def tensor(self, name: str, spec: Declared) -> Tensor:
        """Return the present value of a parameter or of some state."""
        if name not in self._inputs:
            trace = current()
            node = _input_node(name, spec.shape, spec.dtype, trace.stage)
            trace.append(node)
            self._inputs[name] = node.outputs[0]
        return self._updated.get(name, self._inputs[name])

    def update(self, name: str, value: Tensor) -> None:
        """Give some state a new value."""
        self._updated[name] = value
        self._show(name, value)

    def _show(self, name: str, value: Tensor) -> None:
        if name in self.attributes:
            attributes, key = self.attributes[name]
            attributes[key] = value

    @contextmanager
    def within_body(self) -> Iterator[dict[str, tuple[Tensor, Tensor]]]:
        """Take back what a branch or a loop's step does, whose values exist only inside it.

        The result then has the old and the new value of each state that was updated.
        """
        outputs, before = dict(self.outputs), dict(self._updated)
        changes: dict[str, tuple[Tensor, Tensor]] = {}
        try:
            yield changes
        finally:
            for name, new in self._updated.items():
                if new is not before.get(name):
                    changes[name] = before.get(name, self._inputs[name]), new
                    self._show(name, changes[name][0])
            self.outputs, self._updated = outputs, before

    def store_updates(self) -> None:
        """Make the new state an output."""
        for name, value in self._updated.items():
            if name in self.attributes:
                # The loss and the backward pass may read a buffer's old value after it is stored.
                copy_on_entry(self._inputs[name], self.runtime)
            current().output(("tensor", name), value, external=True)


class Scope:
    """A layer at its place in one trace. Calling it traces the layer."""

    def __init__(
        self, tracer: Tracer, info: LayerInfo, parent: "Scope | None" = None, inlined: bool = False
    ) -> None:
        self.tracer, self.info, self.parent, self._inlined = tracer, info, parent, inlined
        self.runtime, self.training = tracer.runtime, tracer.training
        self.children = {
            name: Scope(tracer, child, self, inlined) for name, child in info.children.items()
        }
        self.stand_in: Any = None
        """What represents the layer within `forward`, once that has been made."""
        self.input: Tensor | None = None
        """What a built-in layer was last called with."""
        self.declared_for: Tensor | None = None
        """The `input` at the last call of `declare`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with self.entered():
                output = self.info.layer._trace(self, *args, **kwargs)
        except (TypeError, ValueError) as error:
            attribute = failed_assignment(error, self.stand_in)
            if attribute is None:
                raise
            raise state_error(self.info.label, attribute, "changes") from error
        if self.tracer.building:
            self.info.output_shape = mapped(lambda t: getattr(t, "shape", ())[1:], output)
        if not self._inlined:
            self.tracer.outputs[self.info.name] = output
        return output

    def inline(self, layer: Part) -> "Scope":
        """Return the scope of a layer that is no attribute, and so can have no tensors."""
        root = layer_tree(layer)
        for info in root.walk():
            info.name, info.index = self.info.name, self.info.index
        return Scope(self.tracer, root, self, inlined=True)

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
    def blaming(self, x: Tensor) -> Iterator[None]:
        """Add to a `ValueError` that this layer cannot take ``x``."""
        try:
            yield
        except ValueError as error:
            raise ValueError(
                f"{self.info.label} cannot take samples of shape {x.shape[1:]}: {error}"
            ) from error

    def one_tensor(self, *args: Any, **kwargs: Any) -> Tensor:
        """Return the only argument of a layer that takes one tensor."""
        if kwargs or len(args) != 1 or not isinstance(args[0], (Tensor, np.ndarray)):
            given = ", ".join([*map(describe, args), *(f"{name}=" for name in kwargs)])
            raise TypeError(
                f"{self.info.label} takes one tensor, but got {given or 'nothing'}; an nn.Module "
                "can take several, and pass them to the layers in its attributes"
            )
        return tensor(self.info.label, args[0])

    def floats(self, value: Any) -> Tensor:
        """Return an argument as a tensor of the model's type."""
        return tensor(self.info.label, value).astype(current().dtype)

    def integers(self, name: str, value: Any) -> Tensor:
        """Return an argument that counts or names things. Floats may have lost its digits."""
        t = tensor(self.info.label, value)
        if t.dtype.kind not in "iu":
            raise TypeError(
                f"{self.info.label}: the {name} are {t.dtype}, but must be integers; declare that "
                'input as nn.Input(shape, "int64")'
            )
        return t

    def tensor(self, name: str) -> Any:
        """Return one of the layer's own tensors, or ``None`` if it has none of that name."""
        spec = self.info.params.get(name) or self.info.state.get(name)
        if spec is None:
            return None
        value = self.tracer.tensor(self.info.qualify(name), spec)
        adapter = self.info.adapted.get(name)
        return value if adapter is None else adapter.applied(name, value, self.tensor)

    def update(self, name: str, value: Tensor) -> None:
        """Give some of the layer's state a new value."""
        self.tracer.update(self.info.qualify(name), value)

    def next_key(self) -> DrawKey:
        """Return what tells a random draw from all the others of a pass."""
        index = self.info.index
        earlier = self.tracer.draws[index]
        self.tracer.draws[index] += 1
        return *self.tracer.key_prefix, index, earlier

    def declare(self, sizes: Shape = ()) -> None:
        """Let the layer declare its tensors, or make sure that those it has suit these sizes."""
        self.declared_for = self.input
        info = self.info
        if info.sizes == sizes:
            return
        first = self.tracer.building and info.sizes is None
        ctx = self.tracer.init_context(first)
        info.layer._declare(ctx, sizes)
        params, state = ctx._declarations()
        self._require(info.params, params, may_add=first)
        self._require(info.state, state, may_add=first)
        if first:
            info.sizes = sizes

    def parameter(self, name: str, shape: Shape, fill: object) -> Tensor:
        """Return the tensor of a module's `Parameter`, which building the model declares."""
        wanted = Declared(shape, current().dtype, fill)
        self._require(self.info.params, {name: wanted}, may_add=self.tracer.building)
        value: Tensor = self.tensor(name)
        return value

    def buffer(self, name: str, wanted: Declared) -> Tensor:
        """Return the tensor of a module's `Buffer`, which building the model declares."""
        self._require(self.info.state, {name: wanted}, may_add=self.tracer.building)
        self.info.buffers.add(name)
        return self.tracer.tensor(self.info.qualify(name), wanted)

    def assign(self, name: str, value: Any) -> None:
        """Give a `Buffer` a new value, unless it is frozen."""
        what, spec = f"{self.info.label}: the buffer {name!r}", self.info.state[name]
        if not self.training:
            raise AttributeError(
                f"{what} can change only in training, since predictions leave the model as it is; "
                "assign to it under `if self.training:`"
            )
        new = tensor(what, value)
        if new.ndim and new.shape != spec.shape:
            raise ValueError(f"{what} has shape {spec.shape}, but is assigned {new.shape}")
        if new.dtype.kind == "f" and spec.dtype.kind != "f":
            raise TypeError(f"{what} holds integers, but is assigned {new.dtype}")
        if self.info.qualify(name) not in self.tracer.frozen:
            self.update(name, stop_gradient(broadcast_to(new.astype(spec.dtype), spec.shape)))

    def _require(
        self, known: dict[str, Declared], wanted: Mapping[str, Declared], may_add: bool
    ) -> None:
        """Make sure that the layer has tensors of these names and shapes."""
        if wanted and self._inlined:
            raise ValueError("it has tensors, so make it an attribute in the module's __init__")
        for name, declared in wanted.items():
            if may_add:
                known.setdefault(name, declared)
            if name not in known:
                problem = "did not exist when the model was built"
            elif known[name].shape != declared.shape:
                problem = f"has {known[name].shape}"
            else:
                continue
            raise ValueError(
                f"{self.info.qualify(name)!r} would need shape {declared.shape}, but {problem}"
            )
