from nativenn.backends.native._base import Array
from nativenn.backends.native.runtime._engine import Engine

def take(
    engine: Engine, taken: Array, whole: Array, indices: Array, axis: int, backward: bool
) -> None: ...
