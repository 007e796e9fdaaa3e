from nativenn.backends.native._base import Array
from nativenn.backends.native.runtime._engine import Engine

def run(
    engine: Engine,
    x: Array,
    dp: Array | None,
    y: Array,
    h: Array,
    c: Array | None,
    saved: Array | None,
    weight: Array,
    bias: Array | None,
    lengths: Array | None,
    reverse: bool,
) -> None: ...
