"""Cases for matrix products, biases and the dense layer."""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace

import numpy as np

from nativenn._arguments import Shape
from nativenn.check._cases._draw import Draw, pick
from nativenn.check._cases._operation import (
    POINTWISE_VALUES,
    Caller,
    Derivative,
    OperationCases,
    Outputs,
    Params,
    around,
    crossed,
    deal,
    given,
)
from nativenn.check._cases.fixed import linalg as fixed
from nativenn.check._judging.rounding import Array, Rounding, size
from nativenn.traits._kernel import Arguments

# Each is (m, k, n).
_DEGENERATE = ((1, 1, 1), (2, 3, 4), (4, 4, 4), (0, 3, 2), (2, 0, 2), (3, 2, 0), (17, 0, 35))
_THIN = ((1, 300, 1), (1, 70, 531), (2, 521, 133), (3, 35, 270), (301, 67, 1), (130, 259, 3))
_BLOCKED = (
    (7, 255, 18),
    (13, 257, 33),
    (6, 513, 65),
    (19, 1031, 21),
    (13, 19, 1031),
    (1031, 17, 13),
    (64, 64, 64),
    (67, 45, 129),
    (1, 1027, 1030),
    (131, 270, 259),
)
_LARGEST = ((256, 256, 256), (263, 530, 517))
_TIMED = (
    (64, 64, 64),
    (64, 784, 256),
    (1, 1024, 1024),
    (256, 256, 256),
    (1024, 1024, 1024),
)


def _sizes(m: int, k: int, n: int) -> Params:
    return {"m": m, "k": k, "n": n}


def _products(rng: np.random.Generator) -> Iterator[Params]:
    yield from itertools.starmap(_sizes, (*_DEGENERATE, *_THIN, *_BLOCKED, *_LARGEST))
    rows, depths = deal(rng, (*range(1, 10), 12, 13, 16, 17, 33)), deal(rng, around(2, 8, 16, 32))
    for n in (*around(2, 4, 8, 16, 32, 48, 64), 12, 24, 97, 128):
        yield _sizes(next(rows), next(depths), n)
    for stack, sizes in ((0, (2, 3, 2)), (1, (3, 4, 5)), (3, (7, 5, 17)), (2, (5, 5, 5))):
        yield _sizes(*sizes) | {"stack": stack}
    yield _sizes(2, 0, 3) | {"stack": 2}
    yield _sizes(9, 11, 19) | {"stack": 70}
    yield _sizes(37, 270, 41) | {"stack": 3}
    yield _sizes(16, 2**16 + 3, 16) | {"values": "constant", "dtype": "float32"}


def _scaled_products(rng: np.random.Generator) -> Iterator[Params]:
    """Yield every pair of transposes with every pair of factors, both small and blocked."""
    flags, factors = (False, True), ((1.0, 0.0), (-0.7, 0.0), (1.0, 1.0), (1.0, 0.3), (1.3, -1.7))
    options = [
        {"trans_a": trans_a, "trans_b": trans_b, "alpha": alpha, "beta": beta}
        for trans_a, trans_b, (alpha, beta) in itertools.product(flags, flags, factors)
    ]
    yield from crossed(_products, *options)(rng)
    for choice in options:
        yield choice | _sizes(*map(int, rng.integers(2, 20, 3))) | given(stack=pick(rng, (None, 2)))
        yield choice | _sizes(pick(rng, (2, 13, 70)), pick(rng, (270, 530)), pick(rng, (37, 70)))
    for beta in (0.0, 1.0, 0.5):
        yield _sizes(3, 0, 5) | {"alpha": 2.0, "beta": beta}
        yield _sizes(7, 4, 9) | {"alpha": 0.0, "beta": beta, "values": "normal"}


def _factors(
    trans_a: bool, trans_b: bool, draw: Draw, m: int, k: int, n: int, stack: int | None = None
) -> Arguments:
    lead = () if stack is None else (stack,)
    return {
        "a": draw(lead + ((k, m) if trans_a else (m, k))),
        "b": draw(lead + ((n, k) if trans_b else (k, n))),
    }


def _gemm(
    draw: Draw,
    m: int,
    k: int,
    n: int,
    stack: int | None = None,
    trans_a: bool = False,
    trans_b: bool = False,
    alpha: float = 1.0,
    beta: float = 0.0,
) -> Arguments:
    arguments = _factors(trans_a, trans_b, draw, m, k, n, stack)
    arguments |= {"trans_a": trans_a, "trans_b": trans_b}
    arguments |= {"alpha": draw.scalar(alpha), "beta": draw.scalar(beta)}
    return arguments | ({"out": draw((*arguments["a"].shape[:-2], m, n))} if beta else {})


def _product_bound(
    trans_a: bool, trans_b: bool, r: Rounding, call: SimpleNamespace, want: Outputs
) -> Array:
    alpha, beta = getattr(call, "alpha", 1.0), getattr(call, "beta", 0.0)
    a = size(call.a).swapaxes(-1, -2) if trans_a else size(call.a)
    b = size(call.b).swapaxes(-1, -2) if trans_b else size(call.b)
    magnitude = abs(alpha) * (a @ b) + (abs(beta) * size(call.out) if beta else 0.0)
    bound = r.dot(a.shape[-1], magnitude, want["out"], extra=4)
    # BLAS does not read the factors when alpha is 0, so their NaNs may or may not show.
    return bound if alpha else np.where(np.isfinite(want["out"]), bound, np.inf)


def _work(params: Params) -> int:
    return math.prod(params.get(name, 1) for name in ("m", "k", "n", "stack"))


def _linear(
    draw: Draw,
    m: int,
    k: int,
    n: int,
    stack: int | None = None,
    bias: bool = False,
    activation: str | None = None,
) -> Arguments:
    lead = (stack, m) if stack is not None else () if m == 1 and k % 2 else (m,)
    options = given(bias=draw((n,)) if bias else None, activation=activation)
    return {"x": draw((*lead, k)), "w": draw((n, k))} | options


def _linear_bound(r: Rounding, call: SimpleNamespace, want: Outputs) -> Array:
    magnitude = size(call.x) @ size(call.w).T + (0.0 if call.bias is None else size(call.bias))
    return r.dot(call.w.shape[1] + 1, magnitude, magnitude if call.activation else want["out"])


def axes(rng: np.random.Generator) -> Iterator[Params]:
    """Yield shapes, each with an axis to work along: first, last or between, short or long."""
    others = deal(rng, (1, 2, 3, 5, 9))
    for n in (*around(2, 4, 8, 16, 32, 64), 10, 129, 257):
        yield {"shape": (next(others), n)}
    for inner in (1, 2, 3, 7, 8, 9, 16, 17, 33, 67):
        yield {"shape": (next(others), next(others) + 1, inner), "axis": pick(rng, (1, -2))}
    for shape in ((5,), (4, 4), (3, 3, 3), (2, 3, 4, 5), (0, 3), (2, 0, 3)):
        yield from ({"shape": shape, "axis": axis} for axis in range(len(shape)))
    yield from ({"shape": shape} for shape in ((2, 1031), (3, 4099), (64, 1000), (7001, 10)))
    yield from ({"shape": shape, "axis": 0} for shape in ((1031, 3), (131, 530)))
    yield from ({"shape": shape, "axis": 1} for shape in ((5, 19, 27, 29), (2, 3, 12_007)))
    yield {"shape": (2, 70_001)}
    yield {"shape": (1029, 1031), "dtype": "float32", "values": "normal"}


def _long_sums(rng: np.random.Generator) -> Iterator[Params]:
    yield from axes(rng)
    for shape in ((2**18, 2), (1, 2, 2**19), (2**15, 2, 9)):
        yield {"shape": shape, "axis": 1, "values": "constant", "dtype": "float32"}


def _bias_add(draw: Draw, shape: Shape, axis: int | None = None) -> Arguments:
    bias = draw((shape[-1 if axis is None else axis],))
    return {"dst": draw(shape), "bias": bias} | given(axis=axis)


def _bias_add_bound(r: Rounding, call: SimpleNamespace, want: Outputs) -> Array:
    after = call.dst.ndim - 1 - call.axis % call.dst.ndim
    return r.polynomial(2, size(call.dst) + size(call.bias).reshape(call.bias.shape + (1,) * after))


def _bias_grad_bound(r: Rounding, call: SimpleNamespace, want: Outputs) -> Array:
    others = tuple(i for i in range(call.d.ndim) if i != call.axis % call.d.ndim)
    return r.dot(math.prod(call.d.shape[i] for i in others), size(call.d).sum(others), want["out"])


def _broadcast_bias(run: Caller, call: SimpleNamespace, bias: Array) -> object:
    return run("bias_add", np.zeros_like(call.d), bias, axis=call.axis)


_TIMED_PRODUCTS = tuple(itertools.starmap(_sizes, _TIMED))
_TIMED_BIASES: tuple[Params, ...] = ({"shape": (64, 256)}, {"shape": (8, 64, 56, 56), "axis": 1})
_product = partial(OperationCases, work=_work)
_FORMS = {"": (False, False), "_nt": (False, True), "_tn": (True, False), "_tt": (True, True)}

OPERATIONS = (
    *(
        _product(
            f"matmul{suffix}",
            partial(_factors, *form),
            _products,
            partial(_product_bound, *form),
            _TIMED_PRODUCTS,
            fixed=fixed.products,
        )
        for suffix, form in _FORMS.items()
    ),
    _product(
        "gemm",
        _gemm,
        _scaled_products,
        lambda r, call, want: _product_bound(call.trans_a, call.trans_b, r, call, want),
        [sizes | {"alpha": 0.5, "beta": 0.5} for sizes in _TIMED_PRODUCTS[::3]],
        fixed=fixed.scaled_products,
    ),
    _product(
        "linear",
        _linear,
        crossed(_products, *fixed.EPILOGUES, fixed.EPILOGUES[-1]),
        _linear_bound,
        [sizes | fixed.EPILOGUES[-1] for sizes in _TIMED_PRODUCTS[:3]],
        fixed=fixed.dense_layers,
    ),
    OperationCases(
        "bias_add",
        _bias_add,
        axes,
        _bias_add_bound,
        _TIMED_BIASES,
        fixed=fixed.axes,
        values=POINTWISE_VALUES,
        mixes=False,
    ),
    OperationCases(
        "bias_grad",
        lambda draw, shape, axis=None: {"d": draw(shape)} | given(axis=axis),
        _long_sums,
        _bias_grad_bound,
        _TIMED_BIASES,
        fixed=fixed.axes,
        derivative=Derivative(_broadcast_bias, "d"),
    ),
)
