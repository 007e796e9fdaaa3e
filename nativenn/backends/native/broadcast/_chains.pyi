from nativenn.backends.native._base import Array
from nativenn.backends.native.runtime._engine import Engine

def function_names(engine: Engine) -> list[str]: ...
def run(
    engine: Engine, program: Array, out: tuple[Array, ...], inputs: tuple[Array, ...]
) -> None: ...
