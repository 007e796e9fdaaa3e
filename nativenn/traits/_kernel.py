"""The facts about each operation, for code that treats all of them alike.

A trait declares them with `kernel` on its public method. Whatever the signatures of that method
and of its hook already say is read from them, on first use.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeVar, get_args

from nativenn.traits._call import T

Arguments = dict[str, Any]
"""A call's arguments by name. Those left at their defaults may be missing."""

KERNELS: dict[str, "Kernel"] = {}
"""Every public operation by its name, with the storage methods of `Backend`."""

HOOKS: dict[str, "Hook"] = {}
"""Every hook that computes or writes a tensor, by its name."""

TRAITS: list[type[Any]] = []
"""Every trait, in the order of their names."""

_Method = TypeVar("_Method", bound=Callable[..., Any])


def kernel(
    *,
    hook: str | None = None,
    fused: str | None = None,
    writes: tuple[str, ...] = ("dst", "out"),
    optional: bool = False,
    storage: bool = False,
    function: str | None = None,
    multiply_adds: Callable[..., int] | None = None,
    from_hook: Callable[..., Arguments] | None = None,
) -> Callable[[_Method], _Method]:
    """Declare a method of a trait as an operation, and leave the method as it is.

    - ``hook`` names its hook, if that is not the method's name after an underscore.
    - ``fused`` names a second hook, which also applies a bias and an activation.
    - ``writes`` names the parameters whose tensors it writes.
    - ``optional`` says that a backend may leave the hook out, which then raises `Unsupported`.
    - ``storage`` marks the methods of `Backend`, which make and fill tensors.
    - ``function`` names the function of `Elementwise` that it computes on equal shapes.
    - ``multiply_adds`` counts its products, given the public arguments by name.
    - ``from_hook`` gives the public arguments that differ from the hook's, given those by name.
    """

    def declare(method: _Method) -> _Method:
        vars(method)["_declared"] = partial(
            Kernel,
            method=method,
            shared_hook=hook,
            fused=fused,
            writes=writes,
            optional=optional,
            storage=storage,
            function=function,
            count=multiply_adds,
            from_hook=from_hook,
        )
        return method

    return declare


def register(trait: type[Any]) -> None:
    """Enter the operations that a new class declares, if any."""
    declared = [
        vars(member)["_declared"](name, trait)
        for name, member in vars(trait).items()
        if inspect.isfunction(member) and "_declared" in vars(member) and name not in KERNELS
    ]
    for entry in declared:
        KERNELS[entry.name] = entry
        # Of the storage hooks, those that allocate or convert are not calls to pass on.
        if entry.shared_hook is None and entry.hook and (not entry.storage or entry.writes):
            HOOKS[entry.hook] = Hook(entry.hook, entry)
        if entry.fused:
            HOOKS[entry.fused] = Hook(entry.fused, entry)
    if any(not entry.storage for entry in declared):
        TRAITS.append(trait)
        TRAITS.sort(key=lambda known: known.__name__)


def refuse_overrides(cls: type) -> None:
    """Refuse a new class that replaces a public method, since a model calls only its hook."""
    # Only a class with several bases can bring a method and its trait together.
    for owner in cls.__mro__ if len(cls.__bases__) > 1 else (cls,):
        for name in vars(owner).keys() & KERNELS.keys():
            entry = KERNELS[name]
            if owner is not entry.trait and entry.hook and _overrides(cls, owner, entry):
                hooks = f"{entry.hook} and {entry.fused}" if entry.fused else entry.hook
                source = "" if owner is cls else f" through {owner.__name__}"
                raise TypeError(
                    f"{cls.__name__} overrides the public method {name}{source}, but backends "
                    f"implement hooks: define {hooks} instead"
                )


def _overrides(cls: type, owner: type, entry: "Kernel") -> bool:
    """Say whether what ``owner`` defines under an operation's name replaces it in ``cls``."""
    if getattr(cls, entry.name) is entry.method:
        return False
    if owner is not cls and issubclass(owner, entry.trait):
        return False  # That base was checked when it was made.
    return issubclass(cls, entry.trait) or any(
        getattr(base, entry.name, None) is entry.method for base in cls.__bases__
    )


@dataclass(eq=False)
class Kernel:
    """One public operation, with the facts that `kernel` describes, and its calls as data."""

    name: str
    trait: type[Any]
    method: Callable[..., Any] = field(repr=False)
    shared_hook: str | None = None
    fused: str | None = None
    writes: tuple[str, ...] = ("dst", "out")
    optional: bool = False
    storage: bool = False
    function: str | None = None
    count: Callable[..., int] | None = field(default=None, repr=False)
    from_hook: Callable[..., Arguments] | None = field(default=None, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return _find_kernel, (self.name,)

    @cached_property
    def hook(self) -> str | None:
        """The name of its hook. A few storage methods, such as ``zeros``, have none."""
        name = self.shared_hook or f"_{self.name}"
        return name if hasattr(self.trait, name) else None

    @cached_property
    def signature(self) -> inspect.Signature:
        """The public method's signature, without ``self``."""
        return _without_self(self.method)

    @cached_property
    def tensor_parameters(self) -> tuple[str, ...]:
        """The parameters that hold a tensor, or several, or ``None`` in place of one."""
        return tuple(p.name for p in self.signature.parameters.values() if _holds_tensors(p))

    @cached_property
    def required(self) -> tuple[str, ...]:
        """The parameters that are passed by position."""
        parameters = self.signature.parameters.values()
        return tuple(
            p.name for p in parameters if p.kind != p.KEYWORD_ONLY and p.default is p.empty
        )

    @cached_property
    def settings(self) -> tuple[str, ...]:
        """The parameters that are passed by name, and are not tensors."""
        others = {*self.required, *self.tensor_parameters}
        return tuple(name for name in self.signature.parameters if name not in others)

    def named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        """Return the arguments of a call by name."""
        try:
            return dict(self.signature.bind(*args, **kwargs).arguments)
        except TypeError as error:
            raise TypeError(f"{self.name}: {error}") from None

    def with_defaults(self, arguments: Arguments) -> Arguments:
        """Return ``arguments`` with a value for every parameter."""
        parameters = self.signature.parameters
        return {name: arguments.get(name, p.default) for name, p in parameters.items()}

    def bound(self, backend: object, arguments: Arguments) -> Callable[[], Any]:
        """Return a function that makes the public call."""
        keywords = dict(arguments)
        positional = [keywords.pop(name) for name in self.required]
        return partial(getattr(backend, self.name), *positional, **keywords)

    def invoke(self, backend: object, arguments: Arguments) -> Any:
        """Make the public call."""
        return self.bound(backend, arguments)()

    def map_tensors(self, arguments: Arguments, change: Callable[[str, Any], Any]) -> Arguments:
        """Replace each tensor with ``change(label, tensor)``. A label is ``x`` or ``out[1]``."""
        changed = dict(arguments)
        for name in self.tensor_parameters:
            value = arguments.get(name)
            if isinstance(value, (tuple, list)):
                changed[name] = tuple(
                    None if t is None else change(f"{name}[{i}]", t) for i, t in enumerate(value)
                )
            elif value is not None:
                changed[name] = change(name, value)
        return changed

    def tensors(self, arguments: Arguments) -> dict[str, Any]:
        """Return a call's tensors by label."""
        found: dict[str, Any] = {}
        self.map_tensors(arguments, found.__setitem__)
        return found

    def is_written(self, label: str) -> bool:
        """Say whether the operation writes the tensor with this label."""
        return label.partition("[")[0] in self.writes

    @property
    def has_products(self) -> bool:
        """Whether its speed is counted in multiply-adds, and not in bytes."""
        return self.count is not None

    def multiply_adds(self, arguments: Arguments) -> int:
        """Count a call's products: 0 unless it `has_products`.

        Of tensors only the shapes are read. A convolution needs its ``out``.
        """
        return self.count(**self.with_defaults(arguments)) if self.count else 0

    def describe(self, arguments: Arguments) -> str:
        """Write a call on one line, with each array's type and shape in place of its values."""
        listed = ", ".join(f"{name}={_brief(value)}" for name, value in arguments.items())
        return f"{self.name}({listed})"

    def public_arguments(self, hook: str, args: Sequence[Any]) -> Arguments:
        """Return the arguments of a public call that passes ``args`` to the hook named ``hook``."""
        facts = HOOKS[hook]
        given = dict(zip(facts.parameters, args, strict=True))
        if len(facts.results) > 1:
            given["out"] = tuple(given[name] for name in facts.results)
        if "window" in given:
            given |= vars(given["window"])
            given["kernel_size"] = given["kernel"]
        if hasattr(given.get("out"), "shape"):
            given |= dict.fromkeys(("shape", "input_shape", "filter_shape"), given["out"].shape)
        if self.from_hook:
            given |= self.from_hook(**given)
        return {
            name: given[name]
            for name, parameter in self.signature.parameters.items()
            if name in given and not (given[name] is None and parameter.default is None)
        }


@dataclass(eq=False)
class Hook:
    """One hook. Its arguments are always passed by position."""

    name: str
    kernel: Kernel
    """Its main operation: ``gemm`` for ``_gemm``, and ``conv2d_forward`` for ``_conv2d_fused``."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _find_hook, (self.name,)

    @cached_property
    def default(self) -> Callable[..., Any]:
        """The trait's own body."""
        body: Callable[..., Any] = getattr(self.kernel.trait, self.name)
        return body

    @cached_property
    def parameters(self) -> tuple[str, ...]:
        """The names of its parameters, without ``self``."""
        return tuple(_without_self(self.default).parameters)

    @cached_property
    def tensors(self) -> tuple[int, ...]:
        """The positions that hold a tensor, or a tuple of them, or ``None`` in place of one."""
        parameters = _without_self(self.default).parameters.values()
        return tuple(i for i, parameter in enumerate(parameters) if _holds_tensors(parameter))

    @cached_property
    def results(self) -> tuple[str, ...]:
        """The parameters that the public method takes as ``out``, and returns."""
        public = self.kernel.signature.parameters
        names = (self.parameters[i] for i in self.tensors)
        return tuple(name for name in names if name == "out" or name not in public)

    @cached_property
    def writes(self) -> tuple[int, ...]:
        """The positions whose tensors it writes."""
        written = {*self.results, *self.kernel.writes}
        return tuple(i for i in self.tensors if self.parameters[i] in written)

    @cached_property
    def has_parts(self) -> bool:
        """Whether its default body does the work by calling simpler hooks."""
        abstract = getattr(self.default, "__isabstractmethod__", False)
        return not (abstract or self.kernel.optional or self.kernel.storage)

    def parts(self, args: Sequence[Any]) -> tuple[str, ...]:
        """Name the hooks that the default body calls for ``args``, once each. Nothing runs."""
        if not self.has_parts:
            return ()
        recorder = _PartsRecorder()
        self.default(recorder, *args)
        return tuple(name for name in recorder.called if name in HOOKS)


class _PartsRecorder:
    """Stands in for a backend, and records which of its methods are called."""

    def __init__(self) -> None:
        self.called: dict[str, None] = {}

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args: self.called.setdefault(name)


def returned(result: Any) -> dict[str, Any]:
    """Label what a public call returned: its tensors as ``out``, and a float as ``loss``."""
    if isinstance(result, tuple):
        return {f"out[{i}]": t for i, t in enumerate(result)}
    if result is None:
        return {}
    is_tensor = hasattr(result, "reshape") and not isinstance(result, float)
    return {"out" if is_tensor else "loss": result}


def _find_kernel(name: str) -> Kernel:
    return KERNELS[name]


def _find_hook(name: str) -> Hook:
    return HOOKS[name]


def _without_self(method: Callable[..., Any]) -> inspect.Signature:
    whole = inspect.signature(method)
    return whole.replace(parameters=list(whole.parameters.values())[1:])


def _holds_tensors(parameter: inspect.Parameter) -> bool:
    def mentions_tensor(annotation: object) -> bool:
        return annotation is T or any(map(mentions_tensor, get_args(annotation)))

    return mentions_tensor(parameter.annotation)


def _brief(value: Any) -> str:
    if getattr(value, "ndim", None) is not None and hasattr(value, "base"):
        return f"{value.dtype}{tuple(value.shape)}"
    if isinstance(value, (tuple, list)):
        entries = ", ".join(map(_brief, value))
        text = f"({entries},)" if len(value) == 1 else f"({entries})"
        return text if len(text) < 200 else f"{text[:200]}...)"
    return repr(value).partition(" at 0x")[0]
