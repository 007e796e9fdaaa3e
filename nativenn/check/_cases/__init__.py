"""Every operation's cases and bounds, one file per family."""

from nativenn.check._cases import (
    activation,
    broadcast,
    conv,
    elementwise,
    linalg,
    loss,
    movement,
    norm,
    optim,
    pool,
    reduction,
    resample,
    storage,
)
from nativenn.check._operation import Operation

_FAMILIES = (
    *(storage, linalg, elementwise, activation, loss, optim, conv, pool, resample, norm),
    *(broadcast, reduction, movement),
)

CATALOG: dict[str, Operation] = {op.name: op for family in _FAMILIES for op in family.OPERATIONS}
