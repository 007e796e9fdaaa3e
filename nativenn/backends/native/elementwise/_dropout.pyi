from nativenn.backends.native._base import Array
from nativenn.backends.native.runtime._engine import Engine

def dropout(
    engine: Engine, out: Array, x: Array, mask: Array | None, rate: float, seed: int | None
) -> None: ...
