"""Losses. A mean over no elements is NaN."""

from abc import abstractmethod

from nativenn._arguments import real
from nativenn.traits._call import CheckedCall, binary
from nativenn.traits._kernel import kernel
from nativenn.traits.backend import Backend, T, Unsupported


class Mse(Backend[T]):
    """Squared error. Its hooks' ``out`` may be either of their inputs."""

    @kernel(optional=True)
    def scaled_square_diff(self, a: T, b: T, scale: float, *, out: T | None = None) -> T:
        """Return ``scale * (a - b)**2``."""
        out, a, b = binary(self, "scaled_square_diff", out, a=a, b=b)
        self._scaled_square_diff(out, a, b, real("scaled_square_diff", "scale", scale))
        return out

    @kernel(optional=True)
    def scaled_diff(self, a: T, b: T, scale: float, *, out: T | None = None) -> T:
        """Return ``scale * (a - b)``."""
        out, a, b = binary(self, "scaled_diff", out, a=a, b=b)
        self._scaled_diff(out, a, b, real("scaled_diff", "scale", scale))
        return out

    @kernel()
    def mse(self, a: T, b: T) -> float:
        """Return the mean of ``(a - b)**2``."""
        call = CheckedCall(self, "mse", a=a, b=b)
        call.alike(a=a, b=b)
        return float(self._mse(call.input(a), call.input(b)))

    @abstractmethod
    def _mse(self, a: T, b: T) -> float: ...

    def _scaled_square_diff(self, out: T, a: T, b: T, scale: float) -> None:
        raise Unsupported(f"{self.name} has no scaled_square_diff")

    def _scaled_diff(self, out: T, a: T, b: T, scale: float) -> None:
        raise Unsupported(f"{self.name} has no scaled_diff")


class CrossEntropy(Backend[T]):
    """The loss of a classifier, from its logits."""

    @kernel(writes=("grad",))
    def cross_entropy(self, logits: T, labels: T, *, grad: T | None = None) -> float:
        """Return the mean of ``-log_softmax(logits, axis=1)`` at the labelled classes.

        ``logits`` is ``(N, C, *spatial)`` and ``labels`` is ``(N, *spatial)``. If ``grad`` is
        given, it is overwritten with ``(softmax(logits) - one_hot(labels)) / labels.size``.
        """
        call = CheckedCall(self, "cross_entropy", logits=logits)
        if len(logits.shape) < 2:
            raise call.error(f"logits has shape {logits.shape}, but must be (N, C, *spatial)")
        batch, classes, *spatial = logits.shape
        if grad is not None:
            call.output(grad, logits.shape, "grad")
        labels = call.positions("labels", labels, (batch, *spatial), classes, "the logits' classes")
        return float(self._cross_entropy(grad, call.input(logits), labels))

    @abstractmethod
    def _cross_entropy(self, grad: T | None, logits: T, labels: T) -> float:
        """``labels`` is int64, and in range."""
