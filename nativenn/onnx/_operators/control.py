"""Branches."""

import math
from typing import Any

from nativenn import ops
from nativenn.onnx._errors import UnsupportedModel
from nativenn.onnx._operators.context import RUN
from nativenn.onnx._operators.table import Unconverted, operator


@operator(results=math.inf, limit="If floats decide it, both branches must give equal shapes")
def If(condition: Unconverted, *, then_branch: Any, else_branch: Any) -> Any:
    run = RUN.get()
    decided = run.decided(condition)
    if decided is not None:
        return then_branch() if decided.item() else else_branch()
    results = zip(then_branch(), else_branch(), strict=True)
    pairs = [(run.tensor(a), run.tensor(b)) for a, b in results]
    if any(a.shape != b.shape for a, b in pairs):
        raise UnsupportedModel("its branches give different shapes, and data decides between them")
    return [ops.where(condition.reshape(()), a, b) for a, b in pairs]
