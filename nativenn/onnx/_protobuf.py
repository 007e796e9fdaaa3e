"""The message classes of the `onnx` package, without the rest of it.

All of it can take over a second to import, which is longer than most models take to load.
"""

from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from typing import Any


def _messages() -> Any:
    package: Any = find_spec("onnx")
    spec: Any = package and PathFinder.find_spec("onnx_ml_pb2", package.submodule_search_locations)
    if spec is None:
        raise ModuleNotFoundError("No module named 'onnx'", name="onnx")
    spec.loader.exec_module(module := module_from_spec(spec))
    return module


proto = _messages()
