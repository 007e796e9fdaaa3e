"""Parameter updates. `adam_step` keeps its default body."""

from nativenn.backends.torch._tensors import Tensor, rounded
from nativenn.traits import Adam, Sgd


class Optim(Adam[Tensor], Sgd[Tensor]):
    def _adam_p(self, dst: Tensor, lr: float, moms: Tensor, vels: Tensor, eps: float) -> None:
        dst.add_(moms / vels.sqrt().add_(eps), alpha=rounded(lr, dst))

    def _sgd_step(
        self,
        dst: Tensor,
        grad: Tensor,
        velocity: Tensor | None,
        lr: float,
        momentum: float,
        nesterov: bool,
        weight_decay: float,
    ) -> None:
        step = grad.add(dst, alpha=rounded(weight_decay, dst)) if weight_decay else grad
        if velocity is not None:
            velocity.mul_(momentum).add_(step)
            step = step.add(velocity, alpha=rounded(momentum, dst)) if nesterov else velocity
        dst.sub_(step, alpha=rounded(lr, dst))
