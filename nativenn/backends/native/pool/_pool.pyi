from nativenn.backends.native._base import Array
from nativenn.backends.native.runtime._engine import Engine
from nativenn.traits import Window

MAX: int
MAX_INDICES: int
MAX_BACKWARD: int
MEAN: int
MEAN_BACKWARD: int

def pool(
    engine: Engine,
    out: Array,
    x: Array | None,
    dy: Array | None,
    indices: Array | None,
    kind: int,
    window: Window,
    count_padding: bool = False,
) -> None: ...
def unpool(engine: Engine, dx: Array, dy: Array, indices: Array) -> None: ...
