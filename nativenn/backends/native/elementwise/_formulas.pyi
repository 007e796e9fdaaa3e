from nativenn.backends.native._base import Array
from nativenn.backends.native.runtime._engine import Engine

AXPY: int
AXPYS: int
SCALE: int
FILL: int
SCALED_DIFF: int
SCALED_SQUARE_DIFF: int
ADAM_P: int

def apply(
    engine: Engine,
    out: Array,
    formula: int,
    a: Array | None,
    b: Array | None,
    scale: float,
    eps: float,
) -> None: ...
