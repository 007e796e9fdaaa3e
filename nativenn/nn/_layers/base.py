"""What modules and custom layers share, and the registry of the classes that files can name."""

from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, ClassVar, TypeVar

from nativenn._arguments import Shape, name_constructor
from nativenn._graph.trace import ACTIVE
from nativenn.nn._layers.context import InitContext

MAX_DEPTH = 32
MAX_LAYERS = 10_000

LAYER_BUDGET: ContextVar[Iterator[int] | None] = ContextVar("layer budget", default=None)
"""While a file loads, this yields one item for each layer that constructors may still make."""

_Part = TypeVar("_Part", bound="Part")


class Part:
    """What a model is made of: a module, or a layer with a backward pass of its own."""

    _variances: ClassVar[tuple[str, ...]] = ()
    """The names of its running variances, which a step must leave finite."""

    def __new__(cls: type[_Part], *args: Any, **kwargs: Any) -> _Part:
        positional = getattr(cls, "__match_args__", ())
        if BUILT_IN.get(cls.__name__) is cls and len(args) > len(positional):
            raise TypeError(
                f"{cls.__name__} got {len(args)} positional arguments, but takes only "
                f"({', '.join(positional)}); the model infers input sizes, and other settings go "
                "by keyword"
            )
        budget = LAYER_BUDGET.get()
        if budget is not None and next(budget, None) is None:
            raise ValueError(f"there are more than {MAX_LAYERS} layers")
        return super().__new__(cls)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Apply it, within a module's `forward`."""
        return calling_scope(self).inline(self)(*args, **kwargs)

    def _saved_settings(self) -> dict[str, Any]:
        """Return the keywords that a checkpoint needs to make it again, besides its fields."""
        return {}

    def _own_inputs(self) -> Any:
        """Return the `Inputs` of a model that is this part alone, if it declares them."""
        return None

    def _parts(self) -> list[tuple[str, "Part"]]:
        """List each part within this one, with the name that prefixes its tensors."""
        return []

    def _declare(self, ctx: InitContext, sizes: Shape) -> None:
        """Declare its own tensors. ``sizes`` are the input's lengths that their shapes follow."""

    def _trace(self, scope: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Add its operations to the current trace, and return its output."""
        raise NotImplementedError


def calling_scope(part: Part) -> Any:
    """Return the `Scope` of the module whose `forward` is calling ``part``."""
    trace = ACTIVE.get()
    if trace is None or trace.scope is None:
        raise TypeError(
            f"{type(part).__name__} owns no tensors, so only a module's forward can call it; to "
            "build from other layers, subclass nn.Module, and to run it on data, build an "
            "nn.Model and use predict"
        )
    return trace.scope


BUILT_IN: dict[str, type[Part]] = {}

_Class = TypeVar("_Class", bound=type[Part])


def built_in(cls: _Class) -> _Class:
    """Register a class that checkpoints can name."""
    BUILT_IN[cls.__name__] = cls
    name_constructor(cls)
    return cls


def is_built_in(part: Part) -> bool:
    """Say whether a checkpoint can name the class of ``part``. It cannot name a subclass."""
    return BUILT_IN.get(type(part).__name__) is type(part)


def is_library_class(cls: type) -> bool:
    """Say whether this package defines a class."""
    return cls.__module__.startswith("nativenn.")


def check_depth(op: str, depth: int) -> None:
    """Refuse nesting that would exhaust the stack."""
    if depth > MAX_DEPTH:
        raise ValueError(f"{op}: layers are nested more than {MAX_DEPTH} deep")
