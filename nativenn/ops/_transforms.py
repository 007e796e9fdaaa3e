"""Functions of functions: `compile`, `grad` and `value_and_grad`."""

import sys
from collections.abc import Callable, Sequence
from functools import update_wrapper
from typing import Any, SupportsIndex

import numpy as np

from nativenn._arguments import FLOAT32, describe, flag, integer
from nativenn._dispatch.registry import get_backend
from nativenn._graph.compiled import FunctionRunner, is_array
from nativenn._graph.gradients import gradients
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import ACTIVE, Port, current
from nativenn._graph.trees import flatten, mapped, unflatten
from nativenn._graph.watching import watch
from nativenn.ops._base import filled, passing, tensor
from nativenn.ops._movement import zeros_like

UserFunction = Callable[..., Any]


class _Compiled:
    """A function that runs as a graph. Called inside a trace, it becomes part of that graph."""

    def __init__(self, op: str, f: UserFunction, backend: Any) -> None:
        if not callable(f):
            raise TypeError(f"{op}: f must be a function, not {describe(f)}")
        update_wrapper(self, f, updated=())
        self._op, self._f, self._backend = op, f, get_backend(backend)
        self._runner = FunctionRunner(self._backend)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return own_name(self) or super().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"{self._op}({getattr(self._f, '__name__', self._f)})"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if ACTIVE.get() is None:
            return self._runner.run(self._op, self._trace_outermost, args, kwargs)
        args, kwargs = mapped(lambda x: tensor(self._op, x) if is_array(x) else x, (args, kwargs))
        return self._trace(*args, **kwargs)

    def _trace_outermost(self, /, *args: object, **kwargs: object) -> object:
        """Trace a plan of its own. What nested functions read is found from this one."""
        leaves, _ = flatten((args, kwargs))
        watch(self._f, *leaves)
        return self._trace(*args, **kwargs)

    def _trace(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._f(*args, **kwargs)


class _Gradient(_Compiled):
    """The gradient of a function, with its value if ``op`` is ``"value_and_grad"``."""

    def __init__(
        self, op: str, f: UserFunction, argnums: int | Sequence[int], has_aux: bool, backend: Any
    ) -> None:
        super().__init__(op, f, backend)
        self._has_aux = flag(op, "has_aux", has_aux)
        self._several = isinstance(argnums, (tuple, list))
        given = argnums if isinstance(argnums, (tuple, list)) else [argnums]
        self._argnums = [integer(op, "argnums", n) for n in given]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        last = max(self._argnums, default=-1)
        if last >= len(args):
            raise TypeError(
                f"{self._op}: argnums has {last}, but {len(args)} arguments came by position"
            )
        # A float that is differentiated becomes an array, which must not widen float32 arguments.
        types = {x.dtype for x in flatten((args, kwargs))[0] if isinstance(x, (np.ndarray, Tensor))}
        dtype = FLOAT32 if {t for t in types if t.kind == "f"} == {FLOAT32} else None

        def as_data(x: object) -> object:
            return np.asarray(x, dtype) if isinstance(x, (float, np.floating)) else x

        args = tuple(mapped(as_data, x) if i in self._argnums else x for i, x in enumerate(args))
        return super().__call__(*args, **kwargs)

    def _trace(self, /, *args: Any, **kwargs: Any) -> Any:
        start, given = len(current().graph), list(args)
        for i in set(self._argnums):
            given[i] = mapped(self._variable, args[i])
        result, aux = self._f(*given, **kwargs), None
        if self._has_aux:
            if not (isinstance(result, (tuple, list)) and len(result) == 2):
                raise TypeError(
                    f"{self._op}: with has_aux, f must return (value, aux), not {describe(result)}"
                )
            result, aux = result
        value = scalar(self._op, "f", result)
        variables, structure = flatten(tuple(given[i] for i in self._argnums))
        found = gradients([(value, filled(value.shape, 1, value.dtype))], variables, start)
        pairs = zip(found, variables, strict=True)
        grads = unflatten(structure, (zeros_like(x) if g is None else g for g, x in pairs))
        grads = grads if self._several else grads[0]
        if self._has_aux:
            return (grads, aux) if self._op == "grad" else ((value, aux), grads)
        return grads if self._op == "grad" else (value, grads)

    def _variable(self, x: object) -> Tensor:
        """Return a value of its own, so that other uses of ``x`` do not count as this argument."""
        if not (isinstance(x, Tensor) and x.dtype.kind == "f"):
            found = f"{x.dtype} values" if isinstance(x, Tensor) else describe(x)
            raise TypeError(f"{self._op}: only floats have gradients, but argnums picks {found}")
        return passing(x, backward=lambda dy: [dy])


def own_name(wrapper: object) -> str | None:
    """Return the name under which a decorator has put ``wrapper``, which is then pickled by it."""
    module, name = sys.modules.get(wrapper.__module__), getattr(wrapper, "__qualname__", "")
    return name if getattr(module, name, None) is wrapper else None


def scalar(op: str, what: str, value: Any) -> Tensor:
    """Require the result of a function that is to be differentiated to be one float."""
    t = tensor(op, value) if is_array(value) or isinstance(value, (float, np.floating)) else None
    if t is None or t.dtype.kind != "f":
        found = describe(value) if t is None else f"{t.dtype} values"
        raise TypeError(f"{op}: {what} returned {found}, but must return one float")
    if t.shape:
        raise ValueError(
            f"{op}: {what} returned shape {t.shape}, but must return a scalar; take its ops.mean "
            "or ops.sum"
        )
    return t


def deliver_gradients(seeds: list[tuple[Tensor, Tensor]], sources: dict[Port, Tensor]) -> None:
    """Make the gradient of each of ``sources`` an output, at the external port that names it."""
    found = gradients(seeds, list(sources.values()))
    for (port, x), g in zip(sources.items(), found, strict=True):
        current().output(port, zeros_like(x) if g is None else g, external=True)


def compile(f: UserFunction, *, backend: Any = "native") -> UserFunction:
    """Return ``f`` as a graph, whose trace serves arguments of any lengths.

    Arguments and results are arrays, or tuples, lists and dicts of them, and ``f`` sees a `Tensor`
    for each array. Other arguments are constants, and so are the globals and other values that
    ``f`` reads. Each call compares them, and a change traces ``f`` again.
    """
    return _Compiled("compile", f, backend)


def grad(
    f: UserFunction,
    argnums: int | Sequence[int] = 0,
    *,
    has_aux: bool = False,
    backend: Any = "native",
) -> UserFunction:
    """Return the compiled gradient of ``f``, which returns a scalar.

    The gradient has the structure of argument ``argnums``. For several, it is a tuple of those.
    With ``has_aux``, ``f`` returns ``(scalar, aux)``, and the result is ``(gradient, aux)``.
    """
    return _Gradient("grad", f, argnums, has_aux, backend)


def value_and_grad(
    f: UserFunction,
    argnums: int | Sequence[int] = 0,
    *,
    has_aux: bool = False,
    backend: Any = "native",
) -> UserFunction:
    """As `grad`, but the result is ``(value, gradient)``, or ``((value, aux), gradient)``."""
    return _Gradient("value_and_grad", f, argnums, has_aux, backend)
