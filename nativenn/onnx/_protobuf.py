"""The message classes of the `onnx` package, without the rest of it.

The whole package can take over a second to import, which is longer than most models take to load.
"""

from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from typing import Any


def _messages() -> Any:
    package = find_spec("onnx")
    spec = package and PathFinder.find_spec("onnx_ml_pb2", package.submodule_search_locations)
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError("No module named 'onnx'", name="onnx")
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


proto = _messages()
