"""Running, training and writing ONNX models. An ``.onnx`` file needs the extra ``onnx``."""

from nativenn.onnx._export.export import export
from nativenn.onnx._loading import load, load_module
from nativenn.onnx._session import InferenceSession

__all__ = ["InferenceSession", "export", "load", "load_module"]
