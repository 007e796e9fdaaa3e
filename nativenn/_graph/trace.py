"""Tracing: running a function on tensors, and noting the operations that it applies."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import wraps
from types import FrameType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import MAX_AXES, check_size
from nativenn._graph.node import CONSTANT, INPUT, OUTPUT, Graph, Node, Operation, Origin
from nativenn._graph.tensor import Spec, Tensor

Port = tuple[str, Any]
"""The name of an input or an output: its group, and its name or number in that."""

_NOT_THE_USERS = os.path.dirname(os.path.dirname(__file__)) + os.sep, contextlib.__file__

ACTIVE: ContextVar["Trace | None"] = ContextVar("trace", default=None)


class Trace:
    """The graph so far. ``dtype`` is the float type for work that has no float tensor to follow."""

    def __init__(self, dtype: np.dtype[Any], backend: Any, most_nodes: int) -> None:
        self.dtype, self.backend, self._most_nodes = dtype, backend, most_nodes
        self.graph = Graph()
        self.producers: dict[Tensor, Node] = {}
        self.stage = 0
        self.origin = Origin()
        self.winograd = False
        """Whether convolutions may use Winograd's method, which rounds more than the direct sum."""
        self.scope: Any = None
        """The layer or module that is running, if the trace is a model's."""
        self.recorder: Any = None
        """If set, ``recorder(f, args, kwargs)`` makes each call of a public or `recorded` one."""

    def add(
        self, op: Operation, inputs: tuple[Any, ...], specs: Any, options: dict[str, Any]
    ) -> tuple[Tensor, ...]:
        """Append a node, and return its outputs."""
        for t in inputs:
            if t is not None and t not in self.producers:
                raise stray(op.name)
        if len(self.graph) >= self._most_nodes:
            raise ValueError(f"there are more than {self._most_nodes:,} operations")
        outputs = tuple([Tensor(spec.shape, spec.dtype) for spec in specs])
        origin = self.origin if self.origin.line else Origin(self.origin.layer, users_line())
        node = Node(op, inputs, outputs, options, origin, self.stage)
        for t in outputs:
            check_size(op.name, t.shape)
            if len(t.shape) > MAX_AXES:
                raise ValueError(f"{op.name}: the result has {t.ndim} axes, but {MAX_AXES} work")
        self.append(node)
        return outputs

    def append(self, node: Node) -> None:
        """Append a node that is known to be right."""
        for t in node.outputs:
            self.producers[t] = node
        self.graph.append(node)

    def input(self, port: Port, spec: Any, *, outside: bool = False) -> Tensor:
        """Return a new input. Its memory is the plan's, unless the caller keeps it ``outside``."""
        return self.add(INPUT, (), [spec], {"port": port, "outside": outside})[0]

    def output(self, port: Port, t: Tensor, *, outside: bool = False) -> None:
        """Deliver ``t`` by the end of this stage. An input's port can take its new value."""
        self.add(OUTPUT, (t,), [], {"port": port, "outside": outside})

    def constant(self, array: NDArray[Any]) -> Tensor:
        """Return a tensor with the values of ``array``, which nobody may change."""
        return self.add(CONSTANT, (), [array], {"array": array})[0]


@contextlib.contextmanager
def tracing(
    dtype: np.dtype[Any], backend: Any, most_nodes: int = sys.maxsize, *, winograd: bool = False
) -> Iterator[Trace]:
    """Note the operations of this thread in a new trace."""
    trace = Trace(dtype, backend, most_nodes)
    trace.winograd = winograd
    token = ACTIVE.set(trace)
    try:
        yield trace
    finally:
        ACTIVE.reset(token)


def current() -> Trace:
    """Return the trace that is going on."""
    trace = ACTIVE.get()
    assert trace is not None
    return trace


def recorded(f: Callable[..., Any]) -> Callable[..., Any]:
    """Let an export see a call of ``f``, whose nodes would hide how they follow from lengths."""

    @wraps(f)
    def function(*args: Any, **kwargs: Any) -> Any:
        recorder = current().recorder
        return f(*args, **kwargs) if recorder is None else recorder(f, args, kwargs)

    return function


def stray(op: str) -> ValueError:
    """Return the error for a tensor that has outlived its trace."""
    return ValueError(
        f"{op}: this Tensor was made in another call of a traced function, and has no values; "
        "return it from that function to get an array"
    )


def users_line() -> str:
    """Name the innermost line that is running outside this package."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return "" if frame is None else f"{frame.f_code.co_filename}, line {frame.f_lineno}"


class Primitive(Operation):
    """An operation with a shape rule. Calling it adds a node to the trace."""

    def __call__(self, *inputs: Tensor | None, **options: Any) -> Any:
        specs = self.rules["shape"](*inputs, **options)
        if not isinstance(current().backend, self.trait):
            return self.rules["decomposition"](*inputs, **options)
        outputs = current().add(self, inputs, specs if self.several else [specs], options)
        return outputs if self.several else outputs[0]


def operation(**facts: Any) -> Callable[[Callable[..., Any]], Primitive]:
    """Define an operation by its shape rule, which returns a `Spec`, or a tensor to be like."""

    def define(rule: Callable[..., Spec | Any]) -> Primitive:
        return Primitive(**{"name": rule.__name__.strip("_"), **facts}, rules={"shape": rule})

    return define
