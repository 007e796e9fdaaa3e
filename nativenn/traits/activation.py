"""Activation functions. In their gradients, ``z`` is the forward output."""

from abc import abstractmethod

from nativenn._arguments import axis_of
from nativenn.traits._call import binary, unary
from nativenn.traits._kernel import kernel
from nativenn.traits.backend import Backend, T, Unsupported


class Sigmoid(Backend[T]):
    """The logistic function. Its hooks' ``out`` may be any of their inputs."""

    @kernel(function="sigmoid")
    def sigmoid(self, x: T, *, out: T | None = None) -> T:
        """Return ``1 / (1 + exp(-x))``."""
        out, x = unary(self, "sigmoid", out, x)
        self._sigmoid(out, x)
        return out

    @kernel(optional=True, function="sigmoid_grad")
    def sigmoid_grad(self, z: T, d: T, *, out: T | None = None) -> T:
        """Return ``d * z * (1 - z)``."""
        out, z, d = binary(self, "sigmoid_grad", out, z=z, d=d)
        self._sigmoid_grad(out, z, d)
        return out

    @abstractmethod
    def _sigmoid(self, out: T, x: T) -> None: ...

    def _sigmoid_grad(self, out: T, z: T, d: T) -> None:
        raise Unsupported(f"{self.name} has no sigmoid_grad")


class ReLU(Backend[T]):
    """The rectifier. Its hooks' ``out`` may be any of their inputs."""

    @kernel(function="relu")
    def relu(self, x: T, *, out: T | None = None) -> T:
        """Return ``max(x, 0)``, keeping NaN."""
        out, x = unary(self, "relu", out, x)
        self._relu(out, x)
        return out

    @kernel(optional=True, function="relu_grad")
    def relu_grad(self, z: T, d: T, *, out: T | None = None) -> T:
        """Return ``0 if z <= 0 else d``."""
        out, z, d = binary(self, "relu_grad", out, z=z, d=d)
        self._relu_grad(out, z, d)
        return out

    @abstractmethod
    def _relu(self, out: T, x: T) -> None: ...

    def _relu_grad(self, out: T, z: T, d: T) -> None:
        raise Unsupported(f"{self.name} has no relu_grad")


class Tanh(Backend[T]):
    """The hyperbolic tangent. Its hooks' ``out`` may be any of their inputs."""

    @kernel(function="tanh")
    def tanh(self, x: T, *, out: T | None = None) -> T:
        """Return ``tanh(x)``."""
        out, x = unary(self, "tanh", out, x)
        self._tanh(out, x)
        return out

    @kernel(optional=True, function="tanh_grad")
    def tanh_grad(self, z: T, d: T, *, out: T | None = None) -> T:
        """Return ``d * (1 - z * z)``."""
        out, z, d = binary(self, "tanh_grad", out, z=z, d=d)
        self._tanh_grad(out, z, d)
        return out

    @abstractmethod
    def _tanh(self, out: T, x: T) -> None: ...

    def _tanh_grad(self, out: T, z: T, d: T) -> None:
        raise Unsupported(f"{self.name} has no tanh_grad")


class Softmax(Backend[T]):
    """Softmax along an axis. Its hooks count ``axis`` from 0, and ``out`` may be any input.

    A line that holds NaN or ``+inf``, or nothing but ``-inf``, comes out as all NaN.
    """

    @kernel()
    def softmax(self, x: T, *, axis: int = -1, out: T | None = None) -> T:
        """Return ``exp(x) / sum(exp(x))``, without overflow."""
        out, x = unary(self, "softmax", out, x)
        self._softmax(out, x, axis_of("softmax", axis, x.shape))
        return out

    @kernel(optional=True)
    def softmax_grad(self, z: T, d: T, *, axis: int = -1, out: T | None = None) -> T:
        """Return ``z * (d - sum(z * d))``."""
        out, z, d = binary(self, "softmax_grad", out, z=z, d=d)
        self._softmax_grad(out, z, d, axis_of("softmax_grad", axis, z.shape))
        return out

    @kernel(optional=True)
    def log_softmax(self, x: T, *, axis: int = -1, out: T | None = None) -> T:
        """Return ``x - log(sum(exp(x)))``, without overflow."""
        out, x = unary(self, "log_softmax", out, x)
        self._log_softmax(out, x, axis_of("log_softmax", axis, x.shape))
        return out

    @kernel(optional=True)
    def log_softmax_grad(self, z: T, d: T, *, axis: int = -1, out: T | None = None) -> T:
        """Return ``d - exp(z) * sum(d)``."""
        out, z, d = binary(self, "log_softmax_grad", out, z=z, d=d)
        self._log_softmax_grad(out, z, d, axis_of("log_softmax_grad", axis, z.shape))
        return out

    @abstractmethod
    def _softmax(self, out: T, x: T, axis: int) -> None: ...

    def _softmax_grad(self, out: T, z: T, d: T, axis: int) -> None:
        raise Unsupported(f"{self.name} has no softmax_grad")

    def _log_softmax(self, out: T, x: T, axis: int) -> None:
        raise Unsupported(f"{self.name} has no log_softmax")

    def _log_softmax_grad(self, out: T, z: T, d: T, axis: int) -> None:
        raise Unsupported(f"{self.name} has no log_softmax_grad")
