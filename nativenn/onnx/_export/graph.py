"""Writing the steps of one trace as a graph."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nativenn._graph.bodies import Body
from nativenn._graph.tensor import Tensor
from nativenn._graph.trees import Structure, flatten
from nativenn._lengths import Length
from nativenn.onnx._description import Branch, Description, OnnxNode, ValueInfo, rewritten
from nativenn.onnx._export.axes import FreeAxes, input_names
from nativenn.onnx._export.builder import Builder, Symbol
from nativenn.onnx._export.lengths import ExportScope
from nativenn.onnx._export.recorder import RecordedCall
from nativenn.onnx._export.rules import RULES
from nativenn.onnx._ordering import ordered


class GraphWriter:
    """Lets each step's rule write its nodes. A tensor's `Symbol` is known from then on."""

    def __init__(
        self, axes: FreeAxes, inputs: Sequence[Tensor], aliases: dict[Tensor, Tensor]
    ) -> None:
        self._axes, self._aliases, model = axes, aliases, axes.model
        self._symbols: dict[Tensor, Symbol] = {}
        self._weights: dict[str, ValueInfo] = {}
        b = self._b = Builder(model.dtype)
        b.names.update(model._store.names)
        both = set(model._store.names) & set(input_names(model))
        if both:
            raise ValueError(f"export: an input and a parameter are both named {min(both)!r}")
        pairs = zip(input_names(model), inputs, strict=True)
        self._inputs = tuple(self._port(self._define(b.names.fresh(n), t)) for n, t in pairs)

    def _define(self, name: str, t: Tensor) -> Symbol:
        symbol = self._symbols[t] = Symbol(name, t.dtype, t.shape)
        self._b.record_lengths(symbol)
        return symbol

    def _port(self, symbol: Symbol) -> ValueInfo:
        shape: list[Any] = list(symbol.shape)
        for i, n in enumerate(symbol.shape):
            if isinstance(n, Length):
                op, number, *_ = n.formula
                shape[i] = self._axes.names[number] if op == "axis" else f"{symbol.name}_{i}"
        return ValueInfo(symbol.name, symbol.dtype.name, tuple(shape))

    def _argument(self, value: Any) -> Any:
        """Return an argument with symbols for tensors, and tuples for lists."""
        if isinstance(value, Tensor):
            return self._symbols[self._aliases.get(value, value)]
        if isinstance(value, dict):
            return {key: self._argument(entry) for key, entry in value.items()}
        return tuple(map(self._argument, value)) if isinstance(value, (tuple, list)) else value

    def write(self, step: RecordedCall, lengths: ExportScope) -> None:
        """Add the nodes of a step. A rule that fixes a length needs it as an attribute."""
        b, first = self._b, step.results[0]
        if step.name == "input":
            group, name = step.kwargs["port"]
            if group == "tensor":
                self._weights[name] = self._port(self._define(name, first))
            return
        branches = [self._branch(body, steps, lengths) for body, steps in step.bodies]
        b.begin(step.layer, Symbol("", first.dtype, first.shape))
        with lengths.asked_by("rule"):
            args = *branches, *self._argument(step.args)
            names = RULES[step.name](b, *args, **self._argument(step.kwargs))
        if lengths.fixes:
            reason = f"{step.name}, in {step.layer}, has a setting that depends on it"
            raise self._axes.refusal(self._axes.within(lengths.fixes[0].left), reason)
        each = names if isinstance(names, list) else [names]
        for name, t in zip(each, step.results, strict=True):
            self._define(getattr(name, "name", name), t)

    def _branch(self, body: Body, steps: Sequence[RecordedCall], lengths: ExportScope) -> Branch:
        b = self._b
        with b.inner_graph() as nodes:
            given = [self._define(b.names.fresh("/step"), t) for t in (*body.carry, *body.xs)]
            for step in steps:
                self.write(step, lengths)
        outputs = [self._argument(t).name for t in body.results()]
        inputs = [ValueInfo(x.name, x.dtype.name, (None,) * x.ndim) for x in given]
        return Branch(tuple(nodes), tuple(outputs), tuple(inputs))

    def finished(self, output: Any) -> Description:
        """Name the outputs, and drop the nodes that no rule used after all."""
        b, ports = self._b, []
        renamed: dict[str, str] = {}
        made = {name for node in b.nodes for name in node.outputs}
        outputs, structure = flatten(output)
        for wanted, t in zip(_output_names(structure), outputs, strict=True):
            symbol = self._argument(t)
            name = b.names.fresh(f"{wanted}_output" if wanted in b.names else wanted)
            if symbol.name in made and symbol.name not in renamed:
                renamed[symbol.name] = name
            else:
                b.nodes.append(OnnxNode("Identity", (symbol.name,), (name,), {}))
            ports.append(self._port(replace(symbol, name=name)))
        params = self._axes.model._store.params
        description = Description(
            self._inputs,
            tuple(ports),
            rewritten(b.nodes, lambda node: [node.renamed(lambda name: renamed.get(name, name))]),
            b.constants,
            tuple(port for port in self._weights.values() if port.name in params),
            tuple(port for port in self._weights.values() if port.name not in params),
            b.opset,
        )
        names = [port.name for port in ports]
        needed = ordered(description.nodes, names, description.sources()).nodes
        return replace(description, nodes=needed)


def _output_names(structure: Structure, name: str = "") -> list[str]:
    if structure is None:
        return [name or "output"]
    _, keys, parts = structure
    if name:
        start = f"{name}_"
    elif keys is None:
        start = "output_"
    else:
        start = ""
    pairs = zip(keys or range(len(parts)), parts, strict=True)
    return [leaf for key, part in pairs for leaf in _output_names(part, f"{start}{key}")]
