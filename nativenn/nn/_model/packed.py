"""A model's weights of fewer bits. Each is stored once, packed as the kernels read it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from nativenn._arguments import FLOAT32
from nativenn._graph.lower import Backend
from nativenn._graph.node import INPUT, Graph
from nativenn._graph.tensor import Tensor
from nativenn.nn._checkpoint.quantized import StoredWeight, scales_name
from nativenn.nn._model.blocks import side_by_side
from nativenn.ops._quantized import Encoding, widen
from nativenn.traits._formats import pack_weight, unpack_weight


class PackedWeights(Mapping[str, Encoding]):
    """The encoding of each such weight by its name, and the tensors that hold them."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._encodings: dict[str, Encoding] = {}
        self.tensors: dict[str, Any] = {}
        """A weight's bytes under its own name, and its scales under `scales_name`."""

    def __getitem__(self, name: str) -> Encoding:
        return self._encodings[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._encodings)

    def __len__(self) -> int:
        return len(self._encodings)

    def allocate(self, encodings: Mapping[str, Encoding]) -> None:
        """Create the tensors of these weights, in this order. The caller then writes each."""
        self._encodings.update(encodings)
        shapes = {name: encoding.packed_shapes() for name, encoding in encodings.items()}
        packed = {name: shape for name, (shape, _) in shapes.items()}
        scales = {scales_name(name): shape for name, (_, shape) in shapes.items() if shape}
        for group, dtype in ((packed, np.dtype(np.uint8)), (scales, FLOAT32)):
            tensors = side_by_side(self._backend, list(group.values()), dtype)
            self.tensors.update(zip(group, tensors, strict=True))

    def write(self, name: str, weight: StoredWeight) -> None:
        """Overwrite a weight with one of the same encoding."""
        arrays = pack_weight(weight.values, weight.scales, self[name].format)
        for key, array in zip((name, scales_name(name)), arrays, strict=True):
            if array is not None:
                self._backend.load(self.tensors[key], array)

    def read(self, name: str) -> StoredWeight:
        """Return a copy of a weight."""
        encoding, to_numpy = self[name], self._backend.to_numpy
        packed, scales = to_numpy(self.tensors[name]), self.tensors.get(scales_name(name))
        scales = None if scales is None else to_numpy(scales)
        arrays = unpack_weight(packed, scales, encoding.format, encoding.kernel_shape)
        return StoredWeight(encoding, *arrays)

    def parts(self, name: str) -> dict[str, Tensor]:
        """Return a new value of a trace for each of a weight's `tensors`."""
        packed, scales = self[name].packed_shapes()
        parts = {name: Tensor(packed, np.dtype(np.uint8))}
        if scales is not None:
            parts[scales_name(name)] = Tensor(scales, FLOAT32)
        return parts

    def widened_in(self, graph: Graph) -> Graph:
        """Return a traced graph in which each of these weights is a `widen` of its tensors.

        So layers, gradients and exports see float32 weights, and only the passes know of formats.
        """
        if not self:
            return graph
        changed = Graph()
        for node in graph:
            group, name = node.options["port"] if node.op is INPUT else ("", "")
            if group != "tensor" or name not in self:
                changed.append(node)
                continue
            parts = self.parts(name)
            for key, t in parts.items():
                options = {"port": (group, key), "external": True}
                changed.append(replace(node, outputs=(t,), options=options))
            inputs, options = tuple(parts.values()), {"encoding": self[name]}
            changed.append(replace(node, op=widen, inputs=inputs, options=options))
        return changed
