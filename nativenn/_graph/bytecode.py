"""Which names some Python code reads and assigns, found in its bytecode."""

import dis
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import dropwhile, takewhile
from types import CodeType

_VARIABLE_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"}
_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"}
_CONSTANT_LOADS = {"LOAD_CONST", "LOAD_SMALL_INT"}
_STORES = {"STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"}
# These come after the key in `d[key]`, `d[key] = value` and `d[key] += value`.
_SUBSCRIPTS = {"BINARY_SUBSCR", "STORE_SUBSCR", "COPY", "DUP_TOP_TWO"}
_IGNORED = {"EXTENDED_ARG", "NOP", "SWAP", "ROT_TWO"}
_REFLECTION = {"vars", "asdict", "astuple", "__dict__"}
_APPENDING_METHODS = {"append", "extend", "add"}
_CONTAINER_METHODS = {*dir(dict), *dir(list), *dir(set)}


@dataclass
class CodeNames:
    """What code may read and assign. Only names are known, and not the objects that have them."""

    variables: set[str] = field(default_factory=set)
    """The globals and the variables of closures that it reads."""
    attributes: set[str] = field(default_factory=set)
    optional_attributes: set[str] = field(default_factory=set)
    """The constant names that it gives to `getattr` or `hasattr`."""
    reads_any_attribute: bool = False
    """Whether it uses `vars` or its kin, or `getattr` with a name that it computes."""
    assigned: set[str] = field(default_factory=set)
    imported: set[str] = field(default_factory=set)
    keys: dict[str, set[Hashable]] = field(default_factory=lambda: defaultdict(set))
    """For a variable or an attribute, the constant keys that it is indexed with."""
    used_whole: set[str] = field(default_factory=set)
    """The variables and attributes that are used in another way, which may read any item."""

    def include(self, other: "CodeNames") -> None:
        """Add the names of more code."""
        self.variables |= other.variables
        self.attributes |= other.attributes
        self.optional_attributes |= other.optional_attributes
        self.reads_any_attribute |= other.reads_any_attribute
        self.assigned |= other.assigned
        self.imported |= other.imported
        self.used_whole |= other.used_whole
        for name, keys in other.keys.items():
            self.keys[name] |= keys


@lru_cache(maxsize=1024)
def names_in(code: CodeType) -> CodeNames:
    """Return the names of a function's code, and of the functions that are defined within it."""
    names = CodeNames()
    instructions = [step for step in dis.get_instructions(code) if step.opname not in _IGNORED]
    for position, instruction in enumerate(instructions):
        opname, argument = instruction.opname, instruction.argval
        if opname in _VARIABLE_LOADS or opname in _ATTRIBUTE_LOADS:
            following = instructions[position + 1 : position + 4]
            if not _is_increment(argument, following):
                read = names.variables if opname in _VARIABLE_LOADS else names.attributes
                read.add(argument)
                _record_items(names, argument, following)
            if argument in ("getattr", "hasattr"):
                _record_lookup(names, instructions[position + 1 :])
            elif argument in _REFLECTION:
                names.reads_any_attribute = True
        elif opname in _STORES:
            names.assigned.add(argument)
        elif opname == "IMPORT_NAME":
            names.imported.add(argument)
        elif opname == "LOAD_CONST" and isinstance(argument, CodeType):
            names.include(names_in(argument))
    return names


def _is_increment(name: str, following: Sequence[dis.Instruction]) -> bool:
    """Recognise ``calls += 1``, whose value only goes back into the counter."""
    if len(following) < 3:
        return False
    operand, operator, store = following
    return (
        operand.opname in _CONSTANT_LOADS
        and operator.opname.startswith(("BINARY_", "INPLACE_"))
        and store.opname in _STORES
        and store.argval == name
    )


def _record_lookup(names: CodeNames, arguments: Sequence[dis.Instruction]) -> None:
    """Record the attribute in ``getattr(config.model, "beta")``, given what follows ``getattr``."""
    after_owner = dropwhile(lambda step: step.opname == "LOAD_ATTR", arguments[1:])
    name = next(after_owner, None)
    # In `f"layer{i}"` and `"layer" + suffix`, the constant is only the start of the name.
    builders = ("FORMAT", "BINARY", "LOAD_ATTR", "LOAD_METHOD", "PUSH_NULL", "LOAD_GLOBAL")
    in_call = takewhile(lambda step: "CALL" not in step.opname, after_owner)
    is_computed = any(step.opname.startswith(builders) for step in in_call)
    if name and name.opname == "LOAD_CONST" and isinstance(name.argval, str) and not is_computed:
        names.optional_attributes.add(name.argval)
        names.attributes.add(name.argval)
        names.used_whole.add(name.argval)
    else:
        names.reads_any_attribute = True


def _record_items(names: CodeNames, name: str, following: Sequence[dis.Instruction]) -> None:
    """Record which items the next instructions read, should ``name`` hold a list or a dict."""
    if len(following) < 2:
        names.used_whole.add(name)
        return
    first, second = following[:2]
    is_subscript = second.opname in _SUBSCRIPTS or second.argrepr == "[]"
    attribute = first.argval if first.opname in _ATTRIBUTE_LOADS else None
    if first.opname in _CONSTANT_LOADS and is_subscript and isinstance(first.argval, (str, int)):
        names.keys[name].add(first.argval)
    elif attribute == "get" and second.opname == "LOAD_CONST" and isinstance(second.argval, str):
        names.keys[name].add(second.argval)
    elif attribute in _APPENDING_METHODS:
        names.keys.setdefault(name, set())
    elif attribute is not None and attribute not in _CONTAINER_METHODS:
        names.keys[name].add(attribute)  # some dicts offer their items as attributes
    else:
        names.used_whole.add(name)
