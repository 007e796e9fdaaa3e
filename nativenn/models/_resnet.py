"""Residual networks, with torchvision's names."""

from collections.abc import Callable
from typing import Any

from nativenn import nn
from nativenn._arguments import Shape

BlockConvolutions = Callable[[int, int], list[nn.Conv2d]]
"""Gives a block's convolutions, for its stage's width and its stride."""


def resnet18(
    num_classes: int = 1000, *, input_shape: Shape = (3, 224, 224), **options: Any
) -> nn.Model:
    """Return a ResNet-18, which takes torchvision's or timm's state dict unchanged."""
    return nn.Model(_layers(_basic, (2, 2, 2, 2), num_classes), input_shape, **options)


def resnet50(
    num_classes: int = 1000, *, input_shape: Shape = (3, 224, 224), **options: Any
) -> nn.Model:
    """Return a ResNet-50, which takes torchvision's or timm's state dict unchanged."""
    return nn.Model(_layers(_bottleneck, (3, 4, 6, 3), num_classes), input_shape, **options)


def _conv(channels: int, size: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(channels, size, stride=stride, padding=size // 2, bias=False)


def _basic(width: int, stride: int) -> list[nn.Conv2d]:
    return [_conv(width, 3, stride), _conv(width, 3)]


def _bottleneck(width: int, stride: int) -> list[nn.Conv2d]:
    return [_conv(width, 1), _conv(width, 3, stride), _conv(4 * width, 1)]


def _layers(convolutions_for: BlockConvolutions, depths: Shape, num_classes: int) -> dict[str, Any]:
    channels = 64
    layers: dict[str, Any] = {
        "conv1": _conv(channels, 7, 2),
        "bn1": nn.BatchNorm(),
        "relu": nn.ReLU(),
        "maxpool": nn.MaxPool2d(3, stride=2, padding=1),
    }
    for stage, depth in enumerate(depths):
        blocks: dict[str, nn.Module] = {}
        layers[f"layer{stage + 1}"] = blocks
        for i in range(depth):
            stride = 2 if stage > 0 and i == 0 else 1
            convolutions = convolutions_for(64 * 2**stage, stride)
            blocks |= {str(i): _block(convolutions, channels, stride), f"relu{i}": nn.ReLU()}
            channels = convolutions[-1].out_channels
    return layers | {"avgpool": nn.GlobalAvgPool(), "fc": nn.Linear(num_classes)}


def _block(convolutions: list[nn.Conv2d], channels: int, stride: int) -> nn.Module:
    body: dict[str, nn.Module] = {}
    for i, conv in enumerate(convolutions, 1):
        body |= {f"conv{i}": conv, f"bn{i}": nn.BatchNorm()}
        if i < len(convolutions):
            body["relu" if i == 1 else f"relu{i}"] = nn.ReLU()
    outputs = convolutions[-1].out_channels
    shortcut = [_conv(outputs, 1, stride), nn.BatchNorm()]
    return nn.Residual(body, shortcut if stride > 1 or outputs != channels else None)
