from nativenn.backends.native._base import Array
from nativenn.backends.native.runtime._engine import Engine
from nativenn.traits import Window

NCHW: int
NHWC: int
WINOGRAD: int

def forward(
    engine: Engine,
    family: int,
    out: Array,
    x: Array,
    w: Array,
    bias: Array | None,
    residual: Array | None,
    clip: tuple[float, float],
    window: Window,
    groups: int,
) -> None: ...
def backward_input(
    engine: Engine,
    family: int,
    out: Array,
    dy: Array,
    w: Array,
    residual: Array | None,
    window: Window,
    groups: int,
) -> None: ...
def backward_filter(
    engine: Engine, family: int, out: Array, x: Array, dy: Array, window: Window, groups: int
) -> None: ...
def pack(engine: Engine, out: Array, w: Array) -> None: ...
