"""Looking at values while a graph runs."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import describe
from nativenn._graph.lower import Backend, BackendTensor
from nativenn._graph.node import Calls
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import ACTIVE, operation
from nativenn._graph.trees import flatten, unflatten
from nativenn._lengths import Length
from nativenn.ops._base import tensor

_Show = Callable[[list[NDArray[Any]]], None]


@operation(name="debug", several=True, effect=True)
def debug_op(*tensors: Tensor, show: _Show) -> list[Spec]:
    """Calls ``show`` with the values of its inputs, and has no results."""
    return []


@debug_op.lowering
def _lower_debug(backend: Backend, out: tuple[()], *tensors: BackendTensor, show: _Show) -> Calls:
    yield lambda: show([backend._to_numpy(t) for t in tensors])


def debug(f: Callable[..., object], *tensors: object) -> None:
    """Call ``f`` on each run, with a NumPy copy of each tensor, as in ``debug(print, "h", h)``.

    Tensors may lie in tuples, lists and dicts. Any other argument is passed as it is.
    """
    if not callable(f):
        raise TypeError(f"debug: f must be a function such as print, not {describe(f)}")
    if ACTIVE.get() is None:
        f(*tensors)
        return
    leaves, structure = flatten(tensors)
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, (Tensor, Length))]
    inputs = [tensor("debug", leaves[i]) for i in places]

    def show(arrays: list[NDArray[Any]]) -> None:
        values = list(leaves)
        for i, t, array in zip(places, inputs, arrays, strict=True):
            values[i] = array.item() if isinstance(leaves[i], Length) else np.array(array, t.dtype)
        f(*unflatten(structure, values))

    debug_op(*inputs, show=show)
