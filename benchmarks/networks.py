"""Whole models: a training step, and prediction at batch 1."""

import copy
import itertools
from functools import partial

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from benchmarks import twins
from benchmarks.peers import onnx
from benchmarks.race import Workload, assert_agree
from nativenn import models, nn, optim

BATCH = 64
LAYOUTS = {"PyTorch": torch.contiguous_format, "PyTorch, channels-last": torch.channels_last}
STEP_FLOPS = {"mlp": 65e6, "small_cnn": 39e6, "convnet": 5250e6}
# Calls, not arithmetic, limit small_cnn's prediction, so it gets no rate.
PREDICT_FLOPS = {"resnet18": 3.63e9, "small_cnn": 0}


def pair(name):
    """Return a model, and its PyTorch twin with the same weights."""
    model, twin = getattr(models, name)(), getattr(twins, name)()
    twin.load_state_dict({key: torch.from_numpy(a) for key, a in model.state_dict().items()})
    return model, twin


def batches(count=32):
    """Random images and labels: enough that no side learns them, and sees its gradients vanish."""
    rng = np.random.default_rng(0)
    images = rng.random((count, BATCH, 1, 28, 28), np.float32)
    return list(zip(images, rng.integers(0, 10, (count, BATCH)), strict=True))


def our_step(model, data):
    trainer = nn.Trainer(model, nn.CrossEntropyLoss(), optim.Adam())
    stream = itertools.cycle(data)
    return lambda: trainer.step(*next(stream))


def their_step(twin, data, layout):
    twin = copy.deepcopy(twin).train().to(memory_format=layout)
    optimizer = torch.optim.Adam(twin.parameters(), fused=True)
    stream = itertools.cycle(
        [(torch.from_numpy(x).to(memory_format=layout), torch.from_numpy(y)) for x, y in data]
    )

    def step():
        x, y = next(stream)
        optimizer.zero_grad()
        loss = cross_entropy(twin(x), y)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def same_gradients(name, x, y):
    """Compare one backward pass. Dropout is off, since the two sides draw different masks."""
    model, twin = pair(name)
    logits = model.forward(x)
    grad = np.empty_like(logits)
    model.backend.cross_entropy(logits, y, grad=grad)
    model.backward(grad)
    cross_entropy(twin.eval()(torch.from_numpy(x)), torch.from_numpy(y)).backward()
    ours = np.concatenate([t.ravel() for t in model.gradients().values()])
    assert_agree(name, ours, torch.cat([p.grad.ravel() for p in twin.parameters()]))


def training():
    data = batches()
    for name in ("mlp", "small_cnn", "convnet"):
        model, twin = pair(name)
        peers = {side: their_step(twin, data, layout) for side, layout in LAYOUTS.items()}
        verify = partial(same_gradients, name, *data[0])
        ours = our_step(model, data)
        yield Workload(f"{name} step", ours, peers, STEP_FLOPS[name], verify=verify, gradients=True)


def prediction():
    for name in ("resnet18", "small_cnn"):
        model, twin = pair(name)
        x = np.random.default_rng(0).random((1, *model.input_shape), np.float32)
        peers = onnx(twin.eval(), x)
        for side, layout in LAYOUTS.items():
            module = copy.deepcopy(twin).to(memory_format=layout)
            peers[side] = partial(module, torch.from_numpy(x).to(memory_format=layout))
        yield Workload(f"{name} predict", partial(model.predict, x), peers, PREDICT_FLOPS[name])
