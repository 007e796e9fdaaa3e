"""Normalisation within each sample, which keeps its digits when the mean is large.

Each operation cuts ``x`` into sets of ``n`` elements. With ``inv = 1 / sqrt(var + eps)`` for a
set's biased variance, and ``xhat = (x - mean) * inv``, it returns ``xhat * weight + bias``.

A backward pass finds the statistics again. ``dbias`` sums ``dy``, ``dweight`` sums ``dy * xhat``,
and with ``g = dy * weight``, ``dx = inv * (g - sum(g) / n - xhat * sum(g * xhat) / n)``.
"""

from abc import abstractmethod

from nativenn._arguments import Shape, integer, non_negative
from nativenn.traits._call import CheckedCall, require_shape
from nativenn.traits._kernel import kernel
from nativenn.traits.backend import Backend, T, Unsupported
from nativenn.traits.norm import channel_shape


class LayerNorm(Backend[T]):
    """Normalisation along the last axis, whose length ``weight`` and ``bias`` have."""

    @kernel()
    def layer_norm(self, x: T, weight: T, bias: T, *, eps: float = 1e-5, out: T | None = None) -> T:
        """Return ``(x - mean) / sqrt(var + eps) * weight + bias``."""
        call = CheckedCall(self, "layer_norm", x=x, weight=weight, bias=bias)
        feature_shape(call.op, x.shape, weight=weight.shape, bias=bias.shape)
        out, (x, weight, bias) = _forward(call, out, x, weight, bias)
        self._layer_norm(out, x, weight, bias, non_negative(call.op, "eps", eps))
        return out

    @kernel(optional=True)
    def layer_norm_backward(
        self, dy: T, x: T, weight: T, *, eps: float = 1e-5, out: tuple[T, T, T] | None = None
    ) -> tuple[T, T, T]:
        """Return ``(dx, dweight, dbias)``."""
        call = CheckedCall(self, "layer_norm_backward", dy=dy, x=x, weight=weight)
        feature_shape(call.op, x.shape, weight=weight.shape)
        eps = non_negative(call.op, "eps", eps)
        dx, dweight, dbias, dy, x, weight = _backward(call, out, 3, dy, x, weight)
        self._layer_norm_backward(dx, dweight, dbias, dy, x, weight, eps)
        return dx, dweight, dbias

    @abstractmethod
    def _layer_norm(self, out: T, x: T, weight: T, bias: T, eps: float) -> None:
        """``out`` may be ``x``."""

    def _layer_norm_backward(
        self, dx: T, dweight: T, dbias: T, dy: T, x: T, weight: T, eps: float
    ) -> None:
        """``dx`` may be ``dy``."""
        raise Unsupported(f"{self.name} has no layer_norm_backward")


class RmsNorm(Backend[T]):
    """As `LayerNorm`, with a mean of 0 and no bias. So ``dx`` lacks the term ``sum(g) / n``."""

    @kernel()
    def rms_norm(self, x: T, weight: T, *, eps: float = 1e-5, out: T | None = None) -> T:
        """Return ``x / sqrt(mean(x**2) + eps) * weight``."""
        call = CheckedCall(self, "rms_norm", x=x, weight=weight)
        feature_shape(call.op, x.shape, weight=weight.shape)
        out, (x, weight) = _forward(call, out, x, weight)
        self._rms_norm(out, x, weight, non_negative(call.op, "eps", eps))
        return out

    @kernel(optional=True)
    def rms_norm_backward(
        self, dy: T, x: T, weight: T, *, eps: float = 1e-5, out: tuple[T, T] | None = None
    ) -> tuple[T, T]:
        """Return ``(dx, dweight)``."""
        call = CheckedCall(self, "rms_norm_backward", dy=dy, x=x, weight=weight)
        feature_shape(call.op, x.shape, weight=weight.shape)
        eps = non_negative(call.op, "eps", eps)
        dx, dweight, dy, x, weight = _backward(call, out, 2, dy, x, weight)
        self._rms_norm_backward(dx, dweight, dy, x, weight, eps)
        return dx, dweight

    @abstractmethod
    def _rms_norm(self, out: T, x: T, weight: T, eps: float) -> None:
        """``out`` may be ``x``."""

    def _rms_norm_backward(self, dx: T, dweight: T, dy: T, x: T, weight: T, eps: float) -> None:
        """``dx`` may be ``dy``."""
        raise Unsupported(f"{self.name} has no rms_norm_backward")


class GroupNorm(Backend[T]):
    """Normalisation of each sample's ``C / groups`` neighbouring channels of ``(N, C, *spatial)``.

    ``weight`` and ``bias`` have an entry for each channel.
    """

    @kernel()
    def group_norm(
        self, x: T, weight: T, bias: T, groups: int, *, eps: float = 1e-5, out: T | None = None
    ) -> T:
        """Return ``(x - mean) / sqrt(var + eps) * weight + bias``."""
        call = CheckedCall(self, "group_norm", x=x, weight=weight, bias=bias)
        groups = check_groups(call.op, x.shape, groups, weight=weight.shape, bias=bias.shape)
        out, (x, weight, bias) = _forward(call, out, x, weight, bias)
        self._group_norm(out, x, weight, bias, groups, non_negative(call.op, "eps", eps))
        return out

    @kernel(optional=True)
    def group_norm_backward(
        self,
        dy: T,
        x: T,
        weight: T,
        groups: int,
        *,
        eps: float = 1e-5,
        out: tuple[T, T, T] | None = None,
    ) -> tuple[T, T, T]:
        """Return ``(dx, dweight, dbias)``."""
        call = CheckedCall(self, "group_norm_backward", dy=dy, x=x, weight=weight)
        groups = check_groups(call.op, x.shape, groups, weight=weight.shape)
        eps = non_negative(call.op, "eps", eps)
        dx, dweight, dbias, dy, x, weight = _backward(call, out, 3, dy, x, weight)
        self._group_norm_backward(dx, dweight, dbias, dy, x, weight, groups, eps)
        return dx, dweight, dbias

    @abstractmethod
    def _group_norm(self, out: T, x: T, weight: T, bias: T, groups: int, eps: float) -> None:
        """``out`` may be ``x``."""

    def _group_norm_backward(
        self, dx: T, dweight: T, dbias: T, dy: T, x: T, weight: T, groups: int, eps: float
    ) -> None:
        """``dx`` may be ``dy``."""
        raise Unsupported(f"{self.name} has no group_norm_backward")


def feature_shape(op: str, x: Shape, **vectors: Shape) -> Shape:
    """Return the shape of a vector as long as the last axis, which ``vectors`` must have."""
    if not x:
        raise ValueError(f"{op}: x has shape (), but needs an axis to normalise")
    for name, vector in vectors.items():
        require_shape(op, name, vector, x[-1:], "to match the last axis of x")
    return x[-1:]


def check_groups(op: str, x: Shape, groups: int, **vectors: Shape) -> int:
    """Return ``groups``, which must divide the channels. ``vectors`` need an entry for each."""
    (channels,) = channel_shape(op, x, 1)
    groups = integer(op, "groups", groups, 1, max(channels, 1))
    if channels % groups:
        raise ValueError(f"{op}: groups is {groups}, but must divide the {channels} channels of x")
    channel_shape(op, x, 1, **vectors)
    return groups


def _forward(call: CheckedCall, out: T | None, x: T, *vectors: T) -> tuple[T, list[T]]:
    out = call.output(out, x.shape)
    return out, [call.input(x, in_place=True), *map(call.input, vectors)]


def _backward(call: CheckedCall, out: object, count: int, dy: T, x: T, weight: T) -> list[T]:
    """Return the hook's tensors: ``count`` outputs, and then the inputs."""
    call.alike(x=x, dy=dy)
    shapes: list[Shape] = [x.shape, weight.shape, weight.shape]
    results = call.outputs(out, *shapes[:count])
    return [*results, call.input(dy, in_place=True), call.input(x), call.input(weight)]
