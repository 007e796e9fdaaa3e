"""The ready-made networks, beside their PyTorch twins."""

import importlib
import json
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

from nativenn import models, nn, optim
from tests.bounds import assert_exact, assert_within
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


def test_pretrained_resnet50_matches_pytorch(torch, twins, rng, download):
    weights = load_file(download("timm/resnet50.a1_in1k", "model.safetensors"))
    model, x = models.resnet50(), rng.normal(size=(1, 3, 224, 224)).astype(np.float32)
    assert model.load_state_dict(weights) == ([], [])
    twin = to_torch(torch, model, twins.resnet50()).eval()
    assert_within(model.predict(x), twin(torch.from_numpy(x)).detach(), PRETRAINED_LOGITS)


def test_mobilenet_v2_matches_pytorch(torch, twins, rng):
    model = models.mobilenet_v2()  # PyTorch's depthwise convolution in float64 takes seconds
    assert sum(p.size for p in model.parameters().values()) == 3_504_872  # as in torchvision
    # With the initial filters, the signal dies out long before the logits.
    for p in model.parameters().values():
        p *= 2.2 if p.ndim == 4 else 1
    x = rng.normal(0, 3, (2, 3, 40, 40)).astype(np.float32)
    logits = model.predict(x)
    assert np.abs(logits[0] - logits[1]).max() > 100 * PRETRAINED_LOGITS
    twin = to_torch(torch, model, twins.mobilenet_v2()).eval()
    assert_within(logits, twin(torch.from_numpy(x)).detach(), PRETRAINED_LOGITS)


@pytest.fixture
def later_twins(torch):
    return importlib.import_module("tests.nn.twins")


GPT = {"width": 8, "depth": 2, "heads": 2, "length": 6}


@fast_backends
def test_twenty_steps_of_the_gpt_match_pytorch(torch, later_twins, rng, backend):
    model = models.gpt(11, **GPT, backend=backend, dtype="float64")
    twin = to_torch(torch, model, later_twins.Gpt(11, **GPT))
    trainer = nn.Trainer(model, nn.CrossEntropyLoss(axis=-1), optim.Sgd(0.01))
    optimizer = torch.optim.SGD(twin.parameters(), 0.01)
    for step in range(20):
        ids = torch.from_numpy(rng.integers(11, size=(3, (7, 4, 2)[step % 3])))
        trainer.step(ids[:, :-1], ids[:, 1:])
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(twin(ids[:, :-1]).mT, ids[:, 1:]).backward()
        optimizer.step()
    assert_same_state(model, torch_state(twin), SAME_FORMULA)


def test_the_gpt_starts_out_guessing_evenly(rng):
    model, ids = models.gpt(500, **GPT | {"width": 128}), rng.integers(500, size=(64, 7))
    trainer = nn.Trainer(model, nn.CrossEntropyLoss(axis=-1), optim.Sgd())
    # Logits that deviate by 0.02 * sqrt(128) cost half their variance, 0.03. Those of a standard
    # normal table would cost tens.
    assert_within(trainer.step(ids[:, :-1], ids[:, 1:]), np.log(500), 0.1)


def test_a_saved_gpt_opens_in_a_process_that_knows_only_nn(tmp_path):
    model = models.gpt(11, **GPT, dropout=0.1)
    model.save(tmp_path / "gpt")
    code = "from nativenn import nn; print(nn.load('gpt').predict([[1, 2]]).tolist())"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert_exact(json.loads(done.stdout), model.predict([[1, 2]]))


def test_the_gpt_refuses_what_does_not_fit():
    with pytest.raises(ValueError, match=r"shape \(7,\), but must be a row of at most length=6"):
        models.gpt(11, **GPT).predict(np.zeros((1, 7), int))
    with pytest.raises(ValueError, match="gpt: depth is 1000000000, but must be at most 1000"):
        models.gpt(11, **GPT | {"depth": 10**9})
