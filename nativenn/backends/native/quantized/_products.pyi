from nativenn.backends.native._base import Array
from nativenn.backends.native.runtime._engine import Engine
from nativenn.traits import Window
from nativenn.traits._epilogue import Clip

def quantized(
    engine: Engine,
    out: Array,
    x: Array,
    w: Array,
    scales: Array | None,
    bias: Array | None,
    residual: Array | None,
    format: str,
    by_row: bool,
    clip: Clip,
    window: Window | None,
) -> None: ...
def integer(
    engine: Engine,
    out: Array,
    x: Array,
    quantizer: Array,
    w: Array,
    offsets: Array,
    scales: Array | None,
    bias: Array | None,
    residual: Array | None,
    is_signed: bool,
    clip: Clip,
    out_zero: int,
    window: Window | None,
) -> None: ...
