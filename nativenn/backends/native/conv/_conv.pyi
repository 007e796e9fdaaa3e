from nativenn.backends.native._base import Array
from nativenn.backends.native.runtime._engine import Engine
from nativenn.traits import Window

def forward(
    engine: Engine,
    out: Array,
    x: Array,
    w: Array,
    bias: Array | None,
    relu: bool,
    x_shape: tuple[int, ...],
    y_shape: tuple[int, ...],
    window: Window,
    groups: int,
) -> None: ...
def backward_input(
    engine: Engine,
    out: Array,
    dy: Array,
    w: Array,
    x_shape: tuple[int, ...],
    y_shape: tuple[int, ...],
    window: Window,
    groups: int,
) -> None: ...
def backward_filter(
    engine: Engine,
    out: Array,
    x: Array,
    dy: Array,
    x_shape: tuple[int, ...],
    y_shape: tuple[int, ...],
    window: Window,
    groups: int,
) -> None: ...
