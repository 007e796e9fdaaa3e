"""The traits and their operations, for code that treats them all alike."""

from typing import Any

from nativenn.traits import _kernel

TRAITS: tuple[type[Any], ...] = tuple(_kernel.TRAITS)

OPERATIONS: dict[str, type[Any]] = {
    name: trait for trait in TRAITS for name, k in _kernel.KERNELS.items() if k.trait is trait
}
"""The trait that defines each public operation."""
