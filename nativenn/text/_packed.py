"""Running texts of different lengths as one row of tokens, so that no layer works on padding.

Only attention needs to know where a text ends. Its inputs are spread out to a row for each text.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn import Tensor, nn, ops
from nativenn._arguments import INT64
from nativenn._graph.plan import Plan
from nativenn._graph.tensor import Spec
from nativenn._graph.trace import tracing
from nativenn.models._pretrained.heads import WithHead
from nativenn.nn._layers.module import stand_in
from nativenn.nn._layers.scope import Scope, Tracer
from nativenn.nn._model.network import Network, Outputs, Shapes

_KEY = "packed texts"


def token_vectors(model: nn.Model, texts: Sequence[Sequence[int]]) -> NDArray[Any]:
    """Return the vectors ``(tokens, width)`` of all the texts' tokens, in order. None is empty."""
    lengths = np.array([len(text) for text in texts])
    is_real = np.arange(lengths.max()) < lengths[:, None]
    # A place past a text's end repeats its last token.
    token_at = is_real.cumsum().reshape(is_real.shape) - 1
    inputs = np.concatenate(texts), np.flatnonzero(is_real), token_at, lengths
    shapes = inputs[0].shape, token_at.shape
    workspace = model._idle.take()
    try:
        replay = workspace.get(_KEY, shapes)
        if replay is None:
            replay = workspace.bind(_KEY, shapes, partial(_plan, model._network), batched=True)
        replay.feed("x", inputs)
        replay.run()
        vectors: NDArray[Any] = replay.interface.fetch(replay)
        return vectors
    finally:
        model._idle.append(workspace)


def _plan(network: Network, shapes: Shapes) -> Plan:
    store, (row, grid) = network.store, shapes
    with tracing(store.dtype, store.backend) as trace:
        specs = [Spec(shape, INT64) for shape in (row, row, grid, grid[:1])]
        inputs = [trace.input(("x", i), spec) for i, spec in enumerate(specs)]
        scope = Scope(Tracer(frozen=store.frozen), network.root)
        with scope.entered():
            top = stand_in(scope)
            vectors = _states(top.backbone if isinstance(top, WithHead) else top, *inputs)
        return network.preparation.plan(trace.graph, Outputs.deliver(vectors))


def _states(backbone: Any, ids: Tensor, place_of: Tensor, token_at: Tensor, lengths: Tensor) -> Any:
    """``place_of`` has each token's flat index in the grid of texts. ``token_at`` undoes it."""
    if backbone.causal:  # A decoder's tokens see nothing after them, and so no padding.
        attention = backbone.attention(None)
    else:
        attention = partial(ops.attention, key_lengths=lengths)

    def to_grid(x: Tensor) -> Tensor:
        return ops.take(x.transpose(0, 2, 1, 3)[0], token_at, 0).transpose(0, 2, 1, 3)

    def to_row(x: Tensor) -> Tensor:
        return ops.take(x.reshape(token_at.size, *x.shape[2:]), place_of, 0)[None]

    def attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        heads = attention(to_grid(q), to_grid(k), to_grid(v), **options)
        return to_row(heads.transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3)

    positions = ops.broadcast_to(backbone.positions(ops.take(ids, token_at)), token_at.shape)
    return backbone.states(ids[None], to_row(positions), attend)[0]
