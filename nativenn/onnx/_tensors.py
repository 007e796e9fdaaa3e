"""Reading the tensors that an ONNX file holds, or keeps in files beside it."""

import math
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import shape_of
from nativenn.onnx._description import HALVES, TYPES, UnsupportedModel
from nativenn.onnx._protobuf import proto

TensorProto = proto.TensorProto

# Where a tensor without raw data has its numbers. Other types are in `int32_data`.
_FIELDS = {"float32": "float_data", "float64": "double_data", "int64": "int64_data"}
_FIELDS |= dict.fromkeys(("uint32", "uint64"), "uint64_data")


def type_name(code: int) -> str:
    """Name one of ONNX's types."""
    known = code in TensorProto.DataType.values()
    return TYPES.get(code) or (TensorProto.DataType.Name(code).lower() if known else f"code {code}")


def array_of(name: str, tensor: Any, model_path: str | None, raw: Any = None) -> NDArray[Any]:
    """Return a tensor's values, with half precision widened. Its size is checked first.

    ``raw`` is its raw data, if that was left out of it.
    """
    if (kind := TYPES.get(tensor.data_type)) is None:
        raise UnsupportedModel(f"the tensor {name!r} has type {type_name(tensor.data_type)}")
    shape = shape_of(f"the tensor {name!r}", "its shape", list(tensor.dims))
    stored = np.dtype("uint16" if kind == "bfloat16" else kind).newbyteorder("<")
    size = math.prod(shape) * stored.itemsize
    if tensor.data_location == TensorProto.EXTERNAL:
        data = _beside(name, tensor, model_path, size)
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
    array = np.frombuffer(data, stored).reshape(shape)
    if kind == "bfloat16":
        return np.asarray(array.astype(np.uint32) << np.uint32(16)).view(np.float32)
    return array.astype("float32" if kind in HALVES else kind, copy=False)


def _beside(name: str, tensor: Any, model_path: str | None, size: int) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    where = f"the tensor {name!r} lies in the file {location!r}"
    if model_path is None:
        raise ValueError(f"{where}, so open the model by its path, and not from bytes")
    folder = os.path.dirname(os.path.abspath(model_path))
    path = os.path.realpath(os.path.join(folder, location))
    # A model hub's cache makes links of both files, to another folder that they share.
    own = os.path.realpath(folder), os.path.dirname(os.path.realpath(model_path))
    leaves = os.path.isabs(location) or os.path.normpath(location).split(os.sep)[0] == os.pardir
    if leaves or not any(os.path.commonpath([path, root]) == root for root in own):
        raise ValueError(f"{where}, which is outside the model's own folder")
    if not os.path.isfile(path):
        raise ValueError(f"{where}, which is missing from {folder!r}; copy it along with the model")
    offset, length = int(entries.get("offset", 0)), int(entries.get("length", size))
    if length != size or not 0 <= offset <= os.path.getsize(path) - size:
        raise ValueError(f"{where}, which is truncated, or belongs to another model")
    with open(path, "rb") as file:
        file.seek(offset)
        return file.read(size)
