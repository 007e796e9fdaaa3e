"""A training step of the networks that docs/modules.md shows or links to, beside PyTorch's."""

import itertools
from functools import partial

import numpy as np
import torch
from torch.nn import functional

import nativenn
from benchmarks.race import Workload, assert_agree
from nativenn import nn, ops, optim

BATCHES = 32


class VAE(nn.Module):
    def __init__(self, noisy=True):
        self.encode = nn.Sequential([nn.Linear(256), nn.ReLU(), nn.Linear(32)])
        self.decode = nn.Sequential([nn.Linear(256), nn.ReLU(), nn.Linear(784)])
        self.noisy = noisy

    def forward(self, x):
        mean, log_var = ops.split(self.encode(x), 2, axis=1)
        z = mean + ops.exp(log_var / 2) * (ops.random_normal(mean.shape) if self.noisy else 1)
        return self.decode(z), mean, log_var


@nn.loss
def negative_elbo(output, x):
    logits, mean, log_var = output
    reconstruction = ops.sum(ops.softplus(logits) - x * logits)
    divergence = ops.sum(mean**2 + ops.exp(log_var) - log_var - 1) / 2
    return (reconstruction + divergence) / x.shape[0]


class TorchVAE(torch.nn.Module):
    def __init__(self, noisy=True):
        super().__init__()
        layers = torch.nn
        self.encode = layers.Sequential(
            layers.Linear(784, 256), layers.ReLU(), layers.Linear(256, 32)
        )
        self.decode = layers.Sequential(
            layers.Linear(16, 256), layers.ReLU(), layers.Linear(256, 784)
        )
        self.noisy = noisy

    def forward(self, x, target):
        mean, log_var = self.encode(x).chunk(2, dim=1)
        z = mean + torch.exp(log_var / 2) * (torch.randn_like(mean) if self.noisy else 1)
        fit = functional.binary_cross_entropy_with_logits(self.decode(z), target, reduction="sum")
        return (fit + torch.sum(mean**2 + log_var.exp() - log_var - 1) / 2) / len(x)


class Siamese(nn.Module):
    def __init__(self):
        stage = [nn.Conv2d(8, 3), nn.ReLU(), nn.MaxPool2d(2)]
        self.embed = nn.Sequential([*stage, *stage, nn.Flatten(), nn.Linear(16)])

    def forward(self, a, b):
        return ops.sqrt(ops.sum((self.embed(a) - self.embed(b)) ** 2, axis=1) + 1e-6)


@nn.loss
def contrastive(distance, same):
    return ops.mean(same * distance**2 + (1 - same) * ops.relu(1 - distance) ** 2)


class TorchSiamese(torch.nn.Module):
    def __init__(self):
        super().__init__()
        layers = torch.nn
        stages = [[layers.Conv2d(c, 8, 3), layers.ReLU(), layers.MaxPool2d(2)] for c in (1, 8)]
        self.embed = layers.Sequential(
            *stages[0], *stages[1], layers.Flatten(), layers.Linear(200, 16)
        )

    def forward(self, a, b, same):
        distance = torch.sqrt(torch.sum((self.embed(a) - self.embed(b)) ** 2, dim=1) + 1e-6)
        return torch.mean(same * distance**2 + (1 - same) * torch.relu(1 - distance) ** 2)


class Oscillator(nn.Module):
    def __init__(self):
        self.net = nn.Sequential([nn.Linear(32), nn.Tanh(), nn.Linear(32), nn.Tanh(), nn.Linear(1)])

    def u(self, t):
        return t + t**2 * self.net(t)

    def forward(self, t):
        speed = nativenn.grad(lambda t: self.u(t).sum())
        acceleration = nativenn.grad(lambda t: speed(t).sum())
        return self.u(t), acceleration(t)


@nn.loss
def residual(output, force):
    u, acceleration = output
    return ops.mean((acceleration + u - force) ** 2)


class TorchOscillator(torch.nn.Module):
    def __init__(self):
        super().__init__()
        linear, tanh = torch.nn.Linear, torch.nn.Tanh
        self.net = torch.nn.Sequential(linear(1, 32), tanh(), linear(32, 32), tanh(), linear(32, 1))

    def forward(self, t, force):
        t = t.detach().requires_grad_()
        u = t + t**2 * self.net(t)
        (speed,) = torch.autograd.grad(u.sum(), t, create_graph=True)
        (acceleration,) = torch.autograd.grad(speed.sum(), t, create_graph=True)
        return torch.mean((acceleration + u - force) ** 2)


def tensors(batch, layout=torch.contiguous_format):
    x, y = batch
    arrays = [*x.values(), y] if isinstance(x, dict) else [x, y]
    return [
        torch.from_numpy(a).to(**{"memory_format": layout} if a.ndim == 4 else {}) for a in arrays
    ]


def trainer_and_twin(module, twin, loss, batch):
    x = batch[0]
    shapes = isinstance(x, dict) and {k: nn.Input(a.shape[1:], a.dtype) for k, a in x.items()}
    shapes = shapes or nn.Input(x.shape[1:], x.dtype)
    model = nn.Model(module, shapes)
    twin.load_state_dict({key: torch.from_numpy(a) for key, a in model.state_dict().items()})
    return nn.Trainer(model, loss, optim.Adam()), twin


def same_gradients(name, module, twin, loss, batch):
    trainer, twin = trainer_and_twin(module, twin, loss, batch)
    ours, theirs = trainer.step(*batch), twin(*tensors(batch))
    theirs.backward()
    assert_agree(name, ours, theirs.item())
    grads = np.concatenate([t.ravel() for t in trainer.model.gradients().values()])
    assert_agree(name, grads, torch.cat([p.grad.ravel() for p in twin.parameters()]))


def their_step(twin, data, layout):
    optimizer = torch.optim.Adam(twin.to(memory_format=layout).parameters(), fused=True)
    stream = itertools.cycle([tensors(batch, layout) for batch in data])

    def step():
        optimizer.zero_grad()
        loss = twin(*next(stream))
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def workload(name, module, twin, loss, data, exact=None):
    """``exact`` are the settings with which both sides draw no noise, and can be compared."""
    layouts = {"PyTorch": torch.contiguous_format}
    if isinstance(data[0][0], dict):
        layouts["PyTorch, channels-last"] = torch.channels_last
    peers = {}
    for side, layout in layouts.items():
        trainer, theirs = trainer_and_twin(module(), twin(), loss, data[0])
        peers[side] = their_step(theirs, data, layout)
    stream, exact = itertools.cycle(data), exact or {}
    verify = partial(same_gradients, name, module(**exact), twin(**exact), loss, data[0])
    return Workload(name, lambda: trainer.step(*next(stream)), peers, verify=verify, gradients=True)


def training():
    rng = np.random.default_rng(0)
    pixels = rng.random((BATCHES, 64, 784), np.float32)
    data = [(x, x) for x in pixels]
    yield workload("VAE step", VAE, TorchVAE, negative_elbo, data, {"noisy": False})
    images = rng.random((BATCHES, 2, 64, 1, 28, 28), np.float32)
    same = rng.integers(2, size=(BATCHES, 64)).astype(np.float32)
    data = [({"a": a, "b": b}, y) for (a, b), y in zip(images, same, strict=True)]
    yield workload("siamese step", Siamese, TorchSiamese, contrastive, data)
    times = np.pi * rng.random((BATCHES, 128, 1), np.float32)
    data = [(t, np.zeros_like(t)) for t in times]
    yield workload("differential equation step", Oscillator, TorchOscillator, residual, data)
