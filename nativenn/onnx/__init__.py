"""Running, training and writing ONNX models. An ``.onnx`` file needs the extra ``onnx``.

This module can take the place of the module ``onnxruntime``.
"""

from typing import TYPE_CHECKING

from nativenn._lazy import lazy_names
from nativenn.onnx import capi as capi
from nativenn.onnx._loading import load, load_module
from nativenn.onnx._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from nativenn.onnx._runtime import (
    RUNTIME_VERSION,
    disable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_device,
    get_version_string,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
)
from nativenn.onnx._session import InferenceSession, ModelMetadata, NodeArg
from nativenn.onnx._values import IOBinding, OrtValue

if TYPE_CHECKING:
    from nativenn.onnx._export.export import export
else:
    __getattr__, __dir__ = lazy_names(__name__, {"export": "_export.export"})

__version__ = RUNTIME_VERSION

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "export",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_version_string",
    "load",
    "load_module",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]
