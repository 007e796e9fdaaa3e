"""Batch normalisation. Channels are on axis 1, and statistics are taken over all other axes."""

from abc import abstractmethod

from nativenn._arguments import Shape, flag, non_negative
from nativenn.traits._call import Call
from nativenn.traits.backend import Backend, T, Unsupported

__all__ = ["BatchNorm"]


class BatchNorm(Backend[T]):
    """Per-channel statistics and normalisation, which keep their digits when the mean is large."""

    def batch_moments(self, x: T, *, out: tuple[T, T] | None = None) -> tuple[T, T]:
        """Return each channel's mean and biased variance, which are NaN for an empty batch."""
        call = Call(self, "batch_moments", x=x)
        channels = _channels(call, x)
        mean, var = call.outputs(out, channels, channels)
        self._batch_moments(mean, var, call.input(x))
        return mean, var

    def batch_norm(
        self, x: T, mean: T, var: T, weight: T, bias: T, *, eps: float = 1e-5, out: T | None = None
    ) -> T:
        """Return ``(x - mean) / sqrt(var + eps) * weight + bias``."""
        vectors = {"mean": mean, "var": var, "weight": weight, "bias": bias}
        call = Call(self, "batch_norm", x=x, **vectors)
        _channels(call, x, **vectors)
        eps = non_negative(call.op, "eps", eps)
        out = call.output(out, x.shape)
        mean, var, weight, bias = map(call.input, vectors.values())
        self._batch_norm(out, call.input(x, in_place=True), mean, var, weight, bias, eps)
        return out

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
        call = Call(self, "batch_norm_backward", **inputs)
        call.alike(x=x, dy=dy)
        channels = _channels(call, x, mean=mean, var=var, weight=weight)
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


def _channels(call: Call, x: T, **vectors: T) -> Shape:
    """Return the shape of a vector with one entry per channel, which ``vectors`` must have."""
    if len(x.shape) < 2:
        raise call.error(f"x has shape {x.shape}, but must be (N, C, *spatial)")
    for name, vector in vectors.items():
        call.shaped(name, vector, x.shape[1:2], "to match the channels of x")
    return x.shape[1:2]
