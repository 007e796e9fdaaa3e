"""The ready-made networks, beside their PyTorch twins."""

import importlib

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


@pytest.fixture
def twins(torch):
    return importlib.import_module("benchmarks.twins")


@fast_backends
@pytest.mark.parametrize("name", ["mlp", "small_cnn", "convnet"])
def test_state_dicts_load_into_pytorch(torch, twins, rng, backend, name):
    model = getattr(models, name)(backend=backend, dtype="float64")
    twin = to_torch(torch, model, getattr(twins, name)()).eval()
    x = rng.random((2, 1, 28, 28))
    assert_within(model.predict(x), twin(torch.from_numpy(x)).detach(), SAME_FORMULA)


@pytest.mark.parametrize("make", [models.mlp, models.small_cnn, models.convnet])
def test_classes_and_input_shape_can_be_chosen(make):
    model = make(num_classes=3, input_shape=(2, 12, 12), backend="numpy", seed=1)
    assert model.predict(np.zeros((1, 2, 12, 12), np.uint8)).shape == (1, 3)


@fast_backends
def test_a_resnet_step_matches_pytorch(torch, twins, rng, backend):
    model = models.resnet18(5, backend=backend, dtype="float64")
    twin = to_torch(torch, model, twins.resnet18(5))
    x, y = rng.normal(size=(3, 3, 40, 40)), np.array([0, 4, 2])
    nn.Trainer(model, nn.CrossEntropyLoss(), optim.Sgd(0.1)).step(x, y)
    torch.nn.functional.cross_entropy(twin(torch.from_numpy(x)), torch.from_numpy(y)).backward()
    torch.optim.SGD(twin.parameters(), 0.1).step()
    assert_same_state(model, torch_state(twin), SAME_FORMULA)


@fast_backends
def test_pretrained_resnet18_matches_pytorch(torch, twins, rng, backend, download):
    weights = load_file(download("timm/resnet18.a1_in1k", "model.safetensors"))
    model, twin = models.resnet18(backend=backend), twins.resnet18().eval()
    assert model.load_state_dict(weights) == ([], [])
    twin.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    x = rng.normal(size=(2, 3, 224, 224)).astype(np.float32)
    with torch.inference_mode():
        assert_within(model.predict(x), twin(torch.from_numpy(x)), PRETRAINED_LOGITS)
