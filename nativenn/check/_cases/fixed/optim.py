"""Fixed cases for the parameter updates."""

from collections.abc import Iterator

from nativenn.check._cases._covering import each, together
from nativenn.check._cases._operation import Params
from nativenn.check._cases.fixed.flat import lengths

ADAM_SWITCHES = together(
    [{}, {"weight_decay": 0.1}, {"weight_decay": 0.1, "decoupled": True}],
    each("amsgrad", None, True),
)
SGD_SWITCHES = together(
    each("weight_decay", None, 0.03),
    [{}, {"velocity": True}, {"momentum": 0.9}, {"momentum": 0.6, "nesterov": True}],
)
_SPARSE = each("values", "sparse")


def adam_p() -> Iterator[Params]:
    return lengths(each("eps", None, 1e-3, 0.0), each("lr", None, 1.0, -1.0), values=_SPARSE)


def adam_step() -> Iterator[Params]:
    return lengths(
        ADAM_SWITCHES,
        each("step", 1, 2, 1000, 30_000),
        each("betas", None, (0.5, 0.75), (0.0, 0.99), (0.9, 0.0), (0.99, 0.9999)),
        each("eps", None, 1e-3),
        each("lr", None, 0.1),
        values=_SPARSE,
    )


def sgd_step() -> Iterator[Params]:
    return lengths(SGD_SWITCHES, each("lr", None, 1.0, 0.0), values=_SPARSE)
