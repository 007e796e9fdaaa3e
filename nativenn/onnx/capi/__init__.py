"""The place from which ONNX Runtime's clients import its exceptions."""

from nativenn.onnx.capi import onnxruntime_pybind11_state as onnxruntime_pybind11_state
