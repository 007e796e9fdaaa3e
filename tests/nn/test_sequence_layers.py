"""Embeddings, attention and recurrent layers beside PyTorch's, with options in combination."""

from dataclasses import dataclass
from operator import methodcaller
from typing import Any

import numpy as np
import pytest

from nativenn import nn, ops, optim
from nativenn._graph.trees import flatten
from tests.bounds import assert_within
from tests.graph.backends import on
from tests.nn.support import SAME_FORMULA, assert_same_state, to_torch, torch_state

N, L, S, E = 3, 4, 5, 6
_rng = np.random.default_rng(2)


def _floats(*shape):
    return _rng.normal(size=(N, *shape))


def _mask(*shape):
    """Return random booleans that leave each query its first key. PyTorch gives NaN otherwise."""
    return (_floats(*shape) > -0.5) | (np.arange(shape[-1]) == 0)


class Calling(nn.Module):
    """Calls a layer with the model's inputs, and joins all its results into one row a sample."""

    def __init__(self, layer, **constants):
        self.layer, self.constants = layer, constants

    def forward(self, **inputs):
        states = [inputs.pop(name).transpose(1, 0, 2) for name in "hc" if name in inputs]
        if states:
            inputs["state"] = tuple(states) if len(states) == 2 else states[0]
        first = [inputs.pop("x")] if "x" in inputs else []
        y, *states = flatten(self.layer(*first, **inputs, **self.constants))[0]
        parts = [y, *(state.transpose(1, 0, 2) for state in states)]
        return ops.concat([part.reshape(len(y), -1) for part in parts], axis=1)


@dataclass
class Case:
    """Our module, a batch, a maker of the twin layer, and ``call(torch, twin, **batch)``."""

    module: Calling
    batch: dict
    make: Any
    call: Any

    def model(self, backend):
        inputs = {
            name: nn.Input(array.shape[1:], array.dtype) for name, array in self.batch.items()
        }
        model = nn.Model(self.module, inputs, backend=backend, dtype="float64")
        noise = np.random.default_rng(3)
        state = model.state_dict()
        model.load_state_dict({k: v + noise.normal(0, 0.2, v.shape) for k, v in state.items()})
        return model

    def twin(self, torch, model):
        twin = to_torch(torch, model, torch.nn.ModuleDict({"layer": self.make(torch.nn)}))
        inputs = {
            name: torch.tensor(array, requires_grad=array.dtype.kind == "f")
            for name, array in self.batch.items()
        }
        return twin, inputs, lambda: self.call(torch, twin.layer, **inputs).reshape(N, -1)


def embedding(*shape, **options):
    batch = {"x": _rng.integers(4, size=(N, *shape), dtype=np.int32)}
    return Case(
        Calling(nn.Embedding(4, 3, **options)),
        batch,
        lambda t: t.Embedding(4, 3, **options),
        lambda torch, twin, x: twin(x),
    )


def _torch_mask(torch, heads, queries, keys, mask=None, key_mask=None, causal=False):
    """Return all the masks as the one of floats, ``(N * heads, L, S)``, that PyTorch takes."""
    total = torch.zeros(N, heads, queries, keys, dtype=torch.float64)
    if mask is not None:
        mask = torch.as_tensor(mask)
        mask = mask[:, None] if mask.ndim == 3 else mask
        total = total + (mask if mask.is_floating_point() else mask.double().log())
    if key_mask is not None:
        total = total + key_mask[:, None, None].double().log()
    if causal:
        total = total + torch.ones(queries, keys).tril(keys - queries).log()
    return total.flatten(0, 1)


def attention(heads, constants=None, bias=True, **batch):
    batch, constants = {"query": _floats(L, E), **batch}, constants or {}
    key = batch.get("key", batch["query"])
    widths = {"kdim": key.shape[2], "vdim": batch.get("value", key).shape[2]}

    def call(torch, twin, query, key=None, value=None, **masks):
        key = query if key is None else key
        mask = _torch_mask(torch, heads, query.shape[1], key.shape[1], **masks, **constants)
        return twin(query, key, key if value is None else value, attn_mask=mask)[0]

    return Case(
        Calling(nn.MultiheadAttention(heads, bias=bias), **constants),
        batch,
        lambda t: t.MultiheadAttention(E, heads, bias=bias, batch_first=True, **widths),
        call,
    )


def encoder(options, constants=None, **batch):
    constants = constants or {}
    return Case(
        Calling(nn.TransformerEncoderLayer(2, 7, dropout=0.0, **options), **constants),
        {"x": _floats(L, E), **batch},
        lambda t: t.TransformerEncoderLayer(E, 2, 7, 0.0, batch_first=True, **options),
        lambda torch, twin, x, **masks: twin(x, _torch_mask(torch, 2, L, L, **masks, **constants)),
    )


def decoder(options, **masks):
    def call(torch, twin, x, memory, key_mask=None, memory_mask=None, memory_key_mask=None):
        own = _torch_mask(torch, 2, L, L, key_mask=key_mask, causal=True)
        return twin(x, memory, own, _torch_mask(torch, 2, L, S, memory_mask, memory_key_mask))

    return Case(
        Calling(nn.TransformerDecoderLayer(2, 7, dropout=0.0, **options), causal=True),
        {"x": _floats(L, E), "memory": _floats(S, E), **masks},
        lambda t: t.TransformerDecoderLayer(E, 2, 7, 0.0, batch_first=True, **options),
        call,
    )


def recurrent(kind, *, lengths=None, start=False, last_only=False, return_state=False, **options):
    directions = 1 + options.get("bidirectional", False)
    batch = {"x": _floats(L, 2)} | ({} if lengths is None else {"lengths": np.array(lengths)})
    for name in {"LSTM": "hc", "GRU": "h"}[kind] if start else "":
        batch[name] = _floats(options.get("num_layers", 1) * directions, 3)

    def call(torch, twin, x, lengths=None, **start):
        rnn, first = torch.nn.utils.rnn, [t.transpose(0, 1) for t in start.values()]
        if lengths is not None:
            x = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        y, last = twin(x, first[0] if len(first) == 1 else tuple(first) or None)
        if lengths is not None:
            y, _ = rnn.pad_packed_sequence(y, batch_first=True, total_length=L)
        last = [t.transpose(0, 1) for t in (last if kind == "LSTM" else [last])]
        parts = [last[0][:, -directions:] if last_only else y, *last * return_state]
        return torch.cat([part.flatten(1) for part in parts], 1)

    return Case(
        Calling(getattr(nn, kind)(3, last_only=last_only, **options), return_state=return_state),
        batch,
        lambda t: getattr(t, kind)(2, 3, batch_first=True, **options),
        call,
    )


CAUSAL, DEEP = {"causal": True}, {"num_layers": 2, "bidirectional": True}
CASES = {
    "embedding": embedding(2, 3),
    "embedding-padding": embedding(L, padding_idx=-2),
    "embedding-one-id": embedding(padding_idx=0),
    "self": attention(2),
    "self-one-head-no-bias": attention(1, CAUSAL, bias=False),
    "self-larger-than-its-weight": attention(2, CAUSAL, query=_floats(E + 1, E)),
    "self-all-masks": attention(3, CAUSAL, mask=_mask(L, L), key_mask=_mask(L)),
    "self-learned-mask": attention(2, CAUSAL, mask=_floats(2, L, L), key_mask=_mask(L)),
    "cross": attention(2, {"mask": _mask(L, S)[0]}, key=_floats(S, E), key_mask=_mask(S) * 1),
    "cross-causal": attention(3, CAUSAL, key=_floats(S, E), value=_floats(S, E), bias=False),
    "cross-widths": attention(2, key=_floats(S, 2), value=_floats(S, 3), mask=_mask(2, L, S)),
    "cross-one-query": attention(2, query=_floats(1, E), key=_floats(S, 2), mask=_floats(1, S)),
    "encoder": encoder({}),
    "encoder-gelu": encoder({"activation": "gelu"}, key_mask=_mask(L), mask=_floats(L, L)),
    "encoder-norm-first": encoder({"norm_first": True}, CAUSAL, key_mask=_mask(L)),
    "decoder": decoder({}, key_mask=_mask(L), memory_key_mask=_mask(S)),
    "decoder-norm-first": decoder({"norm_first": True}, memory_mask=_mask(L, S)),
}
for kind in ("LSTM", "GRU"):
    CASES |= {
        kind: recurrent(kind),
        f"{kind}-state": recurrent(kind, start=True, return_state=True, num_layers=3),
        f"{kind}-last": recurrent(kind, lengths=[2, 4, 1], last_only=True, **DEEP),
        f"{kind}-all": recurrent(kind, lengths=[3, 1, 2], start=True, return_state=True, **DEEP),
    }


def after_conv(layer, make):
    """Return a case of a layer with one argument, and with parameters below it."""
    return Case(
        Calling(nn.Sequential([nn.ConvTranspose1d(4, 2), layer])),
        {"x": 3 * _floats(2, 4)},
        lambda t: t.Sequential(t.ConvTranspose1d(2, 4, 2), make(t)),
        lambda torch, twin, x: twin(x),
    )


SIMPLE = {
    name: after_conv(getattr(nn, name)(), methodcaller(name))
    for name in ("GELU", "SiLU", "LeakyReLU", "ELU", "ReLU6", "Hardswish", "Softplus")
} | {
    "LayerNorm": after_conv(nn.LayerNorm(), lambda t: t.LayerNorm(5)),
    "RMSNorm": after_conv(nn.RMSNorm(), lambda t: t.RMSNorm(5, 1e-5)),
    "GroupNorm": after_conv(nn.GroupNorm(2), lambda t: t.GroupNorm(2, 4)),
}
RICHEST = ["embedding-padding", "self-learned-mask", "encoder-norm-first", "LSTM-all", "GRU-all"]


@on("reference", "chain", "cross")
@pytest.mark.parametrize("name", RICHEST)
def test_the_slow_backends_match_pytorch(torch, rng, backend, name):
    test_outputs_and_gradients_match_pytorch(torch, rng, backend, CASES[name])


@on("numpy", "native", "decomposing")
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_outputs_and_gradients_match_pytorch(torch, rng, backend, case):
    model = case.model(backend)
    twin, inputs, run = case.twin(torch, model)
    y = run()
    dy = rng.normal(size=y.shape)
    y.backward(torch.from_numpy(dy))
    assert_within(model.predict(case.batch), y.detach(), SAME_FORMULA)
    assert_within(model.forward(case.batch, training=True), y.detach(), SAME_FORMULA)
    dx = {name: t.grad.numpy() for name, t in inputs.items() if t.requires_grad}
    assert_same_state(model.backward(dy, input_grad=bool(dx)) or {}, dx, SAME_FORMULA)
    grads = {name: param.grad.numpy() for name, param in twin.named_parameters()}
    assert_same_state(model.gradients(), grads, SAME_FORMULA)


@pytest.mark.parametrize("case", [*CASES.values(), *SIMPLE.values()], ids=[*CASES, *SIMPLE])
def test_twenty_steps_from_pytorchs_weights_match(torch, rng, case):
    model = case.model("native")
    twin, _, run = case.twin(torch, model)
    torch.manual_seed(0)
    twin.layer = case.make(torch.nn).double()
    assert model.load_state_dict(twin.state_dict()) == ([], [])
    target, settings = rng.normal(size=run().shape), {"momentum": 0.9, "weight_decay": 0.01}
    trainer = nn.Trainer(model, nn.MseLoss(), optim.Sgd(0.1, **settings))
    optimizer = torch.optim.SGD(twin.parameters(), 0.1, **settings)
    for _ in range(20):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(run(), torch.from_numpy(target))
        loss.backward()
        optimizer.step()
        assert_within(trainer.step(case.batch, target), loss.item(), SAME_FORMULA)
    assert_same_state(model, torch_state(twin), SAME_FORMULA)
