"""Tracing a model at several lengths of its free axes, as steps that have an ONNX form."""

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import combinations, islice
from typing import Any, NamedTuple

import numpy as np

from nativenn import nn
from nativenn._graph.node import INPUT, Node
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import current
from nativenn._graph.trees import Structure, flatten, mapped
from nativenn.onnx._export.rules import RULES
from nativenn.ops._base import passing

Axis = tuple[str, int]
"""An input's name, and one of its axes."""

_BATCHES = (2, 3, 4, 5, 7, 37)
_MOST_GROUPS = 256


@dataclass(eq=False)
class Step:
    """A call that has a rule, or else a node of the trace."""

    name: str
    args: Any
    kwargs: Any
    results: list[Tensor]
    layer: str
    place: int
    """The index of its last node in the trace."""


class Probe(NamedTuple):
    """One trace, with the steps that its outputs need in their order."""

    changed: str
    """Names the axes whose length is not that of the first probe."""
    steps: list[Step]
    aliases: dict[Tensor, Tensor]
    inputs: list[Tensor]
    outputs: list[Tensor]
    structure: Structure


class Probes(NamedTuple):
    """All traces, and the name of each free axis. Axes of one name must be equally long."""

    each: list[Probe]
    names: dict[Axis, str]


def input_names(model: nn.Model) -> list[str]:
    """Return the names that the inputs have in the file."""
    return model._inputs.names or ["input"]


def cannot_stay_free(axes: str, reason: object) -> ValueError:
    """Return the error for axes that a file would have to fix."""
    return ValueError(f"export: {axes} cannot stay free, since {reason}")


def probes(model: nn.Model, free: dict[Axis, str]) -> Probes:
    """Trace with one group of axes changed at a time, to each length that the model takes."""
    names = input_names(model)
    built = {
        (name, axis): length
        for name, shape in zip(names, model._inputs.shapes, strict=True)
        for axis, length in enumerate(shape, 1)
    }
    batch = [(name, 0) for name in names]
    lengths = dict.fromkeys(batch, _BATCHES[0]) | built

    def traced(changes: dict[Axis, int], what: str) -> Probe:
        now = lengths | changes
        shapes = tuple(tuple(now[axis] for axis in sorted(now) if axis[0] == n) for n in names)
        return _probe(model, shapes, what)

    def tried(group: Collection[Axis], what: str, candidates: Any) -> Iterator[tuple[int, Any]]:
        for length in candidates:
            try:
                yield length, traced(dict.fromkeys(group, length), what)
            except (ValueError, IndexError) as error:
                errors.append(error.__cause__ or error)

    found = [traced({}, "")]
    errors: list[BaseException] = []
    batch_name = next((free[axis] for axis in batch if free.get(axis)), "batch")
    symbols = dict.fromkeys(batch, batch_name)
    found += [probe for _, probe in tried(batch, "the batch axis", _BATCHES[1:])]
    if errors:
        raise cannot_stay_free("the batch axis", f"the model takes no other size: {errors[0]}")
    together: dict[Axis, int] = dict.fromkeys(batch, 6)
    for axis in (axis for axis in free if axis not in symbols):
        what, n = f"axis {axis[1]} of {axis[0]!r}", built[axis]
        # Axes that were built equally long may be able to change only together.
        alike = [a for a in free if a != axis and a not in symbols and built[a] == n]
        groups = ((axis, *rest) for k in range(len(alike) + 1) for rest in combinations(alike, k))
        enough = 3 if n < 4 else 2
        for group in islice(groups, _MOST_GROUPS):
            working = dict(tried(group, what, _other_lengths(n)))
            if len(working) >= enough:
                break
        else:
            raise cannot_stay_free(what, f"the model takes no other length: {errors[0]}")
        errors.clear()
        found += working.values()
        symbols |= dict.fromkeys(group, free[axis] or f"{axis[0]}_{axis[1]}")
        together |= dict.fromkeys(group, list(working)[len(together) % len(working)])
    with suppress(ValueError, IndexError):  # lengths may work alone, and not together
        found.append(traced(together, "the free axes together"))
    return Probes(found, symbols)


def _other_lengths(n: int) -> list[int]:
    """Near lengths show how sizes round, multiples suit strides, and far lengths show limits."""
    near = [n + 1, n + 2, n + 3, n - 1, n - 2, n - 3]
    far = [2 * n, 3 * n, 4 * n, 2 * n + 1, 5 * n + 4, n // 2, n // 4, n // 4 * 3, 2, 3]
    far += [257, 1024]
    return [length for length in dict.fromkeys(near + far) if length > 1 and length != n]


def _probe(model: nn.Model, shapes: Any, changed: str) -> Probe:
    recorder = _Recorder()
    with model._network.tracing(shapes, recorder) as traced:
        outputs, structure = flatten(traced.output)
        steps = recorder.needed(outputs)
    return Probe(changed, steps, recorder.aliases, traced.inputs, outputs, structure)


_signature = cache(inspect.signature)


class _Recorder:
    """Notes each outermost call that has a rule. The nodes stay too, since gradients read them."""

    def __init__(self) -> None:
        self._steps: dict[Tensor, Step] = {}
        self.aliases: dict[Tensor, Tensor] = {}
        """The result of a step that stands for each value of its last nodes."""

    def __call__(self, f: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        trace, name = current(), f.__name__.strip("_")
        if name not in RULES:
            return f(*args, **kwargs)
        start, trace.recorder = len(trace.graph), None
        try:
            result = f(*args, **kwargs)
        finally:
            trace.recorder = self
        made = {t for node in trace.graph[start:] for t in node.outputs}
        # At some lengths a function returns its argument, so each result gets a value of its own.
        own = mapped(lambda t: passing(t, backward=lambda dy: [dy]), result)
        bound = _signature(f).bind(*args, **kwargs)
        bound.apply_defaults()
        given = mapped(_plain, (*bound.args, *bound.kwargs.values()))
        step = Step(name, given, {}, flatten(own)[0], trace.origin.layer, len(trace.graph) - 1)
        self._steps |= dict.fromkeys(step.results, step)
        pairs = zip(flatten(result)[0], step.results, strict=True)
        self.aliases |= {inner: outer for inner, outer in pairs if inner in made}
        return own

    def needed(self, outputs: list[Tensor]) -> list[Step]:
        """Return the steps that the outputs depend on."""
        trace = current()
        places = {node: i for i, node in enumerate(trace.graph)}
        found: set[Step] = set()
        waiting = list(outputs)
        while waiting:
            t = waiting.pop()
            t = self.aliases.get(t, t)
            if t not in self._steps:
                node = trace.producers[t]
                self._steps |= dict.fromkeys(node.outputs, _step_of(node, places[node]))
            step = self._steps[t]
            if step not in found:
                found.add(step)
                waiting += (leaf for leaf in flatten(step.args)[0] if isinstance(leaf, Tensor))
        return sorted(found, key=lambda step: step.place)


def _plain(value: Any) -> Any:
    """Return an argument as a plain number or array, if it is like one."""
    if isinstance(value, np.generic):
        return value.item()
    array_like = isinstance(value, range) or hasattr(value, "__array__")
    return np.asarray(value) if array_like and not isinstance(value, (Tensor, type)) else value


def _step_of(node: Node, place: int) -> Step:
    name, layer = node.op.name, node.origin.layer
    if node.op.effect:
        raise TypeError(
            f"export: {layer} runs Python of its own, which an ONNX file cannot hold; write it as "
            "an nn.Module with nativenn.ops"
        )
    if name not in RULES and node.op is not INPUT:
        raise ValueError(f"export: the operation {name}, in {layer}, has no ONNX form")
    inputs, options = node.inputs, dict(node.options)
    if name == "passing":  # the rest serves its gradient
        inputs, options = inputs[:1], {}
    return Step(name, inputs, options, list(node.outputs), layer, place)
