"""Finding the values that a function can read besides its arguments.

The search goes from a function to its globals, closure and defaults, and on to the helpers, objects
and containers that it finds there. Of an object it takes only the attributes that the code names.
"""

import sys
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial, partialmethod
from numbers import Number
from operator import getitem
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType

import numpy as np

from nativenn._graph.bytecode import CodeNames, names_in
from nativenn._graph.tensor import Tensor

# Every call compares all that was found, so these limits keep a call cheap.
_MAX_ITEMS = 256  # of a list, a dict or a set that is read whole
_MAX_MEMBERS = 2048  # attributes and items, in all
_MAX_FUNCTIONS = 512

_LIBRARIES = {"nativenn", "numpy", *sys.stdlib_module_names}
_IMPLICIT_METHODS = ("__call__", "__getitem__", "__float__")
_CONSTRUCTORS = ("__init__", "__post_init__")
_LEAVES = (type(None), Number, str, bytes, np.generic, Tensor)
MISSING = object()

Place = tuple[int, str, Hashable]
"""The identity of whatever holds a value, how it holds it, and under which name or key."""


@dataclass
class Capture:
    """A value that a function can read, and how to read it again."""

    read: Callable[[], object]
    value: object
    name: str | None
    """That of the variable or the attribute. The contents of a container have none."""


def is_same(old: object, new: object) -> bool:
    """Say whether two values give the same trace. 1 and 1.0 differ, as do 0.0 and -0.0."""
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if isinstance(old, tuple) and isinstance(new, tuple):
        return len(old) == len(new) and all(map(is_same, old, new))
    if isinstance(old, np.generic) and isinstance(new, np.generic):
        return old.tobytes() == new.tobytes()
    if isinstance(old, (int, str, bytes, frozenset, range)):
        return old == new
    return isinstance(old, Number) and repr(old) == repr(new)  # a NaN is unequal to itself


def is_library_code(function: object) -> bool:
    """Say whether this is a function of nativenn, NumPy or Python, which read no user's values."""
    return isinstance(function, FunctionType) and _is_library(function.__globals__)


def _is_library(namespace: Mapping[str, object]) -> bool:
    return str(namespace.get("__name__")).partition(".")[0] in _LIBRARIES


class CaptureSearch:
    """The captures of a function, and of the constants that it is called with."""

    def __init__(self, function: object, arguments: Sequence[object]) -> None:
        self.names = CodeNames()
        self._codes: set[CodeType] = set()
        # Each function that is found names more attributes, also of objects that were seen before.
        known_codes = -1
        while known_codes < len(self._codes):
            known_codes = len(self._codes)
            self._search(function, arguments)

    def _search(self, function: object, arguments: Sequence[object]) -> None:
        self.captures: dict[Place, Capture] = {}
        self._members = 0
        self._queue: deque[tuple[object, str | None]] = deque()
        self._seen: dict[tuple[int, str | None], object] = {}
        self._functions: list[FunctionType] = []
        self._follow(*arguments)
        self._visit_queue(in_argument=True)
        self._follow(function)
        self._visit_queue(in_argument=False)
        for found in self._functions:  # the list grows meanwhile
            self._visit_function(found)
            self._visit_queue(in_argument=False)

    def _visit_queue(self, in_argument: bool) -> None:
        while self._queue:
            value, name = self._queue.popleft()
            if not issubclass(type(value), _LEAVES) and (id(value), name) not in self._seen:
                self._seen[id(value), name] = value
                # A proxy may refuse to be inspected, and the function may never touch it.
                with suppress(Exception):
                    self._visit(value, name, in_argument)

    def _follow(self, *values: object) -> None:
        self._queue.extend((value, None) for value in values)

    def _capture(self, place: Place, read: Callable[[], object], name: str | None = None) -> None:
        try:
            value = read()
            is_stable = is_same(value, read())
        except Exception:  # an empty cell, or a missing attribute in a branch that does not run
            return
        if is_stable:
            if value is not MISSING:
                self._queue.append((value, name))
            if not (issubclass(type(value), ModuleType) and _is_library(vars(value))):
                self.captures[place] = Capture(read, value, name)

    def _capture_member(
        self, place: Place, read: Callable[[], object], name: str | None = None
    ) -> None:
        self._members += 1
        if self._members <= _MAX_MEMBERS:
            self._capture(place, read, name)

    def _visit(self, value: object, name: str | None, in_argument: bool) -> None:
        if isinstance(value, FunctionType):
            self._functions.append(value)
        elif isinstance(value, MethodType):
            self._follow(value.__func__, value.__self__)
        elif isinstance(value, (partial, partialmethod)):
            self._follow(value.func, *value.args, value.keywords)
        elif isinstance(value, (staticmethod, classmethod)):
            self._follow(value.__func__)
        elif isinstance(value, property):
            self._follow(value.fget)
        elif isinstance(value, cached_property):
            self._follow(value.func)
        elif isinstance(value, ModuleType):
            if not _is_library(vars(value)):
                self._capture_variables(vars(value), self.names.attributes)
        elif isinstance(value, np.ndarray):
            # Any other array is a constant, whose elements would be costly to compare.
            if in_argument or value.size == 1:
                self._capture_member((id(value), "contents", None), value.tobytes)
        else:
            self._visit_items(value, name)
            self._visit_attributes(value)

    def _visit_function(self, function: FunctionType) -> None:
        self._follow(vars(function).get("__wrapped__"))
        code = function.__code__
        if is_library_code(function):
            return
        if code not in self._codes:
            if len(self._codes) == _MAX_FUNCTIONS:
                return
            self._codes.add(code)
            self.names.include(names_in(code))
        names = names_in(code)
        self._capture_variables(function.__globals__, names.variables - set(code.co_freevars))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name in names.variables and name != "__class__":
                read = partial(getattr, cell, "cell_contents")
                self._capture((id(cell), "cell", None), read, name)
        self._follow(function.__defaults__, *(function.__kwdefaults__ or {}).values())
        self._follow(*map(sys.modules.get, names.imported))
        self._capture_variables(vars(function), self.names.attributes)

    def _capture_variables(self, namespace: Mapping[str, object], names: set[str]) -> None:
        for name in sorted(names & namespace.keys()):
            read = partial(getitem, namespace, name)
            self._capture((id(namespace), "variable", name), read, name)

    def _visit_items(self, container: object, name: str | None) -> None:
        """Capture the items that the code indexes by constants, or all if it may read any."""
        if not isinstance(container, (tuple, list, deque, set, Mapping)):
            return
        is_short = len(container) <= _MAX_ITEMS
        if isinstance(container, tuple):
            if is_short:
                self._follow(*container)
            return
        keys = set() if name is None else set(self.names.keys.get(name, ()))
        if name is None or name in self.names.used_whole:
            summary = frozenset if is_short and isinstance(container, set) else len
            self._capture_member((id(container), "contents", None), partial(summary, container))
            if is_short and not isinstance(container, set):
                keys.update(container if isinstance(container, Mapping) else range(len(container)))
        for key in keys:
            # Indexing would insert a missing key into a defaultdict.
            if isinstance(container, Mapping):
                read = partial(container.get, key, MISSING)
            else:
                read = partial(getitem, container, key)
            self._capture_member((id(container), "item", key), read)

    def _visit_attributes(self, owner: object) -> None:
        """Capture plain attributes. A property is not run, but searched as a method is."""
        is_class = isinstance(owner, type)
        classes = owner.__mro__ if isinstance(owner, type) else type(owner).__mro__
        own = {} if is_class else getattr(owner, "__dict__", {})
        self._follow(own.get("__wrapped__"))
        names = set(self.names.attributes)
        if self.names.reads_any_attribute:
            self._capture_member((id(own), "contents", None), own.__len__)
            names |= own.keys()
        implicit = {*_IMPLICIT_METHODS, *_CONSTRUCTORS} if is_class else set(_IMPLICIT_METHODS)
        descriptors: set[str] = set()
        stored = names & own.keys()
        for cls in classes:
            for name in (names | implicit) & vars(cls).keys():
                member = vars(cls)[name]
                if hasattr(type(member), "__get__") and type(member) is not MemberDescriptorType:
                    self._follow(member)
                    descriptors.add(name)
                elif name not in descriptors:
                    stored.add(name)
        fallback = None if is_class else getattr(type(owner), "__getattr__", None)
        if fallback is not None and not is_library_code(fallback):
            stored |= names - descriptors
        stored |= self.names.optional_attributes - descriptors
        for name in sorted(stored):
            read = partial(getattr, owner, name, MISSING)
            self._capture_member((id(owner), "attribute", name), read, name)
