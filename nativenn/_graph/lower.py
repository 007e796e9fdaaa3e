"""Turning a node into calls on a backend's tensors."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from nativenn import traits
from nativenn._arguments import Shape, numpy_type
from nativenn._dispatch.binding import bind
from nativenn._dispatch.kernel_call import BoundCall, Cell, KernelCall
from nativenn._dispatch.owners import is_one_complete_layer
from nativenn._graph.node import CONSTANT, Node, Rule
from nativenn._graph.tensor import PYTHON, Spec, Tensor
from nativenn._lengths import fixed

Backend: TypeAlias = traits.Backend[Any]
BackendTensor: TypeAlias = traits.Tensor
"""A tensor with values, as a lowering gets it. A value that is a Python object is a `Cell`."""
Find: TypeAlias = Callable[[Tensor], object]
"""Gives what a lowering gets for a value: a backend's tensor, a `Cell`, or a placeholder."""

_REMEDY = "nativenn.Chain completes a partial backend"


class _Placeholder:
    """Stands for a backend's tensor, so that a lowering can be asked what it would call."""

    __slots__ = ("dtype", "shape")

    def __init__(self, shape: Shape, dtype: np.dtype[Any]) -> None:
        self.shape, self.dtype = shape, dtype

    def reshape(self, shape: Shape) -> "_Placeholder":
        return _Placeholder(shape, self.dtype)


def stored_as(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the type of the backend's tensor for a value. Backends have no booleans."""
    return np.dtype("uint8") if dtype.kind == "b" else dtype


def allocate(backend: Backend, t: Tensor | Spec) -> Any:
    """Return memory of its own for a value."""
    if t.dtype == PYTHON:
        return Cell()
    return backend.empty(t.shape, stored_as(numpy_type(t.dtype)))


def can_cut(backend: Backend, tensor: BackendTensor) -> bool:
    """Say whether a slice of such a tensor is a tensor on its memory."""
    return type(tensor) is np.ndarray or backend._slices_are_views


def upload(backend: Backend, array: NDArray[Any]) -> BackendTensor:
    """Return a backend's tensor with the values of a constant."""
    tensor: BackendTensor = backend.empty(array.shape, stored_as(array.dtype))
    backend.load(tensor, array)
    return tensor


def copy_call(backend: Backend, dst: BackendTensor, src: BackendTensor) -> KernelCall | BoundCall:
    """Return what a lowering yields to copy ``src`` to ``dst``, on a backend with any traits."""
    if isinstance(backend, traits.Copy) and numpy_type(dst.dtype).kind == "f":
        return KernelCall("_copy", dst, src)
    return lambda: backend.load(dst, backend.to_numpy(src))


def copier(backend: Backend, dst: BackendTensor, src: BackendTensor) -> BoundCall:
    """Return a function that copies ``src`` to ``dst``."""
    return _bound(backend, copy_call(backend, dst, src))


def lower(backend: Backend, node: Node, find: Find) -> list[BoundCall]:
    """Return the calls that compute a node, on the tensors that ``find`` gives for its values."""
    return bound_calls(backend, node, calls_of(backend, node, find))


def bound_calls(
    backend: Backend, node: Node, calls: Iterable[KernelCall | BoundCall]
) -> list[BoundCall]:
    """Bind what a node's lowering yields."""
    try:
        return [_bound(backend, call) for call in calls]
    except traits.Unsupported as error:
        raise unsupported(node, error) from None


def run_now(backend: Backend, node: Node, tensors: dict[Tensor, Any]) -> None:
    """Compute a node from the tensors of its inputs, and add those of its results.

    A result that has a tensor already is written to that. Any length that it depends on is fixed.
    """
    if node.op is CONSTANT:
        tensors[node.outputs[0]] = upload(backend, node.options["array"])
    elif node.op.view:
        tensors[node.outputs[0]] = tensors[node.inputs[0]].reshape(fixed(node.outputs[0].shape))
    else:
        for t in node.outputs:
            if t not in tensors:
                tensors[t] = allocate(backend, Spec(fixed(t.shape), t.dtype))
        if node.depends_on_lengths():
            node = replace(node, options=fixed(node.options))
        for call in lower(backend, node, tensors.__getitem__):
            call()


def unsupported(node: Node, error: traits.Unsupported) -> traits.Unsupported:
    """Return the error for a missing trait, with the layer or the line that needs it."""
    return traits.Unsupported(f"{node.op.name}: {error}, which {_user_of(node)} needs. {_REMEDY}")


def kernel_calls(backend: Backend, node: Node) -> list[KernelCall]:
    """Return the calls of hooks that a node would make, on tensors that have only shapes.

    The last is the one that does its work. Others may ready the output for that.
    """
    if node.op.lowering_rule is None or node.op.effect:
        return []
    return [call for call in calls_of(backend, node, _placeholder) if isinstance(call, KernelCall)]


def only_calls_hooks(backend: Backend, node: Node) -> bool:
    """Say whether a node does none of its work in Python, which would hold on to its tensors."""
    return all(isinstance(call, KernelCall) for call in calls_of(backend, node, _placeholder))


def check_supported(graph: Iterable[Node], backend: Backend) -> None:
    """Name each trait that the backend lacks, with the first layer or line that needs it."""
    if is_one_complete_layer(backend):
        return
    missing: dict[str, str] = {}
    for node in graph:
        for call in kernel_calls(backend, node):
            if not isinstance(backend, call.kernel.trait):
                missing.setdefault(call.kernel.trait.__name__, _user_of(node))
    if missing:
        noun = "traits" if len(missing) > 1 else "trait"
        needs = "; ".join(f"{trait}, which {user} needs" for trait, user in missing.items())
        raise traits.Unsupported(
            f"Model: the {backend.name} backend lacks the {noun} {needs}. {_REMEDY}"
        )


def _user_of(node: Node) -> str:
    return node.origin.layer or node.origin.line


def _placeholder(t: Tensor) -> _Placeholder | Cell:
    return Cell() if t.dtype == PYTHON else _Placeholder(t.shape, t.dtype)


def _bound(backend: Backend, call: KernelCall | BoundCall) -> BoundCall:
    return bind(backend, call) if isinstance(call, KernelCall) else call


def calls_of(backend: Backend, node: Node, find: Find) -> Iterable[KernelCall | BoundCall]:
    """Return what a node's lowering yields, given the tensors that ``find`` has for its values."""
    op, out = node.op, node.result(map(find, node.outputs))
    inputs = [None if t is None else find(t) for t in node.inputs]
    if op.host_rule and not (op.lowering_rule and node.inputs[0].dtype.kind == "f"):
        return [_on_host(backend, node, op.host_rule, out, inputs)]
    assert op.lowering_rule is not None
    calls: Iterable[KernelCall | BoundCall] = op.lowering_rule(
        backend, out, *inputs, **node.options
    )
    return calls


def _on_host(
    backend: Backend, node: Node, rule: Rule, out: object, inputs: Sequence[object]
) -> BoundCall:
    dtype = node.outputs[0].dtype
    typed = [(tensor, t.dtype) for tensor, t in zip(inputs, node.inputs, strict=True)]
    load, to_numpy = backend._load, backend._to_numpy

    def run_in_numpy() -> None:
        arrays = [to_numpy(tensor).astype(kind, copy=False) for tensor, kind in typed]
        with np.errstate(all="ignore"):
            load(out, np.asarray(rule(*arrays, **node.options), dtype))

    return run_in_numpy
