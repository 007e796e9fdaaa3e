from nativenn.backends.native._base import Array
from nativenn.backends.native.runtime._engine import Engine

def forward(
    engine: Engine, out: Array, x: Array, shape: tuple[int, ...], axis: int, logarithm: bool
) -> None: ...
def backward(
    engine: Engine,
    out: Array,
    z: Array,
    d: Array,
    shape: tuple[int, ...],
    axis: int,
    logarithm: bool,
) -> None: ...
