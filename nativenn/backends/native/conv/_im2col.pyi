from nativenn.backends.native._base import Array
from nativenn.backends.native.runtime._engine import Engine
from nativenn.traits import Window

def convert(
    engine: Engine,
    out: Array,
    source: Array,
    x_shape: tuple[int, ...],
    cols_shape: tuple[int, ...],
    window: Window,
    to_columns: bool,
) -> None: ...
