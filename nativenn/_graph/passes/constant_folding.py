"""Computing what depends on constants alone, while the plan is made."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from nativenn._graph.lower import Backend, run_now, upload
from nativenn._graph.node import CONSTANT, INPUT, READ, Graph, Node
from nativenn._graph.passes.target import Target
from nativenn._graph.tensor import PYTHON, Tensor
from nativenn._lengths import fixed


def fold_constants(graph: Graph, target: Target) -> Graph:
    """Replace such nodes by constants, unless those would take more memory, as a broadcast does."""
    known: dict[Tensor, NDArray[Any]] = {}
    folded = Graph()
    for node in graph:
        if node.op is CONSTANT:
            known[node.outputs[0]] = node.options["array"]
        elif not known.keys().isdisjoint(node.inputs) and _can_fold(node, known):
            try:
                arrays = _evaluate(node, known, target.backend)
            except ValueError:
                if not target.may_not_run:
                    raise
                folded.append(node)
                continue
            for t, array in zip(node.outputs, arrays, strict=True):
                known[t] = array
                options = {"array": array}
                folded.append(replace(node, op=CONSTANT, inputs=(), outputs=(t,), options=options))
            continue
        folded.append(node)
    return folded


def known_value(
    value: Tensor,
    producers: Mapping[Tensor, Node],
    known: dict[Tensor, NDArray[Any]],
    backend: Backend,
) -> NDArray[Any] | None:
    """Compute a value now, or return ``None`` if it depends on an input that is not ``known``.

    ``known`` also keeps what is computed on the way, for the next call. Any length that the value
    follows from is fixed.
    """
    waiting = [value]
    while waiting:
        t = waiting.pop()
        if t in known:
            continue
        node = producers[t]
        unknown = [operand for operand in node.reads() if operand not in known]
        if node.op in (INPUT, READ):
            return None
        if node.op is CONSTANT:
            known[t] = node.options["array"]
        elif unknown:
            waiting += [t, *unknown]
        else:
            known.update(zip(node.outputs, _evaluate(node, known, backend), strict=True))
    return known[value]


def _can_fold(node: Node, known: dict[Tensor, NDArray[Any]]) -> bool:
    inputs = node.reads()
    return (
        all(map(known.__contains__, inputs))
        and not node.op.effect
        and not node.depends_on_lengths()
        and all(t.dtype != PYTHON for t in node.outputs)
        and sum(t.size for t in node.outputs) <= sum(t.size for t in inputs)
    )


def _evaluate(
    node: Node, known: dict[Tensor, NDArray[Any]], backend: Backend
) -> list[NDArray[Any]]:
    """Return the results of a node whose inputs are ``known``."""
    if node.op.view:
        return [known[node.inputs[0]].reshape(fixed(node.outputs[0].shape))]
    tensors = {t: upload(backend, known[t]) for t in node.reads()}
    run_now(backend, node, tensors)
    return [backend.to_numpy(tensors[t]).astype(t.dtype) for t in node.outputs]
