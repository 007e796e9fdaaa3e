"""The dense layer."""

from dataclasses import KW_ONLY, dataclass

from nativenn import ops
from nativenn._arguments import Shape, flag, integer
from nativenn._graph.tensor import Tensor
from nativenn.nn._layers.base import built_in
from nativenn.nn._layers.builtin import BuiltInLayer, add_weights, checks_input, last_length
from nativenn.nn._layers.context import InitContext


@built_in
@dataclass(frozen=True)
class Linear(BuiltInLayer):
    """``x @ weight.T + bias`` over the last axis. ``weight`` is ``(out_features, in_features)``.

    The model infers ``in_features``. Both tensors start uniform within ``1 / sqrt(in_features)``.
    """

    out_features: int
    _: KW_ONLY
    bias: bool = True

    _shadowed = ("bias",)

    def __post_init__(self) -> None:
        self._check_setting("out_features", integer, 1)
        self._check_setting("bias", flag)

    def _input_sizes(self, sample: Shape) -> Shape:
        return (last_length(sample),)

    def _declare(self, ctx: InitContext, sizes: Shape) -> None:
        add_weights(ctx, (self.out_features, *sizes), self.out_features if self.bias else None)

    @checks_input
    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias)
