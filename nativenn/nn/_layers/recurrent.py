"""Recurrent layers. Sequences are ``(N, T, C)``, and time comes first only within a layer."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, ClassVar

from nativenn import ops
from nativenn._arguments import Shape, describe, flag, integer, probability
from nativenn._graph.tensor import Tensor
from nativenn.nn._layers.base import built_in
from nativenn.nn._layers.builtin import BuiltInLayer, checks_input, scope_of, sequence_width
from nativenn.nn._layers.context import InitContext
from nativenn.nn._layers.scope import Scope
from nativenn.ops._base import filled
from nativenn.ops._indexing import in_range
from nativenn.ops._recurrent import gru_layer, lstm_layer, real_steps

MAX_STACKED = 1000
_TENSORS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


@dataclass(frozen=True)
class _Recurrent(BuiltInLayer):
    hidden_size: int
    _: KW_ONLY
    num_layers: int = 1
    bidirectional: bool = False
    dropout: float = 0.0
    last_only: bool = False

    _gates: ClassVar[int]
    _state_names: ClassVar[tuple[str, ...]]
    _run_direction: ClassVar[Callable[..., Any]]

    def __post_init__(self) -> None:
        self._check_setting("hidden_size", integer, 1)
        self._check_setting("num_layers", integer, 1, MAX_STACKED)
        self._check_setting("bidirectional", flag)
        self._check_setting("dropout", probability)
        self._check_setting("last_only", flag)

    @property
    def _directions(self) -> tuple[bool, ...]:
        """For each direction, whether it runs in reverse."""
        return (False, True) if self.bidirectional else (False,)

    def _input_sizes(self, sample: Shape) -> Shape:
        return (sequence_width(sample),)

    def _declare(self, ctx: InitContext, sizes: Shape) -> None:
        hidden, rows = self.hidden_size, self._gates * self.hidden_size
        draw = partial(ctx.rng.uniform, -1 / math.sqrt(hidden), 1 / math.sqrt(hidden))
        for layer in range(self.num_layers):
            inputs = len(self._directions) * hidden if layer else sizes[0]
            shapes = (rows, inputs), (rows, hidden), (rows,), (rows,)
            for reverse in self._directions:
                for name, shape in zip(_tensor_names(layer, reverse), shapes, strict=True):
                    ctx.add_param(name, shape, draw)

    @checks_input
    def forward(
        self, x: Tensor, state: Any = None, *, lengths: Any = None, return_state: bool = False
    ) -> Any:
        scope = scope_of(self)
        scope.declare(self._input_sizes(x.shape[1:]))
        batch, steps, _ = x.shape
        first_states = iter(self._first_states(scope, x, state))
        x = ops.swapaxes(x, 0, 1)
        if lengths is not None:
            lengths = _checked_lengths(scope, lengths, batch, steps)
            # A NaN in the padding would reach the gradient of weight_ih, though times zero.
            x = ops.where(real_steps(lengths, steps), x, 0)
        last_states = []
        for layer in range(self.num_layers):
            if layer:
                x = ops.dropout(x, self.dropout)
            outputs = []
            for reverse in self._directions:
                tensors = [scope.tensor(name) for name in _tensor_names(layer, reverse)]
                y, *last = self._run_direction(x, tensors, next(first_states), lengths, reverse)
                outputs.append(y)
                last_states.append(last)
            x = ops.concat(outputs, axis=2)
        if self.last_only:
            top_layer = last_states[-len(self._directions) :]
            y = ops.concat([h for h, *_ in top_layer], axis=1)
        else:
            y = ops.swapaxes(x, 0, 1)
        if not flag(scope.info.label, "return_state", return_state):
            return y
        stacked = tuple(map(ops.stack, zip(*last_states, strict=True)))
        return y, stacked if len(stacked) > 1 else stacked[0]

    def _first_states(self, scope: Scope, x: Tensor, state: Any) -> list[list[Tensor]]:
        """Return what each direction of each layer starts from."""
        names, count = self._state_names, self.num_layers * len(self._directions)
        shape = (count, x.shape[0], self.hidden_size)
        if state is None:
            zeros = filled(shape[1:], 0, x.dtype)
            return [[zeros for _ in names] for _ in range(count)]
        given = state if isinstance(state, (tuple, list)) else [state]
        if len(given) != len(names):
            found = f"{len(given)} tensors" if given is state else describe(state)
            raise TypeError(f"{scope.info.label}: state must be {' and '.join(names)}, not {found}")
        tensors = [scope.floats(t) for t in given]
        for name, t in zip(names, tensors, strict=True):
            if t.shape != shape:
                raise ValueError(
                    f"the state {name} has shape {t.shape}, but must be "
                    f"(layers * directions, N, H), which is {shape}"
                )
        return [[t[i] for t in tensors] for i in range(count)]


def _tensor_names(layer: int, reverse: bool) -> list[str]:
    suffix = f"_l{layer}_reverse" if reverse else f"_l{layer}"
    return [name + suffix for name in _TENSORS]


def _checked_lengths(scope: Scope, given: Any, batch: int, steps: int) -> Tensor:
    lengths = scope.integers("lengths", given)
    if lengths.shape != (batch,):
        raise ValueError(f"lengths has shape {lengths.shape}, but must have {(batch,)}")
    what = f"{scope.info.label}: length"
    checked: Tensor = in_range(what, lengths, steps + 1, "a sequence of {last} steps")
    return checked


@built_in
class LSTM(_Recurrent):
    """Long short-term memory, called as ``(x, state=None, *, lengths=None, return_state=False)``.

    It gives ``(N, T, directions * H)``, or with ``last_only`` the top layer's final hidden states,
    ``(N, directions * H)``. A state is ``(h, c)``, each ``(layers * directions, N, H)``. Sample
    ``n`` has only its first ``lengths[n]`` steps, and its outputs after those are 0. ``dropout``
    applies between layers. All tensors start uniform within ``1 / sqrt(H)``.
    """

    _gates = 4
    _state_names = ("h", "c")
    _run_direction = staticmethod(lstm_layer)


@built_in
class GRU(_Recurrent):
    """Gated recurrent units. It is made and called as `LSTM` is, and its state is ``h`` alone."""

    _gates = 3
    _state_names = ("h",)
    _run_direction = staticmethod(gru_layer)
