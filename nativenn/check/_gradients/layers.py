"""Checking the gradients of a model, layer by layer, or those of a function."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from nativenn._arguments import FLOAT64, describe, flag, integer
from nativenn._dispatch.registry import get_backend
from nativenn._graph.compiled import as_array, is_array
from nativenn._graph.node import Node
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import current, tracing
from nativenn._graph.trees import flatten, mapped
from nativenn.check._gradients.segments import EvaluatedGraph, Segment
from nativenn.check._gradients.slopes import Arrays, judge_gradient
from nativenn.check._judging.compare import Verdict
from nativenn.check._judging.rounding import Array
from nativenn.check._report import Failure, Outcome, Report
from nativenn.nn import Layer, Model, Module

_OP = "check_gradients"
_WHOLE = "all layers together"


def check_gradients(
    model_or_function: Any,
    *inputs: Any,
    training: bool = True,
    backend: Any = None,
    seed: int = 0,
) -> Report:
    """Compare gradients with finite differences of the forward pass, in float64.

    A model takes one batch, and stays as it is. Each of its layers is checked by itself, in the
    mode ``training``, on the values that reach it. A function of `ops` takes its arguments, and
    each float array among them is checked. ``backend`` is by default the model's own.
    """
    subject = model_or_function
    rng = np.random.default_rng(integer(_OP, "seed", seed, 0, 2**64 - 1))
    if isinstance(subject, Model):
        traced = _trace_model(subject, inputs, flag(_OP, "training", training), backend)
        report = _empty_report("the model", seed, traced)
        for nodes in traced.layers:
            groups = [(_label(traced, t), [t]) for t in _sources(traced, nodes)]
            _check(report, nodes[0].origin.layer, traced, nodes, groups, rng)
        # What goes wrong between layers, as when one overwrites what it has saved, shows only here.
        if not report.failures:
            groups = [("all tensors", _sources(traced, traced.nodes))]
            _check(report, _WHOLE, traced, traced.nodes, groups, rng)
        return report
    if isinstance(subject, (Layer, Module)) or not callable(subject):
        raise TypeError(
            f"{_OP}: expected an nn.Model or a function, not {describe(subject)}; a layer goes in "
            "a model, as nn.Model([layer], input_shape)"
        )
    name = getattr(subject, "__name__", "the function")
    traced, labels = _trace_function(subject, inputs, backend)
    report = _empty_report(name, seed, traced)
    groups = [(labels[t], [t]) for t in _sources(traced, traced.nodes)]
    _check(report, name, traced, traced.nodes, groups, rng)
    return report


def _empty_report(name: str, seed: int, traced: EvaluatedGraph) -> Report:
    return Report(name, seed, [f"gradients on {traced.backend.name}, in float64"], {})


def _trace_model(
    model: Model, inputs: Sequence[Any], training: bool, backend: Any
) -> EvaluatedGraph:
    if len(inputs) != 1:
        raise TypeError(
            f"{_OP}: a model takes one batch, as an array or a dict, but {len(inputs)} were given"
        )
    twin = model._copy(dtype="float64", backend=model.backend if backend is None else backend)
    arrays, shapes = twin._one_batch(_OP, inputs[0])
    with twin._network.tracing(shapes, training=training, backward=True) as done:
        graph = current().graph
    given = {t: array.astype(t.dtype) for t, array in zip(done.inputs, arrays, strict=True)}
    return EvaluatedGraph(graph, given, flatten(done.output)[0], twin.backend, twin._store)


def _trace_function(
    f: Any, inputs: Sequence[Any], backend: Any
) -> tuple[EvaluatedGraph, dict[Tensor, str]]:
    backend = get_backend(getattr(f, "_backend", "native") if backend is None else backend)
    given: dict[Tensor, Array] = {}
    labels: dict[Tensor, str] = {}

    def argument(value: Any) -> Any:
        if not (is_array(value) or isinstance(value, (float, np.floating))):
            return value
        array = as_array(_OP, value)
        array = array.astype(FLOAT64) if array.dtype.kind == "f" else array
        t = current().input(("x", len(given)), array)
        given[t] = array
        return t

    with tracing(FLOAT64, backend) as trace:
        arguments = [mapped(argument, value) for value in inputs]
        for i, value in enumerate(arguments):
            leaves = [t for t in flatten(value)[0] if isinstance(t, Tensor)]
            for j, t in enumerate(leaves):
                labels[t] = f"argument {i}" if value is t else f"array {j} of argument {i}"
        results = [t for t in flatten(f(*arguments))[0] if isinstance(t, Tensor)]
    return EvaluatedGraph(trace.graph, given, results, backend, None), labels


def _sources(traced: EvaluatedGraph, nodes: list[Node]) -> list[Tensor]:
    """List the tensors to which some nodes give a gradient."""
    varying = (t for t in traced.inputs_of(nodes) if t in traced.varying)
    return [t for t in varying if t.dtype.kind == "f" and t.size]


def _label(traced: EvaluatedGraph, t: Tensor) -> str:
    if t in traced.params:
        return repr(traced.params[t])
    maker = traced.producers[t].origin.layer
    return f"its input from {maker}" if maker else "its input"


def _check(
    report: Report,
    name: str,
    traced: EvaluatedGraph,
    nodes: list[Node],
    groups: list[tuple[str, list[Tensor]]],
    rng: np.random.Generator,
) -> None:
    """Judge the gradient that some nodes give to each group of tensors, and add it to a report."""
    outputs = traced.outputs_of(nodes)
    if not groups or not outputs:
        return
    segment = Segment(traced, nodes, outputs)
    outcome = report.outcomes.setdefault(name, Outcome(name))
    sources = tuple(t for _, group in groups for t in group)
    missing = _missing(segment, sources, outputs)
    if missing:  # A first layer needs no gradient for its input, as in training.
        sources = tuple(t for t in sources if t in traced.params)
        if _missing(segment, sources, outputs):
            sources = ()
    differentiable = set(sources)
    for what, group in groups:
        checked = [t for t in group if t in differentiable]
        if checked:
            verdict = _judge(segment, traced, checked, sources, rng)
        else:
            verdict = Verdict(skipped=missing)
        if verdict.skipped:
            outcome.skipped[verdict.skipped] += 1
            continue
        outcome.oracles += Counter(["finite differences"])
        if verdict.problem:
            outcome.failed += 1
            shapes = f", of shape {group[0].shape}" if len(group) == 1 else ""
            found = name, verdict.problem, verdict.detail, None, f"the gradient of {what}{shapes}"
            outcome.failures.append(Failure(*found, (), 1, verdict.pattern, (), ""))
        else:
            outcome.passed += 1
            outcome.share = max(outcome.share, verdict.share)


def _missing(segment: Segment, sources: tuple[Tensor, ...], outputs: list[Tensor]) -> str | None:
    """Say why there are no gradients for ``sources``, if there are none."""
    try:
        if sources:
            segment.backward({}, [np.ones(y.shape) for y in outputs], sources)
    except NotImplementedError as error:
        return str(error) or "the gradient is not implemented"
    return None


def _judge(
    segment: Segment,
    traced: EvaluatedGraph,
    group: list[Tensor],
    sources: tuple[Tensor, ...],
    rng: np.random.Generator,
) -> Verdict:
    def forward(point: Arrays) -> Arrays:
        return segment.forward(dict(zip(group, point, strict=True)))

    def backward(point: Arrays, dy: Arrays) -> Arrays:
        found = segment.backward(dict(zip(group, point, strict=True)), dy, sources)
        return [found[t] for t in group]

    return judge_gradient(forward, backward, [traced.values[t] for t in group], rng)
