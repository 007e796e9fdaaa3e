"""Recording backend calls on placeholders, and compiling them to bound calls on shared buffers.

Layers never overwrite their inputs. Once a whole pass is recorded, the last use of each tensor is
known, and that alone decides what works in place, what is fused and which buffers are reused.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from nativenn import traits
from nativenn.traits._bind import bind
from nativenn.traits._values import Shape

Calls = list[Callable[[], object]]

_ACTIVATIONS = ("relu", "sigmoid", "tanh", "softmax", "log_softmax")
_IN_PLACE = {"copy", "batch_norm", *_ACTIVATIONS, *(f"{name}_grad" for name in _ACTIVATIONS)}
_TAKES_ACTIVATION = {"linear", "conv2d_forward", "conv3d_forward"}


class Slot:
    """Stands for a tensor while a pass is recorded. Slots with one ``home`` share memory."""

    __slots__ = ("dtype", "home", "shape")

    def __init__(self, shape: Shape, dtype: np.dtype[Any], home: int) -> None:
        self.shape, self.dtype, self.home = shape, dtype, home

    def reshape(self, shape: Shape, /) -> "Slot":
        return Slot(shape, self.dtype, self.home)


@dataclass
class _Op:
    """A backend's method, a function that takes the backend first, or neither: a mere use."""

    what: str | Callable[..., object] | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)

    def slots(self) -> Iterator[Slot]:
        for value in (*self.args, *self.kwargs.values()):
            for item in value if isinstance(value, tuple) else (value,):
                if isinstance(item, Slot):
                    yield item


class Tape:
    """Stands in for a backend, and notes its calls in phases. Each call must be given ``out``."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self._dtype = dtype
        self._homes = 0
        self._phases: list[list[_Op]] = [[]]

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def note(*args: Any, **kwargs: Any) -> Any:
            self._phases[-1].append(_Op(name, args, kwargs))
            return kwargs.get("out")

        return note

    def slot(self, shape: Shape) -> Slot:
        """Return a new placeholder."""
        self._homes += 1
        return Slot(shape, self._dtype, self._homes)

    def python(self, function: Callable[..., object], *args: Any) -> None:
        """Note a call of ``function(backend, *args)``."""
        self._phases[-1].append(_Op(function, args))

    def use(self, *slots: Slot) -> None:
        """Note that whoever runs the calls reads or writes these tensors here."""
        self._phases[-1].append(_Op(None, slots))

    def next_phase(self) -> None:
        """Start another list of calls."""
        self._phases.append([])

    def make_repeatable(self) -> None:
        """Let the later phases run any number of times after the first."""
        first, *later = ({s.home: s for op in ops for s in op.slots()} for ops in self._phases)
        self.use(*(first[home] for used in later for home in used.keys() & first.keys()))

    def compile(self, backend: Any) -> tuple[list[Calls], "Buffers"]:
        """Return each phase's calls, and the buffers that they work on."""
        phases, self._phases = self._phases, []
        ops = [op for phase in phases for op in phase]
        last_use = {slot.home: op for op in ops for slot in op.slots()}
        buffers = Buffers(backend, self._dtype)
        previous = _Op(None, ())
        for op in ops:
            dying = {slot.home for slot in op.slots() if last_use[slot.home] is op}
            if op.what in _IN_PLACE:
                _try_in_place(op, previous, dying, buffers)
            for slot in op.slots():
                buffers.place(slot)
            for home in sorted(dying):
                buffers.release(home)
            previous = op
        return [[_bound(backend, op, buffers) for op in ph if op.what] for ph in phases], buffers


def _try_in_place(op: _Op, previous: _Op, dying: set[int], buffers: "Buffers") -> None:
    """Let ``op`` overwrite an input that nothing else needs, and drop it if that is enough."""
    out = op.kwargs["out"]
    for x in reversed(op.args):
        if isinstance(x, Slot) and x.home in dying and x.shape == out.shape:
            buffers.hand_over(x, out)
            dying.remove(x.home)
            if op.what == "copy":
                op.what = None
            elif (
                op.what == "relu"
                and previous.what in _TAKES_ACTIVATION
                and previous.kwargs["out"].home == x.home
            ):
                previous.kwargs["activation"] = "relu"
                op.what = None
            return


def _bound(backend: Any, op: _Op, buffers: "Buffers") -> Callable[[], object]:
    args = [buffers.tensor(value) for value in op.args]
    kwargs = {name: buffers.tensor(value) for name, value in op.kwargs.items()}
    if op.what == "copy":
        return copier(backend, kwargs["out"], *args)
    if isinstance(op.what, str):
        return bind(backend, op.what, *args, **kwargs)
    assert op.what is not None
    return partial(op.what, backend, *args)


def copier(backend: Any, dst: Any, src: Any) -> Callable[[], object]:
    """Return a function that copies ``src`` to ``dst``, on a backend with any traits."""
    if isinstance(backend, traits.Copy) and dst.dtype.kind == "f":
        return bind(backend, "copy", dst, src)
    return lambda: backend.load(dst, backend.to_numpy(src))


class Buffers:
    """The tensors behind slots. A tensor cannot be sliced, so only slots of one size share."""

    def __init__(self, backend: Any, dtype: np.dtype[Any]) -> None:
        self._backend, self._dtype = backend, dtype
        self.sizes: list[int] = []
        self._buffer: dict[int, int] = {}
        self._free: dict[int, list[int]] = defaultdict(list)
        self._views: dict[int, dict[Shape, Any]] = {}

    def place(self, slot: Slot) -> None:
        """Give ``slot`` a buffer if it has none: the last one freed, which is likely in cache."""
        if slot.home not in self._buffer:
            size = math.prod(slot.shape)
            if not self._free[size]:
                self._free[size].append(len(self.sizes))
                self.sizes.append(size)
            self._buffer[slot.home] = self._free[size].pop()

    def hand_over(self, old: Slot, new: Slot) -> None:
        self._buffer[new.home] = self._buffer[old.home]

    def release(self, home: int) -> None:
        buffer = self._buffer[home]
        self._free[self.sizes[buffer]].append(buffer)

    def tensor(self, value: Any) -> Any:
        """Replace slots by tensors. Equal ones are one object, as working in place requires."""
        if isinstance(value, tuple):
            return tuple(map(self.tensor, value))
        if not isinstance(value, Slot):
            return value
        views = self._views.setdefault(self._buffer[value.home], {})
        if not views:
            views[value.shape] = self._backend.empty(value.shape, self._dtype)
        elif value.shape not in views:
            views[value.shape] = next(iter(views.values())).reshape(value.shape)
        return views[value.shape]
