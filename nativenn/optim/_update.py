"""An optimizer's update of all parameters, as calls that are bound once and made on each step."""

from collections.abc import Iterable, Mapping
from typing import Any

from nativenn._arguments import Shape, numpy_type
from nativenn._dispatch.binding import bind
from nativenn._dispatch.kernel_call import Cell, KernelCall
from nativenn.traits import Backend


class State(dict[str, Any]):
    """One parameter's running tensors, which start as zeros when they are first asked for."""

    def __init__(self, backend: Backend[Any], param: Any, steps: int = 0) -> None:
        self._backend = backend
        self._shape: Shape = param.shape
        self._dtype = numpy_type(param.dtype)
        self.next_step = Cell(steps + 1)
        """The number of this parameter's next update, which is an input of its calls."""

    @property
    def steps(self) -> int:
        """How often the parameter has been updated."""
        return int(self.next_step.value) - 1

    def __missing__(self, name: str) -> Any:
        self[name] = tensor = self._backend.zeros(self._shape, self._dtype)
        return tensor

    def scratch(self) -> Any:
        """Return a new tensor like the parameter, which is not saved."""
        return self._backend.empty(self._shape, self._dtype)


class Scalars(dict[str, float | Cell]):
    """The numbers that the calls of one group of parameters take, by name.

    Reading a cell costs about as much as updating a small tensor. So a number is bound as it is
    until it first changes, and is a cell from then on.
    """

    def assign(self, numbers: Mapping[str, float]) -> bool:
        """Take new values, and say whether the calls that are already bound will see them."""
        still_bound = True
        for name, number in numbers.items():
            current = self.setdefault(name, number)
            if isinstance(current, Cell):
                current.value = number
            elif current != number:
                self[name] = Cell(number)
                still_bound = False
        return still_bound


class Update:
    """One call that updates every parameter, and counts the step in each one's state."""

    def __init__(
        self, backend: Backend[Any], calls: Iterable[KernelCall], states: Iterable[State]
    ) -> None:
        self._calls = [bind(backend, call) for call in calls]
        self._counters = [state.next_step for state in states]

    def run(self) -> None:
        """Make the update."""
        for call in self._calls:
            call()
        for counter in self._counters:
            counter.value += 1
