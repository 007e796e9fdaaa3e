"""Noticing that `forward` changes a module.

`forward` runs only while it is traced, so a change that it makes would not be repeated by the
passes that follow. A module refuses assignments itself. This finds the changes that go round it:
to a list, a dict, an array or another object in an attribute.
"""

import itertools
import linecache
import operator
import pickle
import re
import sys
import traceback
import zlib
from collections import deque
from collections.abc import Collection
from functools import cached_property
from random import Random
from types import MemberDescriptorType
from typing import Any

import numpy as np

from nativenn.nn._layers.base import Part, is_library_class

_IMMUTABLE = {type(None), bool, int, float, complex, str, bytes}
_FINGERPRINTED = bytearray, itertools.count, Random
_MAX_DEPTH = 6
_LARGE_ARRAY = 2**18  # bytes
_ASSIGNMENT = re.compile(r"\bself\.(?P<attribute>[\w.]+)(\[.*?\]\s*[-+*/]?|\s*[-+*/])=(?!=)")


def state_error(owner: str, attribute: str, change: str) -> AttributeError:
    """Return the error for a `forward` that tries to keep state in a module."""
    return AttributeError(
        f"{owner}: forward {change} {attribute!r}, but it runs only while it is traced, so later "
        "passes would not. Use a local variable, return the value, or make the attribute an "
        "nn.Buffer and assign to it as a whole; draw random numbers with nativenn.ops"
    )


def failed_assignment(error: Exception, module: object) -> str | None:
    """Name the attribute of ``module`` that the line which raised ``error`` assigns to, if any.

    Writing a tensor into an array fails within NumPy, which does not know the array's name.
    """
    for frame, number in traceback.walk_tb(error.__traceback__):
        if module is not None and frame.f_locals.get("self") is module:
            line = linecache.getline(frame.f_code.co_filename, number)
            if match := _ASSIGNMENT.search(line):
                return match["attribute"]
    return None


class MutationGuard:
    """Remembers the contents of modules' attributes, and compares them later.

    Reading a large array takes longer than a trace, so only a ``thorough`` guard does that.
    """

    def __init__(self, thorough: bool) -> None:
        self._thorough = thorough
        self._seen: dict[int, object] = {}
        self._assignable: set[tuple[int, str]] = set()
        self._objects: list[tuple[str, str, object, dict[str, Any]]] = []
        self._containers: list[tuple[str, str, Collection[Any], list[Any]]] = []
        self._buffers: list[tuple[str, str, object, object]] = []

    def add(self, owner: str, module: object, assignable: Collection[str] = ()) -> None:
        """Remember the attributes of a module and of its classes. The ``assignable`` may change."""
        self._assignable.update((id(module), name) for name in assignable)
        classes = [cls for cls in type(module).__mro__[:-1] if not is_library_class(cls)]
        for holder in (module, *classes):
            if id(holder) not in self._seen:
                self._seen[id(holder)] = holder
                self._add_attributes(owner, "", holder, 0)

    def check(self) -> None:
        """Raise an error that names an attribute which has changed."""
        for owner, prefix, holder, before in self._objects:
            now = _attributes(holder, private=not prefix)
            for name in before | now:
                if (id(holder), name) in self._assignable:
                    continue
                if name not in before or name not in now or before[name] is not now[name]:
                    raise state_error(owner, prefix + name, "changes")
        for owner, path, container, items in self._containers:
            present = _items(container)
            if len(present) != len(items) or not all(map(operator.is_, present, items)):
                raise state_error(owner, path, "changes")
        for owner, path, buffer, fingerprint in self._buffers:
            if _fingerprint(buffer) != fingerprint:
                raise state_error(owner, path, "changes")

    def _add_attributes(self, owner: str, prefix: str, holder: object, depth: int) -> None:
        attributes = _attributes(holder, private=not prefix)
        self._objects.append((owner, prefix, holder, attributes))
        for name, value in attributes.items():
            self._add_value(owner, prefix + name, value, depth)

    def _add_value(self, owner: str, path: str, value: object, depth: int) -> None:
        if type(value) in _IMMUTABLE or isinstance(value, Part):  # A part is added by itself.
            return
        if id(value) in self._seen or depth > _MAX_DEPTH:
            return
        self._seen[id(value)] = value
        if isinstance(value, (tuple, list, deque, set, dict)):
            items = _items(value)
            self._containers.append((owner, path, value, items))
            if not _IMMUTABLE.issuperset(map(type, items)):
                for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                    self._add_value(owner, f"{path}[{key!r}]", item, depth + 1)
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and (self._thorough or value.nbytes < _LARGE_ARRAY):
                self._buffers.append((owner, path, value, _fingerprint(value)))
        elif type(value) in _FINGERPRINTED or type(value).__module__.startswith("numpy.random."):
            self._buffers.append((owner, path, value, _fingerprint(value)))
        elif _is_record(value):
            self._add_attributes(owner, f"{path}.", value, depth + 1)


def _attributes(holder: object, private: bool) -> dict[str, Any]:
    """Return an object's attributes, without Python's entries, ours and cached properties."""
    skipped = ("(", "__") if private else ("(", "_")
    found = dict(getattr(holder, "__dict__", {}))
    if "__slots__" in vars(type(holder)):
        for name, descriptor in vars(type(holder)).items():
            if isinstance(descriptor, MemberDescriptorType):
                found[name] = getattr(holder, name, None)
    return {
        name: value
        for name, value in found.items()
        if not name.startswith(skipped)
        and not isinstance(getattr(type(holder), name, None), cached_property)
    }


def _items(container: Collection[Any]) -> list[Any]:
    if isinstance(container, dict):
        return [*container, *container.values()]
    return list(container)


def _fingerprint(value: object) -> object:
    """Return what changes with the contents of an array, or with the state of a generator."""
    if isinstance(value, np.ndarray):
        return value.shape, zlib.crc32(value.tobytes("A"))
    return repr(value) if isinstance(value, itertools.count) else pickle.dumps(value)


def _is_record(value: object) -> bool:
    """Say whether an object's public attributes may be a module's state.

    Those of the standard library's objects and of ours are not: a logger, for one, changes its own.
    """
    cls = type(value)
    if cls.__name__ in ("SimpleNamespace", "Namespace"):
        return True
    package = cls.__module__.partition(".")[0]
    is_library = package in sys.stdlib_module_names or package in ("nativenn", "numpy")
    return not is_library and not isinstance(value, type)
