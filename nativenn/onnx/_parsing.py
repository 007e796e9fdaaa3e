"""Parsing a model, but for the values of its large tensors, which protobuf would copy twice."""

from typing import Any

from google.protobuf.message import DecodeError

from nativenn.onnx._protobuf import proto

_LARGE = 2**14  # bytes of a tensor
_MOST_FIELDS = 64, 2**16, 32  # that are looked at in a model, a graph and a tensor
_NUMBER, _SIZED, _FIXED = 0, 2, {1: 8, 5: 4}  # the kinds of field, with the bytes of the fixed


def parsed(data: memoryview) -> tuple[Any, dict[str, memoryview]]:
    """Return the model, and by name the raw data that its initializers lack, as parts of ``data``.

    A message may be parsed in pieces, so those around such data need no new lengths.
    """
    model, raw = proto.ModelProto(), {}
    in_model, in_graph, in_tensor = _MOST_FIELDS
    try:
        for graph in _merge(model, data, model.GRAPH_FIELD_NUMBER, in_model):
            for part in _merge(model.graph, graph, model.graph.INITIALIZER_FIELD_NUMBER, in_graph):
                tensor, most = model.graph.initializer.add(), in_tensor * (len(part) >= _LARGE)
                for values in _merge(tensor, part, tensor.RAW_DATA_FIELD_NUMBER, most):
                    raw[tensor.name] = values
    except (DecodeError, IndexError):
        raise ValueError(
            "it is truncated, damaged, nested too deeply, or not an ONNX file"
        ) from None
    return model, raw


def _merge(message: Any, data: memoryview, number: int, most: int) -> list[memoryview]:
    """Parse ``data`` into a message, except for the field ``number``, whose contents are listed."""
    left_out, done, end = [], 0, 0
    for _ in range(most):
        if (start := end) == len(data):
            break
        tag, end = _varint(data, start)
        if (kind := tag & 7) in _FIXED:
            end += _FIXED[kind]
        elif kind in (_NUMBER, _SIZED):
            size, contents = _varint(data, end)
            end = contents + size * (kind == _SIZED)
        if end > len(data) or kind not in (_NUMBER, _SIZED, *_FIXED):
            break
        if tag == number << 3 | _SIZED:
            message.MergeFromString(data[done:start].tobytes())
            left_out.append(data[contents:end])
            done = end
    message.MergeFromString(data[done:].tobytes())
    return left_out


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """Return the number that starts there, and where it ends."""
    value = 0
    for i in range(10):
        value |= (data[at + i] & 127) << 7 * i
        if data[at + i] < 128:
            return value, at + i + 1
    raise DecodeError
