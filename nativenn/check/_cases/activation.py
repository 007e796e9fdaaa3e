"""Cases for the activation functions and their gradients."""

from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace

import numpy as np

from nativenn._arguments import Shape
from nativenn.check._cases._draw import Draw
from nativenn.check._cases._operation import (
    Bound,
    Derivative,
    OperationCases,
    Outputs,
    Params,
    given,
    lengths,
    vectorised,
)
from nativenn.check._cases.elementwise import pointwise
from nativenn.check._cases.fixed import loss as fixed
from nativenn.check._cases.linalg import axes
from nativenn.check._judging.propagation import function_error
from nativenn.check._judging.rounding import EXP, Array, Rounding, size
from nativenn.traits._kernel import Arguments

LOGIT_VALUES = ("special", "masked", "offset", "spread", "extreme", "offset")


def _input(draw: Draw, shape: Shape, axis: int | None = None) -> Arguments:
    return {"x": draw(shape)} | given(axis=axis)


def _gradient(forward: str, draw: Draw, shape: Shape, axis: int | None = None) -> Arguments:
    x = draw.tame(shape) if "softmax" in forward else draw(shape)
    # The rectifier's gradient is defined for any z, also for one that it never returns.
    z = x if forward == "relu" else getattr(vectorised(), forward)(x, **given(axis=axis))
    return {"z": z, "d": draw(shape)} | given(axis=axis)


def _sigmoid_bound(r: Rounding, call: SimpleNamespace, want: Outputs) -> Array:
    return function_error(r, "sigmoid", [call.x], want["out"])


def log_softmax_error(r: Rounding, x: Array, axis: int) -> Array:
    """Bound the error of ``log_softmax``, which is also the relative error of ``softmax``.

    Each exponent is rounded at the size of the logit and of the largest one. The sum of the
    exponentials then has their error and its own, and its logarithm is rounded too.
    """
    n = max(x.shape[axis], 1)
    top = size(np.max(x, axis, keepdims=True, initial=-np.inf))
    return r.steps(1, 3 * (size(x) + top) + 2 * EXP + 8 * np.log(n) + r.growth(n))


def softmax_error(r: Rounding, x: Array, z: Array, axis: int) -> Array:
    """Bound the error of ``z = softmax(x)``."""
    relative = np.minimum(log_softmax_error(r, x, axis), 1.0)
    return np.asarray(size(z) * relative + 4 * r.tiny)


def _softmax_grad_bound(r: Rounding, call: SimpleNamespace, want: Outputs) -> Array:
    z, d, n = size(call.z), size(call.d), call.z.shape[call.axis]
    magnitude = (z * d).sum(call.axis, keepdims=True)
    inner = r.sum(n, magnitude, (call.z * call.d).sum(call.axis, keepdims=True))
    return np.asarray(z * inner + r.steps(4, z * (d + magnitude)))


def _log_softmax_grad_bound(r: Rounding, call: SimpleNamespace, want: Outputs) -> Array:
    p, d, n = size(np.exp(call.z)), size(call.d), call.z.shape[call.axis]
    magnitude = d.sum(call.axis, keepdims=True)
    inner = r.sum(n, magnitude, call.d.sum(call.axis, keepdims=True))
    exponential = (p * (EXP + 2 * size(call.z)) * r.unit + r.tiny) * magnitude
    bound = p * inner + exponential + r.steps(3, d + p * magnitude)
    return np.asarray(bound)


def _lines(rng: np.random.Generator) -> Iterator[Params]:
    yield from axes(rng)
    yield {"shape": (2, 2**18), "values": "constant", "dtype": "float32"}


def _logits(draw: Draw, shape: Shape, axis: int | None = None) -> Arguments:
    arguments = _input(draw, shape, axis)
    if draw.values == "constant":
        # Equal logits would make every exponential exactly 1, whose sum cannot drift.
        arguments["x"].flat[0] += 1
    return arguments


_TIMED_LINES: tuple[Params, ...] = (
    {"shape": (64, 10)},
    {"shape": (256, 1000)},
    {"shape": (8, 21, 64, 64), "axis": 1},
)
_along_axis = partial(OperationCases, grid=_lines, timed=_TIMED_LINES, fixed=fixed.lines)
_function = partial(pointwise, build=_input, grid=lengths, in_place=("x",))


def _grad(forward: str, bound: Bound | None, inverse: Callable[[Array], Array]) -> OperationCases:
    """Describe the gradient of ``forward``, whose input is found again by ``inverse``."""
    along = "softmax" in forward
    derivative = Derivative(
        lambda run, call, x: run(forward, x, **({"axis": call.axis} if along else {})),
        "d",
        lambda call: inverse(call.z),
    )
    return (_along_axis if along else partial(pointwise, grid=lengths))(
        name=f"{forward}_grad",
        build=partial(_gradient, forward),
        bound=bound,
        in_place=("z", "d"),
        rearranges=bound is not None,
        derivative=derivative,
    )


OPERATIONS = (
    _function("relu", bound=None),
    _grad("relu", None, lambda z: z + np.where(z > 0, 1, -1)),
    _function("sigmoid", bound=_sigmoid_bound),
    _grad(
        "sigmoid",
        lambda r, call, _: (
            r.steps(4, size(call.d) * size(call.z) * (1 + size(call.z))) + r.tiny * size(call.d)
        ),
        lambda z: np.log(z / (1 - z)),
    ),
    _function("tanh", bound=lambda r, _, want: r.steps(EXP, size(want["out"]))),
    _grad(
        "tanh", lambda r, call, _: r.steps(4, size(call.d) * (1 + size(call.z) ** 2)), np.arctanh
    ),
    _along_axis(
        "softmax",
        _logits,
        bound=lambda r, call, want: softmax_error(r, call.x, want["out"], call.axis),
        values=LOGIT_VALUES,
        in_place=("x",),
    ),
    _grad("softmax", _softmax_grad_bound, np.log),
    _along_axis(
        "log_softmax",
        _logits,
        bound=lambda r, call, _: log_softmax_error(r, call.x, call.axis),
        values=LOGIT_VALUES,
        in_place=("x",),
    ),
    _grad("log_softmax", _log_softmax_grad_bound, lambda z: z),
)
