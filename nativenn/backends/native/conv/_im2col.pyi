from nativenn.backends.native._base import Array
from nativenn.backends.native.runtime._engine import Engine
from nativenn.traits import Window

def convert(engine: Engine, x: Array, cols: Array, window: Window, to_columns: bool) -> None: ...
