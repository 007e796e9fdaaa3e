"""Giving each peer its best: its layouts, its threads, and a session built ahead of time."""

import io
import warnings

import onnxruntime
import torch

import nativenn

ONNX, OPENVINO = "ONNX Runtime", "OpenVINO"
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def pytorch(function, *arrays):
    """Return ``function`` on tensors that are already in each of PyTorch's layouts."""
    tensors = [torch.from_numpy(array).clone() for array in arrays]
    sides = {"PyTorch": lambda: function(*tensors)}
    if layout := _CHANNELS_LAST.get(arrays[0].ndim):
        last = [tensor.to(memory_format=layout) for tensor in tensors]
        sides["PyTorch, channels-last"] = lambda: function(*last)
    return sides


def onnx(function, x):
    """Return a PyTorch module or function of ``x`` as an ONNX Runtime session."""
    module = function if isinstance(function, torch.nn.Module) else _Function(function)
    graph = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module, (torch.from_numpy(x),), graph, input_names=["x"], dynamo=False)
    session = runtime(graph.getvalue())
    return {ONNX: lambda: session.run(None, {"x": x})[0]}


def runtime(path_or_bytes):
    """Return an ONNX Runtime session. By default it has all its optimisations."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = nativenn.get_num_threads()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(path_or_bytes, options)


def openvino(path, feed):
    """Return a function that runs a file in OpenVINO, which is compiled for just these shapes."""
    from openvino import Core

    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": nativenn.get_num_threads(),
        "ENABLE_CPU_PINNING": False,  # which would tie the other sides' caller to one core too
    }
    model = (core := Core()).read_model(path)
    model.reshape({name: list(array.shape) for name, array in feed.items()})
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(feed, share_inputs=True).to_tuple()


class _Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)
