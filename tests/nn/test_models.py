"""The ready-made networks, beside PyTorch twins that are written out here."""

from collections import OrderedDict

import numpy as np
import pytest
from safetensors.numpy import load_file

from nativenn import models, nn, optim
from tests.bounds import assert_within
from tests.nn.support import (
    PRETRAINED_LOGITS,
    SAME_FORMULA,
    assert_same_state,
    to_torch,
    torch_state,
)

fast_backends = pytest.mark.parametrize("backend", ["numpy", "native"])


def _mlp(t):
    return [
        t.Flatten(),
        t.Linear(784, 256),
        t.ReLU(),
        t.Linear(256, 128),
        t.ReLU(),
        t.Linear(128, 10),
    ]


def _small_cnn(t):
    stages = [
        t.Conv2d(1, 8, 3),
        t.ReLU(),
        t.MaxPool2d(2),
        t.Conv2d(8, 8, 3),
        t.ReLU(),
        t.MaxPool2d(2),
    ]
    return [*stages, t.Flatten(), t.Linear(200, 10)]


def _convnet(t):
    first = [t.Conv2d(1, 32, 5, padding=2), t.ReLU(), t.MaxPool2d(2)]
    second = [t.Conv2d(32, 64, 5, padding=2), t.ReLU(), t.MaxPool2d(2)]
    head = [t.Flatten(), t.Linear(3136, 1024), t.ReLU(), t.Dropout(0.4), t.Linear(1024, 10)]
    return first + second + head


def _resnet18(t, classes=1000):
    class Block(t.Module):
        def __init__(self, inputs, outputs):
            super().__init__()
            stride = outputs // inputs
            self.conv1 = t.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
            self.bn1 = t.BatchNorm2d(outputs)
            self.conv2 = t.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
            self.bn2 = t.BatchNorm2d(outputs)
            shortcut = t.Conv2d(inputs, outputs, 1, stride, bias=False), t.BatchNorm2d(outputs)
            self.downsample = t.Sequential(*shortcut) if stride > 1 else t.Identity()

        def forward(self, x):
            body = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
            return (body + self.downsample(x)).relu()

    widths = [64, 64, 128, 256, 512]
    stages = {
        f"layer{i}": t.Sequential(Block(widths[i - 1], widths[i]), Block(widths[i], widths[i]))
        for i in range(1, 5)
    }
    return t.Sequential(
        OrderedDict(
            conv1=t.Conv2d(3, 64, 7, 2, 3, bias=False),
            bn1=t.BatchNorm2d(64),
            relu=t.ReLU(),
            maxpool=t.MaxPool2d(3, 2, 1),
            **stages,
            avgpool=t.AdaptiveAvgPool2d(1),
            flatten=t.Flatten(),
            fc=t.Linear(512, classes),
        )
    )


@fast_backends
@pytest.mark.parametrize("layers", [_mlp, _small_cnn, _convnet])
def test_state_dicts_load_into_pytorch(torch, rng, backend, layers):
    model = getattr(models, layers.__name__[1:])(backend=backend, dtype="float64")
    twin = to_torch(torch, model, torch.nn.Sequential(*layers(torch.nn))).eval()
    x = rng.random((2, 1, 28, 28))
    assert_within(model.predict(x), twin(torch.from_numpy(x)).detach(), SAME_FORMULA)


@pytest.mark.parametrize("make", [models.mlp, models.small_cnn, models.convnet])
def test_classes_and_input_shape_can_be_chosen(make):
    model = make(num_classes=3, input_shape=(2, 12, 12), backend="numpy", seed=1)
    assert model.predict(np.zeros((1, 2, 12, 12), np.uint8)).shape == (1, 3)


@fast_backends
def test_a_resnet_step_matches_pytorch(torch, rng, backend):
    model = models.resnet18(5, backend=backend, dtype="float64")
    twin = to_torch(torch, model, _resnet18(torch.nn, 5))
    x, y = rng.normal(size=(3, 3, 40, 40)), np.array([0, 4, 2])
    nn.Trainer(model, nn.CrossEntropyLoss(), optim.Sgd(0.1)).step(x, y)
    torch.nn.functional.cross_entropy(twin(torch.from_numpy(x)), torch.from_numpy(y)).backward()
    torch.optim.SGD(twin.parameters(), 0.1).step()
    assert_same_state(model, torch_state(twin), SAME_FORMULA)


@fast_backends
def test_pretrained_resnet18_matches_pytorch(torch, rng, backend):
    hub = pytest.importorskip("huggingface_hub")
    weights = load_file(hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    model, twin = models.resnet18(backend=backend), _resnet18(torch.nn).eval()
    assert model.load_state_dict(weights) == ([], [])
    twin.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    x = rng.normal(size=(2, 3, 224, 224)).astype(np.float32)
    with torch.inference_mode():
        assert_within(model.predict(x), twin(torch.from_numpy(x)), PRETRAINED_LOGITS)
