"""Whole models: a training step, and prediction at batch 1."""

import copy
import itertools
from functools import partial

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import twins
from benchmarks.peers import onnx
from benchmarks.race import Workload, assert_agree
from nativenn import models, nn, optim

BATCH = 64
LAYOUTS = {"PyTorch": torch.contiguous_format, "PyTorch, channels-last": torch.channels_last}


def pair(name, *args, **options):
    """Return a ready-made model and its PyTorch twin."""
    return getattr(models, name)(*args, **options), getattr(twins, name)(*args)


def alike(model, twin):
    """Give both the same weights, with batch norms as uneven as those of a trained network."""
    rng, state = np.random.default_rng(0), model.state_dict()
    for norm in [key.removesuffix("running_var") for key in state if key.endswith("running_var")]:
        for name, middle in {"running_mean": 0, "running_var": 0.5, "weight": 1, "bias": 0}.items():
            state[norm + name][:] = middle + rng.uniform(-0.2, 0.2, len(state[norm + name]))
    model.load_state_dict(state)
    twin.load_state_dict({key: torch.from_numpy(a) for key, a in state.items()})
    return model, twin


def batches(model, size=BATCH, count=32):
    """Random images and labels: enough that no side learns them, and sees its gradients vanish."""
    rng, (classes, *pixels) = np.random.default_rng(0), model.output_shape
    images = rng.random((count, size, *model.input_shape), np.float32)
    return list(zip(images, rng.integers(0, classes, (count, size, *pixels)), strict=True))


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


def same_gradients(name, make, x, y):
    """Compare one backward pass. Dropout is off, since the two sides draw different masks."""
    model, twin = alike(*make())
    model.backward(nn.CrossEntropyLoss()(model.backend, model.forward(x), y)[1])
    cross_entropy(twin.eval()(torch.from_numpy(x)), torch.from_numpy(y)).backward()
    ours = np.concatenate([t.ravel() for t in model.gradients().values()])
    theirs = {key: p.grad.ravel() for key, p in twin.named_parameters()}
    assert_agree(name, ours, torch.cat([theirs[key] for key in model.gradients()]))


def direct_flops(twin, x, backward):
    """Count the arithmetic of direct sums, so that Winograd's method can pass the peak."""
    with FlopCounterMode(display=False) as counter:
        y = twin.eval()(torch.from_numpy(x))
        if backward:
            torch.autograd.grad(y.sum(), list(twin.parameters()))
    return counter.get_total_flops()


def step_race(name, make, batch=BATCH):
    """``make`` returns a model and its twin."""
    model, twin = alike(*make())
    data = batches(model, batch)
    peers = {side: their_step(twin, data, layout) for side, layout in LAYOUTS.items()}
    verify = partial(same_gradients, name, make, *data[0])
    ours, flops = our_step(model, data), direct_flops(twin, data[0][0], backward=True)
    return Workload(f"{name} step", ours, peers, flops, verify=verify, gradients=True)


def predict_race(name, make, rate=True):
    model, twin = alike(*make())
    x = np.random.default_rng(0).random((1, *model.input_shape), np.float32)
    peers = onnx(twin.eval(), x)
    for side, layout in LAYOUTS.items():
        module = copy.deepcopy(twin).to(memory_format=layout)
        peers[side] = partial(module, torch.from_numpy(x).to(memory_format=layout))
    flops = direct_flops(twin, x, backward=False) if rate else 0
    return Workload(f"{name} predict", partial(model.predict, x), peers, flops)


def training():
    for name in ("mlp", "small_cnn", "convnet"):
        yield step_race(name, partial(pair, name))
    yield step_race("resnet18", partial(pair, "resnet18", 10, input_shape=(3, 128, 128)), 16)


def prediction():
    for name in ("resnet18", "resnet50", "mobilenet_v2"):
        yield predict_race(name, partial(pair, name))
    # Calls, not arithmetic, limit this one.
    yield predict_race("small_cnn", partial(pair, "small_cnn"), rate=False)
