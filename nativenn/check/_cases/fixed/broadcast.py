"""Fixed cases for the element-wise functions that broadcast, alone and in chains."""

from collections.abc import Iterator

from nativenn.check._cases._covering import IN_FLOAT64, cover, each, together
from nativenn.check._cases._operation import Params
from nativenn.traits._functions import FUNCTIONS

_TYPES = [{}, *IN_FLOAT64]
_OVER = [{"layout": f"in place on inputs[{i}]"} for i in range(3)]
# Every pair of the edge values meets in the first two inputs.
_EDGES: Params = {"shape": (41, 41), "forms": ("n1", "n", "*"), "edges": True}

_MATRICES = each("forms", ("*", "n"), ("n", "*"), ("*", "n1"), ("n1", "*"), ("n1", "n"), ("", "*"))
_MAPS = each("forms", ("*", "n11"), ("n11", "*"), ("*", "n1nn"), ("nn11", "*"), ("n1n1", "n1n"))
# Rows that share a vector, a block of 512 elements or neither, on one thread and on several.
_PATTERNS = (
    *(((n, m), _MATRICES) for n, m in ((259, 2), (64, 10), (16, 64), (3, 512), (3, 513))),
    *(((n, m), _MATRICES) for n, m in ((7001, 10), (128, 256), (2, 33_001))),
    *((shape, _MAPS) for shape in ((3, 16, 1, 1), (3, 5, 7, 7), (2, 32, 32, 32))),
)

GATE: Params = {"steps": (("add", 0, 1), ("sigmoid", 2), ("multiply", 2, 3)), "inputs": 2}
_TRAINING: tuple[Params, ...] = (
    GATE,
    # A gradient often needs the input again at the end.
    {
        "steps": (
            *(("erf", 0), ("multiply", 0, 0), ("multiply", 4, 2), ("exp", 5)),
            *(("multiply", 6, 0), ("add", 7, 3), ("multiply", 8, 1)),
        ),
        "inputs": 3,
        "constant": -0.5,
    },
    # A normalisation, whose first steps need only the small inputs.
    {
        "steps": (("abs", 1), ("add", 3, 2), ("sqrt", 4), ("subtract", 0, 1), ("divide", 6, 5)),
        "inputs": 3,
        "constant": 1e-5,
    },
    # A mask hides the NaN of the branch that it does not choose.
    {"steps": (("less", 1, 0), ("log", 0), ("expm1", 0), ("where", 2, 3, 4)), "inputs": 2},
    # Twelve values are alive at once, and one step is never used.
    {
        "steps": (
            *(("subtract" if i % 2 else "add", 1 + i, i % 2) for i in range(12)),
            ("tanh", 0),
            ("subtract", 2, 3),
            *(("subtract", 4 + i, 15 + i) for i in range(10)),
        ),
        "inputs": 2,
    },
)


def functions() -> Iterator[Params]:
    for function, row in FUNCTIONS.items():
        named: Params = {"function": function}
        ranges = each("values", "normal", "spread", "extreme")
        yield from cover(named | {"shape": (4, 259)}, ranges, _TYPES)
        yield from cover(named | _EDGES, _TYPES)
        yield from cover(named | {"shape": (531,), "values": "special"}, _OVER[: row.operands])
        yield named | {"shape": (2**15 + 5,)}
        if row.operands > 1:
            scalars = [("*",) * i + ("",) + ("*",) * 2 for i in range(row.operands)]
            yield from cover(named | {"shape": (67,)}, [*each("forms", *scalars), {"same": True}])
    # A scalar that is known can turn a power into a product or a root, and a quotient likewise.
    exponents = each("constant", 0.0, 1.0, 2.0, 3.0, 4.0, 0.5, 1.5, -0.5, -1.0, -2.0)
    yield from cover({"function": "power", "shape": (82,), "edges": True}, exponents, _TYPES)
    for function in ("multiply", "divide", "maximum"):
        constants = each("constant", 0.0, 1.0, 3.0)
        yield from cover({"function": function, "shape": (259,), "values": "special"}, constants)
    for shape, forms in _PATTERNS:
        yield from cover({"function": "subtract", "shape": shape}, forms)
        yield from cover(
            {"function": "where", "shape": shape, "values": "integers"} | forms[0],
            apart=[*_OVER[::2], *IN_FLOAT64],
        )
        yield {"function": "copy", "shape": shape} | forms[-2]


def chains() -> Iterator[Params]:
    # Steps that do not round leave a function's own bound to judge it, in the middle of a chain.
    for function, row in FUNCTIONS.items():
        steps = (("negative", 0), (function, *(3, 1, 2)[: row.operands]), ("negative", 4))
        named: Params = {"steps": steps, "inputs": 3}
        yield named | {"shape": (531,), "values": "spread"}
        yield named | _EDGES | (IN_FLOAT64[0] if row.operands == 1 else {})
    # A choice between the two sides of a comparison, as in a clip, differs from a maximum at NaN.
    for picks in ((0, 1), (1, 0), (1, 2)):
        choice: Params = {"steps": (("less", 0, 1), ("where", 3, *picks)), "inputs": 3}
        yield from cover(choice | _EDGES, each("keep", None, (3,)), _TYPES)
    for chain in _TRAINING:
        first, count = chain["inputs"], len(chain["steps"])
        keep = each("keep", None, (first,), tuple(range(first + count - 2, first - 1, -1)))
        forms = each("forms", None, ("*", "n"), ("*", "n1"), ("", "*"))
        departures = [*together(_OVER[:2], keep[::2], each("forms", ("*",))), *IN_FLOAT64]
        yield from cover(chain | {"shape": (5, 129)}, keep, forms, apart=departures)
    for shape, forms in _PATTERNS:
        yield from cover(GATE | {"shape": shape, "keep": (2,)} | forms[0], apart=_OVER[:1])
        yield GATE | {"shape": shape} | forms[-2]
