"""Every operation's cases and bounds, one file per family."""

from nativenn.check._cases import (
    activation,
    attention,
    broadcast,
    channels_last,
    conv,
    elementwise,
    linalg,
    loss,
    movement,
    norm,
    optim,
    pool,
    quantized,
    recurrent,
    reduction,
    resample,
    sample_norm,
    storage,
)
from nativenn.check._cases._operation import OperationCases

_FAMILIES = (
    *(storage, linalg, elementwise, activation, loss, optim, conv, pool, resample, norm),
    *(broadcast, reduction, movement, sample_norm, attention, recurrent, channels_last),
    quantized,
)

CATALOG: dict[str, OperationCases] = {
    op.name: op for family in _FAMILIES for op in family.OPERATIONS
}
