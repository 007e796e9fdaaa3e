"""`cond`, `scan` and `while_loop`, on tensors in tuples, lists and dicts."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np

from nativenn._arguments import require_functions
from nativenn._graph.bodies import Body
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import ACTIVE, current
from nativenn._graph.trees import flatten, leaves_like, unflatten
from nativenn._graph.watching import watch
from nativenn.ops._base import BOOL, Operand, public, tensor
from nativenn.ops._control.hoisting import loop_over, loop_while
from nativenn.ops._control.nodes import (
    StepFunction,
    add_cond,
    body_trace,
    store_updates,
    traced_step,
)

UserFunction = Callable[..., Any]
_Function = TypeVar("_Function", bound=UserFunction)


def _taking_functions(f: _Function) -> _Function:
    """As `public`. A call on arrays is traced anew once what its functions read has changed."""

    def outermost(*args: object, **kwargs: object) -> Any:
        for argument in (*args, *kwargs.values()):
            if callable(argument):
                watch(argument)
        return f(*args, **kwargs)

    on_arrays, in_trace = public(wraps(f)(outermost)), public(f)

    @wraps(f)
    def function(*args: object, **kwargs: object) -> Any:
        return (on_arrays if ACTIVE.get() is None else in_trace)(*args, **kwargs)

    return cast(_Function, function)


class _Tree:
    """Tensors in tuples, lists and dicts. Numbers and arrays become tensors, and ``None`` stays."""

    def __init__(self, op: str, tree: object) -> None:
        self._op = op
        self._leaves, self._structure = flatten(tree)
        self.tensors = [tensor(op, leaf) for leaf in self._leaves if leaf is not None]

    def of(self, tensors: Sequence[Tensor]) -> Any:
        """Return the tree with the first of these tensors in the places of its own."""
        given = iter(tensors)
        return unflatten(
            self._structure, [None if t is None else next(given) for t in self._leaves]
        )

    def matched(self, other: object, what: str, first: str) -> list[Tensor]:
        """Return the tensors of another tree, which must be like this one."""
        op = self._op
        try:
            leaves = leaves_like(what, self._structure, other)
        except ValueError:
            leaves = []
        is_nested = any(flatten(leaf)[1] is not None for leaf in leaves)
        if is_nested or [t is None for t in leaves] != [t is None for t in self._leaves]:
            raise TypeError(f"{op}: {what} is {_outline(other)}, but {first} is {self._outline()}")
        tensors = []
        for leaf, like in zip([t for t in leaves if t is not None], self.tensors, strict=True):
            t = tensor(op, leaf)
            if not isinstance(leaf, Tensor) and np.can_cast(t.dtype, like.dtype, "same_kind"):
                t = t.astype(like.dtype)
            if t.dtype != like.dtype or t.shape != like.shape:
                raise ValueError(
                    f"{op}: {what} has {t.dtype} of shape {t.shape} where {first} has "
                    f"{like.dtype} of shape {like.shape}, but they must be alike"
                )
            tensors.append(t)
        return tensors

    def _outline(self) -> str:
        return _outline(unflatten(self._structure, self._leaves))


def _outline(tree: object) -> str:
    leaves, structure = flatten(tree)
    words = [None if leaf is None else ... for leaf in leaves]
    return repr(unflatten(structure, words)).replace("Ellipsis", "tensor")


def _truth(op: str, what: str, value: Operand) -> Tensor:
    t = tensor(op, value)
    if t.dtype != BOOL or t.size != 1:
        raise TypeError(
            f"{op}: {what} is {t.dtype} of shape {t.shape}, but must be one boolean; to choose "
            "for each element, write ops.where"
        )
    return t.reshape(())


def branch(
    op: str, p: Tensor, functions: Sequence[Callable[[], Sequence[Tensor]]]
) -> Sequence[Tensor]:
    """Return the results of the first function if ``p`` is true, and else those of the second."""
    traces, results = [], []
    for f in functions:
        with body_trace(op) as traced:
            results.append(f())
        traces.append(traced)
    state = {name: old for traced in traces for name, (old, _) in traced.updates.items()}
    bodies = []
    for traced, ys in zip(traces, results, strict=True):
        new = state | {name: new for name, (_, new) in traced.updates.items()}
        body = Body(traced.nodes, [*ys, *new.values()])
        bodies.append(body if current().recorder is not None else body.without_dead_code())
    outputs, count = add_cond(p, bodies), len(results[0])
    store_updates(list(state), outputs[count:])
    return outputs[:count]


def repeat_over(
    op: str,
    step: StepFunction,
    carry: Sequence[Tensor],
    xs: Sequence[Tensor],
    steps: int,
    **options: object,
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """As `scan`, on lists of tensors. ``options`` are those of `Loop`."""
    body, first, state = traced_step(op, step, carry, xs)
    last, ys = loop_over(body, first, xs, steps, **options)
    store_updates(state, last[len(carry) :])
    return last[: len(carry)], ys


def repeat_while(
    op: str, step: StepFunction, carry: Sequence[Tensor], **options: object
) -> Sequence[Tensor]:
    """Take steps for as long as the first tensor of the carry is true, and return the carry."""
    body, first, state = traced_step(op, step, carry, [])
    last = loop_while(body, first, **options)
    store_updates(state, last[len(carry) :])
    return last[: len(carry)]


@_taking_functions
def cond(p: Any, f: UserFunction, g: UserFunction, *operands: Any) -> Any:
    """Return ``f(*operands)`` if the boolean ``p`` is true, and else ``g(*operands)``.

    Only the branch taken runs. Both must return tensors of the same shapes and types, alone or in
    tuples, lists and dicts.
    """
    require_functions("cond", f=f, g=g)
    if isinstance(p, (bool, np.bool_)):
        tree = _Tree("cond", (f if p else g)(*operands))
        return tree.of(tree.tensors)
    trees: list[_Tree] = []

    def if_true() -> list[Tensor]:
        trees.append(_Tree("cond", f(*operands)))
        return trees[0].tensors

    def if_false() -> list[Tensor]:
        return trees[0].matched(g(*operands), "the result of g", "that of f")

    results = branch("cond", _truth("cond", "p", p), [if_true, if_false])
    return trees[0].of(results)


@_taking_functions
def scan(f: UserFunction, carry: Any, xs: Any) -> tuple[Any, Any]:
    """Run ``carry, y = f(carry, x)`` for each ``x`` along the first axis of ``xs``.

    Return the last carry, and the ``y``s stacked along a new first axis. Each of the three may be
    a tensor, or tuples, lists and dicts of them, and the carry or ``y`` may be ``None``. The carry
    keeps its shapes and types. ``f`` is traced once, for any number of steps.
    """
    require_functions("scan", f=f)
    state, stacks = _Tree("scan", carry), _Tree("scan", xs)
    shapes = [x.shape for x in stacks.tensors]
    if not shapes or not all(shapes) or any(shape[0] != shapes[0][0] for shape in shapes):
        raise ValueError(
            f"scan: xs has the shapes {shapes}, but needs tensors whose first axes are equally "
            "long; for a number of steps, pass ops.arange(steps)"
        )
    results: list[_Tree] = []

    def step(old: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        pair = f(state.of(old), stacks.of(rows))
        if not (isinstance(pair, (tuple, list)) and len(pair) == 2):
            raise TypeError(f"scan: f returned {_outline(pair)}, but must return (carry, y)")
        results.append(_Tree("scan", pair[1]))
        return state.matched(pair[0], "the carry that f returns", "the first"), results[0].tensors

    last, ys = repeat_over("scan", step, state.tensors, stacks.tensors, shapes[0][0])
    return state.of(last), results[0].of(ys)


@_taking_functions
def while_loop(test: UserFunction, f: UserFunction, carry: Any) -> Any:
    """Run ``carry = f(carry)`` for as long as ``test(carry)`` is true, and return the carry.

    The carry is as in `scan`. There is no gradient, since the number of steps is not known.
    """
    op = "while_loop"
    require_functions(op, test=test, f=f)
    state = _Tree(op, carry)

    def tested(tensors: list[Tensor]) -> list[Tensor]:
        return [_truth(op, "the result of test", test(state.of(tensors))), *tensors]

    def step(old: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return tested(state.matched(f(state.of(old[1:])), "the result of f", "the carry")), []

    return state.of(repeat_while(op, step, tested(state.tensors))[1:])
