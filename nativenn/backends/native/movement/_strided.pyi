from nativenn._arguments import Shape
from nativenn.backends.native._base import Array
from nativenn.backends.native.runtime._engine import Engine

def copy(engine: Engine, dst: Array, src: Array) -> None: ...
def copy_part(
    engine: Engine, part: Array, whole: Array, starts: Shape, steps: Shape, backward: bool
) -> None: ...
def copy_blocks(
    engine: Engine, whole: Array, parts: tuple[Array, ...], axis: int, joining: bool
) -> None: ...
