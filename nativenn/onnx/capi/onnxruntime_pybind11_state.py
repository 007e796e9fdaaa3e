"""ONNX Runtime's exceptions, for the clients that catch them.

Under that package's name this file is imported a second time, so it defines nothing of its own.
"""

from nativenn.onnx import _errors

Fail = RuntimeException = EPFail = _errors.Fail
InvalidArgument = _errors.InvalidArgument
InvalidGraph = _errors.InvalidGraph
InvalidProtobuf = _errors.InvalidProtobuf
NoSuchFile = FileNotFoundError
NotImplemented = _errors.UnsupportedModel
