from nativenn.backends.native._base import Array
from nativenn.backends.native.runtime._engine import Engine

def dropout(engine: Engine, out: Array, x: Array, rate: float, seed: int) -> None: ...
