"""Cases for the parameter updates."""

import itertools
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from nativenn._arguments import Shape
from nativenn.check._cases._draw import Draw, pick
from nativenn.check._cases._operation import (
    Grid,
    Outputs,
    Params,
    crossed,
    given,
    lengths,
)
from nativenn.check._cases.elementwise import pointwise
from nativenn.check._cases.fixed import optim as fixed
from nativenn.check._judging.rounding import Array, Rounding, size
from nativenn.traits._kernel import Arguments


def _parameters(draw: Draw, shape: Shape) -> Array:
    """Return parameters, many of them too small to hide an error in their update."""
    return draw.cast(draw(shape) * np.where(draw.rng.random(shape) < 0.5, 2.0**-20, 1.0))


def _squares(draw: Draw, shape: Shape, scale: Array) -> Array:
    return draw.cast(
        (draw(shape, "special" if draw.values == "special" else "normal") * scale) ** 2
    )


def _scales(draw: Draw, shape: Shape) -> Array:
    """Return one scale per element, some of them so small that ``eps`` matters."""
    return np.where(draw.rng.random(shape) < 0.3, 2.0**-26, 1.0)


def _adam_p(draw: Draw, shape: Shape, lr: float = -0.1, eps: float = 1e-8) -> Arguments:
    scale = _scales(draw, shape)
    moms, vels = draw.cast(draw(shape) * scale), _squares(draw, shape, scale)
    if eps and draw.values == "sparse":
        vels = draw.cast(vels * (moms != 0))
    return {"dst": _parameters(draw, shape), "lr": lr, "moms": moms, "vels": vels, "eps": eps}


def _adam_p_bound(r: Rounding, call: SimpleNamespace, want: Outputs) -> Array:
    gain = size(1 / (np.sqrt(call.vels) + call.eps))
    step = r.steps(8, abs(call.lr) * size(call.moms) * gain, peak=size(call.moms) * gain)
    return np.asarray(step + r.steps(2, size(call.dst)) + r.tiny * gain)


def _adam_step(
    draw: Draw, shape: Shape, step: int = 3, amsgrad: bool = False, **options: Any
) -> Arguments:
    scale = _scales(draw, shape)
    state = scale if step > 1 else np.zeros_like(scale)
    return (
        {"dst": _parameters(draw, shape), "grad": draw.cast(draw(shape) * scale)}
        | {"moms": draw.cast(draw(shape) * state), "vels": _squares(draw, shape, state)}
        | given(step=step, max_vels=_squares(draw, shape, state) if amsgrad else None, **options)
    )


def _adam_step_bound(r: Rounding, call: SimpleNamespace, want: Outputs) -> Outputs:
    """Follow the errors through the update.

    A kernel may round a beta before it takes it from 1, which moves the gradient's weight by a
    whole unit, and the bias correction by up to ``1 / (1 - beta)`` units.
    """
    (beta1, beta2), dst = call.betas, size(call.dst)
    grad = size(call.grad) + (0.0 if call.decoupled else call.weight_decay * dst)
    moms = r.steps(6, size(call.moms) + (1 - beta1) * grad) + r.steps(1, grad)
    vels = r.steps(10, size(call.vels) + (1 - beta2) * grad**2) + r.steps(1, grad**2)

    correction = 1 - beta2**call.step
    root = np.sqrt(size(want.get("max_vels", want["vels"])) / correction)
    root_error = np.fmin(vels / correction / root, np.sqrt(vels / correction))
    rate = call.lr / (1 - beta1**call.step)
    gain = rate / (np.maximum(root - root_error, 0.0) + call.eps)
    update = gain * size(want["moms"])
    moved = gain * moms + update * root_error / (root + call.eps)
    units = 12 + 1 / (1 - beta1) + 1 / (1 - beta2)
    total = moved + r.steps(units, update) + r.steps(4, dst * (1 + call.lr * call.weight_decay))
    # An average that is infinite already stays so, or turns NaN if it is updated by a difference.
    total = np.where(np.isinf(call.vels), np.inf, total)
    return {"dst": total, "moms": moms, "vels": vels, "max_vels": vels}


def _sgd_step(
    draw: Draw, shape: Shape, lr: float = 0.1, velocity: bool = False, **options: Any
) -> Arguments:
    state = draw(shape) if velocity or options.get("momentum") else None
    tensors = {"dst": _parameters(draw, shape), "grad": draw(shape), "velocity": state}
    return tensors | {"lr": lr} | options


def _sgd_step_bound(r: Rounding, call: SimpleNamespace, want: Outputs) -> Outputs:
    step = grad = size(call.grad) + call.weight_decay * size(call.dst)
    velocity: Array = np.zeros(())
    if call.momentum:
        step = grad + call.momentum * size(call.velocity)
        velocity = r.steps(5, step)
        step = grad + call.momentum * step if call.nesterov else step
    return {"dst": r.steps(10, call.lr * step) + r.steps(3, size(call.dst)), "velocity": velocity}


def _with_options(switches: list[Params], **settings: tuple[Any, ...]) -> Grid:
    """Try every one of ``switches`` small and large, with ``settings`` drawn at random."""

    def grid(rng: np.random.Generator) -> Iterator[Params]:
        each = ({"shape": (n,)} | choice for choice in switches for n in (37, 203, 33_013))
        for params in itertools.chain(crossed(lengths, *switches)(rng), each):
            yield params | given(**{name: pick(rng, values) for name, values in settings.items()})

    return grid


_update = partial(pointwise, values=("special", "sparse", "spread"), rearranges=True)

OPERATIONS = (
    _update(
        "adam_p",
        _adam_p,
        _with_options([{}], lr=(None, 1e-3, 2.0), eps=(None, 1e-3, 0.5, 0.0)),
        _adam_p_bound,
        fixed=fixed.adam_p,
    ),
    _update(
        "adam_step",
        _adam_step,
        _with_options(
            fixed.ADAM_SWITCHES,
            step=(1, 1, 2, 3, 10, 150, 1001, 5000, 70_000, 2**33),
            lr=(None, 0.1, 0.1, 1.5),
            betas=(None, None, (0.5, 0.75), (0.8, 0.9), (0.0, 0.99), (0.99, 0.9999)),
            eps=(None, None, 1e-3, 1e-12),
        ),
        _adam_step_bound,
        fixed=fixed.adam_step,
    ),
    _update(
        "sgd_step",
        _sgd_step,
        _with_options(fixed.SGD_SWITCHES, lr=(None, None, 1e-3, 1.0, 2.5, 0.0)),
        _sgd_step_bound,
        fixed=fixed.sgd_step,
        timed=[{"shape": shape, "momentum": 0.9} for shape in ((64, 256), (1024, 1024))],
    ),
)
