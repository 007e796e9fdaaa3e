from nativenn.backends.native._base import Array
from nativenn.backends.native.runtime._engine import Engine

SUM: int
MAX: int
MIN: int
ARGMAX: int
CUMSUM: int

def reduce(engine: Engine, out: Array, x: Array, axis: int, kind: int) -> None: ...
