"""Batch normalisation."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from nativenn import traits
from nativenn.nn._layer import JointLayer, built_in
from nativenn.traits._values import Shape, flag, non_negative

if TYPE_CHECKING:
    from nativenn.nn._context import Context
    from nativenn.nn._graph import InitContext


@built_in
@dataclass(frozen=True, kw_only=True)
class BatchNorm(JointLayer):
    """``(x - mean) / sqrt(var + eps) * weight + bias`` for each channel of ``(N, C, *spatial)``.

    Training uses the batch's statistics, and moves the running ones by ``momentum`` toward its
    mean and unbiased variance. The running ones serve otherwise: in `predict`, when the layer is
    frozen, and for a batch with a single value per channel, which has no variance.
    """

    eps: float = 1e-5
    momentum: float = 0.1
    affine: bool = True

    requires = (traits.BatchNorm, traits.Scale, traits.Axpy)

    def __post_init__(self) -> None:
        self._settle("eps", non_negative)
        self._settle("momentum", non_negative)
        self._settle("affine", flag)
        if self.momentum > 1:
            raise ValueError(f"BatchNorm: momentum is {self.momentum}, but must be from 0 to 1")

    def output_shape(self, input_shape: Shape) -> Shape:
        if not input_shape:
            raise ValueError("it needs an axis of channels after the batch axis")
        return input_shape

    def init(self, ctx: "InitContext", input_shape: Shape) -> None:
        channels = input_shape[:1]
        if self.affine:
            ctx.add_param("weight", channels, 1.0)
            ctx.add_param("bias", channels, 0.0)
        ctx.add_state("running_mean", channels, 0.0)
        ctx.add_state("running_var", channels, 1.0)
        ctx.add_state("num_batches_tracked", (), 0, "int64")

    def forward(self, ctx: "Context", x: Any) -> Any:
        backend, channels = ctx.backend, x.shape[1:2]
        count = x.shape[0] * math.prod(x.shape[2:])
        training = ctx.training and count > 1
        mean, var = running = ctx.state["running_mean"], ctx.state["running_var"]
        if training:
            mean, var = backend.batch_moments(x, out=(ctx.empty(channels), ctx.empty(channels)))
            for old, new, factor in zip(
                running, (mean, var), (1, count / (count - 1)), strict=True
            ):
                backend.scale(old, 1 - self.momentum)
                backend.axpy(old, self.momentum * factor, new)
            ctx._each_pass(_increment, ctx.state["num_batches_tracked"])
        if self.affine:
            weight, bias = ctx.params["weight"], ctx.params["bias"]
        else:
            weight, bias = ctx.empty(channels), ctx.empty(channels)
            backend.fill_scalar(weight, 1.0)
            backend.fill_scalar(bias, 0.0)
        ctx._kept = (x, mean, var, weight), training
        return backend.batch_norm(x, mean, var, weight, bias, eps=self.eps, out=ctx.empty(x.shape))

    def _backward(self, ctx: "Context", dy: Any, param_grads: bool, input_grad: bool) -> Any:
        inputs, training = ctx._kept
        wanted = param_grads and self.affine
        grads = [ctx.grads[n] if wanted else ctx.empty(dy.shape[1:2]) for n in ("weight", "bias")]
        out = (ctx.empty(dy.shape), *grads)
        ctx.backend.batch_norm_backward(dy, *inputs, eps=self.eps, training=training, out=out)
        return out[0]


def _increment(backend: Any, counter: Any) -> None:
    backend.load(counter, backend.to_numpy(counter) + 1)
