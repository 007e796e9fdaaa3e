from nativenn.backends.native._base import Array
from nativenn.backends.native.runtime._engine import Engine
from nativenn.traits import Heads

def attend(
    engine: Engine,
    heads: Heads,
    seed: int,
    mask: Array | None,
    key_lengths: Array | None,
    tensors: tuple[Array, ...],
) -> None: ...
