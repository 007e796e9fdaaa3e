"""Operations, the nodes that apply them, and graphs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from nativenn._dispatch.kernel_call import BoundCall, KernelCall
from nativenn._graph.tensor import Tensor
from nativenn._lengths import symbols_in

Calls = Iterator[KernelCall | BoundCall]
"""What a lowering yields: calls of hooks, and functions that do Python's work."""
Gradients = Sequence[Tensor | None]
"""The gradient of each input of a node, in order. One that is zero is ``None``, or left off."""

Rule = Callable[..., Any]
_Rule = TypeVar("_Rule", bound=Rule)
_Value = TypeVar("_Value")


@dataclass(eq=False)
class Operation:
    """A kind of node, with its rules.

    Each rule takes the node's options by keyword. ``out``, ``y`` and ``dy`` are tuples for an
    operation with several results, and an optional input is ``None`` where it is absent.
    """

    name: str
    several: bool = False
    """Whether its results come as a tuple."""
    view: bool = False
    """Whether its result is its first input's memory, so that nothing runs."""
    in_place: int = 0
    """How many of its first inputs its first result may overwrite."""
    effect: bool = False
    """Whether it must run as traced, even if nothing reads its results."""
    elementwise: bool = False
    """Whether it is the function of this name in the traits' table."""
    early: bool = False
    """Whether it reads only inputs, and runs first: after a kernel, Python's caches are cold."""
    gradient_rule: Rule | None = None
    selective: bool = False
    """Whether its gradient rule takes ``wanted``, which says for each input if it needs one."""
    lowering_rule: Rule | None = None
    host_rule: Rule | None = None
    decomposition_rule: Rule | None = None

    def gradient(self, rule: _Rule) -> _Rule:
        """``rule(dy, y, *inputs)`` returns the `Gradients` of the inputs."""
        self.gradient_rule = rule
        return rule

    def lowering(self, rule: _Rule) -> _Rule:
        """``rule(backend, out, *inputs)`` gets the backend's tensors, and yields `Calls`."""
        self.lowering_rule = rule
        return rule

    def on_host(self, rule: _Rule) -> _Rule:
        """``rule(*arrays)`` is NumPy code. It runs for integers, or if there is no lowering."""
        self.host_rule = rule
        return rule

    def decomposition(self, rule: _Rule) -> _Rule:
        """``rule(*inputs)`` makes the results from simpler operations.

        It is traced if the backend lacks the hook, or has a part of it in an earlier layer.
        """
        self.decomposition_rule = rule
        return rule


INPUT = Operation("input")
OUTPUT = Operation("output", effect=True)
CONSTANT = Operation("constant")
READ = Operation("read", effect=True)
"""Finds lengths in the values of its inputs. The nodes after it may depend on those."""


class Origin(NamedTuple):
    """Where a node comes from, for messages and profiles."""

    layer: str = ""
    line: str = ""
    gradient_of: str = ""


@dataclass(eq=False, slots=True)  # Nothing changes a node, but a frozen class is slow to make.
class Node:
    """One use of an operation. It makes values, and changes nothing."""

    op: Operation
    inputs: tuple[Tensor | Any, ...]
    """Tensors, with ``None`` for an optional one that is absent.

    Which may be absent depends on the operation. `Any` stands for ``None``, so that mypy checks
    each use as a tensor's, and does not ask for a test before every one.
    """
    outputs: tuple[Tensor, ...]
    options: Mapping[str, Any]
    origin: Origin
    stage: int
    """Stage 0 runs first. Then any one of the others may, such as a backward pass."""

    def reads(self) -> list[Tensor]:
        """Return the inputs that are present."""
        return [t for t in self.inputs if t is not None] if self.inputs else []

    def depends_on_lengths(self) -> bool:
        """Say whether its options hold a `Length`."""
        return bool(self.options) and self.op is not CONSTANT and bool(symbols_in(self.options))

    def result(self, values: Iterable[_Value]) -> _Value | tuple[_Value, ...]:
        """Return one value for each output as the rules take them: alone, or as a tuple."""
        return tuple(values) if self.op.several else next(iter(values))

    def renamed(self, names: Mapping[Tensor, Tensor]) -> "Node":
        """Return the node with each input that ``names`` has replaced."""
        if names.keys().isdisjoint(self.inputs):
            return self
        inputs = tuple([names.get(t, t) for t in self.inputs])
        return Node(self.op, inputs, self.outputs, self.options, self.origin, self.stage)


class Graph(list[Node]):
    """Nodes in an order in which they can run. Inputs and outputs are nodes too."""

    def has(self, *ops: Operation) -> bool:
        """Say whether any node applies one of these operations."""
        return not {node.op for node in self}.isdisjoint(ops)

    def has_backward_pass(self) -> bool:
        """Say whether there is a stage after the first."""
        return any(node.stage for node in self)

    def producers(self) -> dict[Tensor, Node]:
        """Return the node that makes each value."""
        return {t: node for node in self for t in node.outputs}

    def readers(self) -> dict[Tensor, list[Node]]:
        """Return the nodes that read each value."""
        found: dict[Tensor, list[Node]] = {t: [] for node in self for t in node.outputs}
        for node in self:
            for t in node.reads():
                found[t].append(node)
        return found

    def __str__(self) -> str:
        names = {t: f"%{i}" for i, t in enumerate(self.producers())}
        return "\n".join(_line_of(node, names) for node in self)


def _line_of(node: Node, names: Mapping[Tensor, str]) -> str:
    arguments = [names.get(t, "None") for t in node.inputs]
    for name, value in node.options.items():
        on_one_line = " ".join(repr(value).split())
        arguments.append(f"{name}={on_one_line[:60]}")
    line = f"{node.op.name}({', '.join(arguments)})"
    if node.outputs:
        results = ", ".join(f"{names[t]}: {t.dtype}{list(t.shape)}" for t in node.outputs)
        line = f"{results} = {line}"
    if node.origin.layer:
        line += f"  # {node.origin.layer}"
    return f"[{node.stage}] {line}"
