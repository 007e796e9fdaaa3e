"""`lora` and `merge_lora`: giving a model's weights low-rank adapters, and folding them in."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import FLOAT64, describe
from nativenn.nn._layers.adapter import Adapter, factor_names
from nativenn.nn._model.model import Model
from nativenn.nn._model.quantize import traced_uses
from nativenn.nn._names import listed
from nativenn.ops._indexing import take_op


def lora(model: Model, *patterns: str, rank: int = 8, alpha: float | None = None) -> Model:
    """Return a copy of ``model`` in which only new low-rank adapters learn.

    Each weight of a matrix product that ``patterns`` name, or each of all, acts as
    ``weight + alpha / rank * lora_B @ lora_A``. ``alpha`` is ``rank`` by default. ``lora_B`` starts
    at zero, so the copy first predicts as the model does. Quantized weights stay quantized.
    """
    op = "lora"
    _check_model(op, model)
    if model._root.adapters():
        raise ValueError(f"{op}: the model has adapters already; call nn.merge_lora first")
    settings = {"rank": rank, "alpha": rank if alpha is None else alpha, "by_columns": False}
    adapter, store = Adapter.checked(op, settings), model._store
    matrices = _product_weights(model)
    chosen: set[str] = set()
    for pattern in patterns or ("",):
        names = store.matching(op, (pattern,)) & matrices.keys()
        if not names:
            raise ValueError(
                f"{op}: {repr(pattern) if pattern else 'the model'} has no weight of a matrix "
                f"product; those that can be adapted are {listed(matrices)}"
            )
        chosen |= names

    rng, declared = np.random.default_rng(store.seed), model._root.parameters()
    adapters, factors = {}, {}
    for name in filter(chosen.__contains__, matrices):
        adapters[name] = adapter._replace(by_columns=matrices[name])
        a_shape, b_shape = adapters[name].shapes(declared[name].shape)
        a, b = factor_names(name)
        bound = 1 / math.sqrt(a_shape[1])
        factors[a], factors[b] = rng.uniform(-bound, bound, a_shape), np.zeros(b_shape)
    return _rebuilt(model, adapters, factors, frozen=store.names)


def merge_lora(model: Model) -> Model:
    """Return a copy of ``model`` whose adapters are added into their weights, with nothing frozen.

    A quantized weight that has an adapter becomes float32, since rounding would lose small changes.
    """
    op = "merge_lora"
    _check_model(op, model)
    adapters, store = model._root.adapters(), model._store
    if not adapters:
        raise ValueError(f"{op}: the model has no adapters; nn.lora returns one that has")
    merged = {}
    for name, adapter in adapters.items():
        left, right = adapter.factors(name, lambda factor: store.array(factor).astype(FLOAT64))
        merged[name] = (store.array(name) + left @ right).astype(model.dtype)
    return _rebuilt(model, {}, merged, frozen=())


def _check_model(op: str, model: object) -> None:
    if not isinstance(model, Model):
        raise TypeError(f"{op}: model must be an nn.Model, not {describe(model)}")


def _product_weights(model: Model) -> dict[str, bool]:
    """Say for each weight that can be adapted whether it is ``(inputs, outputs)``."""
    _, uses = traced_uses(model._network)
    found = {}
    for name, shape in model._network.quantizable().items():
        kernels = [use for use in uses.get(name, ()) if use is not None]
        if len(shape) != 2 or any(use.node.op is take_op for use in kernels):
            continue
        if kernels:
            found[name] = kernels[0].by_columns
        elif name.endswith("in_proj_weight"):  # Attention may split it before the products.
            found[name] = False
    return found


def _rebuilt(
    model: Model,
    adapters: Mapping[str, Adapter],
    new: Mapping[str, NDArray[Any]],
    frozen: Collection[str],
) -> Model:
    """Return a copy of a model with other adapters, and with ``new`` values for some tensors."""
    store, layers, inputs = model._store, model._root.layer, model._inputs.given()
    twin = Model.__new__(Model)
    twin._build(layers, inputs, model.backend, model.dtype, store.seed, model.winograd)
    twin._network.adapt({name: adapter._asdict() for name, adapter in adapters.items()})

    def fill(backend: Any, name: str, tensor: Any) -> None:
        backend.load(tensor, new[name] if name in new else store.array(name))

    twin._restore(
        model._describe(layers, inputs) | {"frozen": frozen},
        fill,
        {name: encoding for name, encoding in store.packed.items() if name not in new},
        store.packed.read,
    )
    return twin
