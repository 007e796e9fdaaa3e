from nativenn.backends.native._base import Array
from nativenn.backends.native.runtime._engine import Engine

def moments(engine: Engine, mean: Array, var: Array, x: Array) -> None: ...
def normalise(
    engine: Engine,
    out: Array,
    x: Array,
    mean: Array,
    var: Array,
    weight: Array,
    bias: Array,
    eps: float,
    axis: int = 1,
    residual: Array | None = None,
    clip: tuple[float, float] = ...,
) -> None: ...
def backward(
    engine: Engine,
    dx: Array,
    dweight: Array,
    dbias: Array,
    dy: Array,
    x: Array,
    mean: Array,
    var: Array,
    weight: Array,
    eps: float,
    training: bool,
    axis: int = 1,
    y: Array | None = None,
    clip: tuple[float, float] = ...,
) -> None: ...
