"""Running a function of arrays as a graph."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import FLOAT32, FLOAT64, FLOATS, describe, real_array
from nativenn._graph.lower import allocate
from nativenn._graph.replay import LARGE, Plan
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import stray, tracing
from nativenn._graph.trees import Structure, flatten, unflatten
from nativenn._graph.workspace import Workspace, Workspaces


def is_array(value: Any) -> bool:
    """Say whether an argument is data, and not a constant."""
    arrays = hasattr(value, "__array__") or hasattr(value, "__dlpack__")
    return arrays and not isinstance(value, (np.generic, type))


def as_array(op: str, value: Any) -> NDArray[Any]:
    """Return an array-like in a type that a graph has. Half precision is widened."""
    array = real_array(op, value)
    if array.dtype.kind == "f" and array.dtype not in FLOATS:
        return array.astype(FLOAT32 if array.dtype.itemsize <= 4 else FLOAT64)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


class Runner:
    """Traces functions once for each shape of their arguments, and replays them on a backend."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._idle = Workspaces(partial(Workspace, backend, {}))

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self._backend,)

    def run(self, name: str, f: Callable[..., Any], args: Any, kwargs: Any, key: Any = None) -> Any:
        """Return ``f(*args, **kwargs)``. Different functions need different ``key``s."""
        leaves, structure = flatten((args, kwargs))
        signature: list[Hashable] = []
        for i, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                raise stray(name)
            if is_array(leaf):
                leaves[i] = leaf = as_array(name, leaf)
                signature.append((leaf.shape, leaf.dtype))
            else:
                signature.append(_identity(name, leaf))
        key = (key, structure, *signature)
        workspace = self._idle.take()
        try:
            return self._replay(workspace, key, leaves, partial(self._plan, f, leaves, structure))
        finally:
            self._idle.append(workspace)

    def _plan(self, f: Callable[..., Any], leaves: list[Any], structure: Structure) -> Plan:
        arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray)}
        floats = [array.dtype for array in arrays.values() if array.dtype in FLOATS]
        large = [i for i, a in arrays.items() if a.size >= LARGE and a.dtype in FLOATS]
        with tracing(np.result_type(*floats) if floats else FLOAT64, self._backend) as trace:
            given = {i: trace.input(("x", i), a, outside=i in large) for i, a in arrays.items()}
            args, kwargs = unflatten(structure, (given.get(i, v) for i, v in enumerate(leaves)))
            results, structure = flatten(f(*args, **kwargs))
            for i, result in enumerate(results):
                if isinstance(result, np.ndarray):
                    results[i] = result = trace.constant(as_array("a result", result).copy())
                if isinstance(result, Tensor):
                    trace.output(("y", i), result, outside=bool(large) or result.size >= LARGE)
        lent = [i for i, t in enumerate(results) if isinstance(t, Tensor)]
        lent = [i for i in lent if large or results[i].size >= LARGE]
        return Plan(trace.graph, self._backend, (results, structure, large, lent))

    def _replay(
        self, workspace: Workspace, key: Hashable, leaves: list[Any], make: Callable[[], Plan]
    ) -> Any:
        backend, replay = self._backend, workspace.get(key) or workspace.bind(key, make)
        results, structure, large, lent = replay.notes
        try:
            for i in large:
                replay.lent["x", i] = backend.asarray(np.require(leaves[i], None, ["C", "A"]))
            for i in lent:
                replay.lent["y", i] = allocate(backend, results[i])
            replay.feed("x", leaves)
            replay.run()
            found = {i: replay.to_numpy(t).copy() for i, t in replay.ports["y"].items()}
            found |= {i: replay.to_numpy(replay.lent["y", i]) for i in lent}
        finally:
            replay.give_back()
        return unflatten(
            structure,
            (
                found[i].astype(t.dtype, copy=False) if i in found else t
                for i, t in enumerate(results)
            ),
        )


def _identity(name: str, constant: Any) -> Any:
    """Return what tells constants apart. Equality alone would confuse 1, 1.0 and True, or zeros."""
    if isinstance(constant, (float, np.floating, slice)):
        return type(constant), repr(constant)
    try:
        hash(constant)
    except TypeError:
        raise TypeError(
            f"{name}: an argument is {describe(constant)}, which is no array, and cannot be a "
            "constant since it is not hashable; pass its arrays in a tuple, a list or a dict"
        ) from None
    return type(constant), constant
