"""The errors of loading and running a model. Most have the names that ONNX Runtime gives them."""

from nativenn.traits import Unsupported


class UnsupportedModel(Unsupported, ValueError):
    """A valid ONNX model needs something that nativenn lacks."""


class InvalidProtobuf(ValueError):
    """A file is truncated, damaged, or not ONNX."""


class InvalidGraph(ValueError):
    """A file can be parsed, but what it holds is not a valid model."""


class InvalidArgument(ValueError, TypeError):
    """An input or an output has a name, a type or a shape that the model does not declare."""


class Fail(ValueError, RuntimeError):
    """A run was cancelled, or a node cannot work on the inputs that it was given."""
