"""The dense layer."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

from nativenn import traits
from nativenn.nn._layer import Layer, add_weights, built_in
from nativenn.traits._values import Shape, flag, integer

if TYPE_CHECKING:
    from nativenn.nn._context import Context
    from nativenn.nn._graph import InitContext


@built_in
@dataclass(frozen=True)
class Linear(Layer):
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

    def init(self, ctx: "InitContext", input_shape: Shape) -> None:
        outputs = self.out_features
        add_weights(ctx, (outputs, input_shape[-1]), outputs if self.bias else None)

    def forward(self, ctx: "Context", x: Any) -> Any:
        ctx._kept = x
        out = ctx.empty((*x.shape[:-1], self.out_features))
        return ctx.backend.linear(x, ctx.params["weight"], bias=ctx.params.get("bias"), out=out)

    def backward_input(self, ctx: "Context", dy: Any) -> Any:
        dx = ctx.empty(ctx._kept.shape)
        ctx.backend.matmul(_matrix(dy), ctx.params["weight"], out=_matrix(dx))
        return dx

    def backward_params(self, ctx: "Context", dy: Any) -> None:
        ctx.backend.matmul_tn(_matrix(dy), _matrix(ctx._kept), out=ctx.grads["weight"])
        if self.bias:
            ctx.backend.bias_grad(dy, out=ctx.grads["bias"])


def _matrix(t: Any) -> Any:
    return t.reshape((math.prod(t.shape[:-1]), t.shape[-1]))
