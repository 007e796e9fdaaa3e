"""Batch normalisation. Statistics are taken over all axes but that of the channels."""

from abc import abstractmethod

from nativenn._arguments import Shape, flag, non_negative
from nativenn.traits._call import CheckedCall, require_shape
from nativenn.traits._epilogue import Clip, check_clip, check_residual, given_clip
from nativenn.traits._kernel import kernel
from nativenn.traits.backend import Backend, T, Unsupported


class BatchNorm(Backend[T]):
    """Statistics and normalisation of the channels on axis 1. A large mean costs no digits."""

    @kernel(optional=True)
    def batch_moments(self, x: T, *, out: tuple[T, T] | None = None) -> tuple[T, T]:
        """Return each channel's mean and biased variance, which are NaN for an empty batch."""
        call = CheckedCall(self, "batch_moments", x=x)
        channels = _channels(call, x, 1)
        mean, var = call.outputs(out, channels, channels)
        self._batch_moments(mean, var, call.input(x))
        return mean, var

    @kernel()
    def batch_norm(
        self, x: T, mean: T, var: T, weight: T, bias: T, *, eps: float = 1e-5, out: T | None = None
    ) -> T:
        """Return ``(x - mean) / sqrt(var + eps) * weight + bias``."""
        vectors = {"mean": mean, "var": var, "weight": weight, "bias": bias}
        call = CheckedCall(self, "batch_norm", x=x, **vectors)
        _channels(call, x, 1, **vectors)
        eps = non_negative(call.op, "eps", eps)
        out = call.output(out, x.shape)
        mean, var, weight, bias = map(call.input, vectors.values())
        self._batch_norm(out, call.input(x, in_place=True), mean, var, weight, bias, eps)
        return out

    @kernel(optional=True)
    def batch_norm_backward(
        self,
        dy: T,
        x: T,
        mean: T,
        var: T,
        weight: T,
        *,
        eps: float = 1e-5,
        training: bool = True,
        out: tuple[T, T, T] | None = None,
    ) -> tuple[T, T, T]:
        """Return ``(dx, dweight, dbias)``.

        With ``inv = 1 / sqrt(var + eps)`` and ``xhat = (x - mean) * inv``, ``dbias`` sums ``dy``
        and ``dweight`` sums ``dy * xhat``. In ``training``, the statistics are those of ``x``, and
        ``dx = weight * inv * (dy - (dbias + xhat * dweight) / count)``. Otherwise they are
        constants, and ``dx = weight * inv * dy``.
        """
        inputs = {"dy": dy, "x": x, "mean": mean, "var": var, "weight": weight}
        call = CheckedCall(self, "batch_norm_backward", **inputs)
        call.alike(x=x, dy=dy)
        channels = _channels(call, x, 1, mean=mean, var=var, weight=weight)
        eps, training = non_negative(call.op, "eps", eps), flag(call.op, "training", training)
        dx, dweight, dbias = call.outputs(out, x.shape, channels, channels)
        dy, x, mean, var, weight = map(call.input, inputs.values())
        self._batch_norm_backward(dx, dweight, dbias, dy, x, mean, var, weight, eps, training)
        return dx, dweight, dbias

    @abstractmethod
    def _batch_norm(self, out: T, x: T, mean: T, var: T, weight: T, bias: T, eps: float) -> None:
        """``out`` may be ``x``."""

    def _batch_moments(self, mean: T, var: T, x: T) -> None:
        raise Unsupported(f"{self.name} has no batch_moments")

    def _batch_norm_backward(
        self,
        dx: T,
        dweight: T,
        dbias: T,
        dy: T,
        x: T,
        mean: T,
        var: T,
        weight: T,
        eps: float,
        training: bool,
    ) -> None:
        raise Unsupported(f"{self.name} has no batch_norm_backward")


class ChannelsLastBatchNorm(Backend[T]):
    """Batch normalisation of ``(N, *spatial, C)``, fused with a residual and a clip."""

    @kernel(from_hook=lambda clip, **_: {"clip": given_clip(clip)})
    def batch_norm_nhwc(
        self,
        x: T,
        mean: T,
        var: T,
        weight: T,
        bias: T,
        *,
        residual: T | None = None,
        clip: Clip | None = None,
        eps: float = 1e-5,
        out: T | None = None,
    ) -> T:
        """Return ``(x - mean) / sqrt(var + eps) * weight + bias + residual``, clipped to ``clip``.

        ``clip`` is ``(low, high)``, and keeps NaN.
        """
        vectors = {"mean": mean, "var": var, "weight": weight, "bias": bias}
        call = CheckedCall(self, "batch_norm_nhwc", x=x, **vectors)
        _channels(call, x, -1, **vectors)
        check_residual(call, residual, x.shape)
        clip, eps = check_clip(call, clip), non_negative(call.op, "eps", eps)
        out = call.output(out, x.shape)
        mean, var, weight, bias = map(call.input, vectors.values())
        x, residual = call.input(x, in_place=True), call.optional_input(residual, in_place=True)
        self._batch_norm_nhwc(out, x, mean, var, weight, bias, residual, clip, eps)
        return out

    @kernel(from_hook=lambda y, clip, **_: {"clip": None if y is None else clip})
    def batch_norm_nhwc_backward(
        self,
        dy: T,
        x: T,
        mean: T,
        var: T,
        weight: T,
        *,
        y: T | None = None,
        clip: Clip | None = None,
        eps: float = 1e-5,
        training: bool = True,
        out: tuple[T, T, T] | None = None,
    ) -> tuple[T, T, T]:
        """Return ``(dx, dweight, dbias)``, as `BatchNorm.batch_norm_backward` does.

        Given the forward result ``y`` and its ``clip``, ``dy`` counts as 0 where ``y <= low`` or
        ``y >= high``, with both limits rounded to the tensors' type.
        """
        vectors = {"mean": mean, "var": var, "weight": weight}
        call = CheckedCall(self, "batch_norm_nhwc_backward", dy=dy, x=x, **vectors)
        call.alike(x=x, dy=dy)
        channels = _channels(call, x, -1, **vectors)
        if (y is None) != (clip is None):
            raise call.error("only one of y and clip is given, but they must come together")
        if y is not None:
            call.floating("y", y)
            call.alike(x=x, y=y)
        clip = check_clip(call, clip)
        eps, training = non_negative(call.op, "eps", eps), flag(call.op, "training", training)
        dx, dweight, dbias = call.outputs(out, x.shape, channels, channels)
        mean, var, weight = map(call.input, vectors.values())
        dy, x, y = call.input(dy, in_place=True), call.input(x), call.optional_input(y)
        self._batch_norm_nhwc_backward(
            dx, dweight, dbias, dy, x, mean, var, weight, y, clip, eps, training
        )
        return dx, dweight, dbias

    @abstractmethod
    def _batch_norm_nhwc(
        self,
        out: T,
        x: T,
        mean: T,
        var: T,
        weight: T,
        bias: T,
        residual: T | None,
        clip: Clip,
        eps: float,
    ) -> None:
        """``out`` may be ``x`` or ``residual``. No clip comes as ``(-inf, inf)``."""

    @abstractmethod
    def _batch_norm_nhwc_backward(
        self,
        dx: T,
        dweight: T,
        dbias: T,
        dy: T,
        x: T,
        mean: T,
        var: T,
        weight: T,
        y: T | None,
        clip: Clip,
        eps: float,
        training: bool,
    ) -> None:
        """``dx`` may be ``dy``."""


def _channels(call: CheckedCall, x: T, axis: int, **vectors: T) -> Shape:
    shapes = {name: vector.shape for name, vector in vectors.items()}
    return channel_shape(call.op, x.shape, axis, **shapes)


def channel_shape(op: str, x: Shape, axis: int, **vectors: Shape) -> Shape:
    """Return the shape of a vector with one entry per channel, which ``vectors`` must have."""
    if len(x) < 2:
        layout = "(N, C, *spatial)" if axis == 1 else "(N, *spatial, C)"
        raise ValueError(f"{op}: x has shape {x}, but must be {layout}")
    for name, vector in vectors.items():
        require_shape(op, name, vector, (x[axis],), "to match the channels of x")
    return (x[axis],)
