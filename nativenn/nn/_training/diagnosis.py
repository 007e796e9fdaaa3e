"""Finding where a failed step's NaN or infinity comes from.

A plan fuses operations and reuses their memory. So the batch is traced again, and its nodes run one
at a time as they were written. A healthy step does none of this.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nativenn._dispatch.kernel_call import Cell
from nativenn._frames import users_line
from nativenn._graph.bodies import needed_for
from nativenn._graph.lower import Backend, allocate, run_now
from nativenn._graph.node import CONSTANT, INPUT, OUTPUT, READ, Node
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import current
from nativenn._graph.trees import flatten
from nativenn.nn._model.network import Network
from nativenn.nn._model.runtime import Runtime
from nativenn.nn._training.batches import CheckedBatch
from nativenn.nn._training.losses import Loss
from nativenn.nn._training.objective import traced_objective

_FAILURES = ("loss", "grad", "tensor")
"""The groups of outputs that can fail a step, in the order in which they are blamed."""


def diagnose(network: Network, loss: Loss, batch: CheckedBatch) -> str:
    """Describe the first cause in a sentence, or return nothing if none is found.

    The model's state must be that from before the batch, and custom layers may change it again.
    """
    store, (x, y, weights, _) = network.store, batch
    inputs, shapes = network.inputs.arrange("step", x)
    shapes += tuple(array.shape for array in flatten(y)[0])
    with traced_objective("step", network, loss, batch, True, shapes) as objective:
        graph = store.packed.widened_in(current().graph)
    if graph.has(READ):  # This trace has only guessed at the lengths that come from values.
        return ""
    _, targets, _, _ = objective.prepare(lambda length: length, y, weights)
    fed = {"x": inputs, "target": targets}

    def find(node: Node) -> Any:
        group, name = node.options["port"]
        if group in fed:
            tensor = allocate(store.backend, node.outputs[0])
            store.backend._load(tensor, fed[group][name])
            return tensor
        if group == "runtime":
            return Cell(Runtime(store))
        return store.peek(name) if group == "tensor" else name()

    outputs = [node for node in graph if node.op is OUTPUT]
    results = [n.inputs[0] for group in _FAILURES for n in outputs if n.options["port"][0] == group]
    nodes = needed_for(results, graph)
    tensors = {node.outputs[0]: find(node) for node in nodes if node.op is INPUT}
    causes = _causes(store.backend, nodes, tensors)
    for t in results:
        if t in causes:
            return _describe(*causes[t], network.inputs.names)
    return ""


_Cause = tuple[Node, bool]
"""The node that made the first value which is not finite, and whether that had a NaN."""


def _causes(
    backend: Backend, nodes: Sequence[Node], tensors: dict[Tensor, Any]
) -> Mapping[Tensor, _Cause]:
    """Run the nodes, and return the cause for each value that is not finite.

    An infinite constant, such as a mask, is meant. It is blamed only if no NaN follows from it.
    """
    order = {node: i for i, node in enumerate(nodes)}
    last_reader = {t: node for node in nodes for t in node.reads()}
    causes: dict[Tensor, _Cause] = {}
    for node in nodes:
        if node.op is not INPUT:
            with np.errstate(all="ignore"):
                run_now(backend, node, tensors)
        earlier = [causes[t] for t in node.reads() if t in causes]
        faults = [(maker, nan) for maker, nan in earlier if nan or maker.op is not CONSTANT]
        for t in node.outputs:
            values = _floats_in(backend, t, tensors[t])
            if np.isfinite(values).all():
                continue
            has_nan = bool(np.isnan(values).any())
            if faults:
                causes[t] = min(faults, key=lambda cause: order[cause[0]])
            else:
                causes[t] = earlier[0] if earlier and not has_nan else (node, has_nan)
        for t in set(node.reads()):
            if last_reader[t] is node:
                del tensors[t]
    return causes


def _floats_in(backend: Backend, t: Tensor, tensor: Any) -> Any:
    if isinstance(tensor, Cell):
        return tensor.value if isinstance(tensor.value, float) else 0.0
    return backend.to_numpy(tensor) if t.dtype.kind == "f" else 0.0


def _describe(node: Node, has_nan: bool, input_names: Sequence[str]) -> str:
    what = "NaN" if has_nan else "infinity"
    if node.op is INPUT:
        group, name = node.options["port"]
        if group == "x":
            holder = f"x[{input_names[name]!r}]" if input_names else "x"
        elif group == "target":
            holder = "y"
        elif group == "tensor":
            holder = f"the model's {name!r}"
        else:
            holder = f"the called model's {name.name!r}"
        return f"The first {what} is in {holder}"
    layer, line, gradient_of = node.origin
    maker = f"the gradient of {gradient_of}" if gradient_of else node.op.name
    # A built-in layer has no line of the user's but the one that started the step.
    place = layer if line == users_line() else f"{layer} ({line})"
    return f"The first {what} comes from {maker}, in {place}"
