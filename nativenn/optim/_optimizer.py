"""What all optimizers share: checked settings, a schedule, and state for each parameter."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from nativenn._arguments import Shape, describe, non_negative, numpy_type
from nativenn._interrupts import uninterrupted
from nativenn.optim._settings import CHECKS, Groups, Rate, checked_groups
from nativenn.traits import Unsupported

_Needs = tuple[tuple[str, ...], tuple[str, ...]]


class State(dict[str, Any]):
    """One parameter's running tensors, which start as zeros when they are first asked for."""

    def __init__(self, backend: Any, param: Any) -> None:
        self.backend = backend
        self.shape: Shape = param.shape
        self.dtype = numpy_type(param.dtype)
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


Work = list[tuple[Any, Any, State]]
"""Parameters that share their settings, each with its gradient and its state."""


@dataclass(eq=False)
class Optimizer:
    """The base of the optimizers. Each instance serves one model.

    Every setting can be assigned at any time. ``lr`` is a number, or a function of the step, which
    counts from 1. ``steps`` is the number of steps taken.

    ``groups`` is ``{prefix: {setting: value}}``. A parameter belongs to the longest prefix of its
    name, if any, and has the optimizer's own settings where that group gives none.
    """

    lr: Rate = 1e-3
    groups: Groups | None = field(default=None, kw_only=True, repr=False)

    _traits: ClassVar[tuple[type, ...]] = ()

    def __post_init__(self) -> None:
        self.steps = 0
        self._model: Any = None
        self._states: dict[str, State] = {}
        self._work: list[Work] = []
        self._prepared: Any = None
        self._rules()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in CHECKS:
            value = CHECKS[name](type(self).__name__, name, value)
        elif name == "groups" and value is not None:
            value = checked_groups(self, value)
        object.__setattr__(self, name, value)

    def step(self, model: Any) -> None:
        """Update the parameters of ``model`` that are not frozen, from its gradients.

        It is a whole step or none: state is allocated first, and Ctrl-C waits until the end.
        """
        if model is not self._model:
            self._attach(model)
        store, step = model._store, self.steps + 1
        rates, needs = [], []
        for rule in (rules := self._rules()):
            lr = rule.lr
            rates.append(
                non_negative(type(self).__name__, f"lr({step})", lr(step)) if callable(lr) else lr
            )
            needs.append(rule._needs())
        if self._prepared != (key := (store, store.frozen, needs, *(self.groups or ()))):
            self._prepare(store, needs)
            self._prepared = key
        uninterrupted(self._apply, store, rules, rates, step)

    def _rules(self) -> list["Optimizer"]:
        """Return this optimizer, and for each group a twin with that group's settings."""
        self._check()
        rules = [self]
        # The dicts are checked again, since they can be changed in place.
        for settings in checked_groups(self, self.groups).values() if self.groups else ():
            rules.append(twin := object.__new__(type(self)))
            vars(twin).update(vars(self), **settings)
            twin._check()
        return rules

    def _membership(self, store: Any) -> dict[str, int]:
        """Return the place in `_rules` of each parameter that belongs to a group."""
        op, places = f"{type(self).__name__}: groups", dict[str, int]()
        for place, prefix in sorted(enumerate(self.groups or (), 1), key=lambda p: len(p[1])):
            names = store.matching(op, (prefix,)) & store.params.keys()
            if not names:
                raise ValueError(f"{op}: {prefix!r} names no parameter, only statistics")
            places |= dict.fromkeys(names, place)
        return places

    def _prepare(self, store: Any, needs: list[_Needs]) -> None:
        backend, places, new = store.backend, self._membership(store), []
        work: list[Work] = [[] for _ in needs]
        for name, param, grad in store.trainable():
            state, place = self._states.get(name, State(backend, param)), places.get(name, 0)
            kept, scratch = needs[place]
            for key in scratch:
                state.scratch(key)
            missing = [key for key in kept if key not in state]
            new.append((name, state, {k: backend.zeros(state.shape, state.dtype) for k in missing}))
            work[place].append((param, grad, state))
        for name, state, tensors in new:
            state.update(tensors)
            self._states[name] = state
        self._work = work

    def _apply(self, store: Any, rules: list["Optimizer"], rates: list[float], step: int) -> None:
        store.changes += 1
        try:
            for rule, work, lr in zip(rules, self._work, rates, strict=True):
                rule._update(store.backend, work, lr)
                for _, _, state in work:
                    state.steps += 1
        finally:
            store.touch()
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
        self._membership(model._store)
        self._model = model

    def _check(self) -> None:
        """Refuse settings that do not go together."""

    def _needs(self) -> _Needs:
        """Name the state that `_update` uses with these settings, and then the scratch."""
        return (), ()

    def _update(self, backend: Any, work: Work, lr: float) -> None:
        raise NotImplementedError("use Sgd, RmsProp, Adam or AdamW")
