"""Parameter updates. `adam_step` keeps its default body."""

import numpy as np

from nativenn.backends.numpy._arrays import Array, quiet
from nativenn.traits import Adam, Sgd


class Optim(Adam[Array], Sgd[Array]):
    @quiet
    def _adam_p(self, dst: Array, lr: float, moms: Array, vels: Array, eps: float) -> None:
        dst += lr * (moms / (np.sqrt(vels) + eps))

    @quiet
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
        if weight_decay:
            grad = grad + weight_decay * dst
        if velocity is not None:
            velocity *= momentum
            velocity += grad
            grad = grad + momentum * velocity if nesterov else velocity
        dst -= lr * grad
