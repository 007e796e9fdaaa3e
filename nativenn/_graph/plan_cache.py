"""The plans of a model or a function, which all threads share. Each serves many shapes.

The batch axis is free from the first plan of a module or a training step. Any other axis becomes
free once it has differed. So does the batch axis of an imported graph or of built-in layers alone,
which often answer only once. If a trace with free lengths raises an error, as code that insists on
an ``int`` does, each shape is traced by itself.
"""

import zlib
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from nativenn._graph.families import Family, FreeShapes, Shapes, ranks_of, traced_freely
from nativenn._graph.lower import Backend, BackendTensor, upload
from nativenn._graph.memory import PlannedBuffer
from nativenn._graph.node import CONSTANT
from nativenn._graph.plan import Plan
from nativenn._graph.reading import Found, reading_into, up_to_last_reading
from nativenn._graph.schedule import Schedule
from nativenn._graph.trace import Trace
from nativenn._graph.watching import watching
from nativenn._lengths import LengthScope, hashing_by_formula, require_scope

MAX_BYTES = 32 * 2**20
"""The memory for all plans and their constants. The `_ALWAYS_KEPT` latest stay even past it."""
_ALWAYS_KEPT = 4
_BYTES_PER_NODE = 1500
# Plans share a constant of this size if its values are equal. A smaller one is not worth a search.
_LARGE_CONSTANT_BYTES = 2**16
_CACHE_LINE = 64


class _Constant:
    """An array, and the backend's copy of it once that is needed."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.array = array
        self.tensor: BackendTensor | None = None
        is_plain = array.flags.c_contiguous and array.flags.writeable and array.dtype.kind != "b"
        is_large = array.nbytes >= _LARGE_CONSTANT_BYTES
        self.is_shared = is_plain and is_large and not array.ctypes.data % _CACHE_LINE
        """Whether the backend may use the array's own memory, as it does for a packed weight."""


class CachedPlan:
    """A plan, with the lengths that it was traced for."""

    def __init__(self, backend: Backend, plan: Plan, lengths: LengthScope) -> None:
        self._backend, self.plan, self.lengths = backend, plan, lengths
        varies = bool(lengths.axes or lengths.readings)
        with hashing_by_formula():
            self.schedule = Schedule(backend, plan.memory, varies)
        self.constants: dict[PlannedBuffer, _Constant] = {}
        self.fixed_by = [condition.line for condition in lengths.conditions if condition.fixes]
        """The lines of the user's code that fixed a free length."""
        self.is_dropped = False

    def accepts(self, values: Sequence[float], found: Found) -> bool:
        """Say whether its conditions hold for as many of its readings as have been made."""
        values = list(values)
        for reading in self.lengths.readings:
            if reading.key not in found:
                break
            if not reading.enter(found[reading.key], values):
                return False
        return True

    def constant(self, buffer: PlannedBuffer) -> BackendTensor:
        """Return the backend's tensor for a constant."""
        constant = self.constants[buffer]
        if constant.tensor is None and constant.is_shared:
            constant.tensor = self._backend._asarray(constant.array)
        elif constant.tensor is None:
            constant.tensor = upload(self._backend, constant.array)
        return constant.tensor


class _PlanFamily(Family[CachedPlan]):
    refused_by: str | None = None
    """The line that failed on a `Length`, if one did. Every shape is then traced by itself."""
    earlier: Found = MappingProxyType({})
    """The lengths that runs had read from values when its latest plans were traced."""


class PlanCache:
    """Finds the plan that serves a shape, and traces one if there is none.

    It takes no lock. Threads that race at worst trace the same plan twice. With ``all_free``, every
    axis is free from the first trace on.
    """

    def __init__(self, backend: Backend, all_free: bool = False) -> None:
        self._backend, self._all_free = backend, all_free
        self._families: dict[Hashable, _PlanFamily] = {}
        self._by_last_use: dict[CachedPlan, Hashable] = {}
        self._large_constants = WeakValueDictionary[Hashable, _Constant]()

    def find(
        self,
        key: Hashable,
        shapes: Shapes,
        make: Callable[[Shapes], Plan],
        batched: bool,
        found: Found,
    ) -> tuple[CachedPlan, Sequence[float]]:
        """Return a plan for these shapes, and the values that its lengths have for them.

        ``make`` gets the shapes with a `Length` for each axis that has been seen to differ, and if
        the inputs are ``batched``, for their first axes too. ``found`` has the lengths that a run
        on these inputs has read from values.
        """
        name = key, ranks_of(shapes)
        family = self._families.get(name) or _PlanFamily(shapes)
        for cached, values in family.serving(shapes):
            if found and not cached.accepts(values, found):
                continue
            if cached.plan.is_outdated():
                self.drop(cached)
                continue
            self._by_last_use[cached] = self._by_last_use.pop(cached, name)
            traced = family.members.get(cached)
            if found and traced:  # The next call starts with it, before anything has been read.
                family.add(cached, traced)
            return cached, values
        if self._all_free:
            family.varying.update((i, axis) for i, s in enumerate(shapes) for axis in range(len(s)))
        groups = family.free_axes(shapes, batched) if family.refused_by is None else []
        trace = partial(self._trace, make, found, family.earlier)
        cached, traced, line = traced_freely(shapes, groups, trace)
        family.earlier = {**family.earlier, **found}
        family.refused_by = family.refused_by or line
        if family.refused_by is not None:
            cached.fixed_by.append(family.refused_by)
        self._share_constants(cached)
        if not cached.plan.is_partial:
            family.add(cached, traced)
            self._families[name], self._by_last_use[cached] = family, name
            self._trim()
        own_values = traced.values_for(shapes)
        assert own_values is not None
        return cached, own_values

    def drop(self, cached: CachedPlan) -> None:
        """Forget a plan. Each workspace lets go of it when it next binds one."""
        cached.is_dropped = True
        name = self._by_last_use.pop(cached, None)
        family = self._families.get(name)
        if family is not None:
            family.remove(cached)
            if not family.members:
                self._families.pop(name, None)

    def _trace(
        self, make: Callable[[Shapes], Plan], found: Found, earlier: Found, traced: FreeShapes
    ) -> CachedPlan:
        lengths = traced.lengths
        with watching() as watchlist, reading_into(lengths, found, earlier) as reader:
            try:
                plan = make(traced.shapes)
            except Exception:
                if reader.guessing is None:
                    raise
                # A guess may be at fault. Any other fault shows again with the true lengths.
                plan = self._partial_plan(reader.guessing)
        if watchlist.captures:
            plan.conditions.append(lambda: not watchlist.has_changed())
        # Lengths are evaluated by number, so one of another trace would get a wrong value.
        require_scope(lengths, plan.interface)
        for node in plan.memory.graph:
            if node.op is not CONSTANT:
                require_scope(lengths, (node.options, [t.shape for t in node.outputs]))
        return CachedPlan(self._backend, plan, lengths)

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
            # A constant that is not shared is stored twice: as an array, and as a backend's tensor.
            total += sum(each.array.nbytes * (1 if each.is_shared else 2) for each in new)
            total += _BYTES_PER_NODE * (len(cached.plan.memory.graph) + 10)
            if total > MAX_BYTES and age >= _ALWAYS_KEPT:
                self.drop(cached)
