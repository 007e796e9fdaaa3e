"""Writing the probes' steps side by side, so that what differs between them is seen to vary."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nativenn import nn
from nativenn._graph.tensor import Tensor
from nativenn._graph.trees import Structure
from nativenn.onnx._description import Description, Node, Port, rewritten
from nativenn.onnx._export.builder import Builder
from nativenn.onnx._export.probes import Probes, Step, cannot_stay_free, input_names
from nativenn.onnx._export.rules import RULES
from nativenn.onnx._export.varying import Symbol, Unexplained, Varying, shape_across, varying
from nativenn.onnx._ordering import ordered


def described(model: nn.Model, probes: Probes) -> Description:
    """Return the graph that gives each probe's results, and those at other lengths."""
    first, *others = probes.each
    for probe in others:
        if [s.name for s in probe.steps] != [s.name for s in first.steps]:
            raise cannot_stay_free(probe.changed, "the model runs other operations when it changes")
    merger = _Merger(model, probes)
    for steps in zip(*(probe.steps for probe in probes.each), strict=True):
        try:
            merger.write(steps)
        except Unexplained as error:
            axes = probes.each[error.probe].changed
            raise cannot_stay_free(axes, f"{steps[0].name}, in {steps[0].layer}, {error}") from None
    return merger.finished()


class _Merger:
    def __init__(self, model: nn.Model, probes: Probes) -> None:
        self._model, self._probes = model, probes.each
        self._symbols: dict[Tensor, Symbol] = {}
        b = self._b = Builder(model.dtype)
        self._inputs: list[Port] = []
        self._weights: dict[str, Port] = {}
        self._lengths: dict[Any, str] = {}
        b.names.update(model._store.tensors)
        both = model._store.tensors.keys() & set(input_names(model))
        if both:
            raise ValueError(f"export: an input and a parameter are both named {min(both)!r}")
        each = zip(*(probe.inputs for probe in probes.each), strict=True)
        for name, tensors in zip(input_names(model), each, strict=True):
            symbol = self._define(b.names.fresh(name), tensors)
            shape = tuple(probes.names.get((name, i), n) for i, n in enumerate(symbol.shape))
            self._lengths |= dict(zip(symbol.shape, shape, strict=True))
            self._inputs.append(Port(name, symbol.dtype.name, shape))

    def _define(self, name: str, tensors: Sequence[Tensor]) -> Symbol:
        symbol = Symbol(name, tensors[0].dtype, shape_across([t.shape for t in tensors]))
        self._symbols |= dict.fromkeys(tensors, symbol)
        self._b.lengths.note(symbol)
        return symbol

    def write(self, steps: Sequence[Step]) -> None:
        b, step = self._b, steps[0]
        results = list(zip(*(s.results for s in steps), strict=False))
        if step.name == "input":
            group, name = step.kwargs["port"]
            if group == "tensor":
                symbol = self._define(name, results[0])
                self._weights[name] = Port(name, symbol.dtype.name, symbol.shape)
            return
        args, kwargs = self._merged([(s.args, s.kwargs) for s in steps])
        shape = shape_across([t.shape for t in results[0]])
        b.begin(step.layer, Symbol("", results[0][0].dtype, shape))
        names = RULES[step.name](b, *args, **kwargs)
        if not isinstance(names, list):
            names = [names]
        for name, tensors in zip(names, results, strict=True):
            self._define(getattr(name, "name", name), tensors)

    def _merged(self, each: Sequence[Any]) -> Any:
        """Return one argument for all probes, with symbols for tensors."""
        first = each[0]
        if isinstance(first, Tensor):
            pairs = zip(self._probes, each, strict=True)
            each = [self._symbols.get(probe.aliases.get(t, t)) for probe, t in pairs]
            differ = [symbol is not each[0] for symbol in each]
            if any(differ):
                raise Unexplained(differ.index(True), "reads another tensor when it changes")
            self._b.lengths.note(each[0])
            return each[0]
        if isinstance(first, slice):
            return slice(*self._merged([(s.start, s.stop, s.step) for s in each]))
        if isinstance(first, dict):
            return dict(zip(first, self._merged([list(d.values()) for d in each]), strict=True))
        if isinstance(first, (tuple, list)):
            differ = [len(entries) != len(first) for entries in each]
            if not any(differ):
                return tuple(map(self._merged, zip(*each, strict=True)))
            if not all(np.isscalar(entry) for entries in each for entry in entries):
                raise Unexplained(differ.index(True), "has more or fewer operands when it changes")
            each = [np.array(entries) for entries in each]
        return varying(each)

    def finished(self) -> Description:
        """Name the outputs, and drop the nodes that no rule used after all."""
        b, probes, ports = self._b, self._probes, []
        renamed: dict[str, str] = {}
        made = {name for node in b.nodes for name in node.outputs}
        each = zip(*(probe.outputs for probe in probes), strict=True)
        for wanted, tensors in zip(_output_names(probes[0].structure), each, strict=True):
            symbol = self._merged(tensors)
            name = b.names.fresh(f"{wanted}_output" if wanted in b.names else wanted)
            if symbol.name in made and symbol.name not in renamed:
                renamed[symbol.name] = name
            else:
                b.nodes.append(Node("Identity", (symbol.name,), (name,), {}))
            lengths = enumerate(symbol.shape)
            shape = [
                self._lengths.get(n, f"{name}_{i}") if type(n) is Varying else n for i, n in lengths
            ]
            ports.append(Port(name, symbol.dtype.name, tuple(shape)))
        params = self._model._store.params
        description = Description(
            tuple(self._inputs),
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
