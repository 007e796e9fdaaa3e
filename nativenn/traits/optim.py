"""Parameter updates."""

import math
from abc import abstractmethod

from nativenn._arguments import flag, integer, non_negative, real, sequence
from nativenn.traits._call import CheckedCall
from nativenn.traits._kernel import Arguments, kernel
from nativenn.traits.backend import Backend, T
from nativenn.traits.elementwise import Axpy, Axpys, Maximum, Scale


def _betas(beta1: float, beta2: float, **_: object) -> Arguments:
    return {"betas": (beta1, beta2)}


class Adam(Axpy[T], Axpys[T], Maximum[T], Scale[T]):
    """Updates that are scaled by the running size of the gradient."""

    @kernel()
    def adam_p(self, dst: T, lr: float, moms: T, vels: T, eps: float) -> None:
        """``dst += lr * moms / (sqrt(vels) + eps)``."""
        call = CheckedCall(self, "adam_p", dst=dst, moms=moms, vels=vels)
        call.alike(dst=dst, moms=moms, vels=vels)
        call.writable("dst", dst)
        lr, eps = real(call.op, "lr", lr), non_negative(call.op, "eps", eps)
        self._adam_p(dst, lr, call.input(moms), call.input(vels), eps)

    @kernel(writes=("dst", "moms", "vels", "max_vels"), from_hook=_betas)
    def adam_step(
        self,
        dst: T,
        grad: T,
        moms: T,
        vels: T,
        *,
        step: int,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decoupled: bool = False,
        max_vels: T | None = None,
    ) -> None:
        """Update ``dst``, ``moms`` and ``vels`` as PyTorch's Adam does. ``step`` counts from 1.

        Weight decay adds ``weight_decay * dst`` to the gradient, or if ``decoupled`` (AdamW)
        first multiplies ``dst`` by ``1 - lr * weight_decay``. Then::

            moms = beta1 * moms + (1 - beta1) * grad
            vels = beta2 * vels + (1 - beta2) * grad**2
            dst -= lr / (1 - beta1**step) * moms / (sqrt(vels / (1 - beta2**step)) + eps)

        ``max_vels`` turns on AMSGrad: it keeps the largest ``vels`` so far, and takes their place
        in the last line.
        """
        op = "adam_step"
        state = {"dst": dst, "moms": moms, "vels": vels}
        if max_vels is not None:
            state["max_vels"] = max_vels
        beta1, beta2 = sequence(op, "betas", betas, 2)
        self._adam_step(
            dst,
            _gradient(self, op, grad, state),
            moms,
            vels,
            max_vels,
            integer(op, "step", step, 1),
            non_negative(op, "lr", lr),
            non_negative(op, "betas[0]", beta1, 1.0),
            non_negative(op, "betas[1]", beta2, 1.0),
            non_negative(op, "eps", eps),
            non_negative(op, "weight_decay", weight_decay),
            flag(op, "decoupled", decoupled),
        )

    @abstractmethod
    def _adam_p(self, dst: T, lr: float, moms: T, vels: T, eps: float) -> None: ...

    def _adam_step(
        self,
        dst: T,
        grad: T,
        moms: T,
        vels: T,
        max_vels: T | None,
        step: int,
        lr: float,
        beta1: float,
        beta2: float,
        eps: float,
        weight_decay: float,
        decoupled: bool,
    ) -> None:
        """The default body calls the simpler hooks."""
        if weight_decay and decoupled:
            self._scale(dst, 1 - lr * weight_decay)
        elif weight_decay:
            grad = self._clone(grad)
            self._axpy(grad, weight_decay, dst)
        self._scale(moms, beta1)
        self._axpy(moms, 1 - beta1, grad)
        self._scale(vels, beta2)
        self._axpys(vels, 1 - beta2, grad)
        if max_vels is not None:
            self._maximum(max_vels, vels)
            vels = max_vels
        root = math.sqrt(1 - beta2**step)
        self._adam_p(dst, -lr * root / (1 - beta1**step), moms, vels, eps * root)


class Sgd(Backend[T]):
    """Stochastic gradient descent."""

    @kernel(writes=("dst", "velocity"))
    def sgd_step(
        self,
        dst: T,
        grad: T,
        velocity: T | None,
        *,
        lr: float,
        momentum: float = 0.0,
        nesterov: bool = False,
        weight_decay: float = 0.0,
    ) -> None:
        """Update ``dst`` and ``velocity``, which starts at zero, as PyTorch's SGD does::

            g = grad + weight_decay * dst
            velocity = momentum * velocity + g
            dst -= lr * (g + momentum * velocity if nesterov else velocity)

        Without momentum the step is ``lr * g``; ``velocity`` is left alone, and may be ``None``.
        """
        op = "sgd_step"
        momentum, nesterov = non_negative(op, "momentum", momentum), flag(op, "nesterov", nesterov)
        if momentum and velocity is None:
            raise ValueError(f"{op}: momentum is {momentum}, so it needs a velocity tensor")
        if nesterov and not momentum:
            raise ValueError(f"{op}: nesterov needs a momentum above 0")
        state = {"dst": dst} if velocity is None else {"dst": dst, "velocity": velocity}
        self._sgd_step(
            dst,
            _gradient(self, op, grad, state),
            velocity if momentum else None,
            non_negative(op, "lr", lr),
            momentum,
            nesterov,
            non_negative(op, "weight_decay", weight_decay),
        )

    @abstractmethod
    def _sgd_step(
        self,
        dst: T,
        grad: T,
        velocity: T | None,
        lr: float,
        momentum: float,
        nesterov: bool,
        weight_decay: float,
    ) -> None:
        """``velocity`` is ``None`` exactly when ``momentum`` is 0."""


def _gradient(backend: Backend[T], op: str, grad: T, state: dict[str, T]) -> T:
    """Check the tensors that a step updates, and return the gradient for its hook."""
    call = CheckedCall(backend, op, **state, grad=grad)
    call.alike(**state, grad=grad)
    for name, t in state.items():
        call.writable(name, t)
    return call.input(grad)
