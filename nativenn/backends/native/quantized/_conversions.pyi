from nativenn.backends.native._base import Array
from nativenn.backends.native.runtime._engine import Engine
from nativenn.traits._epilogue import Clip
from nativenn.traits.integer import Quantizer

def dynamic_quantizer(engine: Engine, out: Array, x: Array) -> None: ...
def requantize(
    engine: Engine,
    out: Array,
    x: Array,
    other: Array | None,
    x_quantizer: Quantizer,
    other_quantizer: Quantizer,
    out_quantizer: Quantizer,
    clip: Clip,
) -> None: ...
def take(
    engine: Engine, out: Array, w: Array, scales: Array | None, indices: Array, format: str
) -> None: ...
