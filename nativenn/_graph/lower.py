"""Turning a node into calls on a backend's tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn import traits
from nativenn._arguments import numpy_type
from nativenn._dispatch.bind import bind, unchecked
from nativenn._graph.node import Call, Node
from nativenn._graph.tensor import PYTHON, Spec, Tensor


class Cell:
    """The memory of a value that is a Python object."""

    shape = ()
    value: Any = None


def stored_as(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the type of the backend's tensor for a value. Backends have no booleans."""
    return np.dtype("uint8") if dtype.kind == "b" else dtype


def allocate(backend: Any, t: Tensor | Spec) -> Any:
    """Return memory of its own for a value."""
    return Cell() if t.dtype == PYTHON else backend.empty(t.shape, stored_as(numpy_type(t.dtype)))


def can_cut(backend: Any, tensor: Any) -> bool:
    """Say whether a slice of such a tensor is a tensor on its memory."""
    return type(tensor) is np.ndarray or bool(backend._slices_are_views)


def upload(backend: Any, array: NDArray[Any]) -> Any:
    """Return a backend's tensor with the values of a constant."""
    tensor = backend.empty(array.shape, stored_as(array.dtype))
    backend.load(tensor, array)
    return tensor


def copier(backend: Any, dst: Any, src: Any) -> Call:
    """Return a function that copies ``src`` to ``dst``, on a backend with any traits."""
    if isinstance(backend, traits.Copy) and numpy_type(dst.dtype).kind == "f":
        return bind(backend, "copy", dst=dst, a=src)
    return lambda: backend.load(dst, backend.to_numpy(src))


def lower(backend: Any, node: Node, find: Callable[[Tensor], Any]) -> list[Call]:
    """Return the calls that compute a node, on the tensors that ``find`` gives for its values."""
    rules, out = node.op.rules, node.result(map(find, node.outputs))
    inputs = [None if t is None else find(t) for t in node.inputs]
    if "host" in rules and not ("lowering" in rules and node.inputs[0].dtype.kind == "f"):
        return [_on_host(backend, node, out, inputs)]
    try:
        return list(rules["lowering"](backend, out, *inputs, **node.options))
    except traits.Unsupported as error:
        raise traits.Unsupported(
            f"{node.op.name}: {error}, which {node.origin.layer or node.origin.line} needs. "
            "nativenn.Chain completes a partial backend"
        ) from None


def _on_host(backend: Any, node: Node, out: Any, inputs: Sequence[Any]) -> Call:
    rule, dtype = node.op.rules["host"], node.outputs[0].dtype
    typed = [(tensor, t.dtype) for tensor, t in zip(inputs, node.inputs, strict=True)]
    load, to_numpy = unchecked(backend, "load"), unchecked(backend, "to_numpy")

    def run() -> None:
        arrays = [to_numpy(tensor).astype(kind, copy=False) for tensor, kind in typed]
        with np.errstate(all="ignore"):
            load(out, np.asarray(rule(*arrays, **node.options), dtype))

    return run
