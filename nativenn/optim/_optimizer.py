"""What all optimizers share: checked settings, a schedule, and state for each parameter."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from nativenn._arguments import Shape, describe, flag, non_negative, real, sequence
from nativenn.optim._interrupts import uninterrupted
from nativenn.traits import Unsupported

Rate = float | Callable[[int], float]


class State(dict[str, Any]):
    """One parameter's running tensors, which start as zeros when they are first asked for."""

    def __init__(self, backend: Any, param: Any) -> None:
        self.backend = backend
        self.shape: Shape = param.shape
        self.dtype = param.dtype
        self.steps = 0
        self._scratch: dict[str, Any] = {}

    def __missing__(self, name: str) -> Any:
        self[name] = tensor = self.backend.zeros(self.shape, self.dtype)
        return tensor

    def scratch(self, name: str) -> Any:
        """Return a tensor that is reused, and never saved."""
        if name not in self._scratch:
            self._scratch[name] = self.backend.empty(self.shape, self.dtype)
        return self._scratch[name]

    def scratch_copy(self, name: str, source: Any) -> Any:
        """Return a copy of ``source`` in such a tensor."""
        self.backend.copy(self.scratch(name), source)
        return self._scratch[name]


def _rate(op: str, name: str, value: Any) -> Rate:
    return value if callable(value) else non_negative(op, name, value)


def _betas(op: str, name: str, value: Any) -> tuple[float, ...]:
    return tuple(non_negative(op, name, beta, 1.0) for beta in sequence(op, name, value, 2))


def _fraction(op: str, name: str, value: Any) -> float:
    if not 0 <= (number := real(op, name, value)) <= 1:
        raise ValueError(f"{op}: {name} is {number}, but must be from 0 to 1")
    return number


_CHECKS: dict[str, Callable[[str, str, Any], Any]] = {
    "lr": _rate,
    "betas": _betas,
    "alpha": _fraction,
    **dict.fromkeys(("eps", "momentum", "weight_decay"), non_negative),
    **dict.fromkeys(("amsgrad", "centered", "nesterov"), flag),
}


@dataclass(eq=False)
class Optimizer:
    """The base of the optimizers. Each instance serves one model.

    Every setting can be assigned at any time. ``lr`` is a number, or a function of the step, which
    counts from 1. ``steps`` is the number of steps taken.
    """

    lr: Rate = 1e-3

    _traits: ClassVar[tuple[type, ...]] = ()

    def __post_init__(self) -> None:
        self.steps = 0
        self._model: Any = None
        self._states: dict[str, State] = {}
        self._work: list[tuple[str, Any, Any, State]] = []
        self._prepared: Any = None
        self._check()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _CHECKS:
            value = _CHECKS[name](type(self).__name__, name, value)
        object.__setattr__(self, name, value)

    def step(self, model: Any) -> None:
        """Update the parameters of ``model`` that are not frozen, from its gradients.

        It is a whole step or none: state is allocated first, and Ctrl-C waits until the end.
        """
        if model is not self._model:
            self._attach(model)
        self._check()
        lr, step = self.lr, self.steps + 1
        if callable(lr):
            lr = non_negative(type(self).__name__, f"lr({step})", lr(step))
        store, needs = model._store, self._needs()
        if self._prepared != (store, store.frozen, needs):
            self._prepare(store, *needs)
        uninterrupted(self._apply, store, lr, step)

    def _prepare(self, store: Any, kept: tuple[str, ...], scratch: tuple[str, ...]) -> None:
        work = [
            (n, p, g, self._states.get(n, State(store.backend, p))) for n, p, g in store.trainable()
        ]
        new = [
            {k: store.backend.zeros(s.shape, s.dtype) for k in kept if k not in s} for *_, s in work
        ]
        for *_, state in work:
            for name in scratch:
                state.scratch(name)
        for (name, *_, state), tensors in zip(work, new, strict=True):
            state.update(tensors)
            self._states[name] = state
        self._work, self._prepared = work, (store, store.frozen, (kept, scratch))

    def _apply(self, store: Any, lr: float, step: int) -> None:
        store.changes += 1
        for _, param, grad, state in self._work:
            self._update(store.backend, param, grad, state, lr)
            state.steps += 1
        object.__setattr__(self, "steps", step)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_work": [], "_prepared": None}

    def _attach(self, model: Any) -> None:
        """Make sure that this optimizer can serve ``model``, and from now on no other."""
        op = type(self).__name__
        if not hasattr(model, "_store"):
            raise TypeError(f"{op}.step: expected an nn.Model, not {describe(model)}")
        if self._model is not model and self._model is not None and self._states:
            raise ValueError(f"{op}: this optimizer holds another model's state; make a new one")
        for trait in self._traits:
            if not isinstance(model.backend, trait):
                raise Unsupported(
                    f"{op}: the {model.backend.name} backend lacks the trait {trait.__name__}"
                )
        self._model = model

    def _check(self) -> None:
        """Refuse settings that do not go together."""

    def _needs(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Name the state that `_update` uses with these settings, and then the scratch."""
        return (), ()

    def _update(self, backend: Any, param: Any, grad: Any, state: State, lr: float) -> None:
        raise NotImplementedError("use Sgd, RmsProp, Adam or AdamW")
