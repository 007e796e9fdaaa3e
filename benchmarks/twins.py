"""The networks of `nativenn.models` and of `relatives`, in PyTorch with the same tensors' names."""

from collections import OrderedDict
from itertools import pairwise

import torch
from torch import nn


def mlp():
    hidden = [nn.Linear(784, 256), nn.ReLU(True), nn.Linear(256, 128), nn.ReLU(True)]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(128, 10))


def small_cnn():
    stages = [*_stage(nn.Conv2d(1, 8, 3)), *_stage(nn.Conv2d(8, 8, 3))]
    return nn.Sequential(*stages, nn.Flatten(), nn.Linear(200, 10))


def convnet(classes=10):
    stages = [*_stage(nn.Conv2d(1, 32, 5, padding=2)), *_stage(nn.Conv2d(32, 64, 5, padding=2))]
    head = [nn.Linear(3136, 1024), nn.ReLU(True), nn.Dropout(0.4), nn.Linear(1024, classes)]
    return nn.Sequential(*stages, nn.Flatten(), *head)


def resnet18(classes=1000):
    return _resnet(lambda width: [(width, 3), (width, 3)], (2, 2, 2, 2), classes)


def resnet50(classes=1000):
    return _resnet(lambda width: [(width, 1), (width, 3), (4 * width, 1)], (3, 4, 6, 3), classes)


def mobilenet_v2(classes=1000):
    features = [_unit(3, channels := 32, 3, nn.ReLU6, stride=2)]
    for outputs, blocks in (16, 1), (24, 2), (32, 3), (64, 4), (96, 3), (160, 3), (320, 1):
        for _ in range(blocks):
            stride = 2 if len(features) in (2, 4, 7, 14) else 1
            features.append(_Inverted(channels, 1 if outputs == 16 else 6, outputs, stride))
            channels = outputs
    return nn.Sequential(
        OrderedDict(
            features=nn.Sequential(*features, _unit(channels, 1280, 1, nn.ReLU6)),
            avgpool=_average(),
            classifier=nn.Sequential(nn.Dropout(0.2), nn.Linear(1280, classes)),
        )
    )


def vgg(widths):
    stages = [nn.Sequential(*_twice(*ends), nn.MaxPool2d(2)) for ends in pairwise((3, *widths))]
    return nn.Sequential(*stages, _average(), nn.Linear(widths[-1], 10))


def unet(widths):
    return nn.Sequential(_level(3, *widths), nn.Conv2d(widths[0], 10, 1))


def _resnet(body, depths, classes):
    stages, channels = {}, 64
    for stage, depth in enumerate(depths):
        blocks = stages[f"layer{stage + 1}"] = nn.Sequential()
        for i in range(depth):
            convolutions = body(64 << stage)
            blocks.append(_Block(channels, convolutions, 2 if stage and not i else 1))
            channels = convolutions[-1][0]
    return nn.Sequential(
        OrderedDict(
            conv1=nn.Conv2d(3, 64, 7, 2, 3, bias=False),
            bn1=nn.BatchNorm2d(64),
            relu=nn.ReLU(True),
            maxpool=nn.MaxPool2d(3, 2, 1),
            **stages,
            avgpool=nn.AdaptiveAvgPool2d(1),
            flatten=nn.Flatten(),
            fc=nn.Linear(channels, classes),
        )
    )


def _stage(convolution):
    return [convolution, nn.ReLU(True), nn.MaxPool2d(2)]


def _average():
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())


def _normed(inputs, outputs, size, **settings):
    conv = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False, **settings)
    return conv, nn.BatchNorm2d(outputs)


def _unit(inputs, outputs, size, activation=nn.ReLU, **settings):
    return nn.Sequential(*_normed(inputs, outputs, size, **settings), activation(True))


def _twice(inputs, outputs):
    return [*_unit(inputs, outputs, 3), *_unit(outputs, outputs, 3)]


def _level(inputs, width, *deeper):
    if not deeper:
        return nn.Sequential(*_twice(inputs, width))
    up = nn.ConvTranspose2d(deeper[0], width, 2, 2)
    below = nn.Sequential(nn.MaxPool2d(2), _level(width, *deeper), up)
    skip = _Concat([nn.Identity(), below])
    return nn.Sequential(*_twice(inputs, width), skip, *_twice(2 * width, width))


class _Concat(nn.ModuleList):
    def forward(self, x):
        return torch.cat([branch(x) for branch in self], 1)


class _Block(nn.Module):
    """``convolutions`` has the width and the size of each. The first 3x3 one takes the stride."""

    def __init__(self, inputs, convolutions, stride):
        super().__init__()
        channels, strided = inputs, [size for _, size in convolutions].index(3) + 1
        for i, (width, size) in enumerate(convolutions, 1):
            conv, norm = _normed(channels, width, size, stride=stride if i == strided else 1)
            self.add_module(f"conv{i}", conv)
            self.add_module(f"bn{i}", norm)
            channels = width
        shortcut = _normed(inputs, channels, 1, stride=stride) if inputs != channels else ()
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x):
        body = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        if hasattr(self, "conv3"):
            body = self.bn3(self.conv3(body.relu_()))
        return body.add_(self.downsample(x)).relu_()


class _Inverted(nn.Module):
    def __init__(self, inputs, expansion, outputs, stride):
        super().__init__()
        hidden = inputs * expansion
        expand = [_unit(inputs, hidden, 1, nn.ReLU6)] if expansion > 1 else []
        depthwise = _unit(hidden, hidden, 3, nn.ReLU6, stride=stride, groups=hidden)
        self.conv = nn.Sequential(*expand, depthwise, *_normed(hidden, outputs, 1))
        self.adds = inputs == outputs

    def forward(self, x):
        return self.conv(x).add_(x) if self.adds else self.conv(x)
