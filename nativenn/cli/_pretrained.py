"""Published weights, or an ONNX file, under a new classifier."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from nativenn import models, nn, onnx
from nativenn._arguments import Shape
from nativenn.cli._head import head_of
from nativenn.cli._model_file import is_onnx
from nativenn.cli._pixels import ImageInput, image_input
from nativenn.nn._checkpoint.file import read_weights
from nativenn.nn._names import listed
from nativenn.onnx._description import Description

_CLASSIFIERS = ("Gemm", "MatMul", "Conv")
_AFTER_A_CLASSIFIER = (
    *("Add", "Softmax", "LogSoftmax", "Sigmoid", "GlobalAveragePool"),
    *("Identity", "Cast", "Reshape", "Flatten", "Squeeze"),
)


class OnnxBody:
    """An ONNX file without its last layer, if that is a classifier."""

    name = "the ONNX model"

    def __init__(self, path: str) -> None:
        whole: Any = onnx.load_module(path)
        inputs = whole._own_inputs()
        self.takes: ImageInput = image_input(path, inputs.named(inputs.shapes))
        self.size = self.takes.size
        self.module = onnx.load_module(path, outputs=[_features(whole._graph.description)])

    def build(self, classes: int, shape: Shape, **options: Any) -> nn.Model:
        """Return the body and a new head, for images as large as ``shape``."""
        channels, _, last = self.takes
        size = self.size or shape[1:]
        layers: dict[str, Any] = {}
        if size != shape[1:]:
            layers["resize"] = nn.Interpolate(size, mode="linear")
        if last:
            layers["channels_last"] = nn.Transpose((0, 2, 3, 1))
        layers["body"] = self.module
        features = nn.Sequential(layers).output_shape((channels, *shape[1:]))
        if max(features) == math.prod(features):
            layers["pool"] = nn.Flatten()
        elif len(features) == 2:  # Tokens have their features last, and pooling wants them first.
            layers["pool"] = [nn.Transpose((0, 2, 1)), nn.GlobalAvgPool()]
        else:
            layers["pool"] = [nn.GlobalAvgPool()]
        return nn.Model(layers | {"head": nn.Linear(classes)}, (channels, *shape[1:]), **options)


def _features(graph: Description) -> str:
    """Name the input of a graph's classifier, or else its first output."""
    makers = {name: node for node in graph.nodes for name in node.outputs}
    weights, value = {port.name for port in graph.weights}, graph.outputs[0].name
    while (node := makers.get(value)) is not None:
        data = [name for name in node.inputs if name not in weights]
        if node.op in _CLASSIFIERS and len(data) < len(node.inputs) and data[0] in makers:
            return data[0]
        if node.op not in _AFTER_A_CLASSIFIER or (node.op == "Add" and len(data) != 1):
            break
        value = data[0]
    return graph.outputs[0].name


class Weights:
    """A safetensors file with the tensors of one of the ready-made networks ``names``."""

    size = None
    module = None

    def __init__(self, path: str, names: Sequence[str]) -> None:
        self._path, self._names, self.name = path, names, ""
        self._tensors = {k.removeprefix("module."): v for k, v in read_weights(path).items()}

    def build(self, classes: int, shape: Shape, **options: Any) -> nn.Model:
        """Return the network that they fit, with a new last layer."""
        problem = f"its tensors are named {listed(self._tensors, 3)}"
        for name in self._names:
            for channels in dict.fromkeys((shape[0], 3, 1)):
                try:
                    model: nn.Model = getattr(models, name)(
                        classes, input_shape=(channels, *shape[1:]), **options
                    )
                except ValueError:  # The images are too small for this network.
                    break
                body = self._body_for(model)
                if body is None:
                    break
                try:
                    model.load_state_dict(body, strict=False)
                except ValueError as error:
                    problem = f"for {name}, {str(error).partition(': ')[2]}"
                else:
                    self.name = name
                    _freeze_batch_norms(model, body)
                    return model
        raise ValueError(
            f"{self._path} does not hold the weights of {' or '.join(self._names)} for images of "
            f"{shape[1:]}: {problem}; other networks can come as an .onnx file"
        )

    def _body_for(self, model: nn.Model) -> dict[str, Any] | None:
        """Return the tensors below the head, or ``None`` if their names are not the model's."""
        head = head_of(model)

        def in_body(names: Iterable[str]) -> set[str]:
            counter = ".num_batches_tracked"
            return {n for n in names if not n.startswith(head) and not n.endswith(counter)}

        # A subset is not enough: ResNet-34 has all the names of ResNet-18, and more.
        needed = in_body(model.state_dict())
        if needed != in_body(self._tensors):
            return None
        return {name: self._tensors[name] for name in needed}


def _freeze_batch_norms(model: nn.Model, names: Iterable[str]) -> None:
    """Keep the running statistics, which a few small batches would only make worse."""
    suffix = ".running_mean"
    norms = [name.removesuffix(suffix) for name in names if name.endswith(suffix)]
    if norms:
        model.freeze(*norms)


def open_pretrained(path: str, names: Sequence[str]) -> OnnxBody | Weights:
    """Read a file of either kind."""
    return OnnxBody(path) if is_onnx(path) else Weights(path, names)
