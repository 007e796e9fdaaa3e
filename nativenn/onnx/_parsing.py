"""Parsing a model, but for the data of its large tensors.

Protobuf's parser copies that data into the message, and again out of it. Leaving it where it is
halves the time of a load, and saves a third of its memory.
"""

from typing import Any

from google.protobuf.message import DecodeError

from nativenn.onnx._errors import InvalidProtobuf
from nativenn.onnx._protobuf import proto

_LARGE_TENSOR = 2**14  # bytes
# Python looks at no more fields of a message than these, and protobuf's parser takes the rest.
_MODEL_FIELDS, _GRAPH_FIELDS, _TENSOR_FIELDS = 64, 2**16, 32

# Protobuf's wire types. Those of a fixed size are mapped to their bytes.
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def parsed(data: memoryview) -> tuple[Any, dict[str, memoryview]]:
    """Return the model, and by name the raw data that its initializers lack, as parts of ``data``.

    A message may be parsed in pieces, so those around such data need no new lengths.
    """
    model, raw = proto.ModelProto(), {}
    graph = model.graph
    try:
        for part in _merge(model, data, model.GRAPH_FIELD_NUMBER, _MODEL_FIELDS):
            for encoded in _merge(graph, part, graph.INITIALIZER_FIELD_NUMBER, _GRAPH_FIELDS):
                tensor = graph.initializer.add()
                fields = _TENSOR_FIELDS if len(encoded) >= _LARGE_TENSOR else 0
                for values in _merge(tensor, encoded, tensor.RAW_DATA_FIELD_NUMBER, fields):
                    raw[tensor.name] = values
    except (DecodeError, IndexError):
        raise InvalidProtobuf(
            "it is truncated, damaged, nested too deeply, or not an ONNX file"
        ) from None
    return model, raw


def _merge(message: Any, data: memoryview, number: int, most_fields: int) -> list[memoryview]:
    """Parse ``data`` into a message, except for the field ``number``. Return its contents."""
    left_out, merged, end = [], 0, 0
    for _ in range(most_fields):
        start = end
        if start == len(data):
            break
        tag, end = _varint(data, start)
        field, wire_type = tag >> 3, tag & 7
        if wire_type in _FIXED_SIZES:
            end += _FIXED_SIZES[wire_type]
        elif wire_type == _VARINT:
            _, end = _varint(data, end)
        elif wire_type == _LENGTH_DELIMITED:
            size, contents = _varint(data, end)
            end = contents + size
        else:
            break
        if end > len(data):
            break
        if field == number and wire_type == _LENGTH_DELIMITED:
            message.MergeFromString(data[merged:start].tobytes())
            left_out.append(data[contents:end])
            merged = end
    message.MergeFromString(data[merged:].tobytes())
    return left_out


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """Return the number that starts there, and where it ends."""
    value = 0
    for i in range(10):
        value |= (data[at + i] & 127) << 7 * i
        if data[at + i] < 128:
            return value, at + i + 1
    raise DecodeError
