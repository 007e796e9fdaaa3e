from nativenn.backends.native._base import Array
from nativenn.backends.native.runtime._engine import Engine

def resample(
    engine: Engine,
    out: Array,
    x: Array,
    matrices: list[tuple[Array, Array, Array] | None],
    doubling: bool,
) -> None: ...
