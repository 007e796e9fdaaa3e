"""Parameter updates. State is read back as it was stored, so the next step sees the same values."""

from nativenn.backends.reference._ieee import divide, maximum, sqrt
from nativenn.backends.reference._storage import Array, apply, store, values
from nativenn.traits import Adam, Sgd


class Optim(Adam[Array], Sgd[Array]):
    def _adam_p(self, dst: Array, lr: float, moms: Array, vels: Array, eps: float) -> None:
        apply(dst, lambda p, m, v: p + lr * divide(m, sqrt(v) + eps), dst, moms, vels)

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
        def update(p: float, m: float, v: float) -> float:
            if decoupled:
                p *= 1 - lr * weight_decay
            return p - lr * divide(m / (1 - beta1**step), sqrt(v / (1 - beta2**step)) + eps)

        gs = gradients(dst, grad, 0.0 if decoupled else weight_decay)
        store(moms, map(lambda m, g: beta1 * m + (1 - beta1) * g, values(moms), gs))
        store(vels, map(lambda v, g: beta2 * v + (1 - beta2) * g * g, values(vels), gs))
        if max_vels is not None:
            apply(max_vels, maximum, max_vels, vels)
        apply(dst, update, dst, moms, vels if max_vels is None else max_vels)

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
        steps = gs = gradients(dst, grad, weight_decay)
        if velocity is not None:
            store(velocity, map(lambda v, g: momentum * v + g, values(velocity), gs))
            steps = values(velocity)
            if nesterov:
                steps = [g + momentum * v for g, v in zip(gs, steps, strict=True)]
        store(dst, map(lambda p, step: p - lr * step, values(dst), steps))


def gradients(dst: Array, grad: Array, weight_decay: float) -> list[float]:
    """Return the gradient of the loss plus that of the weight decay."""
    if weight_decay == 0:
        return values(grad)
    return [g + weight_decay * p for g, p in zip(values(grad), values(dst), strict=True)]
