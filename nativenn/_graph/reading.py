"""Lengths that come from values. A plan runs up to a `READ` node, and goes on with what it finds.

A trace needs a present value for each such length. It takes the one that a run has found, or else
a guess. Either way the plan records its conditions, so a wrong guess only costs a trace.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import Shape
from nativenn._dispatch.kernel_call import Cell
from nativenn._graph.lower import Backend, BackendTensor
from nativenn._graph.node import OUTPUT, READ, Calls, Graph
from nativenn._graph.tensor import PYTHON, Spec, Tensor
from nativenn._graph.trace import ACTIVE, Trace, current, operation
from nativenn._lengths import LengthScope, present

Found = Mapping[Hashable, Sequence[float]]
"""The numbers that a run has read so far, by the keys of the readings."""


class Measured(NamedTuple):
    """What the function of a `READ` node returns."""

    numbers: Sequence[float]
    """They become lengths, so they are Python's integers or floats."""
    result: Any = None
    """Anything else that it has computed, for `unpack`."""


class Reader:
    """Makes the lengths that one trace reads, in ``lengths``. A trace within that one has none."""

    def __init__(self, lengths: LengthScope, found: Found | None, earlier: Found) -> None:
        self._lengths, self._found, self._outer = lengths, found or {}, ACTIVE.get()
        self._likely = {**earlier, **self._found}
        self.will_run = found is not None
        self._counts = Counter[Hashable]()
        self.guessing: Trace | None = None
        """The trace, once it has had to guess."""

    def serves(self, trace: Trace) -> bool:
        """Say whether this is the trace that it was made for."""
        return trace.outer is self._outer

    def lengths(self, name: str, guesses: Sequence[float], signed: bool) -> list[Any]:
        """Return the lengths of the current trace's next reading.

        What an earlier run or the last step of a loop has read there is a better guess.
        """
        place = current().origin.layer, name
        self._counts[place] += 1
        key = place, self._counts[place]
        if key not in self._found:
            self.guessing = current()
        numbers = self._likely.get(key) or self._likely.get((place, self._counts[place] - 1), ())
        if list(map(type, numbers)) != [type(present(guess)) for guess in guesses]:
            numbers = list(map(present, guesses))
        self._likely[key] = numbers
        return self._lengths.read(key, numbers, signed)


_READER: ContextVar[Reader | None] = ContextVar("reader", default=None)


@contextmanager
def reading_into(lengths: LengthScope, found: Found | None, earlier: Found) -> Iterator[Reader]:
    """Let the next trace read lengths. This run has ``found`` some, and ``earlier`` runs others.

    For a trace that is only exported, ``found`` is ``None``.
    """
    reader = Reader(lengths, found, earlier)
    token = _READER.set(reader)
    try:
        yield reader
    finally:
        _READER.reset(token)


def can_read() -> bool:
    """Say whether a plan would run a reading that the current trace made now."""
    trace, reader = current(), _READER.get()
    if reader is None or trace.stage or trace.depth:
        return False
    return reader.serves(trace) and reader.will_run


def read(
    name: str,
    measure: Callable[..., Measured],
    inputs: Sequence[Tensor],
    guesses: Sequence[float],
    options: tuple[object, ...] = (),
    signed: bool = False,
) -> tuple[list[Any], Tensor]:
    """Return the numbers of ``measure(*arrays, *options)`` as lengths, and a tensor for `unpack`.

    Unless they are ``signed``, none is negative. A trial trace, which never runs, gets ``guesses``.
    """
    trace, reader = current(), _READER.get()
    if trace.stage:
        raise ValueError(f"{name}: a length cannot come from values in a backward pass")
    if trace.depth:
        raise ValueError(
            f"{name}: a length cannot come from values in the body of a branch or a loop; find it "
            "before, or keep every element and mask with ops.where"
        )
    if reader is not None and not reader.serves(trace):
        reader = None
    settings = {
        "measure": measure,
        "options": options,
        "types": tuple(t.dtype for t in inputs),
        "is_trial": reader is None,
    }
    (measured,) = trace.add(READ, tuple(inputs), [Spec((), PYTHON)], settings)
    return list(guesses) if reader is None else reader.lengths(name, guesses, signed), measured


@READ.lowering
def _lower_read(
    backend: Backend,
    out: Cell,
    *inputs: BackendTensor,
    measure: Callable[..., Measured],
    options: tuple[object, ...],
    types: tuple[np.dtype[Any], ...],
    is_trial: bool,
) -> Calls:
    if is_trial:
        raise ValueError(
            "a length comes from values, so the graph cannot run in pieces, as check_gradients "
            "needs; check the parts before and after that length, or mask with ops.where"
        )

    def measure_on_host() -> None:
        pairs = zip(inputs, types, strict=True)
        arrays = [backend._to_numpy(t).astype(dtype, copy=False) for t, dtype in pairs]
        with np.errstate(all="ignore"):
            out.value = measure(*arrays, *options)

    yield measure_on_host


@operation()
def unpack(
    measured: Tensor, function: Callable[[Any], NDArray[Any]], shape: Shape, dtype: np.dtype[Any]
) -> Spec:
    """``function(result)``, for the result of a reading."""
    return Spec(shape, dtype)


@unpack.lowering
def _lower_unpack(
    backend: Backend,
    out: BackendTensor,
    measured: Cell,
    function: Callable[[Any], NDArray[Any]],
    **spec: object,
) -> Calls:
    yield lambda: backend._load(out, function(measured.value.result))


def up_to_last_reading(graph: Graph) -> Graph:
    """Return the start of a graph, which finds the lengths and delivers nothing."""
    last = max(i for i, node in enumerate(graph) if node.op is READ)
    return Graph(node for node in graph[: last + 1] if node.op is not OUTPUT)
