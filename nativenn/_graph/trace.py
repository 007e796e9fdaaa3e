"""Tracing: running a function on tensors, and recording the operations that it applies."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from typing import Any, Generic, Literal, ParamSpec, Protocol, TypeVar, cast, overload

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import MAX_AXES, MAX_ELEMENTS, check_size
from nativenn._dispatch.kernel_call import KernelCall
from nativenn._dispatch.owners import is_one_complete_layer, must_take_apart, owner
from nativenn._frames import users_line
from nativenn._graph.lower import Backend, kernel_calls
from nativenn._graph.node import (
    CONSTANT,
    INPUT,
    OUTPUT,
    Calls,
    Graph,
    Node,
    Operation,
    Origin,
    Rule,
)
from nativenn._graph.tensor import Shaped, Tensor
from nativenn._lengths import present
from nativenn.traits._kernel import HOOKS

Port = tuple[str, Any]
"""The name of an input or an output: its group, and its name or number in that."""

_P = ParamSpec("_P")
_Result = TypeVar("_Result")

ACTIVE: ContextVar["Trace | None"] = ContextVar("trace", default=None)


class LayerScope(Protocol):
    """What operations ask of the layer that is being traced. `nn` has the class."""

    runtime: Tensor
    training: bool

    @property
    def tracer(self) -> Any:
        """What the layers of one trace share."""

    def next_key(self) -> tuple[int, ...]:
        """Return the name of the layer's next random draw."""


class Trace:
    """The graph so far. ``dtype`` is the float type for work that has no float tensor to follow."""

    def __init__(self, dtype: np.dtype[Any], backend: Backend, most_nodes: int) -> None:
        self.dtype, self.backend, self._most_nodes = dtype, backend, most_nodes
        self.outer = ACTIVE.get()
        """The trace that was going on when this one started."""
        self.graph = Graph()
        self.producers: dict[Tensor, Node] = {}
        self.factored: dict[Tensor, tuple[Tensor, Tensor, Tensor]] = {}
        """For a matrix that is ``base + left @ right``, those three."""
        self.stage = 0
        self.origin = Origin()
        self.winograd = False
        """Whether convolutions may use Winograd's method, which rounds more than the direct sum."""
        self.scope: LayerScope | None = None
        """The layer or module that is running, if the trace is a model's."""
        self.planner: Callable[[Graph, object], Any] | None = None
        """Makes a plan of a graph and an interface, if the graph has a model's weights."""
        self.depth = 0
        """How many bodies of loops and branches are being traced, one within the other."""
        self.recorder: Callable[[Rule, tuple[Any, ...], dict[str, Any]], Any] | None = None
        """If set, ``recorder(f, args, kwargs)`` calls each public or `recorded` function."""

    def add(
        self,
        op: Operation,
        inputs: tuple[Tensor | None, ...],
        specs: Iterable[Shaped],
        options: Mapping[str, object],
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
            if t.size > MAX_ELEMENTS or not present(t.size):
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

    def input(self, port: Port, spec: Shaped, *, external: bool = False) -> Tensor:
        """Return a new input. Its memory is the plan's, or if it is ``external`` the caller's."""
        return self.add(INPUT, (), [spec], {"port": port, "external": external})[0]

    def output(self, port: Port, t: Tensor, *, external: bool = False) -> None:
        """Deliver ``t`` by the end of this stage. An input's port can take its new value."""
        self.add(OUTPUT, (t,), [], {"port": port, "external": external})

    def constant(self, array: NDArray[Any]) -> Tensor:
        """Return a tensor with the values of ``array``, which nobody may change."""
        return self.add(CONSTANT, (), [array], {"array": array})[0]


@contextlib.contextmanager
def tracing(
    dtype: np.dtype[Any], backend: Backend, most_nodes: int = sys.maxsize, *, winograd: bool = False
) -> Iterator[Trace]:
    """Record the operations of this thread in a new trace."""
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


def recorded(f: Callable[_P, _Result]) -> Callable[_P, _Result]:
    """Let an export see a call of ``f``, whose nodes would hide how they follow from lengths."""

    @wraps(f)
    def function(*args: _P.args, **kwargs: _P.kwargs) -> _Result:
        recorder = current().recorder
        result: _Result = f(*args, **kwargs) if recorder is None else recorder(f, args, kwargs)
        return result

    return function


def stray(op: str) -> ValueError:
    """Return the error for a tensor that has outlived its trace."""
    return ValueError(
        f"{op}: this Tensor was made in another call of a traced function, and has no values; "
        "return it from that function to get an array"
    )


@dataclass(eq=False, kw_only=True)
class Primitive(Operation, Generic[_Result]):
    """An operation with a shape rule. Calling it adds a node to the trace."""

    shape_rule: Rule

    def __call__(self, *inputs: Tensor | None, **options: object) -> _Result:
        results = self.whole(*inputs, **options)
        if self.decomposition_rule is not None:
            trace = current()
            if not _runs_whole(trace.backend, trace.graph[-1]):
                trace.graph.pop()
                results = self.decomposition_rule(*inputs, **options)
        return results

    def whole(self, *inputs: Tensor | None, **options: object) -> _Result:
        """Add a node, and never its decomposition."""
        specs = self.shape_rule(*inputs, **options)
        outputs = current().add(self, inputs, specs if self.several else [specs], options)
        return cast(_Result, outputs if self.several else outputs[0])

    def call_hook(self, hook_name: str) -> None:
        """Lower it to one call of a hook, which takes its results first.

        The hook's other parameters are the inputs and options of their names in the shape rule.
        """
        code = self.shape_rule.__code__
        names = code.co_varnames[: code.co_argcount]

        def call_by_names(backend: Backend, out: Any, *inputs: object, **options: object) -> Calls:
            hook = HOOKS[hook_name]
            results = list(out) if len(hook.writes) > 1 else [out]
            # An optional result that nothing reads may have been dropped.
            results += [None] * (len(hook.writes) - len(results))
            named = dict(zip(names, inputs, strict=False), **options)
            arguments = [named[name] for name in hook.parameters[len(results) :]]
            yield KernelCall(hook_name, *results, *arguments)

        self.lowering(call_by_names)


def _runs_whole(backend: Backend, node: Node) -> bool:
    if is_one_complete_layer(backend):
        return True
    call = kernel_calls(backend, node)[-1]
    return owner(backend, call.hook) is not None and not must_take_apart(backend, call)


@overload
def operation(
    *, several: Literal[True], **facts: Any
) -> Callable[[Rule], Primitive[tuple[Tensor, ...]]]: ...


@overload
def operation(**facts: Any) -> Callable[[Rule], Primitive[Tensor]]: ...


def operation(*, hook: str = "", **facts: Any) -> Callable[[Rule], Primitive[Any]]:
    """Define an operation by its shape rule, which returns a `Spec`, or a tensor to be like.

    ``facts`` are fields of `Operation`. With ``hook``, it is lowered by `Primitive.call_hook`.
    """

    def define(rule: Rule) -> Primitive[Any]:
        name = rule.__name__.strip("_").removesuffix("_op")
        op = Primitive[Any](**{"name": name, **facts}, shape_rule=rule)
        if hook:
            op.call_hook(hook)
        return op

    return define
