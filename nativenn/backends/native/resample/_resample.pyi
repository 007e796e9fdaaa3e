from nativenn.backends.native._base import Array
from nativenn.backends.native.runtime._engine import Engine

def resample(
    engine: Engine,
    out: Array,
    x: Array,
    sizes: tuple[int, ...],
    out_sizes: tuple[int, ...],
    matrices: list[tuple[Array, Array, Array] | None],
    doubling: bool,
) -> None: ...
