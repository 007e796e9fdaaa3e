"""Running a function of arrays as a graph."""

import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import FLOAT32, FLOAT64, FLOATS, Shape, describe, real_array
from nativenn._graph.families import Shapes
from nativenn._graph.lower import Backend
from nativenn._graph.node import READ
from nativenn._graph.plan import Plan
from nativenn._graph.replay import LARGE, Replay
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import stray, tracing
from nativenn._graph.trees import Structure, flatten, unflatten
from nativenn._graph.workspace import Workspace, Workspaces
from nativenn._lengths import Length


def is_array(value: object) -> bool:
    """Say whether an argument is data, and not a constant."""
    converts = hasattr(value, "__array__") or hasattr(value, "__dlpack__")
    return converts and not isinstance(value, (np.generic, type, Length))


def as_array(op: str, value: object) -> NDArray[Any]:
    """Return an array-like in a type that a graph has. Half precision is widened."""
    array = real_array(op, value)
    if array.dtype.kind == "f" and array.dtype not in FLOATS:
        return array.astype(FLOAT32 if array.dtype.itemsize <= 4 else FLOAT64)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


class _Interface(NamedTuple):
    """How a plan's ports stand for a function's arguments and results, which are numbered."""

    results: list[object]
    """A `Tensor` for each result that is an array, and the value of any other."""
    structure: Structure


class FunctionRunner:
    """Traces functions and replays them on a backend, for arguments of any shapes."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._idle = Workspaces(backend, partial(Workspace, backend, {}))

    def __reduce__(self) -> tuple[object, ...]:
        return FunctionRunner, (self._backend,)

    def run(
        self,
        name: str,
        f: Callable[..., object],
        args: tuple[object, ...],
        kwargs: dict[str, object],
        key: Hashable = None,
    ) -> Any:
        """Return ``f(*args, **kwargs)``. Different functions need different ``key``s."""
        leaves, structure = flatten((args, kwargs))
        signature: list[Hashable] = []
        shapes: list[Shape] = []
        for i, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                raise stray(name)
            if is_array(leaf):
                leaves[i] = array = as_array(name, leaf)
                signature.append(array.dtype)
                shapes.append(array.shape)
            else:
                signature.append(_constant_key(name, leaf))
        key = (key, structure, *signature)
        workspace = self._idle.take()
        try:
            replay = workspace.get(key, tuple(shapes))
            if replay is None:
                make = partial(self._plan, f, leaves, structure)
                replay = workspace.bind(key, tuple(shapes), make)
            return self._replay(replay, leaves)
        finally:
            self._idle.append(workspace)

    def _plan(
        self, f: Callable[..., object], leaves: list[Any], structure: Structure, shapes: Shapes
    ) -> Plan:
        places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray)]
        arrays = {i: Spec(shape, leaves[i].dtype) for i, shape in zip(places, shapes, strict=True)}
        floats = {i: array for i, array in arrays.items() if array.dtype in FLOATS}
        dtype = max((array.dtype for array in floats.values()), default=FLOAT64)
        # Kernels read a large argument where it is, and write to the array that the caller gets.
        borrowed_inputs = [i for i, array in floats.items() if math.prod(array.shape) >= LARGE]
        with tracing(dtype, self._backend) as trace:
            traced = list(leaves)
            for i, array in arrays.items():
                traced[i] = trace.input(("x", i), array, external=i in borrowed_inputs)
            args, kwargs = unflatten(structure, traced)
            results, result_structure = flatten(f(*args, **kwargs))
            knows_shapes = not trace.graph.has(READ)
            for i, result in enumerate(results):
                if isinstance(result, np.ndarray):
                    results[i] = result = trace.constant(as_array("a result", result).copy())
                if isinstance(result, Tensor):
                    is_borrowed = knows_shapes and (bool(borrowed_inputs) or result.size >= LARGE)
                    trace.output(("y", i), result, external=is_borrowed)
        return Plan(trace.graph, self._backend, _Interface(results, result_structure))

    def _replay(self, replay: Replay, leaves: list[Any]) -> Any:
        try:
            replay.allocate("y")
            replay.feed("x", leaves)
            replay.run()
            arrays = {i: replay.to_numpy(t).copy() for i, t in replay.ports["y"].items()}
            for (group, i), t in replay.borrowed.items():
                if group == "y":
                    arrays[i] = replay.to_numpy(t)
        finally:
            replay.release()
        results, structure = replay.interface
        values = list(replay.evaluated(results))
        for i, array in arrays.items():
            values[i] = array.astype(results[i].dtype, copy=False)
        return unflatten(structure, values)


def _constant_key(name: str, constant: object) -> tuple[type, Hashable]:
    """Return what tells constants apart. Equality alone would confuse 1, 1.0 and True, or zeros."""
    if isinstance(constant, (float, complex, np.inexact, slice)):
        return type(constant), repr(constant)
    try:
        # A set keeps the hash of this moment, so the key stays valid if the object changes.
        return type(constant), frozenset((constant,))
    except TypeError:
        raise TypeError(
            f"{name}: an argument is {describe(constant)}, which is no array, and cannot be a "
            "constant since it is not hashable; pass its arrays in a tuple, a list or a dict"
        ) from None
