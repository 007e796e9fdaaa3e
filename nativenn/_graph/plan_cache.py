"""The plans of a model or a function, which all threads share. Each serves many shapes."""

import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import Shape
from nativenn._frames import line_that_raised
from nativenn._graph.lower import Backend, upload
from nativenn._graph.memory import Buffer
from nativenn._graph.node import CONSTANT
from nativenn._graph.plan import Plan
from nativenn._graph.reading import Found, reading_into, up_to_last_reading
from nativenn._graph.schedule import Schedule
from nativenn._graph.trace import Trace
from nativenn._graph.watching import watching
from nativenn._lengths import LengthScope, evaluated, hashing_by_formula

Shapes = tuple[Shape, ...]
"""The shapes of a plan's inputs. One of a subclass of ``tuple`` is matched as it is, never free."""
Axis = tuple[int, int]
"""The number of an input, and of one of its axes."""

MAX_BYTES = 32 * 2**20
"""What the plans may take together, with their constants. The few that were used last all stay."""
_ALWAYS_KEPT = 4
_BYTES_PER_NODE = 1500
# Plans share a constant of this size if its values are equal. A smaller one is not worth a search.
_LARGE_CONSTANT_BYTES = 2**16
_CACHE_LINE = 64


class _Constant:
    """An array, and the backend's copy of it once that is needed."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.array = array
        self.tensor: Any = None
        is_plain = array.flags.c_contiguous and array.flags.writeable and array.dtype.kind != "b"
        is_large = array.nbytes >= _LARGE_CONSTANT_BYTES
        self.is_shared = is_plain and is_large and not array.ctypes.data % _CACHE_LINE
        """Whether the backend may use the array's own memory, as it does for a packed weight."""


class CachedPlan:
    """A plan, with the shapes that it was traced for. ``lengths`` has those of the free axes."""

    def __init__(
        self,
        backend: Backend,
        plan: Plan,
        shapes: Shapes,
        lengths: LengthScope,
        free: Sequence[Axis],
    ) -> None:
        self._backend, self.plan, self.lengths = backend, plan, lengths
        self._shapes, self._free = shapes, free
        with hashing_by_formula():
            self.schedule = Schedule(backend, plan.memory, varies=bool(free or lengths.readings))
        self.constants: dict[Buffer, _Constant] = {}
        self.fixed_by = [condition.line for condition in lengths.conditions if condition.fixes]
        """The lines of the user's code that fixed a free length."""
        self.is_dropped = False

    def values_for(self, shapes: Shapes) -> Sequence[Any] | None:
        """Return the values of its lengths for these shapes, if it serves them."""
        values = self.lengths.evaluate([shapes[i][axis] for i, axis in self._free])
        return values if values is not None and evaluated(self._shapes, values) == shapes else None

    def accepts(self, values: Sequence[Any], found: Found) -> bool:
        """Say whether its conditions hold for as many of its readings as have been made."""
        values = list(values)
        for reading in self.lengths.readings:
            if reading.key not in found:
                break
            if not reading.enter(found[reading.key], values):
                return False
        return True

    def constant(self, buffer: Buffer) -> Any:
        """Return the backend's tensor for a constant."""
        constant = self.constants[buffer]
        if constant.tensor is None and constant.is_shared:
            constant.tensor = self._backend._asarray(constant.array)
        elif constant.tensor is None:
            constant.tensor = upload(self._backend, constant.array)
        return constant.tensor


@dataclass
class _Family:
    """The plans of one key for inputs of the same numbers of axes."""

    first: Shapes
    varying: set[Axis] = field(default_factory=set)
    plans: list[CachedPlan] = field(default_factory=list)
    refused_by: str | None = None
    """The line that failed on a `Length`, if one did. Every shape is then traced by itself."""


class PlanCache:
    """Finds the plan that serves a shape, and traces one if there is none.

    It takes no lock. Threads that race at worst trace the same plan twice. With ``all_free``, every
    axis is free from the first trace on.
    """

    def __init__(self, backend: Backend, all_free: bool = False) -> None:
        self._backend, self._all_free = backend, all_free
        self._families: dict[Hashable, _Family] = {}
        self._by_last_use: dict[CachedPlan, Hashable] = {}
        self._large_constants = WeakValueDictionary[Hashable, _Constant]()

    def find(
        self,
        key: Hashable,
        shapes: Shapes,
        make: Callable[[Shapes], Plan],
        batched: bool,
        found: Found,
    ) -> tuple[CachedPlan, Sequence[Any]]:
        """Return a plan for these shapes, and the values that its lengths have for them.

        ``make`` gets the shapes with a `Length` for each axis that has been seen to differ, and if
        the inputs are ``batched``, for their first axes too. ``found`` has the lengths that a run
        on these inputs has read from values.
        """
        name = key, tuple([len(shape) if type(shape) is tuple else shape for shape in shapes])
        family = self._families.get(name) or _Family(shapes)
        for cached in family.plans[::-1]:
            values = cached.values_for(shapes)
            if values is None or (found and not cached.accepts(values, found)):
                continue
            if cached.plan.is_outdated():
                self.drop(cached)
                continue
            self._by_last_use[cached] = self._by_last_use.pop(cached, name)
            if found:  # The next call starts with this one, before it has read anything.
                family.plans = [*(other for other in family.plans if other is not cached), cached]
            return cached, values
        family.varying.update(_differing_axes(family.first, shapes))
        if self._all_free:
            family.varying.update((i, axis) for i, s in enumerate(shapes) for axis in range(len(s)))
        cached = self._trace(family, shapes, make, batched, found)
        self._share_constants(cached)
        if not cached.plan.is_partial:
            family.plans.append(cached)
            self._families[name], self._by_last_use[cached] = family, name
            self._trim()
        values = cached.values_for(shapes)
        assert values is not None
        return cached, values

    def drop(self, cached: CachedPlan) -> None:
        """Forget a plan. Each workspace lets go of it when it next binds one."""
        cached.is_dropped = True
        name = self._by_last_use.pop(cached, None)
        family = self._families.get(name)
        if family is not None:
            family.plans = [other for other in family.plans if other is not cached]
            if not family.plans:
                self._families.pop(name, None)

    def _trace(
        self,
        family: _Family,
        shapes: Shapes,
        make: Callable[[Shapes], Plan],
        batched: bool,
        found: Found,
    ) -> CachedPlan:
        groups = _free_axes(shapes, family.varying, batched)
        if groups and family.refused_by is None:
            try:
                return self._traced_with(groups, shapes, make, found)
            except Exception as error:
                # Code may insist on an `int`. Any other fault shows again in the plain trace.
                line = line_that_raised(error)
            cached = self._traced_with([], shapes, make, found)
            if not cached.plan.is_partial:
                family.refused_by = line
        else:
            cached = self._traced_with([], shapes, make, found)
        if family.refused_by is not None:
            cached.fixed_by.append(family.refused_by)
        return cached

    def _traced_with(
        self, groups: list[list[Axis]], shapes: Shapes, make: Callable[[Shapes], Plan], found: Found
    ) -> CachedPlan:
        """Trace with one `Length` for each group of axes."""
        free = [group[0] for group in groups]
        lengths = LengthScope([shapes[i][axis] for i, axis in free])
        pairs = zip(groups, lengths.axes, strict=True)
        length_of: dict[Axis, Any] = {axis: length for group, length in pairs for axis in group}
        traced = tuple(
            tuple(length_of.get((i, axis), n) for axis, n in enumerate(shape))
            if type(shape) is tuple
            else shape
            for i, shape in enumerate(shapes)
        )
        try:
            with watching() as watchlist, reading_into(lengths, found) as reader:
                try:
                    plan = make(traced)
                except Exception:
                    if reader.guessing is None:
                        raise
                    # A guess may be at fault. Any other fault shows again with the true lengths.
                    plan = self._partial_plan(reader.guessing)
            if watchlist.captures:
                plan.conditions.append(lambda: not watchlist.has_changed())
            return CachedPlan(self._backend, plan, traced, lengths, free)
        finally:
            lengths.close()

    def _partial_plan(self, trace: Trace) -> Plan:
        graph = up_to_last_reading(trace.graph)
        plan = trace.planner(graph, None) if trace.planner else Plan(graph, self._backend, None)
        plan.is_partial = True
        return plan

    def _share_constants(self, cached: CachedPlan) -> None:
        memory = cached.plan.memory
        for node in memory.graph:
            if node.op is CONSTANT:
                buffer = memory.buffers[node.outputs[0]]
                cached.constants[buffer] = constant = self._constant_for(node.options["array"])
                buffer.constant, node.options = constant.array, {"array": constant.array}

    def _constant_for(self, array: NDArray[Any]) -> _Constant:
        if array.nbytes < _LARGE_CONSTANT_BYTES or not array.flags.c_contiguous:
            return _Constant(array)
        key = array.shape, array.dtype, zlib.crc32(array.data)
        known = self._large_constants.get(key)
        if known is None or not np.array_equal(known.array.view("u1"), array.view("u1")):
            known = self._large_constants[key] = _Constant(array)
        return known

    def _trim(self) -> None:
        """Drop the plans that were used longest ago, until the others fit."""
        total, counted = 0, set[_Constant]()
        for age, cached in enumerate(reversed(list(self._by_last_use))):
            new = set(cached.constants.values()) - counted
            counted |= new
            # Any other constant is there twice: as an array, and as the backend's tensor.
            total += sum(each.array.nbytes * (1 if each.is_shared else 2) for each in new)
            total += _BYTES_PER_NODE * (len(cached.plan.memory.graph) + 10)
            if total > MAX_BYTES and age >= _ALWAYS_KEPT:
                self.drop(cached)


def _differing_axes(first: Shapes, second: Shapes) -> Iterator[Axis]:
    for i, (one, other) in enumerate(zip(first, second, strict=True)):
        yield from ((i, axis) for axis, n in enumerate(one) if n != other[axis])


def _free_axes(shapes: Shapes, varying: set[Axis], batched: bool) -> list[list[Axis]]:
    """Group the axes that are traced as lengths. Only those of the batch share one."""
    firsts = [
        (i, 0) for i, shape in enumerate(shapes) if batched and type(shape) is tuple and shape
    ]
    batch = [(i, 0) for i, _ in firsts if shapes[i][0] == shapes[firsts[0][0]][0]]
    others = [[axis] for axis in sorted(varying.difference(batch))]
    return [batch, *others] if batch else others
