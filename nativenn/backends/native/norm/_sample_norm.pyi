from nativenn.backends.native._base import Array
from nativenn.backends.native.runtime._engine import Engine

def forward(
    engine: Engine, out: Array, x: Array, weight: Array, bias: Array | None, groups: int, eps: float
) -> None: ...
def backward(
    engine: Engine,
    dx: Array,
    dweight: Array,
    dbias: Array | None,
    dy: Array,
    x: Array,
    weight: Array,
    groups: int,
    eps: float,
) -> None: ...
