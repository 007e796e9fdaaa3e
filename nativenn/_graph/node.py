"""Operations, the nodes that apply them, and graphs."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from nativenn._graph.tensor import Tensor

Call = Callable[[], object]
Calls = Iterator[Call]
Steady = Container[Tensor]
"""The values that depend on constants and a model's weights alone."""
_Rule = TypeVar("_Rule", bound=Callable[..., Any])


@dataclass(eq=False)
class Operation:
    """All that is known about a kind of node.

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
    takes_activation: bool = False
    takes_residual: bool = False
    """Whether it adds its first input, which may be absent, to its result."""
    takes_clip: bool = False
    """Whether it last of all limits its result to the option ``clip``."""
    takes_view: bool = False
    """Whether its result may have any shape of the same size."""
    takes_mask: bool = False
    """Whether it takes its first input for 0 where its second reaches a limit of ``clip``."""
    early: bool = False
    """Whether it reads only inputs, and runs first: after a kernel, Python starts cold."""
    prepares: bool = False
    """Whether its result is worth keeping while the weights stay the same."""
    main_results: int = 0
    """If set, later results serve its gradient, and are left out where nothing reads them."""
    trait: type = object
    """What a backend needs to run it. Others get its decomposition."""
    rules: dict[str, Callable[..., Any]] = field(default_factory=dict)

    def gradient(self, rule: _Rule) -> _Rule:
        """``rule(dy, y, *inputs)`` returns the gradient of each input, or ``None`` for zero."""
        self.rules["gradient"] = rule
        return rule

    def lowering(self, rule: _Rule) -> _Rule:
        """``rule(backend, out, *inputs)`` gets the backend's tensors, and yields calls to make."""
        self.rules["lowering"] = rule
        return rule

    def decomposition(self, rule: _Rule) -> _Rule:
        """``rule(*inputs)`` makes the results from simpler operations, without `trait`."""
        self.rules["decomposition"] = rule
        return rule

    def on_host(self, rule: _Rule) -> _Rule:
        """``rule(*arrays)`` is NumPy code. It runs for integers, or if there is no lowering."""
        self.rules["host"] = rule
        return rule

    def channels_last(self, rule: _Rule) -> _Rule:
        """``rule(*inputs)`` makes the results with channels last in between, or returns None."""
        self.rules["channels_last"] = rule
        return rule

    def folding(self, rule: _Rule) -> _Rule:
        """``rule(source, learning, *inputs)`` makes the result in an earlier node, or returns None.

        ``source(t)`` is the node that makes ``t``, if that has one reader. ``learning`` says that
        the graph has a backward stage.
        """
        self.rules["folding"] = rule
        return rule

    def scaling(self, rule: _Rule) -> _Rule:
        """``rule(steady, vector, *inputs)`` makes the result times a vector, or returns None.

        That has one element, or one for each place on the result's last axis.
        """
        self.rules["scaling"] = rule
        return rule

    def shifting(self, rule: _Rule) -> _Rule:
        """As `scaling`, for the result plus a vector."""
        self.rules["shifting"] = rule
        return rule

    def adding(self, rule: _Rule) -> _Rule:
        """``rule(total, *inputs)`` makes ``total`` plus the result, which has as many elements."""
        self.rules["adding"] = rule
        return rule

    def undoing(self, rule: _Rule) -> _Rule:
        """``rule(array, x)`` is NumPy code that finds the only input's values in the result's."""
        self.rules["undoing"] = rule
        return rule

    def packing(self, rule: _Rule) -> _Rule:
        """``rule(steady, *inputs)`` makes the result from packed weights, if they are steady."""
        self.rules["packing"] = rule
        return rule

    def arithmetic(self, rule: _Rule) -> _Rule:
        """``rule(out, *inputs)`` counts the multiply-adds, for a profile."""
        self.rules["arithmetic"] = rule
        return rule


INPUT = Operation("input")
OUTPUT = Operation("output", effect=True)
CONSTANT = Operation("constant")


class Origin(NamedTuple):
    """Where a node comes from, for messages and profiles."""

    layer: str = ""
    line: str = ""
    gradient_of: str = ""


@dataclass(eq=False, slots=True)  # Nothing changes one, but a frozen class is slow to make.
class Node:
    """One use of an operation. It makes values, and changes nothing."""

    op: Operation
    inputs: tuple[Any, ...]
    outputs: tuple[Tensor, ...]
    options: Mapping[str, Any]
    origin: Origin
    stage: int
    """Stage 0 runs first. Then any one of the others may, such as a backward pass."""

    def reads(self) -> list[Tensor]:
        """Return the inputs that are present."""
        return [t for t in self.inputs if t is not None] if self.inputs else []

    def result(self, values: Iterable[Any]) -> Any:
        """Return one value for each output as the rules take them: alone, or as a tuple."""
        return tuple(values) if self.op.several else next(iter(values))

    def touched(self) -> Sequence[Tensor]:
        """Return values that are as large as what it fetches: for a part of one, that part."""
        if self.op.view:
            return ()
        return self.outputs if self.op.name in ("take", "slice") else self.reads()

    def renamed(self, names: Mapping[Tensor, Tensor]) -> "Node":
        """Return the node that reads other values."""
        if names.keys().isdisjoint(self.inputs):
            return self
        inputs = tuple([names.get(t, t) for t in self.inputs])
        return Node(self.op, inputs, self.outputs, self.options, self.origin, self.stage)


class Graph(list[Node]):
    """Nodes in an order in which they can run. Inputs and outputs are nodes too."""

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
        lines = []
        for node in self:
            results = ", ".join(f"{names[t]}: {t.dtype}{list(t.shape)}" for t in node.outputs)
            given = [names.get(t, "None") for t in node.inputs]
            given += [f"{k}={' '.join(repr(v).split())[:60]}" for k, v in node.options.items()]
            call = f"{node.op.name}({', '.join(given)})"
            comment = f"  # {node.origin.layer}" * bool(node.origin.layer)
            lines.append(f"[{node.stage}] {results}{' = ' * bool(results)}{call}{comment}")
        return "\n".join(lines)
