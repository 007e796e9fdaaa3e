"""The update rules.

An optimizer checks its settings as they are assigned and owns its tensors, so a fused update goes
straight to the backend's hook, unless the backend overrides the public method.
"""

from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from nativenn import traits
from nativenn._dispatch.bind import hook
from nativenn.optim._optimizer import Optimizer, State, Work
from nativenn.optim._settings import Rate


@dataclass(eq=False, kw_only=True)
class Sgd(Optimizer):
    """Stochastic gradient descent, with plain or Nesterov momentum. See `traits.Sgd`."""

    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0

    _traits = (traits.Sgd,)

    def _check(self) -> None:
        if self.nesterov and not self.momentum:
            raise ValueError("Sgd: nesterov needs a momentum above 0")

    def _needs(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return ("momentum_buffer",) * bool(self.momentum), ()

    def _update(self, backend: Any, work: Work, lr: float) -> None:
        momentum, nesterov, decay = self.momentum, self.nesterov, self.weight_decay
        direct = hook(backend, traits.Sgd.sgd_step)
        for param, grad, state in work:
            velocity = state["momentum_buffer"] if momentum else None
            if direct:
                direct(param, grad, velocity, lr, momentum, nesterov, decay)
            else:
                backend.sgd_step(
                    param,
                    grad,
                    velocity,
                    lr=lr,
                    momentum=momentum,
                    nesterov=nesterov,
                    weight_decay=decay,
                )


@dataclass(eq=False, kw_only=True)
class Adam(Optimizer):
    """Adam, or AMSGrad. ``weight_decay`` adds to the gradient. See `traits.Adam`."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    amsgrad: bool = False

    _traits = (traits.Adam,)
    _decoupled: ClassVar[bool] = False

    def _needs(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return ("exp_avg", "exp_avg_sq") + ("max_exp_avg_sq",) * self.amsgrad, ()

    def _update(self, backend: Any, work: Work, lr: float) -> None:
        direct = hook(backend, traits.Adam.adam_step)
        for param, grad, state in work:
            tensors = param, grad, state["exp_avg"], state["exp_avg_sq"]
            peaks = state["max_exp_avg_sq"] if self.amsgrad else None
            step, decay = state.steps + 1, self.weight_decay
            if direct:
                direct(*tensors, peaks, step, lr, *self.betas, self.eps, decay, self._decoupled)
            else:
                backend.adam_step(
                    *tensors,
                    max_vels=peaks,
                    step=step,
                    lr=lr,
                    betas=self.betas,
                    eps=self.eps,
                    weight_decay=decay,
                    decoupled=self._decoupled,
                )


@dataclass(eq=False, kw_only=True)
class AdamW(Adam):
    """Adam whose decay multiplies the parameters by ``1 - lr * weight_decay`` each step."""

    weight_decay: float = 1e-2

    _decoupled = True


@dataclass(eq=False)
class RmsProp(Optimizer):
    """Steps of ``lr * g / (sqrt(v) + eps)``, where ``v = alpha * v + (1 - alpha) * g**2``.

    ``centered`` takes the square of the running mean of ``g`` off ``v``. ``momentum`` accumulates
    the steps before ``lr`` scales them.
    """

    lr: Rate = 1e-2
    _: KW_ONLY
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0.0
    momentum: float = 0.0
    centered: bool = False

    _traits = (traits.Adam, traits.Copy)

    def _needs(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        kept = ("square_avg",) + ("grad_avg",) * self.centered
        scratch = ("grad",) * bool(self.weight_decay) + ("spread",) * self.centered
        return kept + ("momentum_buffer",) * bool(self.momentum), scratch

    def _update(self, backend: Any, work: Work, lr: float) -> None:
        for param, grad, state in work:
            self._update_one(backend, param, grad, state, lr)

    def _update_one(self, backend: Any, param: Any, grad: Any, state: State, lr: float) -> None:
        if self.weight_decay:
            grad = state.scratch_copy("grad", grad)
            backend.axpy(grad, self.weight_decay, param)
        spread = state["square_avg"]
        backend.scale(spread, self.alpha)
        backend.axpys(spread, 1 - self.alpha, grad)
        if self.centered:
            mean = state["grad_avg"]
            backend.scale(mean, self.alpha)
            backend.axpy(mean, 1 - self.alpha, grad)
            spread = state.scratch_copy("spread", spread)
            backend.axpys(spread, -1.0, mean)
        if self.momentum:
            velocity = state["momentum_buffer"]
            backend.scale(velocity, self.momentum)
            backend.adam_p(velocity, 1.0, grad, spread, self.eps)
            backend.axpy(param, -lr, velocity)
        else:
            backend.adam_p(param, -lr, grad, spread, self.eps)
