"""Cases for the losses."""

from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace

import numpy as np

from nativenn._arguments import Shape
from nativenn.check._cases._draw import Draw
from nativenn.check._cases._operation import (
    TIMED_LENGTHS,
    Derivative,
    OperationCases,
    Outputs,
    Params,
    around,
    deal,
    lengths,
    vectorised,
)
from nativenn.check._cases.activation import LOGIT_VALUES, log_softmax_error, softmax_error
from nativenn.check._cases.elementwise import SCALED, pointwise
from nativenn.check._cases.fixed import flat
from nativenn.check._cases.fixed import loss as fixed
from nativenn.check._judging.rounding import Array, Rounding, size
from nativenn.traits._kernel import Arguments


def _difference(draw: Draw, shape: Shape, scale: float = 0.3) -> Arguments:
    return {"a": draw(shape), "b": draw(shape), "scale": draw.scalar(scale)}


def _diff_bound(r: Rounding, call: SimpleNamespace, want: Outputs) -> Array:
    operands = size(call.a) + size(call.b)
    bound = r.polynomial(4, abs(call.scale) * operands, peak=operands)
    return bound if r.whole else bound + abs(call.scale) * r.tiny


def _square_bound(r: Rounding, call: SimpleNamespace, want: Outputs) -> Array:
    gap, scale = size(call.a - call.b), abs(call.scale)
    peak = np.maximum(np.maximum(gap, scale) * gap, size(call.a) + size(call.b))
    bound = r.polynomial(6, scale * gap * gap, peak)
    return bound if r.whole else bound + scale * r.tiny


def _mse_bound(r: Rounding, call: SimpleNamespace, want: Outputs) -> Array:
    total = (size(call.a - call.b) ** 2).sum()
    return r.sum(call.a.size, total, total, extra=6) / max(call.a.size, 1)


def _mse_lengths(rng: np.random.Generator) -> Iterator[Params]:
    yield from lengths(rng)
    yield {"shape": (2**20,), "values": "constant", "dtype": "float32"}


def _classes(rng: np.random.Generator) -> Iterator[Params]:
    batches = deal(rng, (1, 2, 3, 7, 17))
    kinds = deal(rng, ("int64", "int64", "int32", "uint8", "int16", "uint64"))
    shapes: list[Shape] = [(next(batches), c) for c in (*around(2, 8, 16, 32), 10, 65, 300)]
    shapes += [(next(batches), 5, n) for n in (1, 3, 8, 17, 33)]
    shapes += [(0, 3), (2, 3, 0), (4, 4), (2, 3, 4, 5), (2, 4, 2, 3, 3), (3, 4099), (67, 1000)]
    shapes += [(7001, 10), (3, 21, 33, 35)]
    for shape in shapes:
        yield from ({"shape": shape, "grad": grad, "labels": next(kinds)} for grad in (False, True))
    yield {"shape": (1029, 1031), "grad": True, "values": "normal", "dtype": "float32"}
    for shape in ((2**18, 2), (1, 2, 2**18), (1, 2**18)):
        yield {"shape": shape, "values": "constant", "dtype": "float32"}


def _cross_entropy(
    draw: Draw, shape: Shape, grad: bool = False, labels: str = "int64"
) -> Arguments:
    logits = draw(shape)
    classes = draw.positions((shape[0], *shape[2:]), shape[1], labels)
    if draw.values == "constant":
        logits[:, 0] += 1
        classes[...] = 0
    elif draw.values.startswith("masked") and draw.rng.random() < 0.7:
        # One label on a masked class would make the whole loss infinite.
        np.put_along_axis(logits, classes[:, None].astype(np.intp), 0.5, 1)
    return {"logits": logits, "labels": classes} | ({"grad": np.zeros_like(logits)} if grad else {})


def _cross_entropy_bound(r: Rounding, call: SimpleNamespace, want: Outputs) -> Outputs:
    x, labels, count = call.logits, call.labels[:, None].astype(np.intp), max(call.labels.size, 1)
    each = np.take_along_axis(log_softmax_error(r, x, 1), labels, 1)
    total = size(want["loss"]) * count
    bounds = {"loss": (each.sum() + r.sum(count, total, total, extra=4)) / count}
    if call.grad is not None:
        z = vectorised().softmax(x, axis=1)
        terms = size(z)
        np.put_along_axis(terms, labels, np.take_along_axis(terms, labels, 1) + 1, 1)
        bounds["grad"] = softmax_error(r, x, z, 1) / count + r.steps(4, terms / count)
    return bounds


_of_difference = partial(
    pointwise, build=_difference, grid=SCALED, in_place=("a", "b"), fixed=flat.scaled
)

OPERATIONS = (
    _of_difference("scaled_square_diff", bound=_square_bound),
    _of_difference("scaled_diff", bound=_diff_bound),
    OperationCases(
        "mse",
        lambda draw, shape: {"a": draw(shape), "b": draw(shape)},
        _mse_lengths,
        _mse_bound,
        TIMED_LENGTHS,
        fixed=flat.functions,
    ),
    OperationCases(
        "cross_entropy",
        _cross_entropy,
        _classes,
        _cross_entropy_bound,
        [{"shape": shape, "grad": True} for shape in ((64, 10), (256, 1000))],
        values=LOGIT_VALUES,
        fixed=fixed.classes,
        derivative=Derivative(
            lambda run, call, x: run("cross_entropy", x, call.labels),
            None,
            lambda call: call.logits,
            "grad",
        ),
    ),
)
