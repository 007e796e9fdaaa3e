"""What a graph is optimised for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from nativenn._graph.lower import Backend
from nativenn._graph.trace import Port


@dataclass
class Target:
    """The backend that will run a graph, and the inputs that stay the same between its runs."""

    backend: Backend
    weights: Mapping[Port, Callable[[], NDArray[Any]] | None] = field(default_factory=dict)
    """For each of those inputs, a function that reads its values if they are known by now.

    Only a prediction has any, and a loop's body, whose free values stay the same between its steps.
    """
    assumptions: list[Callable[[], bool]] = field(default_factory=list)
    """What the passes took for true of those values. The graph is right for as long as all hold."""
    may_not_run: bool = False
    """Whether the graph is a body, whose errors must wait until it runs."""
