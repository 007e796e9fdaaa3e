"""MobileNetV2, with torchvision's names."""

from typing import Any

from nativenn import nn
from nativenn._arguments import Shape
from nativenn.nn._layers.containers import LayerLike

# Each stage's expansion, output channels, number of blocks and first stride.
_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


def mobilenet_v2(
    num_classes: int = 1000, *, input_shape: Shape = (3, 224, 224), **options: Any
) -> nn.Model:
    """Return a MobileNetV2, whose tensors have the names and shapes of torchvision's."""
    channels = 32
    features: list[LayerLike] = [_unit(channels, 3, stride=2)]
    for expansion, outputs, blocks, stride in _STAGES:
        for i in range(blocks):
            features.append(_block(channels, channels * expansion, outputs, 1 if i else stride))
            channels = outputs
    layers: dict[str, LayerLike] = {
        "features": [*features, _unit(1280, 1)],
        "avgpool": nn.GlobalAvgPool(),
        "classifier": [nn.Dropout(0.2), nn.Linear(num_classes)],
    }
    return nn.Model(layers, input_shape, **options)


def _unit(channels: int, size: int, **settings: int) -> list[nn.Module]:
    conv = nn.Conv2d(channels, size, padding=size // 2, bias=False, **settings)
    return [conv, nn.BatchNorm(), nn.ReLU6()]


def _block(inputs: int, hidden: int, outputs: int, stride: int) -> LayerLike:
    expand = [_unit(hidden, 1)] if hidden > inputs else []
    depthwise = _unit(hidden, 3, stride=stride, groups=hidden)
    body: LayerLike = {
        "conv": [*expand, depthwise, nn.Conv2d(outputs, 1, bias=False), nn.BatchNorm()]
    }
    return nn.Residual(body) if stride == 1 and inputs == outputs else body
