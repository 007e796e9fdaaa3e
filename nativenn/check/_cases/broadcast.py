"""Cases for the element-wise functions that broadcast, alone and in chains.

``forms`` has a word for each input, and starts again if there are more inputs. A word has a letter
for each of the last axes of ``shape``: ``n`` if the input has that length, and ``1`` if it has one
element there. So ``"n1"`` is a column, ``""`` a scalar, and ``"*"`` has the whole shape.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from nativenn._arguments import Shape
from nativenn.check._cases._draw import Draw, pick
from nativenn.check._cases._operation import (
    POINTWISE_VALUES,
    OperationCases,
    Outputs,
    Params,
    around,
    deal,
)
from nativenn.check._cases.fixed import broadcast as fixed
from nativenn.check._judging.propagation import chain_errors, function_error
from nativenn.check._judging.rounding import Array, Rounding
from nativenn.traits._functions import FUNCTIONS
from nativenn.traits._kernel import Arguments
from nativenn.traits.broadcast import Steps

# Half of all draws would give NaN in these, which would leave little of a long chain to check.
_OF_POSITIVES = ("sqrt", "log", "log1p", "power")


def _shape_in(form: str, shape: Shape) -> Shape:
    if form == "*":
        return shape
    lengths = shape[len(shape) - len(form) :]
    return tuple(n if letter == "n" else 1 for letter, n in zip(form, lengths, strict=True))


def _edges(draw: Draw) -> Array:
    """Return the values at which functions have poles, kinks and limits, and their neighbours."""
    info = np.finfo(draw.dtype)
    top = math.log(info.max)
    sizes = [0, 0.5, 1, 2, 3, np.inf, info.max, info.tiny, info.tiny / 8, 1 + info.eps, 0.999]
    sizes += [1 - info.eps, 1e-4, math.pi / 2, math.pi, 12, top - 1, top - 2, top + 30, 1e9]
    return draw.cast([np.nan, *sizes, *np.negative(sizes)])


def _operands(
    draw: Draw, count: int, shape: Shape, forms: Sequence[str], constant: float | None, edges: bool
) -> Arguments:
    """``constant`` is the last input. With ``edges``, inputs are drawn from `_edges`."""
    shapes = [_shape_in(form, shape) for form in itertools.islice(itertools.cycle(forms), count)]
    if edges:
        known = _edges(draw)
        inputs = [np.resize(draw.rng.permutation(known), own) for own in shapes]
    else:
        inputs = list(map(draw, shapes))
    if constant is not None:
        inputs[-1] = draw.cast(constant)
    fits = np.broadcast_shapes(*(t.shape for t in inputs)) == shape
    return {"inputs": tuple(inputs)} | ({} if fits else {"shape": shape})


def _function(
    draw: Draw,
    function: str,
    shape: Shape,
    forms: Sequence[str] = ("*",),
    constant: float | None = None,
    edges: bool = False,
    same: bool = False,
) -> Arguments:
    count = FUNCTIONS[function].operands
    arguments = _operands(draw, count, shape, forms, constant, edges)
    if same:
        arguments["inputs"] = arguments["inputs"][:1] * count
    return {"function": function} | arguments


def _chain(
    draw: Draw,
    steps: Steps,
    inputs: int,
    shape: Shape,
    keep: Shape = (),
    forms: Sequence[str] = ("*",),
    constant: float | None = None,
    edges: bool = False,
) -> Arguments:
    arguments = {"steps": steps} | _operands(draw, inputs, shape, forms, constant, edges)
    return arguments | ({"keep": keep} if keep else {})


def _written_over(arguments: Arguments, name: str) -> Any:
    """Return the ``out`` that overwrites ``name``, if there is such an input and it is whole."""
    inputs = {f"inputs[{i}]": t for i, t in enumerate(arguments["inputs"])}
    shape = arguments.get("shape", np.broadcast_shapes(*(t.shape for t in inputs.values())))
    if name not in inputs or inputs[name].shape != shape:
        return None
    kept = (np.zeros_like(inputs[name]) for _ in arguments.get("keep", ()))
    return (inputs[name], *kept) if "steps" in arguments else inputs[name]


def _function_bound(r: Rounding, call: SimpleNamespace, want: Outputs) -> Array:
    return function_error(r, call.function, call.inputs, want["out"])


def _chain_bound(r: Rounding, call: SimpleNamespace, want: Outputs) -> Outputs:
    errors = chain_errors(r, call.steps, call.inputs, (-1, *call.keep))
    return {f"out[{i}]": error for i, error in enumerate(errors)}


def _patterns(rng: np.random.Generator) -> Iterator[Params]:
    """Yield small shapes for ever, with inputs that are whole, or lack any of the axes."""
    rows = deal(rng, (*around(1, 4, 8, 16, 32, 64, 512), 10, 257, 1025))
    for axes in deal(rng, (1, 2, 2, 2, 3, 3, 4, 5)):
        shape = (*(pick(rng, (1, 2, 3, 5)) for _ in range(axes - 1)), next(rows))
        if math.prod(shape) > 2000:
            shape = shape[-2:]
        words = [
            "".join(pick(rng, "nn1") for _ in range(rng.integers(len(shape) + 1))) for _ in range(3)
        ]
        yield {"shape": shape, "forms": tuple(pick(rng, ("*", word)) for word in words)}


_EXTREMES: tuple[Params, ...] = (
    {"shape": ()},
    {"shape": (0, 3), "forms": ("*", "n")},
    {"shape": (3, 0), "forms": ("n1", "")},
    {"shape": (2, 3, 2, 3, 2, 3, 2), "forms": ("n1n1n1n", "n1n1n1")},
    {"shape": (33, 513), "forms": ("*", "n1", "n")},
    {"shape": (7001, 3), "forms": ("n", "*", "n1")},
    {"shape": (5, 19, 27, 29), "forms": ("*", "n11", "n1nn")},
    {"shape": (3, 30_011), "forms": ("*", "", "n")},
)


def _functions(rng: np.random.Generator) -> Iterator[Params]:
    for function, pattern in zip([*FUNCTIONS] * 3, _patterns(rng), strict=False):
        yield {"function": function} | pattern
    several = deal(rng, [name for name, row in FUNCTIONS.items() if row.operands > 1])
    yield from ({"function": next(several)} | pattern for pattern in _EXTREMES)
    yield {"function": "add", "shape": (2**20 + 37,), "dtype": "float32", "values": "normal"}


def _random_chain(rng: np.random.Generator, functions: Iterator[str], length: int) -> Params:
    """Each step takes the one before it, so that all count, and any earlier values besides."""
    inputs = int(rng.integers(1, 3 + length // 4))
    steps: list[tuple[Any, ...]] = []
    while len(steps) < length:
        function, latest = next(functions), inputs + len(steps) - 1
        others = rng.integers(0, latest + 1, FUNCTIONS[function].operands - 1)
        first, *rest = map(int, rng.permutation([latest, *others]))
        if function in _OF_POSITIVES:
            steps.append(("abs", first))
            first = latest + 1
        steps.append((function, first, *rest))
    kept = inputs + rng.permutation(len(steps) - 1)[: pick(rng, (0, 1, 2, 5))]
    return {"steps": tuple(steps), "inputs": inputs, "keep": tuple(map(int, kept))}


def _chains(rng: np.random.Generator) -> Iterator[Params]:
    functions = deal(rng, [*FUNCTIONS, *("add", "subtract", "multiply") * 4])
    for length, pattern in zip((1, *(2, 3, 4, 6, 9) * 6, 17, 33, 70), _patterns(rng), strict=False):
        yield _random_chain(rng, functions, length) | pattern
    yield from (_random_chain(rng, functions, 2) | pattern for pattern in _EXTREMES)


_pointwise = partial(
    OperationCases,
    values=POINTWISE_VALUES,
    mixes=False,
    in_place=("inputs[0]", "inputs[1]", "inputs[2]"),
    out_over=_written_over,
)

OPERATIONS = (
    _pointwise(
        "elementwise",
        _function,
        _functions,
        _function_bound,
        [
            {"function": "add", "shape": (64, 256), "forms": ("*", "n")},
            {"function": "multiply", "shape": (8, 64, 56, 56), "forms": ("*", "n11")},
            {"function": "exp", "shape": (1024, 1024)},
        ],
        fixed=fixed.functions,
    ),
    _pointwise(
        "elementwise_chain",
        _chain,
        _chains,
        _chain_bound,
        [fixed.GATE | {"shape": shape} for shape in ((64, 64), (512, 1024))],
        work=lambda params: math.prod(params["shape"]) * len(params["steps"]),
        fixed=fixed.chains,
    ),
)
