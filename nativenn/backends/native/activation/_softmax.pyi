from nativenn.backends.native._base import Array
from nativenn.backends.native.runtime._engine import Engine

def softmax(
    engine: Engine, out: Array, x: Array, d: Array | None, axis: int, logarithm: bool
) -> None: ...
