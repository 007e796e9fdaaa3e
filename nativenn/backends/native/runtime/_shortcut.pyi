from collections.abc import Callable
from typing import Any

CALLS_BEFORE_RECORDING: int
MAX_SIGNATURES: int
CONSTANT: int
ALLOCATE: int
RESHAPE: int
GROUP: int

def shortcut(
    method: Callable[..., Any],
    record: Callable[[Any, tuple[Any, ...], dict[str, Any], list[Any]], tuple[Any, ...] | None],
) -> Callable[..., Any]: ...
