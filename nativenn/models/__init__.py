"""Ready-made networks. Each takes ``num_classes``, ``input_shape`` and `nn.Model`'s keywords."""

from typing import Any

from nativenn import nn
from nativenn._arguments import Shape

__all__ = ["convnet", "mlp", "resnet18", "small_cnn"]


def mlp(num_classes: int = 10, *, input_shape: Shape = (1, 28, 28), **options: Any) -> nn.Model:
    """Return a perceptron with hidden layers of 256 and 128 units."""
    hidden = [nn.Linear(256), nn.ReLU(), nn.Linear(128), nn.ReLU()]
    return nn.Model([nn.Flatten(), *hidden, nn.Linear(num_classes)], input_shape, **options)


def small_cnn(
    num_classes: int = 10, *, input_shape: Shape = (1, 28, 28), **options: Any
) -> nn.Model:
    """Return two stages of eight 3x3 filters with pooling, and a linear classifier."""
    stage = [nn.Conv2d(8, 3), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Model([*stage, *stage, nn.Flatten(), nn.Linear(num_classes)], input_shape, **options)


def convnet(num_classes: int = 10, *, input_shape: Shape = (1, 28, 28), **options: Any) -> nn.Model:
    """Return stages of 32 and 64 5x5 filters with pooling, and 1024 hidden units with dropout."""
    layers: list[nn.Layer] = []
    for filters in (32, 64):
        layers += [nn.Conv2d(filters, 5, padding="same"), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Flatten(), nn.Linear(1024), nn.ReLU(), nn.Dropout(0.4), nn.Linear(num_classes)]
    return nn.Model(layers, input_shape, **options)


def resnet18(
    num_classes: int = 1000, *, input_shape: Shape = (3, 224, 224), **options: Any
) -> nn.Model:
    """Return a ResNet-18, which takes torchvision's or timm's state dict unchanged."""
    layers = {
        "conv1": nn.Conv2d(64, 7, stride=2, padding=3, bias=False),
        "bn1": nn.BatchNorm(),
        "relu": nn.ReLU(),
        "maxpool": nn.MaxPool2d(3, stride=2, padding=1),
        "layer1": _stage(64, stride=1),
        "layer2": _stage(128, stride=2),
        "layer3": _stage(256, stride=2),
        "layer4": _stage(512, stride=2),
        "avgpool": nn.GlobalAvgPool(),
        "fc": nn.Linear(num_classes),
    }
    return nn.Model(layers, input_shape, **options)


def _stage(channels: int, stride: int) -> nn.Layer:
    first, second = _block(channels, stride), _block(channels, 1)
    return nn.Sequential({"0": first, "relu0": nn.ReLU(), "1": second, "relu1": nn.ReLU()})


def _block(channels: int, stride: int) -> nn.Layer:
    body = {
        "conv1": nn.Conv2d(channels, 3, stride=stride, padding=1, bias=False),
        "bn1": nn.BatchNorm(),
        "relu": nn.ReLU(),
        "conv2": nn.Conv2d(channels, 3, padding=1, bias=False),
        "bn2": nn.BatchNorm(),
    }
    shortcut = [nn.Conv2d(channels, 1, stride=stride, bias=False), nn.BatchNorm()]
    return nn.Residual(body, shortcut if stride > 1 else None)
