"""What all optimizers share: checked settings, a schedule, and state for each parameter."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from nativenn.traits import Unsupported
from nativenn.traits._values import Shape, describe, flag, non_negative, real, sequence

if TYPE_CHECKING:
    from nativenn.nn import Model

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

    def scratch_copy(self, name: str, source: Any) -> Any:
        """Return a copy of ``source`` in a tensor that is reused, and never saved."""
        if name not in self._scratch:
            self._scratch[name] = self.backend.empty(self.shape, self.dtype)
        self.backend.copy(self._scratch[name], source)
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
        self._model: Model | None = None
        self._states: dict[str, State] = {}
        self._check()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _CHECKS:
            value = _CHECKS[name](type(self).__name__, name, value)
        object.__setattr__(self, name, value)

    def step(self, model: "Model") -> None:
        """Update the parameters of ``model`` that are not frozen, from its gradients."""
        if model is not self._model:
            self._attach(model)
        self._check()
        lr, step = self.lr, self.steps + 1
        if callable(lr):
            lr = non_negative(type(self).__name__, f"lr({step})", lr(step))
        store, states = model._store, self._states
        for name, param, grad in store.trainable():
            state = states.get(name)
            if state is None:
                state = states[name] = State(store.backend, param)
            self._update(store.backend, param, grad, state, lr)
            state.steps += 1
        object.__setattr__(self, "steps", step)

    def _attach(self, model: "Model") -> None:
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

    def _update(self, backend: Any, param: Any, grad: Any, state: State, lr: float) -> None:
        raise NotImplementedError("use Sgd, RmsProp, Adam or AdamW")
