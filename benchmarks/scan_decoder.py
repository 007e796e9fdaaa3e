"""A decoder with attention, written with `ops.scan`, on mixed lengths and beside PyTorch."""

import statistics

import numpy as np
import torch
from torch.nn import functional

from benchmarks.lengths_training import seconds
from benchmarks.modules import same_gradients, their_step, trainer_and_twin
from benchmarks.report import Figure
from nativenn import nn, ops

BATCH, WORDS = 32, 1000
LENGTHS = range(8, 41)
SEEN, TIMED = 6, 18


class Decoder(nn.Module):
    """A GRU cell that is fed the last word, and what it attended to in the step before."""

    def __init__(self, width, is_additive):
        self.width, self.is_additive = width, is_additive
        self.source, self.target = nn.Embedding(WORDS, width), nn.Embedding(WORDS, width)
        self.keys, self.query = nn.Linear(width), nn.Linear(width)
        self.word, self.context, self.state = (nn.Linear(3 * width) for _ in range(3))
        if is_additive:
            self.score = nn.Parameter(width, 1 / width)
        self.out = nn.Linear(WORDS)

    def forward(self, source, target):
        memory = self.source(source)
        keys = self.keys(memory)

        def step(h, word):
            query = self.query(h)[:, None]
            if self.is_additive:
                scores = (ops.tanh(keys + query) @ self.score)[:, None]
            else:
                scores = query @ keys.mT / self.width**0.5
            context = (ops.softmax(scores) @ memory)[:, 0]
            x_r, x_z, x_n = ops.split(self.word(self.target(word)) + self.context(context), 3, 1)
            h_r, h_z, h_n = ops.split(self.state(h), 3, 1)
            z = ops.sigmoid(x_z + h_z)
            h = (1 - z) * ops.tanh(x_n + ops.sigmoid(x_r + h_r) * h_n) + z * h
            return h, self.out(h)

        return ops.scan(step, memory.mean(1), target.T)[1].transpose(1, 0, 2)


class TorchDecoder(torch.nn.Module):
    """The same, with all that the state does not need taken out of the loop by hand."""

    def __init__(self, width, is_additive):
        super().__init__()
        self.width, self.is_additive = width, is_additive
        layers = torch.nn
        self.source, self.target = layers.Embedding(WORDS, width), layers.Embedding(WORDS, width)
        self.keys, self.query = layers.Linear(width, width), layers.Linear(width, width)
        self.word, self.context, self.state = (layers.Linear(width, 3 * width) for _ in range(3))
        if is_additive:
            self.score = layers.Parameter(torch.empty(width))
        self.out = layers.Linear(width, WORDS)

    def forward(self, source, target, labels):
        memory = self.source(source)
        keys = self.keys(memory)
        h, states = memory.mean(1), []
        for word in self.word(self.target(target.T)).unbind():
            query = self.query(h)[:, None]
            if self.is_additive:
                scores = (torch.tanh(keys + query) @ self.score)[:, None]
            else:
                scores = query @ keys.mT / self.width**0.5
            context = (scores.softmax(-1) @ memory).squeeze(1)
            x_r, x_z, x_n = (word + self.context(context)).chunk(3, 1)
            h_r, h_z, h_n = self.state(h).chunk(3, 1)
            n = torch.tanh(torch.addcmul(x_n, torch.sigmoid(x_r + h_r), h_n))
            h = torch.lerp(n, h, torch.sigmoid(x_z + h_z))
            states.append(h)
        logits = self.out(torch.stack(states, 1))
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def batches(rng):
    """Return batches whose sources and targets each have another length every time."""
    sources, targets = (rng.permutation(LENGTHS)[: SEEN + TIMED] for _ in range(2))
    data = []
    for source, target in zip(sources, targets, strict=True):
        words = rng.integers(WORDS, size=(BATCH, target + 1))
        x = {"source": rng.integers(WORDS, size=(BATCH, source)), "target": words[:, :-1].copy()}
        data.append((x, words[:, 1:].copy()))
    return data


def one_round(settings, data):
    """Return PyTorch's time over that of a new model, on lengths that it has not seen."""
    modules = Decoder(*settings), TorchDecoder(*settings)
    trainer, twin = trainer_and_twin(*modules, nn.CrossEntropyLoss(axis=-1), data[0])
    stream = iter(data)
    sides = their_step(twin, data, torch.contiguous_format), lambda: trainer.step(*next(stream))
    for step in sides:
        seconds(step, SEEN)
    theirs, ours = (seconds(step, TIMED) for step in sides)
    return theirs / ours


def figures(rounds):
    rng = np.random.default_rng(0)
    for settings in (128, False), (128, True), (256, False):
        kind = "additive" if settings[1] else "dot-product"
        name = f"A decoder of width {settings[0]} with {kind} attention, written with `scan`"
        modules = Decoder(*settings), TorchDecoder(*settings)
        same_gradients(name, *modules, nn.CrossEntropyLoss(axis=-1), batches(rng)[0])
        ratio = statistics.median(one_round(settings, batches(rng)) for _ in range(rounds))
        yield Figure(f"{name}: a step at new lengths, against PyTorch", ratio, least=2)
