from nativenn.backends.native._base import Array
from nativenn.backends.native.runtime._engine import Engine

def bias_add(
    engine: Engine, dst: Array, bias: Array, shape: tuple[int, ...], axis: int
) -> None: ...
def bias_grad(engine: Engine, out: Array, d: Array, shape: tuple[int, ...], axis: int) -> None: ...
