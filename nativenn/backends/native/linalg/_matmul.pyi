from nativenn.backends.native._base import Array
from nativenn.backends.native.runtime._engine import Engine

def gemm(
    engine: Engine,
    out: Array,
    a: Array,
    b: Array,
    trans_a: bool,
    trans_b: bool,
    alpha: float,
    beta: float,
    bias: Array | None = None,
    relu: bool = False,
) -> None: ...
