"""Recurrent layers. Sequences are ``(N, T, C)``, and time comes first only within a layer."""

import math
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, ClassVar

from nativenn import ops, traits
from nativenn._arguments import Shape, describe, flag, integer
from nativenn._graph.tensor import Tensor
from nativenn.nn._layers.activation import Dropout
from nativenn.nn._layers.base import SequenceLayer, built_in
from nativenn.nn._layers.context import InitContext
from nativenn.nn._layers.scope import Scope
from nativenn.ops._base import filled
from nativenn.ops._indexing import in_range
from nativenn.ops._random import fraction
from nativenn.ops._recurrent import gru_layer, lstm_layer, real_steps

MAX_STACKED = 1000
_TENSORS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


@dataclass(frozen=True)
class _Recurrent(SequenceLayer):
    hidden_size: int
    _: KW_ONLY
    num_layers: int = 1
    bidirectional: bool = False
    dropout: float = 0.0
    last_only: bool = False

    requires = (traits.Linear,)
    _gates: ClassVar[int]
    _states: ClassVar[tuple[str, ...]]
    _run: ClassVar[Any]

    def __post_init__(self) -> None:
        self._settle("hidden_size", integer, 1)
        self._settle("num_layers", integer, 1, MAX_STACKED)
        self._settle("bidirectional", flag)
        self._settle("dropout", fraction)
        self._settle("last_only", flag)

    @property
    def _directions(self) -> int:
        return 1 + self.bidirectional

    def output_shape(self, input_shape: Shape) -> Shape:
        steps, width = super().output_shape(input_shape)[0], self._directions * self.hidden_size
        return (width,) if self.last_only else (steps, width)

    def init(self, ctx: InitContext, input_shape: Shape) -> None:
        hidden, rows = self.hidden_size, self._gates * self.hidden_size
        draw = partial(ctx.rng.uniform, -1 / math.sqrt(hidden), 1 / math.sqrt(hidden))
        for layer in range(self.num_layers):
            inputs = self._directions * hidden if layer else input_shape[1]
            shapes = (rows, inputs), (rows, hidden), (rows,), (rows,)
            for reverse in range(self._directions):
                for name, shape in zip(_names(layer, reverse), shapes, strict=True):
                    ctx.add_param(name, shape, draw)

    def _trace(
        self,
        scope: Scope,
        x: Tensor,
        state: Any = None,
        *,
        lengths: Any = None,
        return_state: bool = False,
    ) -> Any:
        first, last = self._first_states(scope, x, state), list[Any]()
        x = ops.swapaxes(x, 0, 1)
        if lengths is not None:
            lengths = _checked_lengths(scope, lengths, x)
            # A NaN in the padding would reach the gradient of weight_ih, though times zero.
            x = ops.where(real_steps(lengths, len(x)), x, 0)
        for layer in range(self.num_layers):
            inputs, outputs = Dropout(self.dropout)(x) if layer else x, []
            for reverse in (False, True)[: self._directions]:
                tensors = [scope.tensor(name) for name in _names(layer, reverse)]
                y, *states = self._run(inputs, tensors, first[len(last)], lengths, reverse)
                outputs.append(y)
                last.append(states)
            x = ops.concat(outputs, axis=2)
        if self.last_only:
            y = ops.concat([h for h, *_ in last[-self._directions :]], axis=1)
        else:
            y = ops.swapaxes(x, 0, 1)
        if not flag(scope.info.label, "return_state", return_state):
            return y
        stacked = tuple(map(ops.stack, zip(*last, strict=True)))
        return y, stacked if len(stacked) > 1 else stacked[0]

    def _first_states(self, scope: Scope, x: Tensor, state: Any) -> list[list[Tensor]]:
        """Return what each direction of each layer starts from."""
        op, names = scope.info.label, self._states
        shape = (self.num_layers * self._directions, len(x), self.hidden_size)
        if state is None:
            return [[filled(shape[1:], 0, x.dtype)] * len(names)] * shape[0]
        given = state if isinstance(state, (tuple, list)) else [state]
        if len(given) != len(names):
            found = f"{len(given)} tensors" if given is state else describe(state)
            raise TypeError(f"{op}: state must be {' and '.join(names)}, not {found}")
        tensors = [scope.floats(t) for t in given]
        for name, t in zip(names, tensors, strict=True):
            if t.shape != shape:
                raise ValueError(
                    f"{op}: the state {name} has shape {t.shape}, but must be "
                    f"(layers * directions, N, H), which is {shape}"
                )
        return [[t[i] for t in tensors] for i in range(shape[0])]


def _names(layer: int, reverse: int) -> list[str]:
    return [f"{name}_l{layer}{'_reverse' * reverse}" for name in _TENSORS]


def _checked_lengths(scope: Scope, given: Any, x: Tensor) -> Any:
    op, lengths, (steps, batch, _) = scope.info.label, scope.integers("lengths", given), x.shape
    if lengths.shape != (batch,):
        raise ValueError(f"{op}: lengths has shape {lengths.shape}, but must have {(batch,)}")
    return in_range(f"{op}: length", lengths, steps + 1, f"a sequence of {steps} steps")


@built_in
class LSTM(_Recurrent):
    """Long short-term memory, called as ``(x, state=None, *, lengths=None, return_state=False)``.

    It gives ``(N, T, directions * H)``, or with ``last_only`` the top layer's final hidden states,
    ``(N, directions * H)``. A state is ``(h, c)``, each ``(layers * directions, N, H)``. Sample
    ``n`` has only its first ``lengths[n]`` steps, and its outputs after those are 0. ``dropout``
    applies between layers. All tensors start uniform within ``1 / sqrt(H)``.
    """

    _gates, _states, _run = 4, ("h", "c"), staticmethod(lstm_layer)


@built_in
class GRU(_Recurrent):
    """Gated recurrent units. It is made and called as `LSTM` is, and its state is ``h`` alone."""

    _gates, _states, _run = 3, ("h",), staticmethod(gru_layer)
