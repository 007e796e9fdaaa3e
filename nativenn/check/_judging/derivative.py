"""Checking a backward pass against finite differences of the same backend's forward pass."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from nativenn.check._cases import CATALOG
from nativenn.check._cases._operation import Outputs
from nativenn.check._judging.compare import Verdict, evaluate
from nativenn.traits import Backend, Unsupported
from nativenn.traits._kernel import KERNELS, Arguments

# A central difference in float64 is off by about STEP**2 from curvature and 1e-16 / STEP from
# rounding. Both are far below _TOLERANCE, also for a function as sharp as 1 / sqrt(var + 1e-5).
_STEP = 1e-6
_TOLERANCE = 1e-6


def check_gradient(backend: Backend[Any], op: str, arguments: Arguments, got: Outputs) -> Verdict:
    """Compare the gradient in ``got`` with the forward pass's slope along a random direction."""
    derivative = CATALOG[op].derivative
    if derivative is None or derivative.result not in got:
        return Verdict()

    def run(name: str, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(backend, KERNELS[name].trait):
            raise Unsupported(f"the gradient check needs {name}")
        results = tuple(evaluate(backend, name, KERNELS[name].named(args, kwargs)).values())
        return results if len(results) > 1 else results[0]

    call, gradient = (
        SimpleNamespace(**KERNELS[op].with_defaults(arguments)),
        got[derivative.result],
    )
    at = derivative.at(call) if derivative.at else np.zeros(gradient.shape)
    direction = np.random.default_rng(gradient.size).standard_normal(gradient.shape)
    ahead, behind = (
        np.array(derivative.forward(run, call, np.asarray(at + step * direction)))
        for step in (_STEP, -_STEP)
    )
    upstream = getattr(call, derivative.upstream) if derivative.upstream else 1.0
    slopes, claims = upstream * (ahead - behind) / (2 * _STEP), gradient * direction
    scale = np.abs(slopes).sum() + np.abs(claims).sum() + np.abs(upstream * ahead).sum()
    if abs(slopes.sum() - claims.sum()) <= _TOLERANCE * scale:
        return Verdict()
    return Verdict(
        problem="not the gradient of the forward pass",
        detail=f"the slope along a random direction is {claims.sum():.9g}, as the oracle has it, "
        f"but the backend's own forward pass changes by {slopes.sum():.9g}: look there",
    )
