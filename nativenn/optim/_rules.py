"""The update rules.

An optimizer checks its settings as they are assigned and owns its tensors, so its calls go straight
to the backend's hooks.
"""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from nativenn import traits
from nativenn._dispatch.kernel_call import KernelCall
from nativenn.optim._optimizer import Optimizer
from nativenn.optim._settings import Rate
from nativenn.optim._update import Scalars, State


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

    def _numbers(self, lr: float) -> dict[str, float]:
        return {"lr": lr, "momentum": self.momentum, "weight_decay": self.weight_decay}

    def _calls(self, param: Any, grad: Any, state: State, inputs: Scalars) -> Iterator[KernelCall]:
        yield KernelCall(
            "_sgd_step",
            param,
            grad,
            state["momentum_buffer"] if self.momentum else None,
            inputs["lr"],
            inputs["momentum"],
            self.nesterov,
            inputs["weight_decay"],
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

    def _numbers(self, lr: float) -> dict[str, float]:
        return {
            "lr": lr,
            "beta1": self.betas[0],
            "beta2": self.betas[1],
            "eps": self.eps,
            "weight_decay": self.weight_decay,
        }

    def _calls(self, param: Any, grad: Any, state: State, inputs: Scalars) -> Iterator[KernelCall]:
        yield KernelCall(
            "_adam_step",
            param,
            grad,
            state["exp_avg"],
            state["exp_avg_sq"],
            state["max_exp_avg_sq"] if self.amsgrad else None,
            state.next_step,
            inputs["lr"],
            inputs["beta1"],
            inputs["beta2"],
            inputs["eps"],
            inputs["weight_decay"],
            self._decoupled,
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

    def _numbers(self, lr: float) -> dict[str, float]:
        return {
            "-lr": -lr,
            "alpha": self.alpha,
            "1 - alpha": 1 - self.alpha,
            "eps": self.eps,
            "weight_decay": self.weight_decay,
            "momentum": self.momentum,
        }

    def _calls(self, param: Any, grad: Any, state: State, inputs: Scalars) -> Iterator[KernelCall]:
        if self.weight_decay:
            decayed = state.scratch()
            yield KernelCall("_copy", decayed, grad)
            yield KernelCall("_axpy", decayed, inputs["weight_decay"], param)
            grad = decayed
        squares = state["square_avg"]
        yield KernelCall("_scale", squares, inputs["alpha"])
        yield KernelCall("_axpys", squares, inputs["1 - alpha"], grad)
        if self.centered:
            mean, variance = state["grad_avg"], state.scratch()
            yield KernelCall("_scale", mean, inputs["alpha"])
            yield KernelCall("_axpy", mean, inputs["1 - alpha"], grad)
            yield KernelCall("_copy", variance, squares)
            yield KernelCall("_axpys", variance, -1.0, mean)
            squares = variance
        if self.momentum:
            velocity = state["momentum_buffer"]
            yield KernelCall("_scale", velocity, inputs["momentum"])
            yield KernelCall("_adam_p", velocity, 1.0, grad, squares, inputs["eps"])
            yield KernelCall("_axpy", param, inputs["-lr"], velocity)
        else:
            yield KernelCall("_adam_p", param, inputs["-lr"], grad, squares, inputs["eps"])
