"""The dense layer."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from nativenn import ops, traits
from nativenn._arguments import Shape, flag, integer
from nativenn._graph.tensor import Tensor
from nativenn.nn._layers.base import TracedLayer, add_weights, built_in
from nativenn.nn._layers.context import InitContext
from nativenn.nn._layers.scope import Scope


@built_in
@dataclass(frozen=True)
class Linear(TracedLayer):
    """``x @ weight.T + bias`` over the last axis. ``weight`` is ``(out_features, in_features)``.

    The model infers ``in_features``. Both tensors start uniform within ``1 / sqrt(in_features)``.
    """

    out_features: int
    _: KW_ONLY
    bias: bool = True

    requires = (traits.Linear,)

    def __post_init__(self) -> None:
        self._settle("out_features", integer, 1)
        self._settle("bias", flag)

    def output_shape(self, input_shape: Shape) -> Shape:
        if not input_shape:
            raise ValueError("it needs an axis of features after the batch axis")
        return (*input_shape[:-1], self.out_features)

    def init(self, ctx: InitContext, input_shape: Shape) -> None:
        outputs = self.out_features
        add_weights(ctx, (outputs, input_shape[-1]), outputs if self.bias else None)

    def _trace(self, scope: Scope, x: Tensor) -> Any:
        return ops.linear(x, scope.tensor("weight"), scope.tensor("bias"))
