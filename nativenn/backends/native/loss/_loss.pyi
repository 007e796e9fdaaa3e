from nativenn.backends.native._base import Array
from nativenn.backends.native.runtime._engine import Engine

def mse(engine: Engine, a: Array, b: Array) -> float: ...
def cross_entropy(
    engine: Engine, logits: Array, grad: Array | None, labels: Array, shape: tuple[int, ...]
) -> float: ...
