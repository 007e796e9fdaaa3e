"""A model's passes for one batch shape: checked once, then replayed on the same buffers."""

from collections.abc import Callable
from typing import Any, Literal

from numpy.typing import NDArray

from nativenn.nn._context import Context
from nativenn.nn._graph import Node
from nativenn.nn._store import Store
from nativenn.nn._tape import Calls, Tape
from nativenn.traits import Backend
from nativenn.traits._bind import hook
from nativenn.traits._values import Shape

MAX_PLANS = 8
MAX_CACHED_BYTES = 256 * 2**20

Purpose = Literal["predict", "step", "forward"]


class Plan:
    """The calls and buffers of a forward pass and of what may follow it.

    Nothing follows ``"predict"``. One backward pass follows ``"step"``, and may overwrite the
    activations. Any number follow ``"forward"``, with or without the input's gradient.
    """

    def __init__(
        self, root: Node, store: Store, shape: Shape, purpose: Purpose, training: bool
    ) -> None:
        tape = Tape(store.dtype)
        ctx = Context(root, store, tape, training, backward=purpose != "predict")
        x = tape.slot(shape)
        tape.use(x)
        y = ctx._forward(x)
        dy, dx = tape.slot(y.shape), None
        tape.use(y)
        if purpose != "predict":
            tape.use(y, dy)
            tape.next_phase()
            ctx._backward(dy, True, False)
        if purpose == "forward":
            tape.next_phase()
            dx = ctx._backward(dy, True, True)
            tape.use(dx)
            tape.make_repeatable()
        (self._forward, *self._backward), buffers = tape.compile(store.backend)

        self.output = buffers.tensor(y)
        self.output_grad = None if purpose == "predict" else buffers.tensor(dy)
        self.input_grad = buffers.tensor(dx)
        self.target: Any = None
        """A buffer that the loss may keep here."""
        self.bytes = sum(buffers.sizes) * store.dtype.itemsize
        self.to_numpy: Callable[[Any], NDArray[Any]]
        self.to_numpy = hook(store.backend, Backend.to_numpy) or store.backend.to_numpy
        self.load = hook(store.backend, Backend.load) or store.backend.load
        self._input = buffers.tensor(x)

    def forward(self, x: NDArray[Any]) -> Any:
        """Run the layers on real numbers of the plan's shape, and return the output's buffer."""
        self.load(self._input, x)
        for call in self._forward:
            call()
        return self.output

    def backward(self, input_grad: bool = False) -> None:
        """Run the layers backward from `output_grad`."""
        calls: Calls = self._backward[input_grad]
        for call in calls:
            call()


class Plans(dict[Any, Plan]):
    """The plans that were made last. One caller uses them at a time."""

    def add(self, key: object, make: Callable[[], Plan]) -> Plan:
        """Make room, then make and keep a plan. Two always fit: a full batch and a last one."""
        while len(self) >= MAX_PLANS or (
            len(self) > 1 and sum(plan.bytes for plan in self.values()) > MAX_CACHED_BYTES
        ):
            del self[next(iter(self))]
        self[key] = plan = make()
        return plan
