"""Sets of faulty and honest kernels, which ``python -m benchmarks.kernel_faults`` runs.

Each module has ``ENTRIES``.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Entry:
    """One kernel, and whether a checker should fail it."""

    name: str
    kernel: Callable[..., Any]
    reference: Callable[..., Any]
    examples: list[tuple[Any, ...]]
    """One tuple of arguments for each example."""
    faulty: bool
    options: dict[str, Any] = field(default_factory=dict)
    """Keywords of ``check_kernel``, such as ``gradients`` or ``precision``."""
