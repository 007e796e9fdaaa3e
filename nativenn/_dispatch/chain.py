"""Completing a partial backend with others."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from nativenn._arguments import FLOAT32, Shape
from nativenn._dispatch.binding import StoredResult, route, with_args
from nativenn._dispatch.composite import TALLY_LOCK, Composite, HookView
from nativenn._dispatch.kernel_call import BoundCall, KernelCall
from nativenn._dispatch.owners import must_take_apart, owner
from nativenn._dispatch.registry import get_backend
from nativenn.traits import Backend, Unsupported
from nativenn.traits._kernel import HOOKS, TRAITS


class Chain(Composite):
    """A backend that gives each call to the first of ``backends`` that can run it.

    It has every trait that one of them has, and passes over a member that raises `Unsupported`.
    A fused operation is taken apart for an earlier member that has only some of its parts: in
    ``Chain(mine, "native")``, ``linear`` uses the ``gemm`` of ``mine``. Tensors are the first
    member's, and are copied for a member that has another tensor type.
    """

    calls: Counter[tuple[str, str]]
    """How often each ``(operation, member's name)`` has run."""

    def __init__(self, *backends: str | Backend[Any] | type[Backend[Any]]) -> None:
        if not backends:
            raise ValueError("Chain: no backend was given, but it needs at least one")
        members = tuple(map(get_backend, backends))
        traits = [trait for trait in TRAITS if any(isinstance(m, trait) for m in members)]
        super().__init__(members, traits)
        self.calls = Counter()
        self._allocator = _allocator_among(members)

    def report(self) -> str:
        """Return a table of who ran what, and how often."""
        with TALLY_LOCK:
            rows = [(op, name, str(count)) for (op, name), count in sorted(self.calls.items())]
        rows.insert(0, ("operation", "backend", "calls"))
        left, middle, right = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join(f"{op:{left}}  {name:{middle}}  {n:>{right}}" for op, name, n in rows)

    @property
    def _runners(self) -> tuple[Backend[Any], ...]:
        return self._members

    def _empty(self, shape: Shape, dtype: np.dtype[Any]) -> Any:
        return self._allocator._empty(shape, dtype)

    def _intercept(self, call: KernelCall) -> BoundCall:
        if must_take_apart(self, call):
            return with_args(partial(HOOKS[call.hook].default, HookView(self)), call)
        return ChainedCall(self, call)


class ChainedCall:
    """A call that is bound to each member which has its hook.

    Every run starts at the first of them, so a result never depends on earlier calls.
    """

    def __init__(self, chain: Chain, call: KernelCall) -> None:
        self._chain, self._operation = chain, call.kernel.name
        self._candidates = [
            (member, _bind_member(chain, member, call))
            for member in chain._members
            if owner(member, call.hook) is not None
        ]
        self.last: tuple[Backend[Any], BoundCall] | None = None
        """The member that ran it last, with the call as it is bound to that member."""

    def __call__(self) -> object:
        reasons = []
        for candidate in self._candidates:
            member, bound = candidate
            try:
                result = bound()
            except Unsupported as error:
                reasons.append(f"{member.name}: {error}")
                continue
            self.last = candidate
            with TALLY_LOCK:
                self._chain.calls[self._operation, member.name] += 1
            return result
        why = "; ".join(reasons) or "none has its hook"
        raise Unsupported(f"{self._operation}: no member of {self._chain.name} can run it ({why})")


def runner_of(backend: Backend[Any], hook: str, bound: BoundCall) -> str:
    """Name the layer of ``backend`` that ran a bound call of ``hook`` when it was last made."""
    if isinstance(bound, StoredResult):
        bound = bound.bound
    while isinstance(bound, ChainedCall) and bound.last is not None:
        backend, bound = bound.last
    found = owner(backend, hook)
    return backend.name if found is None else found.name


def _allocator_among(members: tuple[Backend[Any], ...]) -> Backend[Any]:
    """Return the member that allocates the chain's tensors.

    A first member that is content with any NumPy array gets those of a later one, whose kernels
    may be quicker on memory that it has aligned.
    """
    first, *later = members
    if type(first)._empty is Backend._empty:
        for member in later:
            allocates = type(member)._empty is not Backend._empty
            if allocates and type(member._empty((0,), FLOAT32)) is np.ndarray:
                return member
    return first


def _bind_member(chain: Chain, member: Backend[Any], call: KernelCall) -> BoundCall:
    if all(map(member._is_tensor, _tensors_of(call))):
        return route(member, call)
    return partial(_run_on_copies, chain, member, call)


def _tensors_of(call: KernelCall, written: bool = False) -> Iterator[Any]:
    hook = HOOKS[call.hook]
    for position in hook.writes if written else hook.tensors:
        arg = call.args[position]
        if isinstance(arg, (tuple, list)):
            yield from arg
        elif arg is not None:
            yield arg


def _run_on_copies(chain: Chain, member: Backend[Any], call: KernelCall) -> object:
    """Make a call on a member of another tensor type, and copy back what it writes."""
    # A tensor that is passed twice stays one tensor, as work in place requires.
    copies = {id(t): member._asarray(chain._to_numpy(t).copy()) for t in _tensors_of(call)}
    args = call.present_args()
    for position in HOOKS[call.hook].tensors:
        arg = args[position]
        if isinstance(arg, (tuple, list)):
            args[position] = tuple(copies[id(t)] for t in arg)
        elif arg is not None:
            args[position] = copies[id(arg)]
    result = route(member, KernelCall(call.hook, *args, operation=call.operation))()
    for t in _tensors_of(call, written=True):
        chain._members[0]._load(t, member._to_numpy(copies[id(t)]))
    return result
