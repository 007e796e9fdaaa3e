from nativenn.backends.native._base import Array
from nativenn.backends.native.runtime._engine import Engine
from nativenn.traits._values import Shape

def copy(engine: Engine, dst: Array, src: Array) -> None: ...
def copy_part(
    engine: Engine, part: Array, whole: Array, starts: Shape, steps: Shape, backward: bool
) -> None: ...
