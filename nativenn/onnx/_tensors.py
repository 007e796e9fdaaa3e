"""Reading the tensors of an ONNX file, and the types that it declares for its values."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import shape_of
from nativenn.onnx._description import HALVES, NARROW_INTEGERS, TYPES, ValueInfo
from nativenn.onnx._errors import UnsupportedModel
from nativenn.onnx._external import external_data
from nativenn.onnx._protobuf import proto
from nativenn.ops._levels import unpacked

TensorProto = proto.TensorProto

# Where a tensor without raw data has its numbers. Other types are in `int32_data`.
_FIELDS = {
    "float32": "float_data",
    "float64": "double_data",
    "int64": "int64_data",
    "uint32": "uint64_data",
    "uint64": "uint64_data",
}
_STORED_AS = {"bfloat16": "uint16"} | dict.fromkeys(NARROW_INTEGERS, "uint8")


def type_name(code: int) -> str:
    """Name one of ONNX's types."""
    if code in TYPES:
        return TYPES[code]
    if code in TensorProto.DataType.values():
        return str(TensorProto.DataType.Name(code).lower())
    return f"code {code}"


def port_of(value: Any) -> ValueInfo:
    """Return the name, the type and the shape in a ``ValueInfoProto``."""
    kind, tensor = value.type.WhichOneof("value"), value.type.tensor_type
    if kind != "tensor_type":
        return ValueInfo(value.name, kind and kind.removesuffix("_type"))
    dtype = type_name(tensor.elem_type) if tensor.elem_type else None
    shape = tuple(map(_length, tensor.shape.dim)) if tensor.HasField("shape") else None
    return ValueInfo(value.name, dtype, shape)


def _length(dim: Any) -> int | str | None:
    # Some exporters write -1 for a free length.
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return int(dim.dim_value)
    return str(dim.dim_param) or None


def array_of(
    name: str, tensor: Any, model_path: str | None, raw: memoryview | None = None
) -> NDArray[Any]:
    """Return a tensor's values, widened as `widened` says. Its size is checked first.

    ``raw`` is its raw data, if parsing left that out of it.
    """
    kind = TYPES.get(tensor.data_type)
    if kind is None:
        raise UnsupportedModel(f"the tensor {name!r} has type {type_name(tensor.data_type)}")
    shape = shape_of(f"the tensor {name!r}", "its shape", list(tensor.dims))
    stored = np.dtype(_STORED_AS.get(kind, kind)).newbyteorder("<")
    bits = NARROW_INTEGERS.get(kind, 8 * stored.itemsize)
    size = -(-math.prod(shape) * bits // 8)
    data: bytes | memoryview
    if tensor.data_location == TensorProto.EXTERNAL:
        data = external_data(name, tensor, model_path, size)
    elif raw is not None:
        data = raw
    elif tensor.HasField("raw_data"):
        data = tensor.raw_data
    else:
        numbers = getattr(tensor, _FIELDS.get(kind, "int32_data"))
        listed = np.fromiter(numbers, kind if kind in _FIELDS else "int32")
        data = listed.astype("<u2" if kind in HALVES else stored).tobytes()
    if len(data) != size:
        raise ValueError(f"the tensor {name!r} has shape {shape}, but not that much data")
    if bits < 8:
        fields = unpacked(np.frombuffer(data, stored), bits, math.prod(shape)).view(np.int8)
        sign = 0 if kind.startswith("u") else 2 ** (bits - 1)
        return ((fields ^ sign) - sign).reshape(shape)
    array = np.frombuffer(data, stored).reshape(shape)
    if kind == "bfloat16":
        return np.asarray(array.astype(np.uint32) << np.uint32(16)).view(np.float32)
    return array.astype("float32" if kind in HALVES else kind, copy=False)
