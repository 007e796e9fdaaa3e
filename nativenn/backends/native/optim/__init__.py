"""Parameter updates."""

from nativenn import traits
from nativenn.backends.native._base import Array, Native
from nativenn.backends.native.elementwise import _formulas
from nativenn.backends.native.optim import _optim


class NativeOptim(Native, traits.Adam[Array], traits.Sgd[Array]):
    def _adam_p(self, dst: Array, lr: float, moms: Array, vels: Array, eps: float) -> None:
        _formulas.apply(self._engine, dst, _formulas.ADAM_P, moms, vels, lr, eps)

    def _adam_step(
        self,
        dst: Array,
        grad: Array,
        moms: Array,
        vels: Array,
        max_vels: Array | None,
        step: int,
        lr: float,
        beta1: float,
        beta2: float,
        eps: float,
        weight_decay: float,
        decoupled: bool,
    ) -> None:
        _optim.adam_step(
            self._engine,
            dst,
            grad,
            moms,
            vels,
            max_vels,
            step,
            lr,
            beta1,
            beta2,
            eps,
            weight_decay,
            decoupled,
        )

    def _sgd_step(
        self,
        dst: Array,
        grad: Array,
        velocity: Array | None,
        lr: float,
        momentum: float,
        nesterov: bool,
        weight_decay: float,
    ) -> None:
        _optim.sgd_step(self._engine, dst, grad, velocity, lr, momentum, nesterov, weight_decay)
