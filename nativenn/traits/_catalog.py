"""The traits and their operations, for code that treats them all alike."""

from typing import Any

from nativenn import traits
from nativenn.traits.backend import Backend

TRAITS: tuple[type[Backend[Any]], ...] = tuple(
    member
    for member in (getattr(traits, name) for name in traits.__all__)
    if issubclass(member, Backend) and member is not Backend
)

OPERATIONS: dict[str, type[Backend[Any]]] = {
    name: trait
    for trait in TRAITS
    for name, member in vars(trait).items()
    if callable(member) and not name.startswith("_")
}
"""The trait that defines each public operation."""
