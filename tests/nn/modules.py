"""A module with all that modules can have, and its data."""

from dataclasses import dataclass

import numpy as np

from nativenn import nn, ops, optim

INPUTS = {"a": (4,), "b": (4,), "ids": nn.Input((3,), "int32")}


@dataclass(frozen=True)
class Shift(nn.Layer):
    def init(self, ctx, input_shape):
        ctx.add_param("by", input_shape, 0.5)

    def forward(self, ctx, x):
        x += ctx.params["by"]
        return x

    def backward_input(self, ctx, dy):
        return dy

    def backward_params(self, ctx, dy):
        ctx.grads["by"] = dy.sum(0)


class Block(nn.Module):
    def __init__(self, width, rate=0.0):
        self.body = nn.Sequential({"linear": nn.Linear(width), "norm": nn.BatchNorm()})
        self.gain = nn.Parameter((width,), 0.5)
        self.rate = rate

    def forward(self, x):
        return x + self.gain * ops.dropout(ops.gelu(self.body(x)), self.rate)


class Everything(nn.Module):
    def __init__(self, table, *, rate=0.0, stem=None):
        self.table = nn.Parameter(table.shape, table)
        self.stem = stem or nn.Linear(4)
        self.shift = Shift()
        self.blocks = [Block(4, rate)] * 2
        self.heads = {"classes": nn.Linear(3)}
        self.rate = rate

    def forward(self, a, b, ids):
        x = self.shift(self.stem(a)) * self.shift(self.stem(b)) + self.table[ids].mean(1)
        if self.training and self.rate:
            x = x + 0.1 * ops.random_normal(x.shape)
        for block in self.blocks:
            x = block(x)
        return {"logits": self.heads["classes"](x), "again": x @ self.stem.weight, "ids": ids + 1}


@nn.loss
def both(output, target):
    error = output["again"] - target["a"]
    return ops.cross_entropy(output["logits"], target["label"]) + ops.mean(error**2)


def everything(backend="numpy", rate=0.0, comm=None, dtype="float64"):
    table = np.arange(20, dtype="float32").reshape(5, 4) / 20
    model = nn.Model(Everything(table, rate=rate), INPUTS, backend=backend, dtype=dtype)
    return nn.Trainer(model, both, optim.Adam(0.01, eps=1e-3), comm=comm)


def samples(count=10):
    rng = np.random.default_rng(2)
    a, b = rng.normal(size=(2, count, 4))
    x = {"a": a, "b": b, "ids": rng.integers(5, size=(count, 3))}
    return x, {"label": rng.integers(3, size=count), "a": a}


class Decoding(nn.Module):
    def __init__(self, layer):
        self.layer = layer

    def forward(self, x):
        return self.layer(x, x * x, causal=True)
