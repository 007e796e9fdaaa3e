"""Weights of fewer bits as files and pickles hold them: values and scales in plain order."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import FLOAT32, Shape, choice, flag, shape_of
from nativenn.ops._quantized import Encoding
from nativenn.traits._formats import FORMATS, quantize_weight


class NarrowWeight(ABC):
    """A weight that is widened only when NumPy asks for its values."""

    @property
    @abstractmethod
    def shape(self) -> Shape:
        """The shape of the widened weight."""

    @abstractmethod
    def widened(self) -> NDArray[Any]:
        """Return the weight in float32."""

    def __array__(self, *args: object, **kwargs: object) -> NDArray[Any]:
        return self.widened()


@dataclass(frozen=True)
class HalfTensor(NarrowWeight):
    """A 16-bit tensor of a plain safetensors file. Its parts and transposes are views."""

    format: str
    bits: NDArray[np.uint16]

    @property
    def shape(self) -> Shape:
        return self.bits.shape

    def widened(self) -> NDArray[Any]:
        return FORMATS[self.format].widen(self.bits.reshape(-1)).reshape(self.shape)

    def __getitem__(self, index: Any) -> "HalfTensor":
        return HalfTensor(self.format, self.bits[index])

    def transpose(self, axes: Shape | None = None) -> "HalfTensor":
        """As an array's."""
        return HalfTensor(self.format, self.bits.transpose(axes))

    def reshape(self, shape: Shape) -> "HalfTensor":
        """As an array's."""
        return HalfTensor(self.format, self.bits.reshape(shape))


@dataclass(frozen=True)
class StoredWeight(NarrowWeight):
    """A weight's values and scales, in the kernels' order of axes."""

    encoding: Encoding
    values: NDArray[Any]
    scales: NDArray[Any] | None = None

    @classmethod
    def of(
        cls, op: str, name: str, w: NDArray[Any] | HalfTensor, encoding: Encoding
    ) -> "StoredWeight":
        """Round a float weight. One of 16 bits is widened a few rows at a time, if at all."""
        ordered = encoding.to_kernel_order(w)
        if isinstance(ordered, HalfTensor) and ordered.format == encoding.format:
            return cls(encoding, np.ascontiguousarray(ordered.bits))
        try:
            found = quantize_weight(ordered, encoding.format, by_filter=encoding.by_filter)
        except ValueError as error:
            cause = str(error).removeprefix("quantize: ")
            raise ValueError(f"{op}: in {name!r}, {cause}") from error
        return cls(encoding, *found)

    @property
    def shape(self) -> Shape:
        return self.encoding.shape

    def widened(self) -> NDArray[Any]:
        return self.encoding.widened(self.values, self.scales)


def scales_name(name: str) -> str:
    """Return the name of the tensor that holds a weight's scales."""
    return f"scales/{name}"


def stored_tensors(name: str, encoding: Encoding) -> dict[str, tuple[Shape, np.dtype[Any]]]:
    """Return the shapes and types of a weight's values and then of its scales, if it has any."""
    values, scales = encoding.stored_shapes()
    tensors = {name: (values, FORMATS[encoding.format].dtype)}
    if scales is not None:
        tensors[scales_name(name)] = scales, FLOAT32
    return tensors


def describe_encodings(encodings: Mapping[str, Encoding]) -> dict[str, Any]:
    """Return the key ``quantized`` of a checkpoint's model."""
    return {name: encoding._asdict() for name, encoding in encodings.items()}


def read_encodings(saved: Any) -> dict[str, Encoding]:
    """Undo `describe_encodings`, for a description that may be damaged."""
    encodings = {}
    for name, entry in dict(saved).items():
        op = f"the quantized weight {name[:60]!r}"
        choice(op, "format", entry["format"], tuple(FORMATS))
        shape = shape_of(op, "shape", entry["shape"])
        by_columns = flag(op, "by_columns", entry["by_columns"])
        by_filter = flag(op, "by_filter", entry["by_filter"])
        if by_filter and entry["format"] != "int8":
            raise ValueError(f"{op} is {entry['format']}, which has no scale for each filter")
        encodings[name] = Encoding(entry["format"], shape, by_columns, by_filter)
        if not encodings[name].has_kernel:
            raise ValueError(f"{op} has shape {shape}, which no kernel reads")
    return encodings
