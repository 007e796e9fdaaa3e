"""Networks of the same kinds as the ready-made ones, which no kernel was tuned for."""

from benchmarks import twins
from benchmarks.networks import predict_race, step_race
from nativenn import models, nn


def _unit(channels):
    return [nn.Conv2d(channels, 3, padding=1, bias=False), nn.BatchNorm(), nn.ReLU()]


def vgg(widths, input_shape):
    stages = [[*_unit(width), *_unit(width), nn.MaxPool2d(2)] for width in widths]
    return nn.Model([*stages, nn.GlobalAvgPool(), nn.Linear(10)], input_shape)


def _level(width, *deeper):
    if not deeper:
        return _unit(width) * 2
    below = [nn.MaxPool2d(2), _level(*deeper), nn.ConvTranspose2d(width, 2, stride=2)]
    return [*_unit(width) * 2, nn.Concat([[], below]), *_unit(width) * 2]


def unet(widths, input_shape):
    return nn.Model([_level(*widths), nn.Conv2d(10, 1)], input_shape)


def _both(ours, theirs, first, input_shape):
    return lambda: (ours(first, input_shape=input_shape), theirs(first))


# Each has a function that makes the model and its twin, and its batch size in training.
_NETWORKS = {
    "VGG-like, 64 to 256 wide, 32x32": (_both(vgg, twins.vgg, (64, 128, 256), (3, 32, 32)), 32),
    "VGG-like, 24 to 200 wide, 90x70": (_both(vgg, twins.vgg, (24, 56, 100, 200), (3, 90, 70)), 8),
    "U-Net, 32 to 256 wide, 96x96": (_both(unet, twins.unet, (32, 64, 128, 256), (3, 96, 96)), 4),
    "resnet18, 160x160": (_both(models.resnet18, twins.resnet18, 10, (3, 160, 160)), 8),
}


def workloads():
    for name, (make, batch) in _NETWORKS.items():
        yield step_race(name, make, batch)
        yield predict_race(name, make)
