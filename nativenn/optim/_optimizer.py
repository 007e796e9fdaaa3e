"""What all optimizers share: checked settings, a schedule, and state for each parameter."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple

from nativenn._arguments import describe, non_negative
from nativenn._dispatch.kernel_call import KernelCall
from nativenn._interrupts import uninterrupted
from nativenn.optim._settings import CHECKS, Groups, Rate, checked_groups
from nativenn.optim._update import Scalars, State, Update
from nativenn.traits import Unsupported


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
        self._binder: _UpdateBinder | None = None
        self._rules()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_binder": None}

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
        store, binder = model._store, self._binder
        if binder is None or binder.store is not store or binder.frozen is not store.frozen:
            binder = self._binder = _UpdateBinder(self, store)
        uninterrupted(self._apply, binder.update_for(self), store)

    def _apply(self, update: Update, store: Any) -> None:
        store.changes += 1
        try:
            update.run()
        finally:
            store.touch()
        object.__setattr__(self, "steps", self.steps + 1)

    def _rules(self) -> list["Optimizer"]:
        """Return a copy of this optimizer, and then one with the settings of each group."""
        rules = []
        # The dicts are checked again, since they can be changed in place.
        for settings in ({}, *checked_groups(self, self.groups or {}).values()):
            rule = object.__new__(type(self))
            vars(rule).update(vars(self), **settings, _binder=None)
            rule._check()
            rules.append(rule)
        return rules

    def _membership(self, store: Any) -> dict[str, int]:
        """Return the index in `_rules` of each parameter that belongs to a group."""
        op = f"{type(self).__name__}: groups"
        indices = {prefix: index for index, prefix in enumerate(self.groups or (), 1)}
        members: dict[str, int] = {}
        for prefix in sorted(indices, key=len):
            names = store.matching(op, (prefix,)) & store.params.keys()
            if not names:
                raise ValueError(f"{op}: {prefix!r} names no parameter, only statistics")
            members |= dict.fromkeys(names, indices[prefix])
        return members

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

    def _numbers(self, lr: float) -> dict[str, float]:
        """Return the values of the `Scalars` that `_calls` uses."""
        raise NotImplementedError("use Sgd, RmsProp, Adam or AdamW")

    def _calls(self, param: Any, grad: Any, state: State, inputs: Scalars) -> Iterator[KernelCall]:
        """Yield the calls that update one parameter.

        Which they are may depend on whether each setting is zero, but not on its value.
        """
        raise NotImplementedError("use Sgd, RmsProp, Adam or AdamW")


class _ParameterGroup(NamedTuple):
    """Parameters that share their settings. The first group has those that no prefix names."""

    rule: Optimizer
    inputs: Scalars
    own_lr: Rate | None


class _UpdateBinder:
    """Keeps an optimizer's `Update` in line with its settings, for one set of frozen parameters."""

    def __init__(self, optimizer: Optimizer, store: Any) -> None:
        self.store, self.frozen = store, store.frozen
        # The rate is left out, since it changes often and never calls for other kernels.
        self._names = [f.name for f in fields(optimizer) if f.name in CHECKS and f.name != "lr"]
        self._read_settings = attrgetter("groups", *self._names)
        self._settings: tuple[object, ...] = ()
        self._structure: object = None
        self._groups: list[_ParameterGroup] = []
        self._constant_lr: Rate | None = None
        """The optimizer's ``lr`` that the inputs hold, unless some group follows a schedule."""
        self._update: Update | None = None

    def update_for(self, optimizer: Optimizer) -> Update:
        """Return the update of the next step. All that can fail happens here, before it runs."""
        if self._read_settings(optimizer) != self._settings:
            self._regroup(optimizer)
        if optimizer.lr is not self._constant_lr:
            self._assign_inputs(optimizer)
        if self._update is None:
            self._update = self._bind(optimizer)
        return self._update

    def _regroup(self, optimizer: Optimizer) -> None:
        """Take each group's present settings, and start afresh if they call for other kernels."""
        rules = optimizer._rules()
        given = checked_groups(optimizer, optimizer.groups or {})
        switches = [bool(getattr(rule, name)) for rule in rules for name in self._names]
        structure = list(given), switches
        if structure == self._structure:
            inputs = [group.inputs for group in self._groups]
        else:
            inputs = [Scalars() for _ in rules]
            self._update = None
        own_rates = [None, *(settings.get("lr") for settings in given.values())]
        self._constant_lr = None
        self._groups = list(map(_ParameterGroup, rules, inputs, own_rates))
        self._structure = structure
        # The groups are compared with a copy, since they can be changed in place.
        values = [getattr(optimizer, name) for name in self._names]
        self._settings = (None if optimizer.groups is None else given, *values)

    def _assign_inputs(self, optimizer: Optimizer) -> None:
        lr, step = optimizer.lr, optimizer.steps + 1
        # Both are put back at the end, so that an error or Ctrl-C here leaves nothing stale.
        update = self._update
        self._update = self._constant_lr = None
        has_schedule = False
        for rule, inputs, own_lr in self._groups:
            rate = lr if own_lr is None else own_lr
            if callable(rate):
                has_schedule = True
                rate = non_negative(type(optimizer).__name__, f"lr({step})", rate(step))
            if not inputs.assign(rule._numbers(rate)):
                update = None
        self._update = update
        if not has_schedule:
            self._constant_lr = lr

    def _bind(self, optimizer: Optimizer) -> Update:
        backend, members = self.store.backend, optimizer._membership(self.store)
        calls: list[KernelCall] = []
        states = {}
        for name, param, grad in self.store.trainable():
            states[name] = optimizer._states.get(name, State(backend, param))
            rule, inputs, _ = self._groups[members.get(name, 0)]
            calls += rule._calls(param, grad, states[name], inputs)
        update = Update(backend, calls, states.values())
        optimizer._states.update(states)
        return update
