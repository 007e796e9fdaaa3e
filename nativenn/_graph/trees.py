"""Nested tuples, lists and dicts, as their leaves and a hashable structure."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

Structure = tuple[Any, Any, tuple[Any, ...]] | None


def flatten(tree: object) -> tuple[list[Any], Structure]:
    """Return the leaves in order, and what `unflatten` needs to put them back."""
    leaves: list[Any] = []
    return leaves, _take_apart(tree, leaves)


def unflatten(structure: Structure, leaves: Iterable[object]) -> Any:
    """Return a tree with other leaves."""
    return _put_together(structure, iter(leaves))


def mapped(change: Callable[[Any], object], tree: object) -> Any:
    """Return the tree with each leaf changed."""
    leaves, structure = flatten(tree)
    return unflatten(structure, map(change, leaves))


def leaves_like(what: str, structure: Structure, tree: object) -> list[Any]:
    """Return what ``tree`` has at each leaf of ``structure``, whatever the order of its dicts."""
    if structure is None:
        return [tree]
    _, keys, parts = structure
    if keys is not None:
        if not (isinstance(tree, Mapping) and tree.keys() == set(keys)):
            raise ValueError(f"{what} must be a dict with the keys {list(keys)}, as the output is")
        tree = [tree[key] for key in keys]
    elif not (isinstance(tree, (tuple, list)) and len(tree) == len(parts)):
        raise ValueError(f"{what} must be a tuple of {len(parts)}, as the output is")
    return [leaf for pair in zip(parts, tree, strict=True) for leaf in leaves_like(what, *pair)]


def _take_apart(tree: object, leaves: list[object]) -> Structure:
    if isinstance(tree, (tuple, list)):
        return type(tree), None, tuple([_take_apart(part, leaves) for part in tree])
    if isinstance(tree, Mapping):
        return dict, tuple(tree), tuple([_take_apart(part, leaves) for part in tree.values()])
    leaves.append(tree)
    return None


def _put_together(structure: Structure, leaves: Iterator[object]) -> object:
    if structure is None:
        return next(leaves)
    kind, keys, parts = structure
    items = [_put_together(part, leaves) for part in parts]
    if keys is not None:
        return dict(zip(keys, items, strict=True))
    return kind(*items) if hasattr(kind, "_fields") else kind(items)
