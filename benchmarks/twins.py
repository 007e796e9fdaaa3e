"""The networks of `nativenn.models`, written in PyTorch with the same parameter names."""

from collections import OrderedDict

from torch import nn


def mlp():
    hidden = [nn.Linear(784, 256), nn.ReLU(True), nn.Linear(256, 128), nn.ReLU(True)]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(128, 10))


def small_cnn():
    stages = [*_stage(nn.Conv2d(1, 8, 3)), *_stage(nn.Conv2d(8, 8, 3))]
    return nn.Sequential(*stages, nn.Flatten(), nn.Linear(200, 10))


def convnet():
    stages = [*_stage(nn.Conv2d(1, 32, 5, padding=2)), *_stage(nn.Conv2d(32, 64, 5, padding=2))]
    head = [nn.Linear(3136, 1024), nn.ReLU(True), nn.Dropout(0.4), nn.Linear(1024, 10)]
    return nn.Sequential(*stages, nn.Flatten(), *head)


def resnet18(classes=1000):
    widths = [64, 64, 128, 256, 512]
    stages = {
        f"layer{i}": nn.Sequential(_Block(widths[i - 1], widths[i]), _Block(widths[i], widths[i]))
        for i in range(1, 5)
    }
    return nn.Sequential(
        OrderedDict(
            conv1=nn.Conv2d(3, 64, 7, 2, 3, bias=False),
            bn1=nn.BatchNorm2d(64),
            relu=nn.ReLU(True),
            maxpool=nn.MaxPool2d(3, 2, 1),
            **stages,
            avgpool=nn.AdaptiveAvgPool2d(1),
            flatten=nn.Flatten(),
            fc=nn.Linear(512, classes),
        )
    )


def _stage(convolution):
    return [convolution, nn.ReLU(True), nn.MaxPool2d(2)]


class _Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential(*shortcut) if stride > 1 else nn.Identity()

    def forward(self, x):
        body = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return body.add_(self.downsample(x)).relu_()
