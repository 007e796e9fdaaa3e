"""A training step of transformer encoders and of recurrent networks, beside PyTorch's."""

from functools import partial

import numpy as np
import torch
from torch.nn import functional

from benchmarks.modules import BATCHES, workload
from nativenn import nn

WORDS, CLASSES = 5000, 4


class Encoder(nn.Module):
    def __init__(self, width, heads, depth, dropout=0.1):
        self.embed = nn.Embedding(WORDS, width)
        block = nn.TransformerEncoderLayer(heads, 4 * width, dropout=dropout, activation="gelu")
        self.blocks = nn.Sequential([block] * depth)
        self.head = nn.Linear(CLASSES)

    def forward(self, ids):
        return self.head(self.blocks(self.embed(ids)).mean(1))


class TorchEncoder(torch.nn.Module):
    def __init__(self, width, heads, depth, dropout=0.1):
        super().__init__()
        self.embed = torch.nn.Embedding(WORDS, width)
        block = partial(torch.nn.TransformerEncoderLayer, width, heads, 4 * width, dropout, "gelu")
        self.blocks = torch.nn.Sequential(*(block(batch_first=True) for _ in range(depth)))
        self.head = torch.nn.Linear(width, CLASSES)

    def forward(self, ids, labels):
        return functional.cross_entropy(self.head(self.blocks(self.embed(ids)).mean(1)), labels)


class Recurrent(nn.Module):
    def __init__(self, kind, hidden):
        self.rnn, self.head = getattr(nn, kind)(hidden, last_only=True), nn.Linear(CLASSES)

    def forward(self, x):
        return self.head(self.rnn(x))


class TorchRecurrent(torch.nn.Module):
    def __init__(self, kind, hidden, features):
        super().__init__()
        self.rnn = getattr(torch.nn, kind)(features, hidden, batch_first=True)
        self.head = torch.nn.Linear(hidden, CLASSES)

    def forward(self, x, labels):
        state = self.rnn(x)[1]
        h = state[0] if isinstance(state, tuple) else state
        return functional.cross_entropy(self.head(h[0]), labels)


def labelled(inputs):
    labels = np.random.default_rng(1).integers(CLASSES, size=inputs.shape[:2])
    return list(zip(inputs, labels, strict=True))


def encoder(batch, length, *sizes):
    data = labelled(np.random.default_rng(0).integers(WORDS, size=(BATCHES, batch, length)))
    name = "encoder step, {}x{} tokens, width {}, {} heads, {} layers".format(batch, length, *sizes)
    sides = partial(Encoder, *sizes), partial(TorchEncoder, *sizes)
    return workload(name, *sides, nn.CrossEntropyLoss(), data, {"dropout": 0.0})


def recurrent(kind, hidden, shape):
    data = labelled(np.random.default_rng(0).standard_normal((BATCHES, *shape), np.float32))
    name = f"{kind} step, {'x'.join(map(str, shape))}, {hidden} hidden"
    sides = partial(Recurrent, kind, hidden), partial(TorchRecurrent, kind, hidden, shape[2])
    return workload(name, *sides, nn.CrossEntropyLoss(), data)


def training():
    """The first three have targets."""
    yield encoder(32, 64, 128, 4, 4)
    yield recurrent("LSTM", 128, (32, 64, 32))
    yield recurrent("GRU", 128, (32, 64, 32))
    yield encoder(64, 24, 64, 4, 2)
    yield encoder(4, 512, 256, 4, 2)
    for kind in ("LSTM", "GRU"):
        yield recurrent(kind, 32, (128, 50, 8))
        yield recurrent(kind, 64, (4, 200, 16))
        yield recurrent(kind, 512, (16, 35, 256))
